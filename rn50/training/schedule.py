"""A run's durations, converted from epochs to steps once, and its learning rate."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rn50.config import Config
from rn50.errors import InputError

_REFERENCE_BATCH_SIZE = 256


@dataclasses.dataclass(frozen=True)
class Schedule:
    steps_per_epoch: int
    total_steps: int
    last_step: int  # Where this start stops: `total_steps`, or `stop_at_step` before it.
    warmup_steps: int
    eval_every: int  # 0 is only at the end.
    save_every: int  # 0 is only with each evaluation, and at `last_step`.
    log_every: int
    peak_rate: float
    notice: str | None

    @classmethod
    def from_config(cls, config: Config, train_count: int) -> Self:
        steps_per_epoch = train_count // config.batch_size
        if steps_per_epoch == 0:
            group = min(config.group_size, train_count)
            raise InputError(
                f"batch_size={config.batch_size} is more than the {train_count} training images. "
                f"Use batch_size={train_count - train_count % group} or less"
                + (f", with group_size={group}." if group < config.group_size else ".")
            )

        def to_steps(epochs: float) -> int:
            return max(1, round(epochs * steps_per_epoch)) if epochs else 0

        total = config.steps or to_steps(config.epochs)
        warmup, notice = to_steps(config.optimizer.warmup_epochs), None
        if warmup > total:
            shortened = max(1, total // 10)
            notice = f"The warm-up is shortened from {warmup} steps to {shortened}, to fit the run."
            warmup = shortened
        return cls(
            steps_per_epoch=steps_per_epoch,
            total_steps=total,
            last_step=min(total, config.stop_at_step or total),
            warmup_steps=warmup,
            eval_every=to_steps(config.eval_every_epochs),
            save_every=config.checkpoint.every_steps,
            log_every=config.log_every,
            peak_rate=config.optimizer.learning_rate * config.batch_size / _REFERENCE_BATCH_SIZE,
            notice=notice,
        )

    def learning_rate(self, finished_steps: ArrayLike) -> jax.Array:
        """The rate of the next update. Neither the first nor the last update has a rate of 0."""
        step = jnp.asarray(finished_steps, jnp.float32)
        rising = (step + 1) / max(self.warmup_steps, 1)
        progress = (step - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1)
        falling = jnp.square(jnp.cos(jnp.pi / 2 * progress))
        return self.peak_rate * jnp.where(step < self.warmup_steps, rising, falling)

    def evaluates_at(self, step: int) -> bool:
        return step == self.total_steps or _falls_on(step, self.eval_every)

    def saves_at(self, step: int) -> bool:
        return step == self.last_step or self.evaluates_at(step) or _falls_on(step, self.save_every)

    def logs_at(self, step: int) -> bool:
        return step == self.total_steps or _falls_on(step, self.log_every)


def _falls_on(step: int, period: int) -> bool:
    return step > 0 and period > 0 and step % period == 0
