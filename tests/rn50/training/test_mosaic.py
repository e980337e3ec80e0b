"""Each piece of `configs/mosaic.py` against the values that `composer_values.py` stored."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import traverse_util

from benchmarks.steps import update_of
from rn50 import config_file
from rn50.config import tuning
from rn50.models import resnet
from rn50.models.kernels import pooling
from rn50.models.layers import ConvNorm
from rn50.training import objective
from tests.support import jobs

COMPOSER = dict(np.load(Path(__file__).with_name("composer_values.npz")))
IMAGENET = 1_281_167


def update_with(classes=10, **settings):
    config = config_file.load("mosaic", jobs.overrides(settings))
    return update_of(config, classes, IMAGENET, "float32")


def test_the_loss_and_its_gradient():
    update, targets = update_with(), np.eye(10)[COMPOSER["labels"]]
    aims = objective.targets(update.config, targets)
    loss, grad = jax.value_and_grad(lambda x: objective.losses(update.config, x, aims).mean())(
        COMPOSER["logits"]
    )
    assert loss == pytest.approx(COMPOSER["loss"], rel=1e-6)
    np.testing.assert_allclose(grad, COMPOSER["logits_grad"], atol=1e-7)


def test_the_decoupled_decay_of_weights_and_of_norms():
    def shaped(values):
        return {"kernel": jnp.float32(values[:8]).reshape(2, 4), "scale": jnp.float32(values[8:])}

    optimizer, params = update_with().optimizer, shaped(COMPOSER["weights"])
    state = optimizer(0.0).init(params)
    for grad, rate in zip(COMPOSER["grads"], COMPOSER["rates"], strict=True):
        updates, state = optimizer(rate).update(shaped(grad), state, params)
        params = optax.apply_updates(params, updates)
    for name, expected in shaped(COMPOSER["stepped"]).items():
        np.testing.assert_allclose(params[name], expected, atol=1e-5)


def assert_as_composers(layer, name):
    @jax.jit
    def run(x):
        y, pull_back = jax.vjp(layer, x)
        return y, *pull_back(y)

    for found, key in zip(run(COMPOSER[f"{name}_x"]), ("y", "grad"), strict=True):
        np.testing.assert_allclose(found, COMPOSER[f"{name}_{key}"], atol=1e-5)


@pytest.mark.parametrize("max_pool", [pooling.plain, pooling.indexed])
def test_the_blurred_max_pool(max_pool):
    assert_as_composers(functools.partial(pooling.blurred, max_pool), "pool")


@pytest.mark.parametrize("chosen", [tuning.PLAIN, tuning.GPU], ids=["plain", "gpu"])
@pytest.mark.parametrize("size", [1, 3])
def test_a_blurred_convolution(size, chosen):
    layer = ConvNorm(2, size, stride=2, relu=False, blur=True, tuning=chosen)
    variables = {
        "params": {
            "kernel": COMPOSER[f"conv{size}_kernel"],
            "scale": np.ones(2),
            "bias": np.zeros(2),
        },
        "batch_stats": {"mean": np.zeros(2), "var": np.full(2, 1 - 1e-5)},  # The identity.
    }
    assert_as_composers(functools.partial(layer.apply, variables), f"conv{size}")


def test_the_stem_takes_the_blurred_max_pool():
    def maxima(**settings):
        update = update_with(model__name="resnet18", **settings)
        forward = functools.partial(update.classifier.module.apply, train=False)
        program = jax.make_jaxpr(forward)(update.state_shapes.variables, np.zeros((1, 32, 32, 3)))
        return [e.outvars[0].aval.shape for e in program.eqns if "window_max" in e.primitive.name]

    assert (maxima(), maxima(model__blur_max_pool=False)) == ([(1, 16, 16, 64)], [(1, 8, 8, 64)])


def test_the_first_weights_are_drawn_alike():
    params = update_with(1000, model__name="resnet18").initial_state().params
    for path, leaf in traverse_util.flatten_dict({"params": jax.device_get(params)}).items():
        mean, deviation = COMPOSER[f"init_{resnet.TORCH.of_path('resnet50', path)}"]
        noise = 6 * deviation / np.sqrt(leaf.size) + 1e-4  # Of two independent samples.
        assert (leaf.mean(), leaf.std()) == pytest.approx((mean, deviation), abs=noise), path


def test_the_moving_average_after_the_warm_up():
    schedule, average = update_with().schedule, np.float32([[1] * 3, [0] * 3])
    for step, weights in enumerate(COMPOSER["history"], schedule.warmup_steps + 1):
        average = optax.incremental_update(
            weights, average, schedule.ema_step_size(jnp.int32(step))
        )
    np.testing.assert_allclose(average, COMPOSER["average"], atol=1e-6)


def test_the_schedule_has_the_published_learning_rates_and_six_sizes_at_the_published_cost():
    schedule = update_with().schedule
    epochs = np.array([4, 8, 18]) * schedule.steps_per_epoch
    assert schedule.learning_rate(epochs).tolist() == pytest.approx([1.024, 2.048, 1.024], rel=1e-3)
    stages = list(schedule.stages(0))
    assert [size for _, size in stages] == [88, 96, 120, 144, 168, 176]
    progress = np.arange(schedule.total_steps) / schedule.total_steps
    theirs = np.interp(progress, [0.4, 0.8], [88, 176]) // 4 * 4
    ours = sum(len(steps) * size**2 for steps, size in stages)
    assert ours == pytest.approx((theirs**2).sum(), rel=0.02)
