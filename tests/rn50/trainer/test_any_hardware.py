"""The first promise: any number of devices and processes makes the same run."""

import numpy as np
import pytest

from tests.support import jobs

LAYOUTS = {
    "3 devices": {"devices": 3},
    "4 devices": {"devices": 4},
    "2 processes of 2": {"devices": 2, "count": 2},
    "1 device that accumulates": {"device_batch_limit": 4},
}


def run(folders, workdir, count=1, **settings):
    seen = workdir.with_name("seen")
    seen.mkdir()
    faults = dict.fromkeys(range(count), f"record_batches('{seen}')")
    settings |= {"steps": 10, "eval_every_epochs": 0, "checkpoint__every_steps": 1}
    tasks = jobs.train_together(folders, workdir, count, faults, checkpoint__keep=10, **settings)
    jobs.expect_all(tasks)
    parts = [sorted(seen.glob(f"{step}-*.npy")) for step in range(1, 11)]
    return [np.concatenate([np.load(path) for path in paths]) for paths in parts]


@pytest.fixture(scope="module")
def one_device(folders, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("one_device") / "run"
    return workdir, run(folders, workdir)


def after_one_step(workdir, part):
    arrays = jobs.weights(workdir, 1)
    return np.concatenate([np.ravel(arrays[name]) for name in sorted(arrays) if part in name])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_same_images_gradients_statistics_losses_and_count(layout, one_device, folders, tmp_path):
    (reference, expected_images), workdir = one_device, tmp_path / "run"
    for found, expected in zip(
        run(folders, workdir, **LAYOUTS[layout]), expected_images, strict=True
    ):
        assert found.shape == (16, 16, 16, 3)
        assert found.tobytes() == expected.tobytes()
    for part in ("momentum", "batch_stats"):  # The first velocity is the gradient.
        found, expected = after_one_step(workdir, part), after_one_step(reference, part)
        assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)
    np.testing.assert_allclose(jobs.losses(workdir), jobs.losses(reference), atol=1e-3, rtol=0)
    assert jobs.rows(reference, "train")[0]["learning_rate"] == pytest.approx(0.005)
    assert [row["count"] for path in (reference, workdir) for row in jobs.rows(path, "eval")] == [
        37
    ] * 2
