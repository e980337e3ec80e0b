"""The `airbench94` config, against the same recipe in PyTorch and against its description."""

import itertools
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import traverse_util

from benchmarks.steps import update_of
from configs import airbench94
from rn50 import seams
from rn50.config import tuning
from rn50.parallel.replicas import Replicas
from rn50.training import preparation
from tests.support import data, jobs

BATCH = 24


def smooth_noise(count):
    rough = np.random.default_rng(0).uniform(0, 255, (count, 11, 11, 3))
    return np.asarray(jax.image.resize(rough, (count, 32, 32, 3), "linear")).astype(np.uint8)


@pytest.mark.slow
def test_three_steps_are_pytorchs(tmp_path):
    config = airbench94.get_config()
    config.batch_size = config.group_size = BATCH
    config.augment.translate, config.augment.custom = 0, None
    update = update_of(config, 10, 25 * BATCH, "float32", tuning.CPU)
    images, labels = smooth_noise(3 * BATCH), np.arange(3 * BATCH, dtype=np.int32) % 10
    first = preparation.first_state(update, None, lambda count: (images, labels))
    images, labels = images.reshape(3, BATCH, 32, 32, 3), labels.reshape(3, BATCH)

    replicas = Replicas(update.state_shapes, jax.devices()[:1])
    step, state = replicas.updating(update), replicas.put(first)
    losses, history = [], [jax.device_get(first.variables)]
    on_host = zip(images[:, None, None, None], labels[:, None, None, None], strict=True)
    for batch in map(replicas.place, on_host):
        state, metrics = step(state, batch)
        losses.append(float(metrics.loss))
        history.append(jax.tree.map(np.array, replicas.get(state).variables))
    found = traverse_util.flatten_dict(jax.tree.map(lambda *a: np.stack(a), *history), sep="/")

    np.savez(
        tmp_path / "in.npz", images=update.classifier.normalize(images), labels=labels, **found
    )
    script = Path(__file__).with_name("airbench_in_pytorch.py")
    command = [os.environ["TORCH_PYTHON"], script, tmp_path / "in.npz", tmp_path / "out.npz"]
    jobs.Task(command, env={"PYTHONPATH": data.ROOT}).expect()
    expected = dict(np.load(tmp_path / "out.npz"))
    np.testing.assert_allclose(losses, expected.pop("losses"), rtol=1e-5)
    assert len(expected) == 21
    for name, n in itertools.product(expected, range(3)):
        change = np.linalg.norm(expected[name][n] - found[name][n])
        assert np.linalg.norm(expected[name][n] - found[name][n + 1]) <= 0.05 * change, (name, n)


def test_the_stem_whitens_the_patches():
    images = smooth_noise(50) / 64 - 2 + np.random.default_rng(1).normal(0, 0.5, (50, 32, 32, 3))
    sample = seams.Batch(images, None, None)
    filters = airbench94.whiten({"params": {"stem": {}}}, lambda count: sample)
    outputs = (airbench94.patches(images) @ filters["params"]["stem"]["filters"]).reshape(-1, 24)
    expected = np.kron([[1, -1], [-1, 1]], np.eye(12))
    np.testing.assert_allclose(outputs.T @ outputs / len(outputs), expected, atol=0.01)
