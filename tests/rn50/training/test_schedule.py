import numpy as np
import pytest

import rn50
from rn50.config import Config, OptimizerConfig
from rn50.errors import InputError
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


@pytest.mark.parametrize(("absolute", "peak"), [(None, 2e-6), (1e-5, 1e-5)])
def test_a_vits_factor_leaves_an_absolute_learning_rate_alone(absolute, peak):
    config = rn50.load_config("finetune", model__name="vit_small_patch14_dinov2")
    config.optimizer.absolute_learning_rate = absolute
    assert Schedule.from_config(config, 100).peak_learning_rate == pytest.approx(peak)


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(InputError, match=r"more than the 100 training images\. Use batch_size=96"):
        Schedule.from_config(Config(), 100)


STEPS = np.arange(100)  # 10 epochs of 10, with a warm-up of 2.
PROGRESS = np.maximum(STEPS - 20, 0) / 80
DECAYS = {
    "cosine": 0.05 + 0.95 * (1 + np.cos(np.pi * PROGRESS)) / 2,
    "linear": 0.05 + 0.95 * (1 - PROGRESS),
    "polynomial": 0.05 + 0.95 * (1 - PROGRESS) ** 3,
    "step": np.select([STEPS < 30, STEPS < 65], [1, 0.5], 0.25),
    "exponential": np.maximum(0.5 ** ((STEPS - 20) / 15), 0.05),
}


@pytest.mark.parametrize("name", DECAYS)
def test_each_schedule_follows_its_equation_over_epochs_of_a_chosen_size(name):
    optimizer = OptimizerConfig(learning_rate=0.1, schedule=name, power=3, final_fraction=0.05)
    optimizer.warmup_epochs, optimizer.warmup_start_fraction = 2, 0.1
    optimizer.decay_epochs, optimizer.decay_every_epochs, optimizer.decay_factor = (
        (3, 6.5),
        1.5,
        0.5,
    )
    schedule = Schedule.from_config(
        Config(epochs=10, epoch_images=10_300, optimizer=optimizer), 10**6
    )
    expected = 0.4 * np.where(STEPS < 20, 0.1 + 0.9 * STEPS / 20, DECAYS[name])
    assert schedule.total_steps == 100
    np.testing.assert_allclose(schedule.learning_rate(STEPS), expected, atol=1e-6)


def test_early_sizes_share_their_part_of_the_run_wherever_it_resumes():
    config = Config(steps=100, stop_at_step=90)
    config.data.early_sizes = (128, 160)
    stages = Schedule.from_config(config, 10**6).stages
    assert list(stages(0)) == [(range(40), 128), (range(40, 80), 160), (range(80, 90), 224)]
    assert list(stages(79)) == [(range(79, 80), 160), (range(80, 90), 224)]
