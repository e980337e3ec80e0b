"""The pieces of timm's recipes, against what timm itself computes in `timm_values.py`."""

import functools
import os
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import rn50
from benchmarks.steps import update_of
from rn50.config import OptimizerConfig
from rn50.models.layers import ConvNorm
from rn50.models.resnet import Block
from rn50.training import augmentation, objective, optimizers, rand_augment
from tests.support import jobs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(made_once):
    if not (python := os.environ.get("TORCH_PYTHON")):
        pytest.skip("needs TORCH_PYTHON, a Python that has torchvision, timm and safetensors")

    def make(path):
        path.mkdir(exist_ok=True)
        jobs.Task([python, Path(__file__).with_name("timm_values.py"), path]).expect()

    return made_once("timm's values", make)


@pytest.fixture(scope="module")
def theirs(folder):
    return np.load(folder / "values.npz")


def recipe_of(name, **settings):
    return update_of(rn50.load_config(name, **settings), 5, 1_281_167, "float32")


def test_each_of_randaugments_operations(theirs):
    apply = jax.jit(functools.partial(rand_augment.apply, mean=rn50.load_config("a3").data.mean))
    expected = iter(theirs["rand"])
    for number, name in enumerate(rand_augment.OPERATIONS):
        for magnitude in theirs["magnitudes"]:
            found = np.asarray(apply(theirs["image"], number, magnitude), int)
            # Pillow rounds grey where torchvision cuts it, and cuts a warped pixel.
            assert np.abs(found - next(expected)).max() <= 1, (name, magnitude)
    assert next(expected, None) is None
    np.testing.assert_array_equal(
        apply(theirs["image"], rand_augment.SKIPPED, 9.0), theirs["image"]
    )


def test_randaugments_draws(theirs):
    config, (count, chance, deviation) = rn50.load_config("a3").augment, theirs["policy"]
    keys = jax.random.split(jax.random.key(0), 30_000)
    numbers, magnitudes = map(
        np.array, jax.vmap(functools.partial(rand_augment.choose, config))(keys)
    )
    assert config.rand_operations == count
    np.testing.assert_allclose(
        np.bincount(numbers) / 30_000, [chance / 15] * 15 + [1 - chance], rtol=0.1
    )
    found = abs(magnitudes).mean(), abs(magnitudes).std(), np.mean(magnitudes > 0)
    assert found == pytest.approx((6, deviation, 0.5), abs=0.01)


def test_each_of_colour_jitters_operations_and_their_order(theirs):
    apply = functools.partial(jax.jit(augmentation.jittered), changes=np.array([-0.3, 0.2, 0.4]))
    image = in_turn = theirs["image"]
    for number in (2, 0, 1):
        found = apply(image, np.array([number]))
        np.testing.assert_allclose(np.int32(found), theirs["jittered"][number], atol=1)
        in_turn = apply(in_turn, np.array([number]))
    np.testing.assert_array_equal(apply(image, np.array([2, 0, 1])), in_turn)


def test_binary_cross_entropy_with_a_threshold(theirs):
    config = rn50.load_config("a3")
    losses = objective.losses(config, theirs["logits"], objective.targets(config, theirs["mixed"]))
    assert losses.mean() == pytest.approx(theirs["loss"], rel=1e-5)


def test_lamb(theirs):
    def tree(columns):
        return {"kernel": columns[:, :4], "bias": columns[:, 4]}

    update, params = recipe_of("a3"), tree(theirs["first"])
    optimizer = optimizers.build(update.config.optimizer, update.schedule.peak_learning_rate)
    state = optimizer.init(params)
    for grad in theirs["grads"]:
        updates, state = optimizer.update(tree(grad), state, params)
        params = optax.apply_updates(params, updates)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-6), params, tree(theirs["last"])
    )


def test_each_blocks_stochastic_depth_and_layer_decay(theirs):
    update, skips = recipe_of("a2", model__name="resnet50d", data__train_size=32), []

    def noting(call, args, kwargs, context):
        if isinstance(context.module, Block):
            skips.append(context.module.skip_probability)
        return call(*args, **kwargs)

    variables, images = update.state_shapes.variables, np.zeros((1, 32, 32, 3), np.float32)
    train = functools.partial(update.classifier.module.apply, train=True, mutable=True)
    with nn.intercept_methods(noting):
        jax.eval_shape(
            lambda *given: train(*given, rngs={"dropout": jax.random.key(0)}), variables, images
        )
    np.testing.assert_allclose(skips, theirs["skips"])

    layers = list(dict.fromkeys(path[0] for path in update.forward_order))
    config = OptimizerConfig(transform=optax.scale, layer_decay=0.75)
    optimizer, ones = (
        optimizers.build(config, 1.0, layers=lambda: layers),
        dict.fromkeys(layers, np.float32(1)),
    )
    scales, _ = optimizer.update(ones, optimizer.init(ones), ones)
    np.testing.assert_allclose([scales[name] for name in layers], theirs["scales"], rtol=1e-6)


def test_a_skipped_image_takes_the_shortcut_and_the_others_make_up_for_it():
    x = np.ones((2000, 1, 1, 2), np.float32)
    plain, skipping = (Block(2, 1, False, 1.0, ConvNorm, skip_probability=p) for p in (0, 0.25))
    variables = jax.tree.map(np.ones_like, plain.init(jax.random.key(0), x))
    branch = plain.apply(variables, x)[0, 0, 0, 0] - 1
    found = np.ravel(skipping.apply(variables, x, rngs={"dropout": jax.random.key(0)})[..., 0])
    assert np.mean(found == 1) == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(found[found != 1], 1 + branch / 0.75, rtol=1e-6)


def test_resnet50d_loads_gives_timms_logits_and_exports_unchanged(folder, theirs, tmp_path):
    weights = rn50.load_weights(folder / "resnet50d.safetensors")
    found = jax.jit(weights.model.apply, static_argnums=2)(
        weights.variables, theirs["images"], False
    )
    np.testing.assert_allclose(found, theirs["resnet50d"], atol=1e-4 * abs(found).max())
    files = rn50.export(weights, tmp_path / "again.safetensors"), folder / "resnet50d.safetensors"
    np.testing.assert_equal(*map(safetensors.numpy.load_file, files))
