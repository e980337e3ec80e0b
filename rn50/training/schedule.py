"""A run's durations, converted from epochs to steps once, and all that changes with the step."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rn50.config import Config
from rn50.errors import InputError

REFERENCE_BATCH_SIZE = 256


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Each step's learning rate and image size, and when a run logs, saves and evaluates."""

    config: Config
    steps_per_epoch: int
    steps_per_pass: int  # Over the training images. It is an epoch, unless `epoch_images` is set.
    total_steps: int
    last_step: int  # Where this start stops: `total_steps`, or `stop_at_step` before it.
    warmup_steps: int
    eval_every: int  # 0 is only at the end.
    peak_learning_rate: float
    notice: str | None

    @classmethod
    def from_config(cls, config: Config, train_count: int) -> Self:
        """The config's schedule, for a dataset with that many training images."""
        if train_count < config.batch_size:
            group = min(config.group_size, train_count)
            raise InputError(
                f"batch_size={config.batch_size} is more than the {train_count} training images. "
                f"Use batch_size={train_count - train_count % group} or less"
                + (f", with group_size={group}." if group < config.group_size else ".")
            )
        steps_per_epoch = (config.epoch_images or train_count) // config.batch_size

        def to_steps(epochs: float) -> int:
            return max(1, round(epochs * steps_per_epoch)) if epochs else 0

        total = 1 if config.probe else config.steps or to_steps(config.epochs)
        warmup, notice = 0 if config.probe else to_steps(config.optimizer.warmup_epochs), None
        if warmup > max(1, config.optimizer.max_warmup_fraction * total):
            shortened = max(1, total // 10)
            notice = f"The warm-up is shortened from {warmup} steps to {shortened}, to fit the run."
            warmup = shortened
        absolute = config.optimizer.absolute_learning_rate
        scaled = config.optimizer.learning_rate * config.batch_size / REFERENCE_BATCH_SIZE
        return cls(
            config,
            steps_per_epoch=steps_per_epoch,
            steps_per_pass=train_count // config.batch_size,
            total_steps=total,
            last_step=min(total, config.stop_at_step or total),
            warmup_steps=warmup,
            eval_every=to_steps(config.eval_every_epochs),
            peak_learning_rate=config.rate_factors[0] * scaled if absolute is None else absolute,
            notice=notice,
        )

    def learning_rate(self, finished_steps: ArrayLike) -> jax.Array:
        """The learning rate of the next update. It is 0 for neither the first nor the last."""
        step = jnp.asarray(finished_steps, jnp.float32)
        optimizer, warmup = self.config.optimizer, max(self.warmup_steps, 1)
        start = optimizer.warmup_start_fraction
        if optimizer.warmup_start_rate:
            start = optimizer.warmup_start_rate / max(
                self.peak_learning_rate, optimizer.warmup_start_rate
            )
        rising = start + (1 - start) * step / warmup if start else (step + 1) / warmup
        return self.peak_learning_rate * jnp.where(
            step < self.warmup_steps, rising, self._decay(step)
        )

    def ema_step_size(self, finished_steps: jax.Array) -> jax.Array:
        """How far the moving average goes towards the weights. In the warm-up it just follows."""
        ema = self.config.ema
        step_size = jnp.where(finished_steps % ema.every_steps == 0, 1 - ema.decay, 0.0)
        return jnp.where(finished_steps <= self.warmup_steps, 1.0, step_size)

    def stages(self, start: int, whole: bool = False) -> Iterator[tuple[range, int]]:
        """The steps that are left, counted from 0, in runs of one image size.

        They end where this start stops or, if `whole`, with the schedule.
        """
        data = self.config.data
        early_steps, early = data.early_fraction * self.total_steps, len(data.early_sizes)
        ends = [round(early_steps * (stage + 1) / early) for stage in range(early)]
        sizes = (min(size, data.train_size) for size in (*data.early_sizes, data.train_size))
        first, last = start, self.total_steps if whole else self.last_step
        for size, parts in itertools.groupby(
            zip(sizes, [*ends, self.total_steps], strict=True), key=lambda part: part[0]
        ):
            if steps := range(first, min(max(end for _, end in parts), last)):
                yield steps, size
                first = steps.stop

    def next_evaluation(self, step: int) -> int:
        """The first step after this one at which the run evaluates."""
        every = self.eval_every or self.total_steps
        return min((step // every + 1) * every, self.total_steps)

    def evaluates_at(self, step: int) -> bool:
        """Whether the run evaluates after that many steps."""
        return step == self.total_steps or _falls_on(step, self.eval_every)

    def saves_at(self, step: int) -> bool:
        """Whether a checkpoint is scheduled after that many steps. Each evaluation has one."""
        every = self.config.checkpoint.every_steps
        return step == self.last_step or self.evaluates_at(step) or _falls_on(step, every)

    def logs_at(self, step: Any) -> Any:
        """Whether metrics are logged after that many steps. `step` may be traced."""
        return (step == self.total_steps) | (step % self.config.log_every == 0)

    def _decay(self, step: jax.Array) -> jax.Array:
        """The learning rate after the warm-up, as a fraction of the peak."""
        optimizer, since = self.config.optimizer, step - self.warmup_steps
        final, factor = optimizer.final_fraction, optimizer.decay_factor
        if optimizer.schedule == "step":
            drops = sum(step >= round(at * self.steps_per_epoch) for at in optimizer.decay_epochs)
            return jnp.maximum(factor**drops, final)
        if optimizer.schedule == "exponential":
            period = optimizer.decay_every_epochs * self.steps_per_epoch
            return jnp.maximum(factor ** (since / period), final)
        progress = since / max(self.total_steps - self.warmup_steps, 1)
        if optimizer.schedule == "cosine":
            left = jnp.square(jnp.cos(jnp.pi / 2 * progress))
        else:
            left = (1 - progress) ** (optimizer.power if optimizer.schedule == "polynomial" else 1)
        return final + (1 - final) * left


def _falls_on(step: int, period: int) -> bool:
    return step > 0 and period > 0 and step % period == 0
