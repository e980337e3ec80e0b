"""The same command resumes, and ends exactly as if it had never stopped."""

import shutil
import signal

import numpy as np
import pytest

from tests.support import jobs


def test_stopped_mid_epoch_then_killed(folders, reference, tmp_path):
    paused = jobs.train(folders, tmp_path, stop_at_step=2).expect(0)
    assert "Paused at step 2" in paused.out
    assert (jobs.saved_steps(tmp_path), jobs.status(tmp_path)["state"]) == ([2], "paused")

    killed = jobs.train(folders, tmp_path, fault="send('SIGKILL', 'evaluation', to='both')")
    killed.expect(-signal.SIGKILL)
    assert "Resuming from step 2" in killed.out
    assert jobs.rows(tmp_path, "eval") == []

    jobs.train(folders, tmp_path).expect(0)
    jobs.assert_same_run(tmp_path, reference)


@pytest.mark.slow
def test_saved_on_2x2_devices_it_resumes_with_1_and_with_3(folders, reference, tmp_path):
    jobs.expect_all(jobs.train_together(folders, tmp_path, devices=2, stop_at_step=5))
    assert "Resuming from step 5" in jobs.train(folders, tmp_path, stop_at_step=7).expect().out
    assert "Resuming from step 7" in jobs.train(folders, tmp_path, devices=3).expect().out
    np.testing.assert_allclose(jobs.losses(tmp_path), jobs.losses(reference), atol=1e-3, rtol=0)


def test_a_finished_run_says_so_and_changes_nothing(folders, reference):
    before = jobs.snapshot(reference)
    assert "already finished" in jobs.train(folders, reference).expect(0).out
    assert jobs.snapshot(reference) == before


def test_damaged_checkpoints_are_set_aside_and_their_steps_redone(folders, reference, tmp_path):
    workdir = shutil.copytree(reference, tmp_path / "run")
    for step, damage in (
        (12, lambda b: b[: len(b) // 2]),
        (9, lambda b: b[:5000] + b"oops" + b[5004:]),
    ):
        files = (path for path in workdir.glob(f"checkpoints/{step}/**/*") if path.is_file())
        largest = max(files, key=lambda path: path.stat().st_size)
        largest.write_bytes(damage(largest.read_bytes()))
    task = jobs.train(folders, workdir).expect(0)
    assert "Checkpoint 12 is damaged" in task.err
    assert "Checkpoint 9 is damaged" in task.err
    assert "Resuming from step 8" in task.out
    assert len(list(workdir.glob("damaged/*"))) == 2
    jobs.assert_same_run(workdir, reference)
