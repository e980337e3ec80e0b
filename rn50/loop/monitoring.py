"""Watches a run: its steps' speed and losses, its host's health, its bad images and any profile.

It follows the steps as they finish, without ever making a device wait for the host.
"""

import collections
import logging
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from rn50 import files
from rn50.cluster import host, nvml
from rn50.cluster.host import usable_cores
from rn50.config import ProfileConfig
from rn50.data.batches import BadImage
from rn50.errors import InputError, RunError
from rn50.parallel.state import DeviceBatch
from rn50.reporting.reporter import Reporter
from rn50.run_folder.metrics import TrainRecord
from rn50.store import Store
from rn50.supervision import job
from rn50.training.schedule import Schedule
from rn50.training.step import StepMetrics

STEPS_IN_FLIGHT = 2  # Enough to hide the host. More would only hold more batches on the device.
_log = logging.getLogger(__name__)
_STARVED = 0.1  # As a fraction of the time.
_STEPS_TO_JUDGE = 20
_NEARLY_FULL = 0.9
_A_FEW = 8  # In a small dataset, even these would be over the fraction.


class _Launch(NamedTuple):
    """A step that has been launched, and may not have finished."""

    step: int
    asked_at: float  # For its batch,
    fed_at: float  # which then came.
    compiles: bool
    metrics: StepMetrics
    ending: Callable[[], tuple[bool, float]]  # Waits. Whether it diverged, and when it finished.


class _Timing(NamedTuple):
    """A step's seconds, and the part of them in which the devices had no batch."""

    seconds: float
    starved_seconds: float


class StepTracker:
    """Times and reports steps as they finish, leaving out compiling, evaluating and saving.

    If batches are `streamed`, a step may end while the loop waits for one, so a thread times it.
    """

    def __init__(self, schedule: Schedule, reporter: Reporter, streamed: bool) -> None:
        self._schedule = schedule
        self._reporter = reporter
        self._health = Health()
        self._waiter = ThreadPoolExecutor(1) if streamed else None
        self._in_flight: collections.deque[_Launch] = collections.deque()
        self._window: list[_Timing] = []
        self._compiles = False
        self._free_at: float | None = None  # When the devices finished the step before.
        self._asked_at = self._fed_at = 0.0

    def feed(self, batches: Iterable[DeviceBatch]) -> Iterator[DeviceBatch]:
        """Yields the batches, and notes how long each was waited for."""
        self._asked_at, shape = time.perf_counter(), None
        for batch in batches:
            self._compiles, shape = batch.images.shape != shape, batch.images.shape
            if self._compiles:
                job.phase("training", on_devices=True)
                self.drain()
            self._fed_at = time.perf_counter()
            yield batch
            self._asked_at = time.perf_counter()

    def record(self, step: int, metrics: StepMetrics) -> None:
        """Takes the metrics of a step that was just launched, and reports any earlier step.

        It waits only when the host is too far ahead of the devices, or the step compiles.
        """

        def wait() -> tuple[bool, float]:
            return bool(metrics.diverged), time.perf_counter()

        times = self._asked_at, self._fed_at
        ending = self._waiter.submit(wait).result if self._waiter else wait
        self._in_flight.append(_Launch(step, *times, self._compiles, metrics, ending))
        if self._compiles:
            self._window = []
            self.drain()
            self._window = []
        elif len(self._in_flight) > STEPS_IN_FLIGHT:
            self._finish_oldest()

    def drain(self) -> None:
        """Waits for every step that has been launched."""
        while self._in_flight:
            self._finish_oldest()
        self._free_at = None

    def _finish_oldest(self) -> None:
        step, asked_at, fed_at, compiles, metrics, ending = self._in_flight.popleft()
        has_diverged, finished_at = ending()
        if has_diverged:
            raise diverged(f"The loss or its gradient is not finite at step {step}.")
        free_at, self._free_at = self._free_at or asked_at, finished_at
        # A wait for data costs only the part of it in which the devices had nothing left to do.
        starved = max(0.0, fed_at - max(asked_at, free_at))
        self._window.append(_Timing(finished_at - free_at, starved))
        self._reporter.times.add("starting" if compiles else "input", starved)  # A new pipeline.
        self._reporter.times.add(
            "compiling" if compiles else "step", finished_at - free_at - starved
        )
        job.step = step
        self._reporter.advance(step)
        if self._schedule.logs_at(step):
            self._report(step, jax.device_get(metrics))

    def _report(self, step: int, metrics: StepMetrics) -> None:
        seconds, starved = map(sum, zip(*self._window, strict=True))
        speed = len(self._window) * self._schedule.config.batch_size / seconds
        data_wait, used = self._health.check(starved / seconds, len(self._window))
        self._window = []
        loss, learning_rate = float(metrics.loss), float(metrics.learning_rate)
        others = {"epoch": step / self._schedule.steps_per_epoch}
        others |= {name: float(value) for name, value in metrics.others.items()}
        record = TrainRecord(step, loss, learning_rate, speed, data_wait, used, others)
        self._reporter.record(record)


