"""Whole runs with a user's own code."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import rn50
from tests.support import data, jobs

EVERY_SEAM = data.ROOT / "tests/support/every_seam.py"


@pytest.fixture(scope="module")
def train(folders, reference):
    def start(workdir, *arguments, config=EVERY_SEAM, **settings):
        settings = {"teacher": f"{reference}:12"} | settings
        return jobs.train(folders, workdir, *arguments, config=config, **settings)

    return start


@pytest.fixture(scope="module")
def whole(train, made_once):
    return made_once("every seam", lambda workdir: train(workdir).expect())


def test_with_every_seam_three_devices_give_the_losses_of_one(train, whole, tmp_path):
    assert "3 devices" in train(tmp_path, devices=3).expect().out
    keys = {"train": ("loss", "soft", "sure", "top1", "grad_norm"), "eval": ("loss", "sure")}
    for kind, names in keys.items():
        found, expected = (
            [[r[n] for n in names] for r in jobs.rows(f, kind)] for f in (tmp_path, whole)
        )
        np.testing.assert_allclose(found, expected, rtol=1e-3)
    assert [row["epoch"] for row in jobs.rows(whole, "train")[1::2]] == [0.5, 1, 1.5, 2]


@pytest.mark.slow
def test_with_every_seam_a_killed_run_resumes_exactly_and_keeps_its_code(
    train, whole, reference, tmp_path
):
    run, project = tmp_path / "run", tmp_path / "project"
    project.mkdir()
    shutil.copy(EVERY_SEAM, project / "idea.py")
    (config := project / "mine.py").write_text("from idea import get_config")
    git = "git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init", "-q"], ["commit", "-qm", "None", "--allow-empty"], ["rev-parse", "HEAD"]):
        commit = subprocess.check_output([*git, *step], text=True, timeout=60).strip()

    train(run, config=config, fault="send('SIGKILL', 'after a save', to='both')").expect(-9)
    refusal = train(
        run, "--dry_run", config=config, teacher=f"{reference}:9", extra__temperature=4.5
    )
    assert "extra.temperature was 2 and is 4.5; the teacher's checksum" in refusal.expect(2).err
    resumed = train(run, config=config).expect()
    assert ("Resuming from step 3" in resumed.out, resumed.err) == (True, "")
    jobs.assert_same_run(run, whole)
    assert {name.split("/")[0] for name in jobs.weights(run)} == {
        *("step", "params", "batch_stats", "opt_state", "loss_scale")
    }
    ids, rows = zip(*map(json.loads, (run / "recorded").read_text().splitlines()), strict=True)
    assert (len(set(ids)), list(rows[-7:])) == (1, rn50.read_metrics(run)[-7:])
    assert ids[0] not in (whole / "recorded").read_text()

    start = json.loads((run / "starts.jsonl").read_text().splitlines()[-1])
    assert (start["commit"], f"--config={config}" in start["command"]) == (commit, True)
    (project / "idea.py").write_text(EVERY_SEAM.read_text().replace("own + ", "2 * own + "))
    copy = run / start["code"]["folder"]
    finished = train(run, config=config).expect()
    assert "already finished" in finished.out
    assert (
        f"idea.py has changed since this run last trained, with the code in {copy}" in finished.err
    )
    assert {path.name: path.read_text() for path in copy.iterdir()} == {
        "idea.py": EVERY_SEAM.read_text(),
        "mine.py": "from idea import get_config",
    }


@pytest.mark.slow
def test_the_api_evaluates_and_predicts_with_a_network_of_ones_own(whole, folders):
    weights = rn50.load_weights(f"{whole}:8", config=EVERY_SEAM)
    found, expected = rn50.evaluate(weights, folders), jobs.rows(whole, "eval")[-1]
    del expected["format_version"]
    *_, cats = by_class = found.pop("per_class")
    expected["macro_recall"] = expected["balanced_accuracy"]
    expected["macro_precision"] = np.mean([row["precision"] for row in by_class])
    for key in ("top1", "top5"):
        low, high = found.pop(f"{key}_interval")
        assert low < expected[key] <= high + 1e-9
    assert 0 <= found.pop("calibration_error") < 1
    assert found == pytest.approx(expected, abs=1e-6)
    shifted = rn50.evaluate(weights, folders, data__mean=[np.float32(9)] * 3)
    assert shifted["loss"] != pytest.approx(expected["loss"])
    guesses = [found.guesses[0].label for found in rn50.predict(weights, folders / "val/cat")]
    assert guesses.count("cat") == round(cats["top1"] * cats["count"])
    logits, _ = weights.model.apply(weights.variables, np.zeros((2, 8, 8, 3)), train=False)
    assert logits.shape == (2, 3)


@pytest.mark.slow
def test_with_every_seam_two_processes_agree_and_doctor_and_bench_run(
    whole, folders, reference, tmp_path
):
    settings = {"teacher": f"{reference}:12"}
    jobs.expect_all(jobs.train_together(folders, tmp_path, config=EVERY_SEAM, **settings))
    np.testing.assert_allclose(jobs.losses(tmp_path), jobs.losses(whole), rtol=1e-3)
    flags = f"--config={EVERY_SEAM}", *jobs.overrides(settings | {"data__path": folders})
    assert json.loads(jobs.rn50("doctor", *flags, f"--workdir={tmp_path}", "--json").expect().out)[
        "fit"
    ]
    assert "Measuring Net" in jobs.rn50("bench", *flags, "--seconds=1").expect().out


def test_a_dry_run_names_the_line_of_a_mistake(train, tmp_path):
    lines = EVERY_SEAM.read_text().replace('extra["temperature"]', 'extra["heat"]').splitlines()
    (config := tmp_path / "mine.py").write_text("\n".join(lines))
    line = next(number for number, text in enumerate(lines, 1) if "heat" in text)
    message = train(tmp_path / "run", "--dry_run", config=config).expect(2).err
    assert message.startswith(f"objective fails at {config}, line {line}, with KeyError: 'heat'")


@pytest.mark.slow
def test_a_run_stops_early_for_good_and_says_what_extending_it_does(train, tmp_path):
    settings = {"early_stopping_patience": 2, "best_metric": "top5", "eval_every_epochs": 0.5}
    train(tmp_path, stop_at_step=4, **settings).expect()  # Of 3 classes, top-5 is always 1.
    ended = train(tmp_path, **settings).expect().out
    assert "Finished 6 steps, as top5 had stopped improving" in ended
    settings |= {"early_stopping_patience": None, "steps": 800, "stop_at_step": 7}
    warning = train(tmp_path, allow_changes="steps", **settings).expect().err
    last, now = (row["learning_rate"] for row in jobs.rows(tmp_path, "train")[-2:])
    assert f"was {last:.3g} at step 6. It goes on at {now:.3g}, {now / last:.3g} times" in warning
