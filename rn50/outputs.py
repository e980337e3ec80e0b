"""The files that a command is asked to write. None takes the place of what the user has made.

The cache has a receipt for each, by which the same command knows its own earlier output.
"""

import contextlib
import csv
import hashlib
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from rn50 import paths, text
from rn50.errors import InputError
from rn50.store import Store


class Output(NamedTuple):
    """A file that `command` may write."""

    path: Path
    command: str

    @classmethod
    def checked(cls, typed: str, command: str, overwrite: bool, *suffixes: str) -> Self:
        """That file, if it can be written. Call it before the work.

        The suffix keeps a slip from overwriting an image or a config.
        """
        path = Path(typed).expanduser().absolute()
        if path.suffix.lower() not in suffixes:
            raise InputError(f"{path} must end in {' or '.join(suffixes)}. Choose another name.")
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file.")
        existing = next(folder for folder in path.parents if os.path.lexists(folder))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(
                f"Cannot write {path}: {existing} is not a folder that you may write in."
            )
        if path.exists() and path.stat().st_size and not overwrite and writer_of(path) != command:
            raise InputError(
                f"{path} exists, and is not as rn50 {command} left it. Choose another name, or "
                "replace it with --overwrite."
            )
        return cls(path, command)

    def require_apart_from(self, inputs: Iterable[Path | None], what: str) -> None:
        """Raises `InputError` if it is one of the command's inputs, which hold `what`."""
        for other in filter(None, inputs):
            if self.path.exists() and other.exists() and self.path.samefile(other):
                raise InputError(f"{self.path} holds {what}, and is not replaced. Choose another.")

    def write(self, content: str | bytes) -> None:
        """Writes the file whole. A failure raises `InputError`."""
        content = content.encode() if isinstance(content, str) else content
        try:
            Store(self.path.parent).create().write(self.path.name, content)
        except OSError as error:
            raise InputError(
                f"Cannot write {self.path}: {error.strerror}. Make room, or choose another place."
            ) from error
        with contextlib.suppress(OSError):  # Without it, the next time takes --overwrite.
            receipt = f"{self.command} {hashlib.sha256(content).hexdigest()}"
            _receipts().create().write(_receipt_name(self.path), receipt)

    def write_table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Writes it as CSV, in which every cell stays text."""
        writer = csv.writer(file := io.StringIO())
        writer.writerow(header)
        writer.writerows(map(text.cell, row) for row in rows)
        self.write(file.getvalue())


def writer_of(path: Path) -> str | None:
    """The command that wrote a file, if nobody has changed it since."""
    with contextlib.suppress(OSError, ValueError):
        command, digest = _receipts().read(_receipt_name(path)).decode().split()
        with path.open("rb") as file:
            return command if hashlib.file_digest(file, "sha256").hexdigest() == digest else None
    return None


def _receipts() -> Store:
    return Store(paths.cache_dir("outputs"))


def _receipt_name(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
