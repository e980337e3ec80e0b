"""When to save, what must hold of the devices' states first, and which checkpoints to keep."""

import contextlib
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import NamedTuple, Self

import jax
import numpy as np

from rn50 import files, store
from rn50.config import settings
from rn50.errors import RunError
from rn50.loop.monitoring import diverged
from rn50.parallel.replicas import Packed, Replicas
from rn50.parallel.state import TrainState
from rn50.run_folder.folder import RunFolder
from rn50.run_folder.metrics import EvalRecord, Evaluations
from rn50.supervision import job
from rn50.training import preparation
from rn50.training.step import TrainStep

_log = logging.getLogger(__name__)
ROUNDING = 1e-3  # Of a tensor's largest number. Float32 rounds at 6e-8 in each step.


class Mismatch(NamedTuple):
    """The state to keep, whose it is, and the device that is furthest from it."""

    state: TrainState
    holder: str
    furthest: str
    difference: float  # As a fraction of the largest number in the tensor.
    has_majority: bool  # Whether over half of the devices hold that state, up to rounding.

    @property
    def is_rounding(self) -> bool:
        """Whether no device is further from the state than rounding would take it."""
        return self.difference <= ROUNDING


class Saver:
    """Saves checkpoints. Every process calls it, and the leader writes in the background."""

    def __init__(
        self,
        folder: RunFolder,
        step: TrainStep,
        replicas: Replicas,
        evaluations: Evaluations,
    ) -> None:
        self.evaluations = evaluations
        self._folder = folder
        self._checkpoints = folder.checkpoints
        self._config = step.config.checkpoint
        self._schedule = step.schedule
        self._replicas = replicas
        self._about = description(step)
        self._writer = ThreadPoolExecutor(1)
        self._writing: list[Future[None]] = []
        self._last_step, self._last_time = 0, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        """Waits for the last write, except after a crash.

        That is reported at once, so that the other processes do not wait for the stall timeout.
        """
        if kind is None or issubclass(kind, RunError | OSError):
            self.finish()
            if kind and not job.is_leader():
                self._await_leaders_write()

    def finish(self) -> None:
        """Waits until all that has been saved is on disk. Raises if a write has failed."""
        job.phase("saving")
        self._wait()

    def due(self, step: int) -> bool:
        """Whether to save this step. Clocks differ, so a save by minutes comes as a request."""
        if all(write.done() for write in self._writing):
            self._wait()
        minutes = (time.monotonic() - self._last_time) / 60
        if job.is_leader() and 0 < self._config.every_minutes <= minutes:
            self._last_time = time.monotonic()
            job.request()
        return self._schedule.saves_at(step)

    def save(self, step: int, packed: Packed) -> Packed:
        """Starts writing the state that most devices hold, and returns the state to go on from.

        Devices that have drifted by rounding are given that state. A larger difference raises.
        """
        job.phase("saving")
        each_state, agreed = self._replicas.each_state(packed), self._replicas.agreed(packed)
        mismatch = find_mismatch(self._replicas, agreed)
        if job.is_leader():
            state = mismatch.state if mismatch else self._replicas.get(agreed)
            state = state._replace(workers=each_state, teacher=None)
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
                raise diverged(f"The weights are not finite after step {step}.")
            self._wait()
            # After a mismatch the earlier checkpoints stay, since they were checked.
            prunes = not mismatch or mismatch.is_rounding
            self._writing.append(self._writer.submit(self._write, step, state, prunes))
        self._last_step, self._last_time = step, time.monotonic()
        return self._after_mismatch(step, mismatch, packed) if mismatch else packed

    def add_evaluation(self, record: EvalRecord) -> None:
        """Notes the evaluation of the step that was last saved, and stores it with that."""
        self._folder.require_own()
        self.evaluations.add(record)
        if job.is_leader():
            row = self.evaluations.by_step[record.step]
            self._writing.append(self._writer.submit(self._checkpoints.save_evaluation, row))

    def _write(self, step: int, state: TrainState, prunes: bool) -> None:
        self._folder.require_own()
        self._checkpoints.save(step, state, self._about)
        earlier = [old for old in self._checkpoints.steps() if old < step] * prunes
        stored = self.evaluations.among(earlier)
        kept = {found[0] for ema in (False, True) if (found := stored.best(ema))}
        for old in [*earlier, step][: -self._config.keep]:
            # One whose evaluation has been lost may have been the best.
            is_unscored = self._schedule.evaluates_at(old) and old not in self.evaluations.by_step
            if old not in kept and not is_unscored:
                self._folder.require_own()
                self._checkpoints.delete(old)

    def _wait(self) -> None:
        """Raises the first failure among the writes. Any later one may only follow from it."""
        writing, self._writing = self._writing, []
        for write in writing:
            write.result()

    def _await_leaders_write(self) -> None:
        """This process's failure will end the job, and with it a write that is under way."""
        deadline = time.monotonic() + store.retry_seconds
        with contextlib.suppress(OSError):
            while max([0, *self._checkpoints.steps()]) < self._last_step:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.1)

    def _after_mismatch(self, step: int, mismatch: Mismatch, packed: Packed) -> Packed:
        if not mismatch.is_rounding:
            self.finish()
            job.barrier("saved")
            raise RunError(self._divergence(step, mismatch))
        _log.debug(f"The devices differ by {mismatch.difference:.1e}, which is rounding.")
        return self._replicas.evened_out(packed, mismatch.state if job.is_leader() else None)

    def _divergence(self, step: int, mismatch: Mismatch) -> str:
        if mismatch.has_majority:
            return (
                f"At step {step}, {mismatch.furthest} holds other weights than the rest, by more "
                "than rounding can explain. Theirs were saved. Check that device and its links "
                "with rn50 doctor, then run the same command."
            )
        return (
            f"At step {step}, {mismatch.furthest} holds other weights than {mismatch.holder}, by "
            "more than rounding can explain, and no majority says which is right. The latter's "
            "were saved. Check both with rn50 doctor. If the latter is faulty, delete "
            f"{self._folder.path / files.CHECKPOINTS / str(step)}. Then run the same command."
        )


