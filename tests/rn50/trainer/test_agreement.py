"""Replicas that are found to differ at a checkpoint."""

import numpy as np
import pytest

from tests.support import jobs


def drift(folders, workdir, by, **settings):
    faults = dict.fromkeys(range(2), f"let_replicas_drift({by})")
    return jobs.train_together(folders, workdir, faults=faults, devices=2, **settings)


@pytest.mark.slow
def test_rounding_is_evened_out_and_the_run_goes_on(folders, reference, tmp_path):
    # Over all 12 steps it would add up to more than rounding.
    jobs.expect_all(drift(folders, tmp_path, by=2e-4))
    assert (tmp_path / "logs/process-0.log").read_text().count("which is rounding") == 5
    np.testing.assert_allclose(jobs.losses(tmp_path), jobs.losses(reference), atol=5e-3, rtol=0)


def test_a_device_that_diverges_is_named_once_the_others_state_is_saved(
    folders, reference, tmp_path
):
    leader, _ = jobs.expect_all(drift(folders, tmp_path, by=0.5), code=1)
    assert "At step 3, device 0 of process 0 holds other weights than the rest" in leader.err
    assert "Traceback" not in leader.err
    assert jobs.saved_steps(tmp_path) == [3]
    saved, right = (jobs.weights(run, 3)["params/stem/kernel"] for run in (tmp_path, reference))
    np.testing.assert_allclose(saved, right, atol=0.01)


def test_two_devices_that_diverge_are_both_named_and_the_checked_checkpoint_stays(
    folders, tmp_path
):
    fault = "let_replicas_drift(0.5, start=3)"
    task = jobs.train(folders, tmp_path, fault=fault, devices=2, checkpoint__keep=1).expect(1)
    assert "device 1 of process 0 holds other weights than device 0 of process 0" in task.err
    assert f"delete {tmp_path}/checkpoints/6" in task.err
    assert jobs.saved_steps(tmp_path) == [3, 6]
