"""The sync rules in the real step, on a linear model whose gradient NumPy can follow."""

import re

import flax.linen as nn
import jax
import numpy as np
import pytest

from benchmarks.steps import update_of
from rn50.config import Config
from rn50.parallel.layout import Layout

RNG = np.random.default_rng(0)
IMAGES, LABELS = (
    RNG.integers(0, 256, (7, 8, 2, 2, 3), np.uint8),
    RNG.integers(0, 3, (7, 8), np.int32),
)
SLOTS = Layout(8, 2, local_devices=3).slots(0)  # The first device has twice the others' images.
RATE = 0.2


class Linear(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.classes, use_bias=False, name="head")(x.mean((1, 2)))


def kernel_of(params):
    return np.asarray(params["head"]["kernel"], np.float64)


def gradient(kernel, step, examples):
    x = ((IMAGES[step, examples] / 255 - 0.5) / 0.25).mean((1, 2))
    scores = np.exp(x @ kernel)
    return (
        x.T @ (scores / scores.sum(1, keepdims=True) - np.eye(3)[LABELS[step, examples]]) / len(x)
    )


def local_updates(kernels, velocities, step):
    for device, slots in enumerate(SLOTS):
        velocities[device] = 0.5 * velocities[device] + gradient(
            kernels[device], step, slots[slots >= 0]
        )
        kernels[device] -= RATE * velocities[device]


class Rig:
    def __init__(self, **sync):
        config = Config(batch_size=8, group_size=2, steps=100, label_smoothing=0.0)
        config.model.module, config.data.mean, config.data.std = Linear, (0.5,) * 3, (0.25,) * 3
        optimizer = config.optimizer
        optimizer.learning_rate, optimizer.warmup_epochs, optimizer.final_fraction = RATE * 32, 0, 1
        optimizer.momentum, optimizer.nesterov, optimizer.weight_decay = 0.5, False, 0
        for key, value in sync.items():
            setattr(config.sync, key, value)
        self.update = update_of(config, 3, 56, "float32")
        self.replicas = self.update.rule.replicas(self.update.state_shapes, jax.devices()[:3])
        self.step = self.replicas.updating(self.update)
        self.first = kernel_of((initial := self.update.initial_state()).params)
        self.state = self.replicas.put(jax.device_get(initial))

    def batch(self, step):
        labels = np.where(SLOTS >= 0, LABELS[step][SLOTS], -1)
        return self.replicas.place((IMAGES[step][SLOTS], labels))

    def advance(self, step):
        """Every replica's state, and the consensus kernel."""
        self.state, _ = self.step(self.state, self.batch(step))
        consensus = self.replicas.get(self.replicas.agreed(self.state))
        return self.replicas.each_state(self.state), kernel_of(consensus.params)


@pytest.mark.parametrize(
    ("precision", "error"), [("float32", 1e-6), ("float16", 1e-3), ("bfloat16", 1e-2)]
)
def test_bsp_is_momentum_sgd_on_the_mean_gradient(precision, error):
    rig = Rig(precision=precision)
    kernel, velocity = rig.first, 0
    for step in range(7):
        velocity = 0.5 * velocity + gradient(kernel, step, np.arange(8))
        kernel = kernel - RATE * velocity
        np.testing.assert_allclose(rig.advance(step)[1], kernel, atol=error, rtol=0)
    # The 9 gradients, and in float32 the loss and the top-1 beside them.
    sent = {"float32": "11xf32", "float16": "9xf16", "bfloat16": "9xbf16"}[precision]
    assert f"}}) : (tensor<{sent}>)" in rig.step.lower(rig.state, rig.batch(0)).as_text()


def test_easgd_follows_its_equations():
    rig = Rig(rule="easgd", every_steps=3)
    kernels, velocities, centre = np.stack([rig.first] * 3), [0] * 3, rig.first
    for step in range(7):
        local_updates(kernels, velocities, step)
        if (step + 1) % 3 == 0:
            moves = 0.9 / 3 * (kernels - centre)
            kernels, centre = kernels - moves, centre + moves.sum(axis=0)
        each, consensus = rig.advance(step)
        np.testing.assert_allclose(kernel_of(each.params), kernels, atol=1e-5)
        np.testing.assert_allclose(consensus, centre, atol=1e-5)


def test_gosgd_follows_its_equations_and_its_weights_sum_to_1():
    rig = Rig(rule="gosgd", probability=0.4)
    kernels, velocities, weights, distances = (
        np.stack([rig.first] * 3),
        [0] * 3,
        np.full(3, 1 / 3),
        set(),
    )
    for step in range(7):
        local_updates(kernels, velocities, step)
        senders, distance = rig.update.rule.draw(step + 1, 3)
        weights[np.flatnonzero(senders)] /= 2
        for sender, x, w in [(n, kernels[n].copy(), weights[n]) for n in np.flatnonzero(senders)]:
            peer = (sender + distance) % 3
            kernels[peer] = (weights[peer] * kernels[peer] + w * x) / (weights[peer] + w)
            weights[peer] += w
            distances.add(int(distance))
        each, consensus = rig.advance(step)
        np.testing.assert_allclose(kernel_of(each.params), kernels, atol=1e-5)
        np.testing.assert_allclose(each.sync["weight"], weights, atol=1e-6)
        assert each.sync["weight"].sum() == pytest.approx(1, abs=1e-6)
        np.testing.assert_allclose(consensus, np.tensordot(weights, kernels, 1), atol=1e-5)
    assert distances == {1, 2}


@pytest.mark.parametrize("rule", ["bsp", "easgd", "gosgd"])
def test_between_exchanges_nothing_travels(rule):
    rig = Rig(rule=rule)
    program = rig.step.lower(rig.state, rig.batch(0)).compile().as_text()
    collective = re.compile(r" (all-reduce|collective-permute|all-gather)[\w-]*\(")
    always = program[program.index("\nENTRY") :]  # The rest is run by its branches.
    assert collective.search(program)
    assert bool(collective.search(always)) == (rule == "bsp")


@pytest.mark.parametrize(
    ("sync", "fraction"),
    [
        ({}, 1),
        ({"precision": "float16"}, 0.5),
        ({"rule": "easgd", "every_steps": 10}, 0.1),
        ({"rule": "gosgd", "probability": 0.5}, 15 / 16 / 2),
    ],
)
def test_what_an_average_step_sends(sync, fraction):
    assert Rig(**sync).update.rule.traffic(devices=4) == fraction
