"""Finds the speed-ups that pay on the hardware at hand, for `rn50 bench --tune`."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from rn50.config.tuning import PLAIN, Tuning
from rn50.supervision import job

_ROUNDS = 3
_WORTH_A_CHANGE = 1.02  # Less than this may be noise.
# For the loss and the gradient. Rounding moves ReLUs across 0, so a gradient is far the noisier.
_TOLERANCES = {"float32": (1e-4, 0.02), "bfloat16": (5e-3, 0.35), "float16": (5e-3, 0.35)}


class Timed(Protocol):
    """The step with one choice of speed-ups."""

    def first_step(self) -> tuple[float, np.ndarray]:
        """The loss of one step, and numbers that hold its gradient."""

    def step_alone(self) -> float:
        """The seconds of a step."""


class Trial(NamedTuple):
    """One choice of speed-ups, timed in turns with the best choice before it."""

    tuning: Tuning
    change: str  # From that best, in words.
    seconds: float
    speed_ratio: float
    loss_error: float  # Against the plain step's, as a fraction of it.
    gradient_error: float
    is_right: bool
    is_kept: bool


def search(usual: Tuning, timed: Callable[[Tuning], Timed], precision: str) -> Iterator[Trial]:
    """Tries the plain step, then `usual`, then switching each of its speed-ups in the best so far.

    The last trial that `is_kept` is the one to use. A wrong loss or gradient is never kept.
    """
    best, best_step = PLAIN, timed(PLAIN)
    expected = best_step.first_step()
    yield Trial(PLAIN, "plain", best_step.step_alone(), 1.0, 0.0, 0.0, is_right=True, is_kept=True)
    for name in (None, *usual.names):
        tuning = best._replace(**{name: not getattr(best, name)}) if name else usual
        change = f"{'with' if getattr(tuning, name) else 'without'} {name}" if name else "auto"
        step = timed(tuning)
        errors = list(map(_distance, step.first_step(), expected))
        rounds = [(best_step.step_alone(), step.step_alone()) for _ in range(_ROUNDS)]
        before, seconds = map(statistics.median, zip(*rounds, strict=True))
        # Every process must go on from the same best, or their programs would differ.
        before, seconds, errors = job.from_leader("trial", (before, seconds, errors))
        is_right = bool(np.less_equal(errors, _TOLERANCES[precision]).all())  # Not for a NaN.
        is_kept = is_right and before / seconds >= (_WORTH_A_CHANGE if name else 1)
        if is_kept:
            best, best_step = tuning, step
        yield Trial(
            tuning, change, seconds, before / seconds, errors[0], errors[1], is_right, is_kept
        )


def _distance(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
