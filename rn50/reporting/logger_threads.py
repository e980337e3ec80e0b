"""Runs each of `config.loggers` on a thread of its own, where it can cost the run nothing."""

import contextlib
import functools
import json
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from traceback import format_exception
from types import TracebackType
from typing import Self

from rn50 import files, seams, store
from rn50.buckets.paths import as_path
from rn50.config import redaction, settings
from rn50.errors import RunError
from rn50.loggers import RunInfo
from rn50.supervision import job

_log = logging.getLogger(__name__)
_sending = threading.Lock()


class Loggers:
    """Hands rows to the loggers. Leaving it closes them, and waits a bounded time for that."""

    def __init__(self, loggers: Iterable[seams.Logger], run: RunInfo, first: int = 0) -> None:
        self.state = "finished"  # For their `end`, unless an error has its own.
        numbered = enumerate(loggers, first)
        self._threads = [_Thread(f"loggers[{n}]", own, run) for n, own in numbered]

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind and not issubclass(kind, RunError):  # A crash is reported at once.
            return
        deadline = time.monotonic() + store.retry_seconds
        for thread in self._threads:
            thread.rows.put(error.state if isinstance(error, RunError) else self.state)
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
            if thread.is_alive():
                thread.warn("has not finished, so it may lack the last rows")

    def send(self, row: files.Json) -> None:
        """Queues a copy of the row for each logger, and returns at once."""
        for thread in self._threads:
            thread.rows.put(dict(row))
            if (since := thread.busy_since) and time.monotonic() - since > store.retry_seconds:
                thread.warn("seems to hang")


class _Thread(threading.Thread):
    def __init__(self, name: str, logger: seams.Logger, run: RunInfo) -> None:
        super().__init__(name=name, daemon=True)
        self.rows: queue.SimpleQueue[files.Json | str] = queue.SimpleQueue()  # Then the state.
        self.busy_since: float | None = None
        self._logger, self._run_info = logger, run
        self._warned: set[str] = set()
        self.start()

    def run(self) -> None:
        start, end, close = (getattr(self._logger, n, None) for n in ("start", "end", "close"))
        if start and not self._call(functools.partial(start, self._run_info)):
            return
        self._call(lambda: job.at_exit(self.name, getattr(self._logger, "after_death", None)))
        while not isinstance(row := self.rows.get(), str):
            self._call(functools.partial(self._logger, row))
        if end and self._call(functools.partial(end, row)):
            job.at_exit(self.name, None)
        if close:
            self._call(close)

    def warn(self, problem: str, detail: str = "") -> None:
        """Each problem is told once."""
        if problem not in self._warned:
            self._warned.add(problem)
            _log.warning(
                f"{self.name} {problem}{detail}. The run and its {files.METRICS} are unharmed."
            )

    def _call(self, call: Callable[[], object]) -> bool:
        self.busy_since = time.monotonic()
        try:
            call()
        except BaseException as error:  # It is the user's own program, and may even exit.
            said, trace = (
                redaction.message(text, self._logger)
                for text in (str(error), "".join(format_exception(error)))
            )
            _log.debug(f"{self.name} failed.\n{trace}")
            self.warn(f"raised {type(error).__name__}", f": {said.strip().rstrip('.')[:300]}")
            return False
        finally:
            self.busy_since = None
        return True


class Forwarder:
    """Stands in a run's process for a logger that lives in the process of `rn50.train`'s caller."""

    def __init__(self, pipe: int, number: int, logger: seams.Logger) -> None:
        self._pipe, self._number = pipe, number
        self.__qualname__ = settings.name_of(logger).partition("(")[0]  # For the run's record.

    def start(self, run: RunInfo) -> None:
        """Tells the logger which run it has."""
        self._send(run=[run.id, str(run.folder), run.settings])

    def __call__(self, row: files.Json) -> None:
        """Passes a row on."""
        self._send(row=row)

    def end(self, state: str) -> None:
        """Passes the run's last state on."""
        self._send(state=state)

    def _send(self, **message: object) -> None:
        with _sending, open(self._pipe, "w", closefd=False) as pipe:
            print(json.dumps({"logger": self._number, **message}), file=pipe)


@contextlib.contextmanager
def receiving(loggers: Sequence[seams.Logger]) -> Iterator[int]:
    """Gives a pipe for those loggers' `Forwarder`s. After the block, they have had every row."""
    ours, theirs = os.pipe()
    receiver = threading.Thread(target=_receive, args=(ours, loggers), daemon=True)
    receiver.start()
    try:
        yield theirs
    finally:
        os.close(theirs)
        receiver.join()


def _receive(pipe: int, loggers: Sequence[seams.Logger]) -> None:
    started: dict[int, Loggers] = {}
    with contextlib.ExitStack() as stack, open(pipe) as lines:
        for message in (json.loads(line) for line in lines if line.endswith("\n")):
            number = message["logger"]
            if "row" in message:
                started[number].send(message["row"])
            elif "state" in message:
                started[number].state = message["state"]
            elif number not in started:  # A run starts again after a crash of the decoder.
                run_id, folder, recorded = message["run"]
                own = Loggers([loggers[number]], RunInfo(run_id, as_path(folder), recorded), number)
                own.state = "crashed"  # Unless the run lives to say otherwise.
                started[number] = stack.enter_context(own)
