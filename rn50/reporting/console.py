"""What a person sees. rn50's own log records go to the console, and every library's to the log."""

import contextlib
import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rn50.supervision import job
from rn50.text import inline, printable

_log = logging.getLogger(__name__)
_LOG_DESCRIPTOR = 2  # In a worker, it leads to the supervisor and not to the terminal.
_console = Console(quiet=True)
_PROGRESS_LINE_SECONDS = 10


def set_up(stream: TextIO) -> None:
    """Sends rn50's log records to `stream`. Only the leader shows more than its warnings."""
    global _console
    _console = Console(file=stream, soft_wrap=True, markup=False, highlight=False, emoji=False)
    log = open(_LOG_DESCRIPTOR, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
    logging.basicConfig(stream=log, format="%(asctime)s %(message)s", force=True)
    logging.captureWarnings(True)
    # After a failed write, TensorStore's threads raise into nowhere.
    sys.excepthook = lambda *error: logging.error("Unhandled", exc_info=error)
    sys.unraisablehook = lambda error: logging.error("Unhandled", exc_info=error.exc_value)
    own = logging.getLogger("rn50")
    own.setLevel(logging.DEBUG)
    own.addHandler(_ConsoleHandler(logging.INFO if job.is_leader() else logging.WARNING))
    Bar.wanted = job.is_leader() and stream.isatty()


def warn_once(message: str) -> None:
    """Gives a warning that every process of the job has, in the leader alone."""
    _log.log(logging.WARNING if job.is_leader() else logging.DEBUG, message)


def show_table(rows: Mapping[str, str]) -> None:
    """Logs each name beside its text, in two columns."""
    width = max(map(len, rows))
    for name, text in rows.items():
        _log.info(f"{name:<{width}}  {text}")


class Bar:
    """A progress bar with the time left. It shows only on a terminal, and leaves nothing behind."""

    wanted = False

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._title: str | None = None

    @classmethod
    @contextlib.contextmanager
    def shown(cls) -> Iterator["Bar"]:
        """Gives a bar that lasts as long as the block."""
        plain = functools.partial(TextColumn, markup=False)
        progress = Progress(
            *(plain("{task.description}"), BarColumn(), MofNCompleteColumn()),
            *(TimeRemainingColumn(), plain("left")),
            console=_console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=300,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not cls.wanted,
        )
        with progress if cls.wanted else contextlib.nullcontext():
            if cls.wanted:
                _console.show_cursor()  # This process may be killed, and could not bring it back.
            yield cls(progress)

    def update(self, title: str, done: int, total: int) -> None:
        """Moves the bar. A new title starts it afresh."""
        if not self.wanted:
            return
        if title != self._title:
            for task in self._progress.task_ids:
                self._progress.remove_task(task)
            self._title = title
            self._progress.add_task(inline(title), total=total, completed=done)
        self._progress.update(self._progress.task_ids[0], completed=done)


class _ConsoleHandler(logging.Handler):
    """Prints log records above the bar, or warnings on stderr where there is no bar."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = ("Warning: " if warning else "") + printable(record.getMessage())
        with contextlib.suppress(OSError):  # A closed terminal or pipe must not end a run.
            if Bar.wanted:
                _console.print(text, style="yellow" if warning else None)
            else:
                print(text, file=sys.stderr if warning else _console.file, flush=True)


@contextlib.contextmanager
def showing_progress(phase: str | None) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function that shows progress: a bar on a terminal, or now and then a line.

    Each call restarts the deadline of `phase`, since work that advances is no stall.
    """
    next_line, lock = time.monotonic() + 2, threading.Lock()

    def advance() -> None:
        if phase:  # Or else the work keeps its own deadlines.
            job.phase(phase)

    def progress(title: str, done: int, total: int) -> None:
        nonlocal next_line
        with lock:
            advance()
            bar.update(title, done, total)
            if not bar.wanted and time.monotonic() > next_line:
                next_line = time.monotonic() + _PROGRESS_LINE_SECONDS
                _log.info(f"{title}: {done / total:.0%}")

    advance()
    with Bar.shown() as bar:
        yield progress
