"""Each rule against its equations, in NumPy and float64."""

import jax
import numpy as np
import optax
import pytest
from numpy.linalg import norm

from benchmarks.steps import update_of
from rn50.config import Config, OptimizerConfig
from rn50.parallel.reduction import AXIS
from rn50.training import optimizers

MOMENTUM, BETA2, EPSILON = 0.9, 0.8, 0.01


def sgd(kept, w, g, rate, decay, **_):
    kept["v"] = MOMENTUM * kept["v"] + g + decay * w
    return w - rate * kept["v"]


def nesterov(kept, w, g, rate, decay, **_):
    kept["v"] = MOMENTUM * kept["v"] + g + decay * w
    return w - rate * (g + decay * w + MOMENTUM * kept["v"])


def lars(kept, w, g, rate, decay, **_):
    adapts = w.ndim > 1 and norm(w) and norm(g)
    trust = 0.001 * norm(w) / (norm(g) + decay * norm(w)) if adapts else 1
    kept["v"] = MOMENTUM * kept["v"] - rate * trust * (g + decay * w)
    return w + kept["v"]


def _adam(kept, g, step):
    kept["v"] = MOMENTUM * kept["v"] + (1 - MOMENTUM) * g
    kept["s"] = BETA2 * kept["s"] + (1 - BETA2) * g**2
    return kept["v"] / (1 - MOMENTUM**step) / (np.sqrt(kept["s"] / (1 - BETA2**step)) + EPSILON)


def adamw(kept, w, g, rate, decay, step):
    return w - rate * (_adam(kept, g, step) + decay * w)


def lamb(kept, w, g, rate, decay, step):
    direction = _adam(kept, g, step) + decay * w
    return w - rate * direction * (norm(w) / norm(direction) if w.ndim > 1 and norm(w) else 1)


def rmsprop(kept, w, g, rate, decay, **_):
    kept["s"] = BETA2 * kept["s"] + (1 - BETA2) * (g + decay * w) ** 2
    kept["v"] = MOMENTUM * kept["v"] + (g + decay * w) / (np.sqrt(kept["s"]) + EPSILON)
    return w - rate * kept["v"]


@pytest.mark.parametrize(
    ("equations", "settings"),
    [
        (nesterov, {"name": "sgd"}),
        (sgd, {"nesterov": False}),
        (sgd, {"nesterov": False, "decay_norms": True}),
        (sgd, {"nesterov": False, "clip_norm": 3.5}),
        (lars, {}),
        (lamb, {}),
        (adamw, {}),
        (adamw, {"head_rate_factor": 3}),
        (rmsprop, {}),
    ],
)
def test_five_steps_follow_the_equations(equations, settings):
    settings = {"name": equations.__name__, "beta2": BETA2, "epsilon": EPSILON} | settings
    config = OptimizerConfig(momentum=MOMENTUM, weight_decay=0.1, **settings)
    rng = np.random.default_rng(0)
    params = {
        "kernel": rng.normal(size=(3, 2)),
        "head": np.zeros((2, 2)),
        "scale": rng.normal(size=2),
    }
    expected, params, state = params, jax.device_put(params), None
    kept = {name: {"v": 0, "s": 0} for name in params}
    for step in range(1, 6):
        optimizer = optimizers.build(config, learning_rate=0.1 * step)
        grads = {name: rng.normal(size=value.shape) for name, value in params.items()}
        updates, state = optimizer.update(
            jax.device_put(grads), state or optimizer.init(params), params
        )
        params = optax.apply_updates(params, updates)
        clip = min(1, (config.clip_norm or np.inf) / norm([norm(g) for g in grads.values()]))
        for name, w in expected.items():
            rate = 0.1 * step * (config.head_rate_factor if name == "head" else 1)
            decay = 0.1 * (w.ndim > 1 or config.decay_norms)
            expected[name] = equations(kept[name], w, clip * grads[name], rate, decay, step=step)
            np.testing.assert_allclose(params[name], expected[name], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("settings", [{"name": "lars"}, {"name": "lamb"}, {"clip_norm": 0.1}])
def test_devices_whose_norms_differ_still_make_the_same_update(settings):
    """Unequal gradients in the second column stand in for sums that were added in another order."""
    config = Config(optimizer=OptimizerConfig(**settings))
    optimizer = update_of(config, 10, 10_000, "float32").optimizer(1.0)
    params = {"kernel": np.ones((2, 2), np.float32)}
    grads = {"kernel": np.array([[[1, 2]] * 2, [[1, -3]] * 2], np.float32)}
    update = jax.pmap(lambda own: optimizer.update(own, optimizer.init(params), params)[0], AXIS)
    first, second = np.asarray(update(grads)["kernel"])
    assert first[0, 0] == second[0, 0] != 0
