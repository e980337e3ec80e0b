"""What a supervisor writes: its process's log, `status.json`, and the last word on the console."""

import datetime
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from rn50 import files, text
from rn50.buckets.stores import store_at
from rn50.cluster.launchers import Launch
from rn50.store import Store
from rn50.supervision.group import Group
from rn50.supervision.messages import Heartbeat, Outcome

_STATUS_EVERY_BEATS = 5
_TAIL_BYTES = 2**16
_LAST_WRITE_SECONDS = 10


class Journal:
    """A process's log and the job's status. It stores nothing until it is given a folder.

    Threads do the writing, so that a dead disk or pipe cannot hang the supervisor.
    """

    def __init__(self, launch: Launch, group: Group) -> None:
        self.heartbeat = Heartbeat()
        self._process, self._group = launch.process, group
        self._log = f"{files.LOGS}/process-{launch.id}.log"
        self._folder: Path | None = None
        self._held: Store | None = None  # The folder, fenced. Only the writing thread uses it.
        self._mark: files.Json = {}
        self._tail = b""
        self._beats = 0
        self._writer = ThreadPoolExecutor(1)
        self._speaker = ThreadPoolExecutor(1)

    def open(self, folder: Path, mark: files.Json) -> None:
        """Starts writing in that run folder, beginning with the output that came before.

        It writes there only while the folder bears this job's `mark`, wherever it has been moved.
        """

        def pin() -> None:
            held = store_at(folder).pinned()
            if files.bears(held, mark):
                self._held = held.fenced(mark["token"])
                (self._held / files.LOGS).create()

        self._folder, self._mark = folder, mark
        self._writer.submit(pin)
        early, self._tail, self._beats = self._tail, b"", 0
        self.write(early)
        self.beat()

    def write(self, output: bytes) -> None:
        """Adds the worker's output to this process's log."""
        self._tail = (self._tail + output)[-_TAIL_BYTES:]
        self._later(lambda held: held.append(self._log, output.decode(errors="replace")))

    def beat(self) -> None:
        """Counts a heartbeat. Every few, process 0 rewrites `status.json`."""
        if self._process == 0 and self._beats % _STATUS_EVERY_BEATS == 0:
            self._write_status(None)
        self._beats += 1

    def say(self, message: str) -> None:
        """Prints a line on stderr."""
        line = f"{text.printable(message)}\n".encode()
        self._speaker.submit(os.write, 2, line)  # It fails if the terminal has gone.

    def note(self, message: str) -> None:
        """Prints a line, and adds it to the log."""
        self.say(message)
        self.write(os.fsencode(f"{_now()} {message}\n"))

    def close(self, outcome: Outcome) -> None:
        """Prints and records how the job ended, and waits a bounded time for the writes."""
        if outcome.state in ("crashed", "interrupted"):
            self._point_to_details(outcome)
        if outcome.cause:
            self.note(outcome.cause)
        if 0 in (self._process, outcome.culprit):  # Process 0 may be gone, with all of its host.
            self._write_status(outcome)
        if self._process == 0 and outcome.state == "failed":
            self._later(self._remove_partial_checkpoints)
        self.drain()

    def drain(self) -> None:
        """Waits a bounded time for the writes. None may follow."""
        self._later(lambda held: held.flush())
        self._later(lambda held: held.close())
        last = [thread.submit(lambda: None) for thread in (self._writer, self._speaker)]
        wait(last, _LAST_WRITE_SECONDS)

    def _remove_partial_checkpoints(self, held: Store) -> None:
        """When one write of a save fails, the others go on, for as long as the worker lives."""
        if files.bears(held, self._mark):
            (held / files.CHECKPOINTS).delete_leftovers()

    def _point_to_details(self, outcome: Outcome) -> None:
        if outcome.culprit not in (None, self._process):
            return
        tail = self._tail.decode(errors="replace")
        if self._folder is None:
            self.say(tail.rstrip())
        elif outcome.state == "crashed" and "Traceback (most" in tail:
            self.say(tail[tail.rindex("Traceback (most") :].rstrip())
        else:
            self.say(f"The stacks are in {self._folder / self._log}.")

    def _write_status(self, outcome: Outcome | None) -> None:
        culprit, peers = outcome.culprit if outcome else None, self._group.peers
        status = {
            "state": outcome.state if outcome else "running",
            "step": self.heartbeat.step or 0,
            "phase": self.heartbeat.phase,
            "cause": outcome and outcome.cause,
            "culprit": peers[culprit].id if peers and culprit is not None else culprit,
            "exit_code": outcome and outcome.exit_code,
            "updated": _now(),
            "lost": self._group.losses,
            "token": self._mark.get("token"),
        }

        def write(held: Store) -> None:
            if files.bears(held, self._mark):
                saved_step = max(files.saved_steps(held), default=None)
                files.write_json(held, files.STATUS, status | {"saved_step": saved_step})

        self._later(write)

    def _later(self, write: Callable[[Store], None]) -> None:
        # A full disk is the worker's to report.
        self._writer.submit(lambda: write(self._held) if self._held else None)


def _now() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")
