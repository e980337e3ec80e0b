"""timm's ResNet-50 weights in the real model and step, against numbers from PyTorch in float64."""

import functools

import jax
import numpy as np
import pytest

import rn50
from benchmarks.steps import update_of
from rn50.config import Config, tuning
from rn50.parallel.replicas import Replicas
from rn50.parallel.state import TrainState
from rn50.training import loss_scaling
from tests.support import data

pytestmark = pytest.mark.slow

IMAGES = np.random.default_rng(0).standard_normal((8, 96, 96, 3)).astype(np.float32)
FORMS = pytest.mark.parametrize("form", [tuning.GPU, tuning.CPU], ids=["gpu", "cpu"])


@pytest.fixture(scope="module")
def variables():
    return rn50.load_weights("hf:timm/resnet50.a1_in1k").variables


def update_for(form):
    config = Config(batch_size=8, group_size=8)
    config.data.mean, config.data.std = (0, 0, 0), (1 / 255,) * 3  # Images are fed as they are.
    config.optimizer.momentum, config.optimizer.weight_decay = 0.9, 1e-4
    config.optimizer.absolute_learning_rate = 2e-6
    config.optimizer.warmup_epochs, config.optimizer.final_fraction = 0, 1.0  # It is constant.
    return update_of(config, 1000, 8, "float32", form)


@FORMS
def test_logits(variables, form):
    expected = np.load(data.needs_shared("resnet50_a1_logits.npy"))
    logits = jax.jit(functools.partial(update_for(form).classifier.module.apply, train=False))(
        variables, IMAGES
    )
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


@FORMS
def test_four_losses(variables, form):
    update = update_for(form)
    params = variables["params"]
    replicas = Replicas(update.state_shapes, jax.devices()[:1])
    state = replicas.put(
        TrainState(
            np.int32(0),
            params,
            variables["batch_stats"],
            update.optimizer(0.0).init(params),
            loss_scaling.initial(),
        )
    )
    step = replicas.updating(update)
    batch = IMAGES[None, None, None], np.arange(0, 800, 100, dtype=np.int32)[None, None, None]

    losses = []
    for on_devices in map(replicas.place, [batch] * 4):
        state, metrics = step(state, on_devices)
        losses.append(float(metrics.loss))
    np.testing.assert_allclose(losses, [9.00752, 8.90167, 8.77487, 8.62790], atol=2e-3, rtol=0)
