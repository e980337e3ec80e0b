"""A run's metrics and settings as TensorBoard events."""

import json
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from rn50 import files
from rn50.store import with_retries


class Events:
    """A new file of events. TensorBoard drops what earlier files hold after `step`."""

    def __init__(self, folder: Path, step: int) -> None:
        self._writer = with_retries(_open, folder)
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Adds a point to each of those curves."""
        for name, value in values.items():
            self._write(step, summary=summary.scalar(name, value))

    def write_settings(self, step: int, settings: files.Json) -> None:
        """Adds a start's settings, as text and for the table of hyperparameters."""
        text = textwrap.indent(json.dumps(settings, indent=2), " " * 4)  # Markdown leaves it alone.
        plain = {k: v if isinstance(v, int | float | str) else str(v) for k, v in settings.items()}
        _, start, _ = summary.hparams(plain, {})
        for part in (summary.text("settings", text), start):
            self._write(step, summary=part)

    def _write(self, step: int, **content: object) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        with_retries(self._writer.flush)


def _open(folder: Path) -> EventsWriter:
    folder.mkdir(exist_ok=True)
    return EventsWriter(str(folder / "events"), f".{time.time_ns()}")
