"""Small reads from a large file, through one small buffer."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from input_pipeline.errors import DamagedFileError
from rn50.buckets.paths import is_in_bucket

_WINDOW_BYTES = 2048


class Span(NamedTuple):
    """A range of bytes in a file."""

    start: int
    end: int

    @property
    def length(self) -> int:
        """How many bytes it covers."""
        return self.end - self.start


class Window:
    """Reads small parts of a large file.

    `place` is for the reader to set: it is the offset that a message about damage names.
    """

    def __init__(self, file: IO[bytes] | None = None, content: bytes = b"") -> None:
        """Over an open file, or over bytes that are at hand."""
        self.size = file.seek(0, os.SEEK_END) if file else len(content)
        self.place = 0
        self._file = file
        self._buffer, self._start = content, 0

    def read(self, position: int, count: int) -> bytes:
        """Exactly `count` bytes from that position. Raises `ValueError` past the end."""
        start = position - self._start
        if start < 0 or start + count > len(self._buffer):
            if not (self._file and 0 <= position <= self.size - count):
                raise ValueError("it is cut short")
            self._file.seek(position)
            self._buffer = self._file.read(max(count, _WINDOW_BYTES))
            self._start, start = position, 0
            if count > len(self._buffer):
                raise ValueError("it was cut short while it was being read")
        return self._buffer[start : start + count]

    def text(self, span: Span) -> bytes:
        """The bytes of a short field, such as a name."""
        if span.length > 2**16:
            raise ValueError("a name is far too long")
        return self.read(span.start, span.length)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Window]:
    """Gives a window on a file. A `ValueError` in the block becomes a `DamagedFileError`."""
    with path.open("rb", buffering=0) as file:
        if not is_in_bucket(path):  # Or the kernel would read ahead, through the images.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        window = Window(file)
        try:
            yield window
        except ValueError as error:
            raise DamagedFileError(path, window.place, error) from error