def description(step: TrainStep) -> files.Json:
    """What a run's checkpoints say about themselves."""
    return {
        "config": settings.to_dict(step.config),
        "classes": step.classifier.spec.classes,
        "training_only": preparation.training_only(step),
    }


def find_mismatch(replicas: Replicas, packed: Packed) -> Mismatch | None:
    """How the devices' states differ, or None if they hold the same bits. All must call it.

    Each process picks its own kernels. The summed gradient is the same everywhere, but an
    optimizer's norms and products may round otherwise.
    """
    everyones = job.gather("checksums", replicas.checksums(packed))
    checksums, local = [checksum for own in everyones for checksum in own], len(everyones[0])
    if len(set(checksums)) == 1:
        return None

    def name(number: int) -> str:
        return f"device {number % local} of process {number // local}"

    def around(holder: int) -> tuple[Mismatch, np.ndarray]:
        state = replicas.shared(packed, *divmod(holder, local))
        own = [_difference(replicas.get(packed, device), state) for device in range(local)]
        each = np.ravel(job.gather("differences", own))
        names, has_majority = (
            (name(holder), name(int(each.argmax()))),
            np.mean(each <= ROUNDING) > 0.5,
        )
        return Mismatch(state, *names, float(each.max()), bool(has_majority)), each

    first, differences = around(checksums.index(max(checksums, key=checksums.count)))
    if first.has_majority:
        return first
    # Where rounding has given each device its own checksum, the first may be the faulty one.
    second, _ = around(int(differences.argmax()))
    return second if second.has_majority else first


def _difference(state: TrainState, usual: TrainState) -> float:
    def of_tensor(found: np.ndarray, expected: np.ndarray) -> float:
        if np.array_equal(found, expected):
            return 0.0
        if expected.dtype.kind in "biu":  # A counter does not round.
            return np.inf
        with np.errstate(all="ignore"):
            ratio = float(np.abs(found - expected).max() / np.abs(expected).max())
        return np.inf if np.isnan(ratio) else ratio

    return max(jax.tree.leaves(jax.tree.map(of_tensor, state, usual)))
