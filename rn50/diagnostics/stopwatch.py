"""Times the parts of training on the hardware at hand, for `rn50 bench`."""

import copy
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rn50.data.batches import PrefetchBuffer, StreamedBatches
from rn50.models.spec import Tree
from rn50.parallel.reduction import AXIS
from rn50.parallel.replicas import Packing, mapped_over
from rn50.parallel.state import DeviceBatch
from rn50.supervision import job
from rn50.training import preparation
from rn50.training.step import TrainStep

_WARM_UP_STEPS = 4  # Enough to compile, and to use up what was prefetched meanwhile.
_SAFE_LOSS_SCALE = 512  # At its usual first one, float16 may overflow and skip the step.
_ROUNDS = 3
_ENDLESS = 2**31


class Stopwatch:
    """Times the parts of a job's step, in seconds. Every process must call the same methods."""

    def __init__(self, update: TrainStep, batches: StreamedBatches, seconds: float) -> None:
        self._batches = functools.partial(batches.training, size=update.config.data.train_size)
        self._devices = jax.local_devices()
        self._seconds = seconds
        self._step = update
        self._replicas = update.rule.replicas(update.state_shapes, self._devices)
        self._mapped = self._replicas.updating(update)
        job.phase("preparing the weights", compiling=True)
        self._initial = jax.device_get(preparation.first_state(update, None, batches.sample))
        self._first = tuple(jax.device_get(self._replicas.place(next(self._batches(range(1))))))

    def with_update(self, update: TrainStep) -> Self:
        """A stopwatch for another form of the step, from the same weights and batch."""
        other = copy.copy(self)
        other._step, other._mapped = update, self._replicas.updating(update)
        return other

    def first_step(self) -> tuple[float, np.ndarray]:
        """The loss of one step, and the optimizer's state after it, which holds the gradient.

        A block that starts as the identity is first opened a little, or its layers would get none.
        """
        job.phase("measuring", on_devices=True, compiling=True)
        params = jax.tree.map_with_path(
            lambda path, leaf: leaf + 0.05 * (path[-1].key == "scale" and not leaf.any()),
            self._initial.params,
        )
        scale = self._initial.loss_scale._replace(factor=jnp.float32(_SAFE_LOSS_SCALE))
        first = self._initial._replace(params=params, loss_scale=scale)
        packed = self._replicas.put(first if job.is_leader() else None)
        packed, metrics = self._mapped(packed, next(self._repeated()))
        kept = jax.tree.leaves(self._replicas.get(self._replicas.agreed(packed)).opt_state)
        return float(metrics.loss), np.concatenate([leaf.ravel() for leaf in kept if leaf.ndim])

    def input_alone(self) -> float:
        """The seconds that the input takes for a batch, with no step running."""
        stream = iter(self._batches(range(_ENDLESS)))
        return self._time(lambda: jax.tree.leaves(next(stream))[-1], self._seconds)

    def step_alone(self) -> float:
        """The seconds of a step on a batch that is already on the devices."""
        return self._time(self._job_steps(self._repeated()), self._seconds)

    def together(self) -> float:
        """The seconds of a step that the input feeds, as in training."""
        batches = PrefetchBuffer(self._batches(range(_ENDLESS)), self._replicas)
        return self._time(self._job_steps(batches), self._seconds)

    def on_first(self, count: int) -> float:
        """The seconds of a step on only that many of this process's devices."""
        return self._time(self._apart(self._devices[:count]), self._seconds)

    def each_device(self) -> list[float]:
        """The seconds of a step on each device alone.

        They take turns, so that a passing disturbance is not taken for a slow device.
        """
        steps = [self._apart([device]) for device in self._devices]
        each = self._seconds / _ROUNDS
        rounds = [[self._time(step, each) for step in steps] for _ in range(_ROUNDS)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def _repeated(self) -> Iterator[DeviceBatch]:
        return itertools.repeat(self._replicas.place(self._first))

    def _job_steps(self, batches: Iterator[DeviceBatch]) -> Callable[[], Tree]:
        """Each call takes one step of the whole job."""
        state = self._replicas.put(self._initial if job.is_leader() else None)
        return _stepping(self._mapped, state, batches)

    def _apart(self, devices: Sequence[jax.Device]) -> Callable[[], Tree]:
        mesh = Mesh(np.array(devices), (AXIS,))
        part = jax.tree.map(lambda array: array[: len(devices)], self._first)
        batch = DeviceBatch(*jax.device_put(part, NamedSharding(mesh, PartitionSpec(AXIS))))
        first = self._step.rule.start(self._initial, len(devices))
        packing = Packing(first)
        state = jax.device_put(packing.pack(first, np), NamedSharding(mesh, PartitionSpec()))
        step = mapped_over(mesh, packing.around(self._step))
        return _stepping(step, state, itertools.repeat(batch))

    def _time(self, step: Callable[[], Tree], seconds: float) -> float:
        def run(count: int, compiling: bool = False) -> float:
            measuring = functools.partial(
                job.phase, "measuring", on_devices=True, compiling=compiling
            )
            start, previous = time.perf_counter(), None
            for _ in range(count):
                measuring()
                latest = step()
                measuring()  # Fetching its batch is a phase of its own.
                jax.block_until_ready(previous)
                previous = latest
            jax.block_until_ready(previous)
            return (time.perf_counter() - start) / count

        run(_WARM_UP_STEPS - 1, compiling=True)
        # All take as many steps, or one would wait in an all-reduce for ever.
        count, spent, step_time = 1, 0.0, 0.0
        while spent < seconds / 2:
            slowest = max(job.gather("step_time", step_time := run(count)))
            spent, count = slowest * count, max(2, min(round(seconds / slowest), 10 * count))
        return step_time


def _stepping(
    step: Callable[[Tree, DeviceBatch], tuple[Tree, Tree]],
    state: Tree,
    batches: Iterator[DeviceBatch],
) -> Callable[[], Tree]:
    def advance() -> Tree:
        nonlocal state
        state, metrics = step(state, next(batches))
        return metrics

    return advance
