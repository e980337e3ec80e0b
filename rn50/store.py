"""All that rn50 knows of file systems: atomic writes, locks, and the errors that are worth a retry.

A `Store` holds files by name. Its methods promise results, such as a write that is whole or absent,
and never a rename or an `fsync`, so that a bucket could keep the same promises by other means.
"""

import contextlib
import dataclasses
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self, TypeVar, TypeVarTuple

import tenacity

from rn50.errors import RunError, StorageError

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

retry_seconds = 30.0
"""How long this process retries one operation. A job with a short deadline lowers it."""

# These say nothing of the file. Lustre gives ESHUTDOWN to an evicted client, and FUSE ENOTCONN.
_TRANSIENT = (
    *(errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.EREMOTEIO),
    *(errno.ESHUTDOWN, errno.ENOTCONN, errno.ECONNABORTED, errno.ECONNRESET, errno.ECONNREFUSED),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM),
)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # The last is Cray DVS's ENOTSUPP.
_LEAST_RETRIES = 5  # A pause of the whole job can use up the time, so these are always made.
_DOOMED = ".deleted-tmp"


class LockedError(Exception):
    """Another process holds the lock."""


@dataclasses.dataclass(frozen=True)
class Store:
    """The files below a folder. Every operation is retried after a transient error."""

    path: Path

    def __truediv__(self, name: str) -> "Store":
        return Store(self.path / name)

    def read(self, name: str) -> bytes:
        """A file's bytes, which are none if it is absent."""
        try:
            return with_retries((self.path / name).read_bytes)
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def names(self) -> list[str]:
        """The names at its top. Unlike `glob`, it never takes an unreadable folder for empty."""
        try:
            return with_retries(os.listdir, self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def create(self) -> Self:
        """Makes its folder, if that is absent. Writing never does, so nothing deleted returns."""
        with_retries(lambda: self.path.mkdir(parents=True, exist_ok=True))
        return self

    def write(
        self, name: str, content: str | bytes, mode: int = 0o666, scratch: "Store | None" = None
    ) -> None:
        """Writes a file, so that a reader or a crash finds the old one or the new, never a part.

        A process that is killed leaves the unfinished file behind, in `scratch` if that is given.
        """

        def attempt() -> None:
            with self.writing(name, mode, scratch) as file:
                file.write(content.encode() if isinstance(content, str) else content)

        with_retries(attempt)

    @contextlib.contextmanager
    def writing(
        self, name: str, mode: int = 0o666, scratch: "Store | None" = None
    ) -> Iterator[IO[bytes]]:
        """As `write`, for content that is made in pieces. It is not retried."""
        partial = (scratch or self).path / f".{name}.{uuid.uuid4().hex[:8]}"
        try:
            with _synced(partial, mode) as file:
                yield file
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def writing_part(self, name: str, offset: int) -> Iterator[IO[bytes]]:
        """Opens a large file at that offset. What the block writes is on disk when it ends."""
        with _synced(self.path / name) as file:
            file.seek(offset)
            yield file

    def append(self, name: str, text: str) -> None:
        """Adds text to the end of a file. A retry writes over what the failed attempt left."""
        end = None

        def attempt() -> None:
            nonlocal end
            with open(os.open(self.path / name, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                end = file.seek(0, os.SEEK_END) if end is None else file.seek(end)
                file.write(text.encode())

        with_retries(attempt)

    def move(self, name: str, target: "Store", new_name: str) -> None:
        """Moves a file or a folder to another store on the same storage."""
        with_retries((self.path / name).rename, target.path / new_name)

    def delete(self, name: str) -> None:
        """Deletes a folder, so that a kill leaves no half of it under its name."""
        self.move(name, self, name + _DOOMED)
        shutil.rmtree(self.path / (name + _DOOMED), ignore_errors=True)

    def delete_leftovers(self, names: str) -> None:
        """Deletes what unfinished saves and deletions have left of the folders with such names."""
        with contextlib.suppress(OSError):  # They only take room, and a later call gets them.
            for partial in self.path.glob(f"{names}.*-tmp*"):
                shutil.rmtree(partial, ignore_errors=True)

    def lock(self, name: str, wait_seconds: float = 0) -> IO[bytes] | None:
        """Takes a lock, which lasts until the result is closed or this process ends in any way.

        It returns None where the storage has no locks, and raises `LockedError` if it is taken.
        """
        file = with_retries(lambda: (self.path / name).open("ab"))
        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(BlockingIOError),
            stop=tenacity.stop_after_delay(wait_seconds),
            wait=tenacity.wait_fixed(0.1),
            reraise=True,
        )
        try:
            attempts(fcntl.flock, file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            file.close()
            if isinstance(error, BlockingIOError):
                raise LockedError from None
            if error.errno not in _NO_LOCKS:
                raise
            return None
        return file

    def pinned(self) -> "Store":
        """A store that stays this very folder, even if it is renamed and another takes its name."""
        descriptor = with_retries(os.open, self.path, os.O_PATH | os.O_DIRECTORY)
        return Store(Path(f"/proc/self/fd/{descriptor}"))

    def refresh(self) -> None:
        """Makes NFS forget that the folder, or a name in it, was absent."""
        for folder in (self.path.parent, self.path):
            with contextlib.suppress(OSError):
                os.listdir(folder)


def is_transient(error: BaseException) -> bool:
    """Whether it is an error that network storage gives now and then, such as a stale handle."""
    return isinstance(error, OSError) and error.errno in _TRANSIENT


def with_retries(action: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """Calls `action`, and again after each transient error, for up to `retry_seconds`."""
    try:
        return action(*arguments)  # Every image is read by way of this, so it must cost nothing.
    except OSError as error:
        if not is_transient(error):
            raise
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_before_delay(retry_seconds)
        & tenacity.stop_after_attempt(_LEAST_RETRIES),
        wait=tenacity.wait_exponential(0.02, max=2),
        reraise=True,
    )(action, *arguments)


def read_through(path: Path | bytes) -> None:
    """Reads a whole file, after a library that keeps no `errno` has failed on it.

    If the storage is at fault, this raises the `OSError`. If not, it is the file's content.
    """
    with open(path, "rb") as file:
        while file.read(2**24):
            pass


@contextlib.contextmanager
def naming_errors(kind: type[RunError], place: object = "the run folder") -> Iterator[None]:
    """Turns an `OSError` in the block into that kind, or into `StorageError` if it is transient.

    The message names the error's own file, or else `place`.
    """
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        if error.filename:  # Its folder may be a pinned one, whose path would tell a user nothing.
            folder, name = os.path.split(os.fsdecode(error.filename))
            place = os.path.join(os.path.realpath(folder), name)
        raise (StorageError if is_transient(error) else kind)(
            f"Cannot use {place}: {error.strerror}. Check that it exists, that you have access to "
            "it and that the disk has room, then run the same command."
        ) from error


@contextlib.contextmanager
def _synced(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
