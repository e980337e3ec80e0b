"""What a config can switch on in the step."""

import functools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from benchmarks.steps import update_of
from rn50 import config_file
from rn50.config import Config, ModelConfig, tuning
from rn50.config.settings import to_dict
from rn50.errors import InputError
from rn50.models.inception import InceptionResNetV2
from rn50.models.kernels import pooling
from rn50.parallel.layout import Layout
from rn50.parallel.replicas import Replicas
from rn50.training import objective, preparation
from tests.support import data, jobs

RNG = np.random.default_rng(0)
IMAGES = (RNG.integers(0, 128, (16, 8, 8, 3)) + np.arange(16)[:, None, None, None] * 8).astype("u1")
LABELS = RNG.integers(0, 10, 16, dtype=np.int32)
EXAMPLE = str(data.ROOT / "examples/own_network.py")


def update_with(file=jobs.TINY, **settings):
    config = config_file.load(str(file), jobs.overrides(settings))
    return update_of(config, 10, 70, "float32", tuning.GPU)


def rig(update, devices):
    replicas = Replicas(update.state_shapes, jax.devices()[:devices])
    slots = Layout.of(update.config, 1, devices).slots(0)
    batch = replicas.place((IMAGES[slots], np.where(slots >= 0, LABELS[slots], -1)))
    return replicas, replicas.updating(update), batch


def states(update, devices=1, steps=1):
    (replicas, step, batch), found = rig(update, devices), [jax.device_get(update.initial_state())]
    packed = replicas.put(found[0])
    for _ in range(steps):
        packed, _ = step(packed, batch)
        found.append(replicas.get(packed))
    return found


def assert_same_update(one, other):
    for part in ("opt_state", "batch_stats"):
        found, expected = (ravel_pytree(getattr(state, part))[0] for state in (one, other))
        assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


def test_batch_norm_across_devices_is_that_of_one_large_group_also_with_padding():
    synced = states(update_with(sync__batch_norm=True), devices=3)
    assert_same_update(synced[1], states(update_with(group_size=16))[1])


@pytest.mark.slow
def test_augmentation_dropout_and_a_users_loss_give_the_same_update_on_any_device_count():
    settings = {"batch_size": 16, "group_size": 4, "augment__trivial": True}
    settings |= {
        "augment__mixup_alpha": 1,
        "augment__cutmix_alpha": 1,
        "augment__erase_probability": 0.5,
    }
    accumulated = states(update_with(EXAMPLE, device_batch_limit=8, **settings))
    assert_same_update(states(update_with(EXAMPLE, **settings), devices=3)[1], accumulated[1])


def test_a_users_loss_is_the_one_that_the_step_minimises():
    update = update_with(EXAMPLE, label_smoothing=0)
    logits = np.log([[0.25, 0.75] + [1e-9] * 8])
    assert objective.losses(update.config, logits, np.eye(10)[[0]]) == pytest.approx(
        -(0.75**2) * np.log(0.25), rel=1e-5
    )

    # The mean of class 3's logit has a gradient of 1 for that class's bias, and of 0 for the rest.
    config = config_file.load(EXAMPLE, jobs.overrides({"batch_size": 16, "group_size": 16}))
    config.loss = lambda logits, targets: logits[:, 3]
    _, stepped = states(update_of(config, 10, 70, "float32"))
    np.testing.assert_allclose(stepped.opt_state["momentum"].trace["head"]["bias"], np.eye(10)[3])


def test_a_users_module_that_fails_only_in_training_is_refused_at_once():
    class Synced(nn.Module):
        classes: int

        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(self.classes)(
                nn.BatchNorm(not train, axis_name="batch")(x).mean((1, 2))
            )

    config = Config(model=ModelConfig(module=Synced))
    with pytest.raises(InputError, match=r"model\.module fails .* unbound axis name"):
        preparation.check_shapes(update_of(config, 10, 1024, "float32"))


def test_numpys_numbers_and_a_functions_arguments_are_stored_as_plain_values():
    config = Config(loss=functools.partial(np.power, gamma=np.float32(2)))
    config.data.mean = tuple(np.float32([0.5] * 3))
    stored = json.loads(json.dumps(to_dict(config)))
    assert (stored["loss"], stored["data.mean"]) == ("power(gamma=2.0)", [0.5] * 3)


def test_what_is_off_leaves_no_trace_in_the_program():
    update = update_with()
    replicas, step, batch = rig(update, devices=2)
    packed = replicas.put(jax.device_get(update.initial_state()))
    program = step.lower(packed, batch).as_text()
    assert not [
        op for op in ("threefry", "case", "while", "gather", "partition_id") if op in program
    ]
    stats = sum(leaf.size for leaf in jax.tree.leaves(update.state_shapes.batch_stats))
    assert packed["float32"].size == 2 * update.parameter_count + stats + 1


