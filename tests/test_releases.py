"""The promises of a release: what it stored opens, and its runs resume as the same runs.

`scripts/make_release_fixtures.py` made these files with each release's own code.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rn50
from input_pipeline.indexing import sources
from input_pipeline.loading import reading
from rn50 import config_file, files, paths
from rn50.config import settings
from rn50.errors import InputError
from rn50.store import Store
from tests.support import jobs

RELEASES = Path(__file__).with_name("releases")
# A run that began before keeps its own: see `SavedRun.kept_settings`.
CORRECTED = {"mlperf": {"data.crop_min_area": 0.05}, "a2": {"data.eval_crop_fraction": 224 / 235}}
CORRECTED |= {"a3": CORRECTED["a2"], "finetune": {"data.flip": False, "label_smoothing": 0.0}}
AS_PUBLISHED = {
    "data.transparency": "drop",
    "data.whole_above_aspect": None,
    "data.keep_copies": True,
}


@pytest.fixture(params=sorted(path.stem for path in RELEASES.glob("*.json")))
def commit(request):
    return request.param


@pytest.fixture
def expected(commit):
    return json.loads((RELEASES / f"{commit}.json").read_text())


@pytest.fixture
def stored(commit, tmp_path):
    shutil.unpack_archive(RELEASES / f"{commit}.tar.xz", tmp_path, filter="data")
    return tmp_path


def assert_the_releases_rows(workdir, expected, key="rows"):
    """Up to rounding, of sums and of pixels."""
    rows = jobs.rows(workdir, "train") + jobs.rows(workdir, "eval")
    wanted = sorted(expected[key], key=lambda row: row["kind"] == "eval")
    for found, row in zip(rows, wanted, strict=True):
        assert {key: found[key] for key in row} == pytest.approx(row, abs=1e-3)


def test_a_half_finished_run_resumes_with_the_releases_own_next_losses(stored, expected):
    task = jobs.rn50("train", "--config=config.py", "--workdir=run", cwd=stored).expect()
    assert f"Resuming from step {expected['stopped_at']}." in task.out
    assert_the_releases_rows(stored / "run", expected)
    jobs.rn50("report", "run", cwd=stored).expect()

    # From the start too, which pins the random streams of the first weights.
    flags = "--config=config.py", "--workdir=anew", "--config.data.whole_above_aspect=None"
    jobs.rn50("train", *flags, cwd=stored).expect()
    assert_the_releases_rows(stored / "anew", expected)


@pytest.mark.parametrize("commit", ["6054b77"])
@pytest.mark.slow
def test_a_run_keeps_its_splits_classes_pixels_and_warm_up_through_new_defaults(stored, expected):
    command = "train", *expected["own_flags"], "--workdir=own_run"
    evaluation = (
        "eval",
        "--weights=own_run",
        "--data=own",
        "--accept=no_label,spellings,inner_folders",
    )
    assert json.loads(jobs.rn50(*evaluation, "--json", cwd=stored).expect().out)["left_out"] >= 27
    for stop in (8, None):  # The second start finds the manifest that the first has written.
        jobs.rn50(*command, f"--config.stop_at_step={stop}", cwd=stored).expect()
    assert_the_releases_rows(stored / "own_run", expected, "own_rows")


def test_checkpoints_and_exports_give_the_releases_predictions(stored, expected):
    for weights, guesses in expected["predictions"].items():
        (found,) = rn50.predict(f"{stored}/{weights}", stored / "images/val/ant/0.jpg")
        assert [guess.label for guess in found.guesses] == [label for label, _, _ in guesses]
        np.testing.assert_allclose(
            [guess.probability for guess in found.guesses], [p for _, _, p in guesses], atol=1e-4
        )


def test_datasets_keep_their_fingerprints_and_a_prepared_one_its_images(stored, expected):
    indexes = {n: sources.locate(str(stored / n)).index(None) for n in expected["fingerprints"]}
    assert {n: index.fingerprint() for n, index in indexes.items()} == expected["fingerprints"]
    for role in ("train", "validation"):
        original, prepared = (
            sorted(zip(reading.read(split, np.arange(len(split))), split.labels, strict=True))
            for split in (getattr(indexes[name], role) for name in ("images", "prepared"))
        )
        assert original == prepared != []


def test_every_released_key_keeps_its_default_and_its_value_in_each_config(expected):
    defaults = settings.to_dict(config_file.load(None))
    expected["defaults"].pop("data.legacy_scan", None)
    assert defaults.items() >= expected["defaults"].items()
    for name, changes in expected["configs"].items():
        if name == "demo":
            changes["data.path"] = str(paths.DEMO_DATA)
        changes |= CORRECTED.get(name, {})
        if name == "finetune":  # Neither changes how a model of that release is trained.
            changes |= {"calibrate": True, "optimizer.vit_rate_factors": [0.004, 5]}
        changes |= {} if changes.get("data.exif_orientation", True) else AS_PUBLISHED
        assert settings.to_dict(config_file.load(name)) == defaults | changes, name


def test_one_kind_of_file_can_move_to_a_new_format_version_alone(tmp_path, monkeypatch):
    newer, other = files.STATUS, files.CONFIG
    with monkeypatch.context() as later_release:
        later_release.setitem(files.FORMAT_VERSIONS, files.STATUS, 2)
        for name in (newer, other):
            files.write_json(Store(tmp_path), name, {})
    assert files.read_json(Store(tmp_path), other) == {"format_version": 1}
    with pytest.raises(
        InputError, match=r"status\.json has format version 2.*Upgrade rn50.* back to 1"
    ):
        files.read_json(Store(tmp_path), newer)
