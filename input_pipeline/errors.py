"""The exceptions that this package raises."""

import contextlib
from pathlib import Path

from rn50 import store
from rn50.errors import InputError, StoppedError


class DataError(InputError):
    """The data is missing or unusable. The message says what, where, and what to do."""


class DamagedFileError(DataError):
    """A shard, an archive or a database cannot be followed past some byte."""

    def __init__(self, path: Path, offset: int, reason: object) -> None:
        super().__init__(f"{path} is damaged at byte {offset}: {reason}. Copy or make it again.")


class NotInPlaceError(DataError):
    """The format has no random access, so it must be prepared first."""


class NoTestSplitError(DataError):
    """The test split was asked for, and the data has none."""


class BadImageError(Exception):
    """One example is unusable, and the rest may be fine. The message is only the reason."""


class DecoderLostError(StoppedError):
    """A process that decodes images has ended. The same command resumes."""

    state = "interrupted"


def naming_unreadable_files(
    place: object = "a file of the data",
) -> contextlib.AbstractContextManager[None]:
    """Turns an `OSError` in the block into `DataError`, or if transient into `StorageError`."""
    return store.naming_errors(DataError, place)