def test_the_moving_average_follows_its_equation_and_frozen_layers_stay_as_they_are():
    settings = {"ema__decay": 0.75, "ema__every_steps": 2, "optimizer__warmup_epochs": 0.25}
    first, *later = states(update_with(model__freeze="stem,stage1", **settings), steps=4)
    for step, state in enumerate(later, 1):
        weights = ravel_pytree(state.variables)[0]
        if step == 1:  # The warm-up.
            average = weights
        elif step % 2 == 0:
            average = 0.75 * average + 0.25 * weights
        np.testing.assert_allclose(ravel_pytree(state.ema)[0], average, atol=1e-6)
    for kind, layers in first.variables.items():
        same = jax.tree.map(np.array_equal, layers, state.variables[kind])
        assert [name for name in same if any(jax.tree.leaves(same[name]))] == [
            "stage1_block1",
            "stem",
        ]


def test_a_frozen_norm_keeps_to_its_running_statistics():
    update = update_with(model__freeze="backbone")
    variables, images = update.initial_state().variables, update.classifier.normalize(IMAGES)
    in_training, _ = jax.jit(
        lambda: update.classifier.module.apply(variables, images, True, mutable=True)
    )()
    np.testing.assert_allclose(
        in_training, jax.jit(lambda: update.classifier.module.apply(variables, images, False))()
    )


def test_blurpool_is_the_binomial_filter_and_adds_no_weights():
    x = RNG.normal(size=(2, 5, 6, 3))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
    )
    expected = (windows * np.outer([1, 2, 1], [1, 2, 1]) / 16).sum((-2, -1))
    np.testing.assert_allclose(pooling.blur(jnp.asarray(x)), expected, atol=1e-6)
    updates = update_with(), update_with(model__blur_pool=True)
    variables = updates[0].initial_state().variables
    plain, blurred = (jax.jit(r.classifier.logits)(variables, IMAGES) for r in updates)
    assert np.abs(plain - blurred).max() > 1e-3


def test_flip_averaging_is_the_mean_of_both_views():
    updates = update_with(), update_with(data__eval_flip=True)
    variables = updates[0].initial_state().variables
    plain, both = (jax.jit(functools.partial(r.classifier.logits, variables)) for r in updates)
    np.testing.assert_allclose(
        both(IMAGES), (plain(IMAGES) + plain(IMAGES[:, :, ::-1])) / 2, atol=1e-6
    )


def test_inception_resnet_v2_has_pytorchs_parameters():
    config = config_file.load("inception_resnet_v2", jobs.overrides({"data__train_size": 75}))
    assert update_of(config, 1000, 1024, "float32").parameter_count == 55_843_464


@pytest.mark.slow
def test_inception_resnet_v2_runs_at_its_least_size_and_is_left_no_pixels_below_it():
    model, size = InceptionResNetV2(classes=4), 75
    images = RNG.normal(size=(2, size, size, 3)).astype("f4")
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), images, train=False))
    variables = jax.tree.map(lambda leaf: RNG.uniform(-0.1, 0.1, leaf.shape).astype("f4"), shapes)
    forward = functools.partial(
        model.apply, train=True, mutable=True, rngs={"dropout": jax.random.key(0)}
    )
    logits, _ = jax.jit(forward)(variables, images)
    assert np.isfinite(logits).all()
    assert np.abs(logits[0] - logits[1]).max() > 1e-3

    program = jax.make_jaxpr(forward)(variables, images[:, 1:, 1:])
    assert any(0 in made.aval.shape for equation in program.eqns for made in equation.outvars)


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        (
            "inception_resnet_v2",
            {"batch_size": 32, "data__eval_size": 74},
            "eval_size=74 is too small",
        ),
        (EXAMPLE, {"data__train_size": 4}, "train_size=4 .*too small"),
        (EXAMPLE, {"model__blur_pool": True}, "model.module cannot go with model.blur_pool"),
        (EXAMPLE, {"criterion": "binary_cross_entropy"}, "loss cannot go with criterion"),
        (jobs.TINY, {"model__tuning": "fast"}, "must be auto, plain, or some of fused_norm"),
        (EXAMPLE, {"loss": "hinge"}, "set in a config file"),
        (jobs.TINY, {"sync__rule": "easgd", "ema__decay": 0.9}, "easgd cannot go with ema.decay"),
        (
            jobs.TINY,
            {"sync__rule": "gosgd", "sync__precision": "float16"},
            "gosgd cannot go with sync.pre",
        ),
        (
            jobs.TINY,
            {"sync__batch_norm": True, "device_batch_limit": 8},
            "cannot go with device_batch_limit",
        ),
        (jobs.TINY, {"augment__mixup_alpha": 1, "group_size": 1}, "cannot go with group_size=1"),
        (jobs.TINY, {"epoch_images": 8}, "epoch_images=8 cannot go with batch_size=16"),
        (jobs.TINY, {"model__freeze": "stage4"}, "no such layer.*stem"),
        (jobs.TINY, {"data__early_sizes": "(8,0)"}, "each above 0"),
    ],
)
def test_what_cannot_work_is_refused_by_name(file, settings, message):
    def set_up():
        update = update_with(file, **settings)
        return update.state_shapes, Layout.of(update.config, 1, 1)

    with pytest.raises(InputError, match=message):
        set_up()