def diverged(symptom: str) -> RunError:
    """The error for a run that has diverged, from a sentence on what was seen."""
    return RunError(
        f"{symptom} The run has diverged, and nothing from then on was saved. "
        "Start a new run with a lower optimizer.learning_rate or a longer warm-up."
    )


class Health:
    """Watches one process's memory, GPU throttling and wait for data."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._steps = 0
        self._waited = 0.0

    def check(self, data_wait: float, steps: int) -> tuple[float, int]:
        """Gives any new warnings. Every process calls it at each log step.

        Returns the worst `data_wait` of all processes, and this host's memory in use.
        """
        name, reading = job.launch.name, host.read_memory()
        _log.debug(f"Host memory: {reading}.")
        if reading.fraction > _NEARLY_FULL:
            self._warn(
                "memory",
                f"{name}: host memory is at {reading}, and the job is killed at the limit. "
                "Ask for more (sbatch --mem-per-cpu), or run fewer jobs on this host.",
            )
        for gpu, reasons in nvml.slowed_gpus().items():
            self._warn(gpu, f"{name} is slow: {gpu} is throttled ({reasons}). Check its cooling.")

        self._steps += steps
        self._waited += data_wait * steps
        waits = job.gather("data wait", (data_wait, self._waited / self._steps))
        if self._steps >= _STEPS_TO_JUDGE:
            self._judge([average for _, average in waits])
            self._steps, self._waited = 0, 0.0
        return max(latest for latest, _ in waits), reading.used

    def _judge(self, waits: list[float]) -> None:
        own = waits[job.launch.process]
        if own < _STARVED or job.launch.process != waits.index(max(waits)):
            return
        alone = statistics.median_low(waits) < own / 2
        self._warn(
            "starved",
            f"{job.launch.name} {'is slower than the others, and ' if alone else ''}"
            f"keeps the devices waiting for data {own:.0%} of the time. It may use "
            f"{usable_cores()} cores. Give it more (sbatch --cpus-per-task), or faster storage.",
        )

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning(message)


class BadImages:
    """Names a run's bad images, and stops it when there are too many.

    Only this start's count against the limit, since earlier ones may have been fixed.
    """

    def __init__(
        self, run: Store, newly_met: Callable[[], list[BadImage]], data: files.Json, most: float
    ) -> None:
        self._newly_met = newly_met
        self._run = run
        self._data = data
        self._max_fraction = most
        self._met: dict[str, set[str]] = {"train": set(), "validation": set()}
        self._named = {row["name"] for row in files.read_lines(run, files.BAD_IMAGES)}

    def review(self) -> None:
        """Records the bad images that each process has met. All must call it at the same places."""
        everyones = job.gather("bad images", self._newly_met())
        if not job.is_leader():
            return
        for bad in sorted(BadImage(*bad) for own in everyones for bad in own):
            self._met[bad.split].add(bad.name)
            if bad.name not in self._named:
                self._named.add(bad.name)
                files.append_line(self._run, files.BAD_IMAGES, bad._asdict())
                _log.warning(f"Skipping {bad.name}: {bad.reason}. Bad so far: {len(self._named)}.")
        for split, names in self._met.items():
            allowed = self._max_fraction and max(self._max_fraction * self._data[split], _A_FEW)
            if len(names) > allowed or len(names) == self._data[split]:
                raise InputError(
                    f"{len(names):,} of the {self._data[split]:,} {split} images are bad, and "
                    f"data.max_bad_fraction is {self._max_fraction}. "
                    f"{self._run.shown / files.BAD_IMAGES} lists them. Replace them or "
                    "raise that limit, then run the same command."
                )


class ProfileWindow:
    """Profiles the steps that `config.profile` names. A run that resumes later does its first."""

    def __init__(self, config: ProfileConfig, run: Store, last_step: int) -> None:
        self._first = config.after_step  # None once it has begun.
        self._steps = config.steps
        self._last_step = last_step
        # JAX names a profile after its host, which several processes may share.
        own = "" if job.is_leader() else f"process-{job.launch.process}"
        self._run, self._name = run, Path("tensorboard", own)
        self._ends_at: int | None = None

    def after(self, step: int, state: Any) -> None:
        """Starts or ends the profile, if either is due after that step."""
        if self._first is not None and self._first <= step < self._last_step:
            jax.block_until_ready(state)
            jax.profiler.start_trace(self._run.path / self._name)
            self._first, self._ends_at = None, min(step + self._steps, self._last_step)
        elif step == self._ends_at:
            jax.block_until_ready(state)
            self.close()

    def close(self) -> None:
        """Ends and writes a profile that is under way."""
        if self._ends_at is not None:
            jax.profiler.stop_trace()
            self._ends_at = None
            _log.info(f"Wrote a profile in {self._run.shown / self._name}.")
