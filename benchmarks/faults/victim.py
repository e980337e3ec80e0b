"""A run that faults are put into, and that is started again after each one that ends its job."""

import json
import random
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.faults import job as jobs
from benchmarks.faults.job import Job, require
from benchmarks.faults.network import Network
from benchmarks.faults.storage import Storage
from rn50.store import TOKEN_PREFIX

DEADLINE = 120  # For a job to make progress, or to end after a fault.
START_UP, STEP, SAVE = MOMENTS = "start-up", "a step", "a save"

_CONFIG = Path(__file__).with_name("config.py")
_ROUNDING = 1e-4
_NEAR_THE_END = 135  # From this step of 160 on, a job may finish before it meets a fault.


class FinishedError(Exception):
    """The run came to its end before the fault could land."""


class Shape(NamedTuple):
    """A run's processes, the devices of each, and its own settings."""

    processes: int
    devices: int = 1
    settings: tuple[str, ...] = ()


class Victim:
    """A run folder in `scratch`, its storage, its hosts, and any job that is training in it."""

    def __init__(self, scratch: Path, data: Path, shape: Shape, rng: random.Random) -> None:
        self.scratch, self.data, self.rng = scratch, data, rng
        self.workdir = scratch / "run"
        self.storage = Storage(scratch / "rule")
        self.network = Network(scratch)
        self.processes, self.devices, self.settings = shape
        self.is_exact = True  # Until the devices change.
        self.metrics_whole_from = 0  # Earlier rows have been damaged on purpose.
        self.flags: list[str] = []  # What a message has asked for.
        self.running: Job | None = None
        self.last_said: list[str] = []
        self._reached = 0  # The step at which it was last awaited, as before each fault.

    @property
    def step(self) -> int:
        """The last step that the running job has printed, or 0."""
        assert self.running
        lines = [line for line in self.running.said[0].splitlines()[-5:] if "  loss " in line]
        return int(lines[-1].split()[1].partition("/")[0]) if lines else 0

    def start(self) -> Job:
        """The running job, or a new one from the same command."""
        if self.running is None:
            flags = [f"--config={_CONFIG}", f"--workdir={self.workdir}", *self.flags]
            flags += [f"--config.data.path={self.data}", f"--config.devices={self.devices}"]
            flags += [f"--config.{setting}" for setting in self.settings]
            self.running = Job(
                flags, self.network.hosts[: self.processes], self.storage.env, self.scratch
            )
        return self.running

    def reach(self, moment: str) -> Job:
        """Waits until the job is at that kind of moment. Only a new job is at its start-up."""
        is_new, job = self.running is None, self.start()
        share, steps = self.rng.random(), self.rng.randint(1, 12)
        if moment == START_UP and is_new:
            self.require_running(lambda: all(map(job.worker, range(job.count))))
            time.sleep(2 * share * job.count)
            return job
        self.require_running(lambda: self.step)
        target = self.step + steps
        self.require_running(lambda: self.step >= target)
        if moment == SAVE:
            self.require_running(lambda: any(self.workdir.glob(f"{TOKEN_PREFIX}*/*-tmp")))
        time.sleep(0.05 * share)
        return job

    def require_running(self, until: Callable[[], object]) -> None:
        """Requires the job to train on until then."""
        if not self.start().runs_until(until, DEADLINE):
            self.require_end([0] * self.processes)
        self._reached = max([self.step, *jobs.saved_steps(self.workdir)])

    def require_progress(self) -> None:
        """Requires the job to take several more steps, a save among them."""
        self.require_running(lambda: self.step)
        target = self.step + 8
        self.require_running(lambda: self.step >= target)

    def await_end(self) -> tuple[list[int | None], list[str]]:
        """Requires the job to end in time. Returns each process's exit code and output."""
        job = self.start()
        job.await_end(DEADLINE)
        self.running, self.last_said = None, job.said
        if self._state() == "finished" or any("\nFinished " in said for said in job.said):
            raise FinishedError
        return job.codes, job.said

    def require_end(self, codes: list[int], cause: str = "") -> None:
        """Requires those exit codes, and that cause from each process that was not killed."""
        try:
            found, said = self.await_end()
        except FinishedError:
            is_excused = not any(codes) or self._reached >= _NEAR_THE_END
            require(is_excused, f"It trained on to the end from step {self._reached}.")
            raise
        require(found == codes, f"The exit codes were {found}, and not {codes}.")
        for code, output in zip(codes, said, strict=True):
            require(code < 0 or cause in output.splitlines()[-1], f"The cause is not '{cause}'.")
            require("Traceback" not in output or 1 in codes, "It printed a traceback.")

    def halt(self) -> None:
        """Stops the job as a user would, or kills it."""
        number = self.rng.choice([signal.SIGTERM, signal.SIGKILL])
        self.start().send(number, "all", 0)
        self.require_end([75 if number == signal.SIGTERM else -number.value] * self.processes)

    def require_same_end_as(self, unbroken: Path) -> None:
        """Finishes the run, and requires the losses and evaluations of one that had no fault."""
        self.storage.recover()
        for _ in range(2):  # The first may be a job that a late fault has hit.
            (job := self.start()).await_end(DEADLINE)
            self.running, self.last_said = None, job.said
            if set(job.codes) == {0}:
                break
        require(set(job.codes) == {0} and self._state() == "finished", "It did not finish.")
        for kind in ("train", "eval"):
            expected = [row for row in _losses(unbroken, kind) if row[0] > self.metrics_whole_from]
            found = _losses(self.workdir, kind)
            found = found[-len(expected) :] if self.metrics_whole_from else found
            require(len(found) == len(expected), f"It has {len(found)} {kind} rows.")
            error = np.abs(np.subtract(found, expected)).max()
            require(
                error <= (0 if self.is_exact else _ROUNDING), f"Its {kind} rows are {error} off."
            )
        best = max(jobs.rows(unbroken, "eval"), key=lambda row: (row["top1"], -row["loss"]))["step"]
        is_kept = best in jobs.saved_steps(self.workdir) or any(
            self.workdir.glob(f"damaged/{best}-*")
        )
        require(is_kept, f"Its best checkpoint, {best}, is gone.")

    def close(self) -> None:
        """Ends any job, and the network."""
        if self.running:
            self.running.close()
        self.network.close()

    def _state(self) -> str | None:
        try:
            return str(json.loads((self.workdir / "status.json").read_bytes())["state"])
        except (OSError, ValueError, KeyError):
            return None


def _losses(workdir: Path, kind: str) -> list[tuple[int, float]]:
    return [(row.get("step", 0), row.get("loss", np.nan)) for row in jobs.rows(workdir, kind)]
