"""Which example fills each slot of a step's batch, and every other random choice about the data.

Each is a pure function of the seed, the epoch and the position in that epoch. The numbers come from
the SplitMix64 hash, not from NumPy's generators: any one of them can be had without those before
it, and no library upgrade changes a run's batches.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from input_pipeline.errors import DataError
from input_pipeline.images.crops import RandomCrop
from input_pipeline.manifest import Split

PADDING = -1  # As a slot, an example or a label: there is no image here.
_ORDER, _DRAWS, _SUBSTITUTES, _HOLDOUT = range(4)  # Keep the uses of a seed apart.
Numbers = NDArray[np.int64]
_SUBSTITUTIONS = 50


def epoch_order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    """The order of `count` examples in that epoch."""
    # The hash is one-to-one in its last counter, so there are no ties for the sort to break.
    return np.argsort(_hash(seed, _ORDER, epoch, np.arange(count)))


def holdout_ranks(seed: int, identities: ArrayLike) -> NDArray[np.uint64]:
    """For each image, a number that depends on no other. The lowest are held out for validation."""
    return _hash(seed, _HOLDOUT, identities)


def substitutes(
    seed: int, epoch: int, positions: NDArray[np.int64], attempt: int, count: int
) -> NDArray[np.int64]:
    """For each position, one of `count` examples to take the place of a bad one."""
    return (_hash(seed, _SUBSTITUTES, epoch, positions, attempt) % np.uint64(count)).astype(
        np.int64
    )


def uniform(seed: int, epoch: int, positions: NDArray[np.int64], count: int) -> NDArray[np.float64]:
    """`count` independent draws from [0, 1) for each position."""
    bits = _hash(seed, _DRAWS, epoch, positions[:, None], np.arange(count))
    return (bits >> np.uint64(11)) * 2.0**-53


def _refuse(name: str, reason: str) -> None:
    raise DataError(f"Cannot use {name}: {reason}. Replace it with an intact copy.")


class Part(NamedTuple):
    """A host's part of each batch."""

    slots: Numbers  # Of any shape. Each is a position in the global batch, or `PADDING`.
    batch_size: int  # Of the global batch.
    cores: int = 1  # To decode on.
    on_bad_image: Callable[[str, str], None] = _refuse  # Told its name and why, from any thread.
    with_ids: bool = False  # Whether the examples' numbers follow their labels in a batch.


class Selection(NamedTuple):
    """The examples that fill some slots. For training, their random numbers and substitutes.

    In training a bad image's substitute is chosen by its position alone, so the batch is still the
    same on any hardware. In evaluation it becomes padding.
    """

    examples: Numbers
    draws: NDArray[np.float64]
    substitutes: Callable[[int], Numbers]  # By the number of the attempt.

    def settled(
        self,
        split: Split,
        load: Callable[[Numbers, Numbers], dict[int, str]],
        report: Callable[[str, str], None],
    ) -> Numbers:
        """The examples that end up in the slots, once every bad one has been replaced.

        `load` is given places in the selection and their examples. It returns the places whose
        images are bad, with the reasons. `report` is told each one's name and reason.
        """
        examples = self.examples.copy()
        pending = np.flatnonzero(examples != PADDING)
        for attempt in range(_SUBSTITUTIONS):
            if not (bad := load(pending, examples[pending])):
                return examples
            for place, reason in bad.items():
                report(name := split.name(examples[place]), reason)
            pending = np.array(sorted(bad))
            examples[pending] = self.substitutes(attempt)[pending]
            pending = pending[examples[pending] != PADDING]
        raise DataError(
            f"{_SUBSTITUTIONS} images in a row are bad, such as {name}: {reason}. "
            "Restore the data or its storage, then run the same command."
        )


Select = Callable[[int, Numbers], Selection]

"""From a step, counted from 0, and some slots of its batch. Any thread may call it."""


def for_training(count: int, batch_size: int, seed: int, repeats: int = 1) -> Select:
    """Shuffles `count` examples anew for each epoch, and drops its last partial batch.

    With `repeats`, a batch shows fewer images, each in that many crops that lie far apart in it.
    """
    order_of = functools.lru_cache(4)(lambda epoch: epoch_order(seed, epoch, count))
    lock = threading.Lock()  # One reader sorts a new epoch, and the others wait for it.
    distinct = math.ceil(batch_size / repeats)

    def select(step: int, slots: Numbers) -> Selection:
        epoch, batch = divmod(step, count // batch_size)
        positions = batch * batch_size + slots
        with lock:
            order = order_of(epoch)
        return Selection(
            np.where(slots == PADDING, PADDING, order[batch * distinct + slots % distinct]),
            uniform(seed, epoch, positions, RandomCrop.DRAWS),
            lambda attempt: substitutes(seed, epoch, positions, attempt, count),
        )

    return select


def for_evaluation(count: int, batch_size: int) -> Select:
    """Each of `count` examples once, in order, and then padding."""

    def select(step: int, slots: Numbers) -> Selection:
        examples = step * batch_size + slots
        return Selection(
            np.where((slots == PADDING) | (examples >= count), PADDING, examples),
            np.zeros((len(slots), 0)),
            lambda _: np.full(len(slots), PADDING),
        )

    return select


def _hash(*counters: ArrayLike) -> NDArray[np.uint64]:
    state = np.zeros(1, np.uint64)
    for counter in counters:
        steps = np.atleast_1d(counter).astype(np.uint64) + np.uint64(1)
        state = state + steps * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state
