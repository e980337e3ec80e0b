import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from benchmarks.steps import update_of
from rn50.config import tuning
from rn50.parallel.layout import Layout
from rn50.parallel.replicas import Replicas
from rn50.parallel.state import LossScale
from rn50.run_folder.metrics import EvalRecord
from rn50.training import loss_scaling
from rn50.training.evaluation import add_up, eval_step, label_ranks, scores_of
from tests.support import tiny_config

RNG = np.random.default_rng(0)
# Each group has its own brightness, so that statistics over the whole batch would differ.
IMAGES = (RNG.integers(0, 128, (16, 16, 16, 3)) + np.arange(16)[:, None, None, None] * 8).astype(
    "u1"
)
LABELS = RNG.integers(0, 10, 16, dtype=np.int32)


class Rig:
    """Three devices for four groups, so a third of the step is padding."""

    def __init__(self, precision):
        self.update = update_of(tiny_config.get_config(), 10, 70, precision, tuning.GPU)
        self.initial = jax.device_get(self.update.initial_state())
        self.replicas = Replicas(self.update.state_shapes, jax.devices()[:3])
        self.step = self.replicas.updating(self.update)

    def batch(self, count=16):
        slots = Layout(16, 4, local_devices=3).slots(0)
        labels = np.where((slots >= 0) & (slots < count), LABELS[slots], -1)
        return self.replicas.place((IMAGES[slots], labels))

    def after_one_step(self):
        state, metrics = self.step(self.replicas.put(self.initial), self.batch())
        return self.replicas.get(state), metrics


@pytest.fixture(scope="module")
def rig():
    return Rig("float32")


def numpy_input():
    return (IMAGES / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_running_statistics_match_numpy_with_several_groups_and_padding(rig):
    def convolve(x, kernel):
        padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        return np.einsum("nhwcij,ijcf->nhwf", windows, kernel)

    found, x = rig.after_one_step()[0].batch_stats, numpy_input()
    layers = [
        (rig.initial.params["stem"], found["stem"]),
        (rig.initial.params["stage1_block1"]["conv1"], found["stage1_block1"]["conv1"]),
    ]
    for params, stats in layers:
        groups = convolve(x, params["kernel"]).reshape(4, -1, 16)
        np.testing.assert_allclose(stats["mean"], 0.1 * groups.mean(1).mean(0), atol=1e-6)
        np.testing.assert_allclose(stats["var"], 0.9 + 0.1 * groups.var(1, ddof=1).mean(0), 2e-6)
        unit = (groups - groups.mean(1, keepdims=True)) / np.sqrt(
            groups.var(1, keepdims=True) + 1e-5
        )
        x = np.maximum(unit, 0).reshape(16, 16, 16, 16)


def test_the_loss_and_the_gradient_are_those_of_the_groups_taken_one_by_one(rig):
    model, initial = rig.update.classifier.module.clone(tuning=tuning.PLAIN), rig.initial

    @jax.jit
    @jax.value_and_grad
    def of_group(params, images, labels):
        variables = {"params": params, "batch_stats": initial.batch_stats}
        logits, _ = model.apply(variables, images, train=True, mutable="batch_stats")
        targets = 0.9 * jax.nn.one_hot(labels, 10) + 0.1 / 10
        return -jnp.sum(targets * jax.nn.log_softmax(logits)) / 16

    groups = zip(np.split(numpy_input(), 4), np.split(LABELS, 4), strict=True)
    loss, grads = jax.tree.map(
        lambda *parts: sum(parts), *(of_group(initial.params, *g) for g in groups)
    )
    state, metrics = rig.after_one_step()
    assert float(metrics.loss) == pytest.approx(float(loss), rel=1e-5)
    for velocity, grad, param in zip(
        *map(jax.tree.leaves, (state.opt_state["momentum"], grads, initial.params)), strict=True
    ):
        np.testing.assert_allclose(velocity, grad + (param.ndim > 1) * param / 32768, atol=1e-5)


def test_the_state_is_donated_and_the_step_compiles_once_and_waits_for_nothing(rig, caplog):
    first, batch = rig.replicas.put(rig.initial), rig.batch()
    state, _ = rig.step(first, batch)
    assert all(buffer.is_deleted() for buffer in first.values())
    with jax.log_compiles(), caplog.at_level(logging.WARNING), jax.transfer_guard("disallow"):
        for _ in range(2):
            state, _ = rig.step(state, batch)
    assert "Compiling" not in caplog.text
    assert rig.replicas.get(state).step == 3
    assert len(set(rig.replicas.checksums(state))) == 1


def test_bfloat16_computes_over_float32_weights(rig):
    (state, metrics), (_, exact) = Rig("bfloat16").after_one_step(), rig.after_one_step()
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32", "int32"}
    assert 0 < abs(metrics.loss - exact.loss) < 0.02


def test_float16_matches_float32_and_an_overflow_on_one_device_changes_only_the_scale(rig):
    half = Rig("float16")
    (state, metrics), (exact, _) = half.after_one_step(), rig.after_one_step()
    found, expected = (ravel_pytree(s.opt_state["momentum"])[0] for s in (state, exact))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    assert (*state.loss_scale, metrics.diverged) == (2**15, 1, False)

    images, labels = map(np.asarray, half.batch()[:2])
    images = images.astype(np.float32)
    images[1] *= 1e6
    spoiled = half.replicas.place((images, labels))
    for factor, lowered, diverged in ((2**15, 2**14, False), (1, 1, True)):
        before = state._replace(loss_scale=LossScale(np.float32(factor), np.int32(7)))
        packed, metrics = half.step(half.replicas.put(before), spoiled)
        skipped = before._replace(step=2, loss_scale=LossScale(lowered, 0))
        jax.tree.map(np.testing.assert_array_equal, half.replicas.get(packed), skipped)
        assert (len(set(half.replicas.checksums(packed))), metrics.diverged) == (1, diverged)


def test_the_loss_scale_doubles_after_2000_steady_steps_but_is_bounded():
    def after(factor, steps):
        return tuple(loss_scaling.adjusted(LossScale(np.float32(factor), np.int32(steps)), False))

    assert [after(8, 1998), after(8, 1999), after(2**24, 1999)] == [(8, 1999), (16, 0), (2**24, 0)]


def test_evaluation_matches_numpy_and_counts_no_padding(rig):
    step = rig.replicas.reading(functools.partial(eval_step, rig.update.classifier, {}))
    sums_of = functools.partial(step, rig.replicas.put(rig.initial))
    record = EvalRecord.of(
        7, scores_of(add_up(sums_of, [rig.batch(), rig.batch(), rig.batch(count=5)]))
    )

    variables = {"params": rig.initial.params, "batch_stats": rig.initial.batch_stats}
    logits = jax.jit(functools.partial(rig.update.classifier.module.apply, train=False))(
        variables, numpy_input()
    )
    seen = np.r_[0:16, 0:16, 0:5]
    scores, labels = log_softmax(logits)[seen], LABELS[seen]
    hits = np.argsort(-scores)[:, :5] == labels[:, None]
    expected = -scores[np.arange(37), labels].mean(), hits[:, 0].mean(), hits.any(1).mean()
    assert record[:5] == pytest.approx((7, *expected, 37), rel=1e-5)


def test_equal_or_nan_logits_are_no_free_hit():
    logits = jnp.array([[0.0, 0, 0], [0, 0, 0], [jnp.nan] * 3])
    ranks = label_ranks(logits, jnp.array([0, 2, 0]))
    assert ranks[:2].tolist() == [0, 2]
    assert ranks[2] >= 5
