"""One job of the campaign, as someone outside it can see and signal it."""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.faults.network import Host
from benchmarks.faults.preloaded import Fork
from benchmarks.harness import ROOT
from rn50 import files
from rn50.store import Store

PORT = 29500


class BrokenPromiseError(Exception):
    """A job did not do what rn50 promises."""


def require(holds: object, promise: str) -> None:
    """Raises `BrokenPromiseError` with those words unless `holds`."""
    if not holds:
        raise BrokenPromiseError(promise)


def rows(workdir: Path, kind: str) -> list[dict[str, Any]]:
    """A run's rows of that kind, less any line that is not whole."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for line in (workdir / "metrics.jsonl").read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                found.append(json.loads(line))
    return [row for row in found if isinstance(row, dict) and row.get("kind") == kind]


def saved_steps(workdir: Path) -> list[int]:
    """The steps of a run's complete checkpoints, in order."""
    return files.saved_steps(Store(workdir))


class Job:
    """The processes of one `rn50 train`, each with its output in a file of `scratch`."""

    def __init__(
        self, flags: Sequence[str], hosts: Sequence[Host], env: Mapping[str, str], scratch: Path
    ) -> None:
        address, count = f"{hosts[0].name}:{PORT}", len(hosts)
        self._outputs = [scratch / f"output-{process}" for process in range(count)]
        self._tasks = []
        for process, path in enumerate(self._outputs):
            launch = [f"--coordinator_address={address}", f"--num_processes={count}"]
            command = [sys.executable, "-m", "rn50", "train", *flags]
            command += [*launch, f"--process_id={process}"] if count > 1 else []
            with path.open("w") as output:
                self._tasks.append(
                    Fork(command, output, output, {**os.environ, **env}, ROOT, hosts[process])
                )
        self.count = count

    @property
    def codes(self) -> list[int | None]:
        """Each process's exit code, or None while it runs."""
        return [task.poll() for task in self._tasks]

    @property
    def said(self) -> list[str]:
        """All that each process has printed."""
        return [path.read_text(errors="replace") for path in self._outputs]

    def worker(self, process: int) -> int | None:
        """The id of that process's worker, once there is one."""
        with contextlib.suppress(psutil.Error, IndexError):
            return int(psutil.Process(self._tasks[process].pid).children()[0].pid)
        return None

    def send(self, number: int, target: str, process: int) -> None:
        """Signals that process's `worker`, `supervisor` or whole `host`, or `all` of the job."""
        if target in ("all", "host"):
            pids = [
                -task.pid for n, task in enumerate(self._tasks) if target == "all" or n == process
            ]
        else:
            pid = self.worker(process) if target == "worker" else self._tasks[process].pid
            pids = [pid] if pid else []
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def runs_until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Waits for the condition, or for any process to end. Returns whether all still run."""
        deadline = time.monotonic() + seconds
        while set(self.codes) == {None}:
            if condition():
                return True
            require(time.monotonic() < deadline, f"It made no progress in {seconds} s.")
            time.sleep(0.01)
        return False

    def await_that(self, condition: Callable[[], object], seconds: float, promise: str) -> None:
        """Requires the condition to hold in that time, whether the processes end or not."""
        deadline = time.monotonic() + seconds
        while not condition():
            require(time.monotonic() < deadline, promise)
            time.sleep(0.05)

    def await_end(self, seconds: float) -> None:
        """Requires every process to end in that time and to leave none behind."""
        self.await_that(lambda: None not in self.codes, seconds, f"It did not end in {seconds} s.")
        sessions = [task.pid for task in self._tasks]
        self.await_that(lambda: not _living_in(sessions), 10, "It left processes behind.")

    def close(self) -> None:
        """Kills whatever is left of it."""
        for pid in _living_in([task.pid for task in self._tasks]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _living_in(sessions: Sequence[int]) -> list[int]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(pid) in sessions and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found
