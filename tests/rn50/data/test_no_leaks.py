"""No score counts an image that was trained on, and a run keeps its own images."""

import json
import shutil

import pytest

import rn50
from tests.support import jobs, tables

SHORT = {
    "config": jobs.ONE_LAYER,
    "steps": 4,
    "eval_every_epochs": 0,
    "data__holdout_fraction": 0.2,
}
SIZES = {"ant": 20, "bee": 20}


@pytest.fixture(scope="module")
def begun(made_once):
    """Forty images with no splits, and a run that has trained two steps on 32 of them."""

    def make(root):
        tables.photos(root / "set", "{name}/{n}.jpg", SIZES)
        settings = SHORT | {"eval_every_epochs": 1}
        jobs.train(root / "set", root / "run", stop_at_step=2, **settings).expect()

    return made_once("held out", make)


@pytest.fixture
def moved(begun, tmp_path):
    """A copy of both, with ten more images."""
    shutil.copytree(begun, tmp_path, dirs_exist_ok=True)
    tables.photos(tmp_path / "set", "{name}/new {n}.jpg", {"ant": 5, "bee": 5}, first=100)
    return tmp_path


def evaluating(weights, data, *flags):
    return jobs.rn50(
        "eval",
        f"--weights={weights}",
        f"--data={data}",
        f"--config={jobs.ONE_LAYER}",
        "--json",
        *flags,
    )


def counts(*arguments):
    found = json.loads(evaluating(*arguments).expect().out)
    return found["count"], found.get("left_out", 0)


def described(run):
    return json.loads((run / "config.json").read_text())["data"]


def test_eval_leaves_out_what_a_run_or_its_export_was_trained_on_under_any_name(moved):
    export = rn50.export(moved / "run", moved / "w.safetensors", jobs.ONE_LAYER)
    assert b".jpg" not in export.read_bytes()
    for path in list(moved.glob("set/*/*")):
        path.rename(path.with_stem(f"renamed {path.stem}"))
    assert counts(moved / "run", moved / "set") == counts(export, moved / "set") == (18, 32)
    assert counts(export, moved / "set", "--split=train") == (32, 0)


def test_and_stops_if_that_is_all(reference, folders):
    task = jobs.rn50("eval", f"--weights={reference}", f"--data={folders}/train").expect(2)
    assert "was trained on all 70 of these images" in task.err


def test_the_test_split_is_scored_alone(begun, tmp_path):
    splits = {"train": 2, "val": 3, "test": 4}
    rows = [
        (*row, split)
        for split, count in splits.items()
        for row in tables.photos(tmp_path, "{n}.jpg", dict.fromkeys(SIZES, count), 100 * count)
    ]
    labels = tables.table(tmp_path / "t.csv", ("image", "label", "split"), *rows)
    assert counts(begun / "run", labels, "--split=test") == (8, 0)
    assert len(tables.read(labels, split_values="test=validation").validation) == 8


def test_a_run_keeps_its_images_until_it_is_allowed_others_and_then_its_best_is_on_those(moved):
    run, settings = moved / "run", SHORT | {"eval_every_epochs": 1}
    before = described(run)
    task = jobs.train(moved / "set", run, stop_at_step=3, **settings).expect()
    assert ("the run keeps its own" in task.out, described(run)["fingerprint"]) == (
        True,
        before["fingerprint"],
    )

    (moved / "set/bee").rename(moved / "set/wasp")
    assert (
        "holds a different run: the data was"
        in jobs.train(moved / "set", run, **settings).expect(2).err
    )
    kept = rn50.load_weights(run, jobs.ONE_LAYER)._seen
    said = jobs.train(moved / "set", run, allow_changes="data.path", **settings).expect().out
    weights = rn50.load_weights(run, jobs.ONE_LAYER)
    assert (weights.classes, weights.step, "at step 4." in said) == (("ant", "wasp"), 4, True)
    assert {*kept.validated[:, 0]} < {*weights._seen.validated[:, 0]}
    assert len(weights._seen.trained) == 40


def test_validation_after_init_from_is_of_images_that_those_weights_never_saw(moved):
    export = rn50.export(moved / "run", moved / "w.safetensors", jobs.ONE_LAYER)
    settings = SHORT | {"init_from": export, "data__holdout_seed": 5, "steps": 1}
    jobs.expect_all(jobs.train_together(moved / "set", moved / "next", **settings))
    first, second = (
        rn50.load_weights(moved / run, jobs.ONE_LAYER)._seen for run in ("run", "next")
    )
    assert len(second.validated) == 10
    assert not {*first.trained[:, 0]} & {*second.validated[:, 0]}


def test_a_trained_image_that_was_retagged_in_place_is_still_left_out(tmp_path):
    tables.photos(tmp_path / "set", "{name}/{n}.jpg", SIZES)
    jobs.train(tmp_path / "set", tmp_path / "run", **SHORT | {"steps": 1}).expect()
    for path in tmp_path.glob("set/*/*"):
        path.write_bytes(b"\xff\xd8\xff\xfe\0\5tag" + path.read_bytes()[2:])
    tables.photos(tmp_path / "set", "{name}/new.jpg", {"ant": 1}, first=100)
    assert counts(tmp_path / "run", tmp_path / "set") == (9, 32)


def test_a_patient_in_two_splits_does_not_stop_a_score(begun, tmp_path):
    rows = tables.photos(tmp_path, "i{n}.jpg", {"ant": 4, "bee": 4}, first=200)
    cells = ((*row, ("train", "test")[n % 2], f"p{n // 2}") for n, row in enumerate(rows))
    labels = tables.table(tmp_path / "t.csv", ("image", "label", "split", "patient_id"), *cells)
    assert counts(begun / "run", labels, "--split=test") == (4, 0)
