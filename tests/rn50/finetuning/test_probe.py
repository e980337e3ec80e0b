"""The probe on the tiny run's features, and what follows any run from `init_from`."""

import json
import shutil

import jax
import numpy as np
import pytest
from scipy import stats

import rn50
from tests.support import data, jobs, tables

pytestmark = pytest.mark.slow

SMALL = {"config": "probe", "platform": "cpu", "data__train_size": 16, "data__eval_size": 16}


def write_photos(root):
    """None is one that the tiny run has seen. `cat` is rare."""
    for first, split, count in ((1000, "train", 40), (2000, "val", 12), (3000, "test", 21)):
        for number in range(count):
            label = number % 2 if split == "train" and number > 2 else number % 3
            path = root / split / data.CLASSES[label] / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            data.picture(first + number, label).save(path)


@pytest.fixture(scope="module")
def photos(made_once):
    return made_once("photos with a test split", write_photos)


@pytest.fixture(scope="module")
def probe(photos, reference, made_once):
    def make(workdir):
        said = jobs.train(photos, workdir, init_from=reference, **SMALL).expect().out
        (workdir.parent / "probe.txt").write_text(said)

    return made_once("probe", make)


def test_a_probe_is_a_calibrated_run_whose_headline_is_evals_test_score(probe, photos, reference):
    results = json.loads((probe / "results.json").read_text())
    weights, saved = rn50.load_weights(probe), jobs.weights(probe)
    kernel = weights.variables["params"]["head"]["kernel"] * results["temperature"]
    np.testing.assert_allclose(kernel, saved["params/head/kernel"], rtol=1e-5)
    assert results["temperature"] != 1
    frozen = rn50.load_weights(reference).variables["params"]["stem"]
    jax.tree.map(np.testing.assert_array_equal, weights.variables["params"]["stem"], frozen)
    assert not (probe / "features").exists()

    found, test = rn50.evaluate(probe, photos, split="test", against=reference), results["test"]
    for key in ("count", "top1", "loss", "top1_interval", "calibration_error"):
        assert found[key] == pytest.approx(test[key], abs=1e-3)
    assert test["balanced_accuracy"] > 0.9
    expected = stats.binomtest(round(21 * test["top1"]), 21).proportion_ci(method="wilson")
    assert test["top1_interval"] == pytest.approx(list(expected))
    assert (
        f"On 21 test images, top-1 is {test['top1']:.2%}"
        in (probe.parent / "probe.txt").read_text()
    )
    other = found["against"]
    lead = other["only_weights_right"] - other["only_against_right"]
    assert (other["count"], lead) == (21, round(21 * (found["top1"] - other["top1"])))


def test_a_probe_crops_as_its_weights_do(probe, reference):
    ours, theirs = (rn50.load_weights(run).settings for run in (probe, reference))
    assert ours["data.eval_interpolation"] == theirs["data.eval_interpolation"] == "bilinear"
    assert ours["data.eval_crop_fraction"] == theirs["data.eval_crop_fraction"]


def test_the_report_keeps_scores_from_other_images_apart(probe, reference, tmp_path):
    again = shutil.copytree(reference, tmp_path / "again")
    flags = reference, probe, again, f"--output={tmp_path}/r.html"
    first, second = jobs.rn50("report", *flags).expect().out.split("do not compare")
    assert ("again" in first, "probe" in second.splitlines()[2]) == (True, True)
    page = (tmp_path / "r.html").read_text()
    one, other = page.partition("Where the time went")[0].split("Images, set 2")
    assert (one.count("on 37 images"), "on 12 images" in one) == (2, False)
    assert "On 21 test images" in other


def test_a_stopped_probe_keeps_its_features_and_resumes_in_two_processes(
    probe, photos, reference, tmp_path
):
    settings = SMALL | {"init_from": reference, "batch_size": 2}
    jobs.train(photos, tmp_path, fault="stop_before_the_head()", **settings).expect(75)
    assert len(list(tmp_path.glob("features/*.npz"))) == 2
    faults = {0: "forbid_storing_features()"}
    jobs.expect_all(jobs.train_together(photos, tmp_path, faults=faults, **settings))
    jax.tree.map(np.testing.assert_array_equal, jobs.weights(tmp_path), jobs.weights(probe))
    assert (tmp_path / "results.json").read_text() == (probe / "results.json").read_text()
    assert "already finished" in jobs.train(photos, tmp_path, **settings).expect().out


def test_multi_label_data_with_a_bad_image(photos, reference, tmp_path):
    root = shutil.copytree(photos, tmp_path / "data")
    (root / "train/ant/0.jpg").write_bytes(b"x")
    rows = [
        (
            path.relative_to(root),
            path.parent.name + "|insect" * (path.parent.name != "cat"),
            path.parts[-3],
        )
        for path in root.glob("*/*/*")
    ]
    tables.table(table := tmp_path / "tags.csv", ("image", "labels", "split"), *rows)
    own = {"init_from": reference, "data__labels": table, "data__multi_label": True}
    task = jobs.train(root, tmp_path / "run", **SMALL, **own).expect()
    assert "ant/0.jpg" in task.err
    test = json.loads((tmp_path / "run/results.json").read_text())["test"]
    assert (test["count"], test["mean_average_precision"] > 0.9) == (21, True)


def test_a_runs_subjects_are_left_out_by_eval_and_by_its_heirs(photos, reference, tmp_path):
    def farms(name, farm_of):
        cells = ((p, p.parent.name, p.parts[-3], farm_of(p)) for p in sorted(photos.glob("*/*/*")))
        return tables.table(tmp_path / name, ("image", "label", "split", "farm"), *cells)

    def at_first(path):  # Six test images are from a farm that is trained on.
        return "old" if path.parts[-3] != "val" and int(path.stem) < 6 else path

    settings = SMALL | {"data__split_by": "farm"}
    first = farms("first.csv", at_first)
    jobs.train(first, tmp_path / "a", init_from=reference, **settings).expect()
    found = rn50.evaluate(tmp_path / "a", first, split="test")
    assert (found["count"], found["left_out"]) == (15, 6)

    second = farms("second.csv", lambda path: at_first(path) if path.parts[-3] == "test" else path)
    fixes = tables.table(
        tmp_path / "fixes.csv", ("image", "label"), (photos / "test/cat/20.jpg", "no_label")
    )
    settings |= {"init_from": tmp_path / "a", "data__labels": second, "data__corrections": fixes}
    said = jobs.train(photos, tmp_path / "b", **settings).expect().out
    assert "On 14 test images" in said
    assert ("changed or left out 1 test image," in said, "Quote this" in said) == (True, False)


def test_numbered_classes_copies_in_the_test_split_and_new_labels(photos, reference, tmp_path):
    root, run = tmp_path / "data", tmp_path / "probe"
    for folder in photos.glob("*/*"):
        shutil.copytree(folder, root / folder.parent.name / str(data.CLASSES.index(folder.name)))
    shutil.copy(root / "val/0/0.jpg", root / "test/0/validated.jpg")
    settings = SMALL | {"init_from": reference}
    assert "On 21 test images" in jobs.train(root, run, **settings).expect().out
    assert (
        "with its own head"
        in jobs.train(root, tmp_path / "on", "--dry_run", init_from=run).expect().out
    )

    tables.table(fixes := tmp_path / "fixes.csv", ("image", "label"), ("train/0/0.jpg", "1"))
    task = jobs.train(root, run, data__corrections=fixes, allow_changes=True, **settings)
    assert task.expect(2).err.endswith("Use another --workdir.\n")
