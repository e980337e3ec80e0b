import numpy as np
import optax
import pytest

from rn50.config import Config, OptimizerConfig
from rn50.errors import InputError
from rn50.training import optimizers
from rn50.training.schedule import Schedule


def test_the_default_is_nvidias_recipe_on_imagenet():
    schedule = Schedule.from_config(Config(), 1_281_167)
    assert (schedule.total_steps, schedule.warmup_steps) == (90 * 1251, 5 * 1251)
    steps = np.arange(90 * 1251)
    cosine = (1 + np.cos(np.pi * (steps - 6255) / (85 * 1251))) / 2
    expected = 1.024 * np.where(steps < 6255, (steps + 1) / 6255, cosine)
    np.testing.assert_allclose(schedule.learning_rate(steps), expected, atol=1e-6)


def test_steps_win_over_epochs_and_a_long_warm_up_is_shortened_with_a_notice():
    schedule = Schedule.from_config(Config(steps=50, stop_at_step=20), 1_281_167)
    assert (schedule.total_steps, schedule.last_step, schedule.warmup_steps) == (50, 20, 5)
    assert "shortened from 6255 steps to 5" in schedule.notice


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(InputError, match=r"more than the 100 training images\. Use batch_size=96"):
        Schedule.from_config(Config(), 100)


@pytest.mark.parametrize("nesterov", [True, False])
def test_sgd_is_pytorchs_with_no_decay_on_norms_and_biases(nesterov):
    config = OptimizerConfig(momentum=0.9, nesterov=nesterov, weight_decay=0.1)
    rng = np.random.default_rng(0)
    params = {"kernel": rng.standard_normal((3, 2)), "scale": rng.standard_normal(2)}
    expected, velocity, state = dict(params), dict.fromkeys(params, 0), None
    for step in range(4):
        optimizer = optimizers.build(config, rate=0.1 * (step + 1))
        grads = {name: rng.standard_normal(value.shape) for name, value in params.items()}
        updates, state = optimizer.update(grads, state or optimizer.init(params), params)
        params = optax.apply_updates(params, updates)
        for name, decay in (("kernel", 0.1), ("scale", 0)):
            grad = grads[name] + decay * expected[name]
            velocity[name] = 0.9 * velocity[name] + grad
            direction = grad + 0.9 * velocity[name] if nesterov else velocity[name]
            expected[name] = expected[name] - 0.1 * (step + 1) * direction
            np.testing.assert_allclose(params[name], expected[name], atol=1e-5)
