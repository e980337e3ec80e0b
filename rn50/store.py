"""All that rn50 knows of file systems: atomic writes, locks, and the errors that are worth a retry.

A `Store` holds files by name. Its methods promise results, such as a write that is whole or absent,
and never a rename or an `fsync`, so that a bucket can keep the same promises by other means.
"""

import contextlib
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
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EKEYEXPIRED),
)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # The last is Cray DVS's ENOTSUPP.
_LEAST_RETRIES = 5  # A pause of the whole job can use up the time, so these are always made.
_UNFINISHED = ".unfinished"
_VALID = "valid"  # A file in the folder of a token.
TOKEN_PREFIX = ".job-"


class LockedError(Exception):
    """Another process holds the lock, or has seized the store first."""


class Store:
    """The files below a folder. Every operation is retried after a transient error.

    Unfinished files lie in `scratch`, or else beside their targets.
    """

    def __init__(self, path: Path, scratch: Path | None = None, is_fenced: bool = False) -> None:
        self.path, self.scratch, self._is_fenced = path, scratch, is_fenced

    def __truediv__(self, name: str) -> "Store":
        return type(self)(self.path / name, self.scratch, self._is_fenced)

    @property
    def shown(self) -> Path:
        """Where it is now, for messages. Linux adds " (deleted)" to a pinned one that is gone."""
        return self.path.resolve()

    @property
    def is_surely_held(self) -> bool:
        """Whether its owner can know that it still is the owner, without a look."""
        return False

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

    def folders(self) -> list[str]:
        """Its `names`, less any folder that is half written or half deleted."""
        names = self.names()
        return [name for name in names if name + _UNFINISHED not in names]

    def create(self) -> Self:
        """Makes its folder, if that is absent. Writing never does, so nothing deleted returns."""
        with_retries(self._require_token)
        with_retries(lambda: self.path.mkdir(parents=True, exist_ok=True))
        return self

    def write(self, name: str, content: str | bytes, mode: int = 0o666) -> None:
        """Writes a file, so that a reader or a crash finds the old one or the new, never a part."""

        def attempt() -> None:
            with self.writing(name, mode) as file:
                file.write(content.encode() if isinstance(content, str) else content)

        with_retries(attempt)

    @contextlib.contextmanager
    def writing(self, name: str, mode: int = 0o666) -> Iterator[IO[bytes]]:
        """As `write`, for content that is made in pieces. It is not retried."""
        partial = (self.scratch or self.path) / f".{Path(name).name}.{uuid.uuid4().hex[:8]}"
        try:
            with _synced(partial, mode) as file:
                yield file
            self._rename(partial, self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def writing_part(self, name: str, offset: int) -> Iterator[IO[bytes]]:
        """Opens a large file at that offset. What the block writes is on disk when it ends."""
        with _synced(self.path / name) as file:
            file.seek(offset)
            yield file

    def write_once(self, name: str, content: str) -> None:
        """Writes a file, unless there is one. Of several processes that try, just one does.

        It must be the only file of this store, whose folder appears with it. A rename never
        replaces a folder that has a file.
        """
        made = Store(self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex[:8]}")).create()
        try:
            made.write(name, content)
            with_retries(self._rename, made.path, self.path)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
        finally:
            shutil.rmtree(made.path, ignore_errors=True)

    @contextlib.contextmanager
    def holding(self, name: str, content: str) -> Iterator[None]:
        """Keeps a private file for as long as the block lasts, and leaves no new folder behind."""
        new = [path for path in (self.path, *self.path.parents) if not os.path.lexists(path)]
        try:
            self.create().write(name, content, 0o600)
            yield
        finally:
            with contextlib.suppress(OSError):
                (self.path / name).unlink(missing_ok=True)
                for folder in new:
                    folder.rmdir()

    def append(self, name: str, text: str) -> None:
        """Adds text to the end of a file. A retry writes over what the failed attempt left."""
        end = None

        def attempt() -> None:
            nonlocal end
            with open(os.open(self.path / name, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                self._require_token()  # After the opening, since a later owner replaces the file.
                end = file.seek(0, os.SEEK_END) if end is None else file.seek(end)
                file.write(text.encode())

        with_retries(attempt)

    @contextlib.contextmanager
    def writing_folder(self, name: str) -> Iterator[Path]:
        """Gives a path to make a folder at. It counts among `folders` only once it is whole.

        That holds even where a rename is a slow copy, as in a mounted bucket.
        """
        made = self._near(self.scratch) / f"{name}.{uuid.uuid4().hex[:8]}-tmp"
        try:
            yield made / name
            with self._unfinished(name):
                if name in self.names():
                    with_retries(self._rename, self.path / name, made / "replaced")
                with_retries(self._rename, made / name, self.path / name)
        finally:
            shutil.rmtree(made, ignore_errors=True)

    @contextlib.contextmanager
    def local(self, name: str) -> Iterator[Path]:
        """Gives the path of a folder, for a library that reads it."""
        yield self.path / name

    def move(self, name: str, target: "Store", new_name: str) -> None:
        """Moves a folder to another store."""
        with self._unfinished(name):
            with_retries(self._rename, self.path / name, target.path / new_name)

    def delete(self, name: str) -> None:
        """Deletes a folder, so that a kill leaves no half of it among `folders`."""
        with self._unfinished(name), contextlib.suppress(FileNotFoundError):
            with_retries(shutil.rmtree, self.path / name)

    def delete_leftovers(self) -> None:
        """Deletes what unfinished writes and deletions have left of its numbered folders."""
        with contextlib.suppress(OSError):  # They only take room, and a later call gets them.
            self._require_token()
            for place in filter(None, (self.path, self.scratch)):
                for partial in place.glob("[0-9]*.*-tmp*"):
                    shutil.rmtree(partial, ignore_errors=True)
            for mark in self.path.glob(f"*{_UNFINISHED}"):
                self.delete(mark.stem)

    def flush(self) -> None:
        """Waits until all that has been written is stored. In a folder, it already is."""

    def close(self) -> None:
        """Lets go of any local copy."""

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

    def break_lock(self, name: str) -> None:
        """Frees a lock, even if a frozen process holds it."""
        self.write(name, b"")

    def seize(self, token: str, name: str, expected: bytes, content: str) -> "Store":
        """Makes `token` the only valid one, and writes the file `name`. Returns its fenced store.

        It raises `LockedError` if that file no longer holds `expected`.
        """
        own = (self / (TOKEN_PREFIX + token)).create()
        with_retries((own.path / _VALID).touch)
        others = [
            self / n for n in self.names() if n.startswith(TOKEN_PREFIX) and n != own.path.name
        ]
        is_won = self.read(name) == expected
        for other in others if is_won else [own]:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                with_retries((other.path / _VALID).unlink)
            shutil.rmtree(other.path, ignore_errors=True)
        if not is_won:
            raise LockedError
        (held := self.fenced(token)).write(name, content)
        return held

    def fenced(self, token: str) -> "Store":
        """This store, for as long as that token is valid. After that, every change fails.

        Each file is made in the token's own folder, and renamed from there. Once that folder has
        been deleted, the file system refuses even a write that had begun before.
        """
        return Store(self.path, (self / (TOKEN_PREFIX + token)).pinned().path, is_fenced=True)

    def pinned(self) -> "Store":
        """A store that stays this very folder, even if it is renamed and another takes its name."""
        descriptor = with_retries(os.open, self.path, os.O_PATH | os.O_DIRECTORY)
        return Store(Path(f"/proc/self/fd/{descriptor}"))

    def refresh(self) -> None:
        """Makes NFS forget that the folder, or a name in it, was absent."""
        for folder in (self.path.parent, self.path):
            with contextlib.suppress(OSError):
                os.listdir(folder)

    @contextlib.contextmanager
    def _unfinished(self, name: str) -> Iterator[None]:
        """Keeps a folder out of `folders` in the block, and after a block that has failed."""
        self.write(name + _UNFINISHED, b"")
        yield
        with_retries(self._require_token)
        with_retries((self.path / (name + _UNFINISHED)).unlink, True)

    def _rename(self, source: Path, target: Path) -> None:
        self._require_token()
        try:
            source.replace(target)
        except FileNotFoundError:
            self._require_token()
            if source.exists() or not target.exists():  # Or an earlier try has landed, and failed.
                raise
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.move(source, target)

    def _near(self, scratch: Path | None) -> Path:
        """`scratch`, unless this folder is a link to other storage, which no rename could reach."""
        devices = {
            with_retries(place.stat).st_dev for place in (self.create().path, scratch) if place
        }
        return scratch if scratch and len(devices) == 1 else self.path

    def _require_token(self) -> None:
        if self.scratch and self._is_fenced:
            os.close(os.open(self.scratch / _VALID, os.O_RDONLY))  # NFS may cache a `stat`.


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
        remedy = "that it exists, that you have access to it and that the disk has room"
        if "://" in str(error.filename):
            place, remedy = error.filename, "the URL, your credentials and the network"
        elif (
            error.filename
        ):  # Its folder may be a pinned one, whose path would tell a user nothing.
            folder, name = os.path.split(os.fsdecode(error.filename))
            place = os.path.join(os.path.realpath(folder), name)
        raise (StorageError if is_transient(error) else kind)(
            f"Cannot use {place}: {error.strerror}. Check {remedy}, then run the same command."
        ) from error


@contextlib.contextmanager
def _synced(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
