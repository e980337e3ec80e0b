"""A `Store` in a bucket, and the local copy that keeps its delays away from the training loop."""

import contextlib
import errno
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from rn50.buckets import requests
from rn50.buckets.paths import absolute, is_in_bucket
from rn50.errors import RunError
from rn50.store import TOKEN_PREFIX, LockedError, Store, with_retries

# Orbax puts it in every checkpoint, so a run that was copied to a bucket has it too.
_LAST_FILE = "_CHECKPOINT_METADATA"
_UPLOAD_SECONDS = 2  # GCS takes one write a second for each file.


def store_at(typed: str | os.PathLike[str]) -> Store:
    """The store in that folder or bucket."""
    if is_in_bucket(typed):
        return Bucket(absolute(typed))
    return Store(Path(os.path.expanduser(typed)).absolute())


class Bucket(Store):
    """The files below a URL. It keeps `Store`'s promises by conditional writes.

    A fenced write reads the file's version, checks its token, and writes only over that version.
    So a request that the network has held up cannot replace what a later owner has written.
    """

    def names(self) -> list[str]:
        """The names at its top."""
        folders, files = with_retries(requests.children, str(self.path))
        return [url.rpartition("/")[2] for url in (*folders, *(file.url for file in files))]

    def folders(self) -> list[str]:
        """The names of the folders that `writing_folder` has finished."""
        parts = (name.partition("/") for name in with_retries(requests.below, str(self.path)))
        return [folder for folder, _, rest in parts if rest == _LAST_FILE]

    def create(self) -> Self:
        """A bucket has no empty folders."""
        return self

    def write(self, name: str, content: str | bytes, mode: int = 0o666) -> None:
        """Writes a file whole. The bucket's own rules say who may read it."""
        self.upload(name, content.encode() if isinstance(content, str) else content)

    def upload(self, name: str, content: bytes | Path) -> None:
        """As `write`, and the content may be a local file."""

        def attempt() -> None:
            found = requests.head(self._url(name))
            self._require_token()
            try:
                requests.put(self._url(name), content, found)
            except requests.ConflictError:
                raise OSError(errno.EAGAIN, "something else writes it", self._url(name)) from None

        with_retries(attempt)

    def write_once(self, name: str, content: str) -> None:
        """Writes a file, unless there is one. Of several processes that try, just one does."""
        with contextlib.suppress(requests.ConflictError):
            with_retries(requests.put, self._url(name), content.encode(), None)

    @contextlib.contextmanager
    def holding(self, name: str, content: str) -> Iterator[None]:
        """Keeps a file for as long as the block lasts."""
        self.write_once(name, content)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                requests.delete(self._url(name))

    def append(self, name: str, text: str) -> None:
        """Adds text to a file, by writing all of it again."""
        self.write(name, self.read(name) + text.encode())

    @contextlib.contextmanager
    def writing_folder(self, name: str) -> Iterator[Path]:
        """Gives a local path to make a folder at. It counts once its last file has been sent."""
        with tempfile.TemporaryDirectory(prefix="rn50-") as scratch:
            yield (made := Path(scratch, name))
            self.delete(name)
            files = (path for path in made.rglob("*") if path.is_file())
            for path in sorted(files, key=lambda path: path == made / _LAST_FILE):
                self.upload(str(path.relative_to(scratch)), path)

    @contextlib.contextmanager
    def local(self, name: str) -> Iterator[Path]:
        """Gives a local copy of a folder."""
        with tempfile.TemporaryDirectory(prefix="rn50-") as scratch:
            for inner in with_retries(requests.below, self._url(name)):
                (copy := Path(scratch, name, inner)).parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(self.read(f"{name}/{inner}"))
            yield Path(scratch, name)

    def move(self, name: str, target: Store, new_name: str) -> None:
        """Moves a folder."""
        for inner in with_retries(requests.below, self._url(name)):
            target.write(f"{new_name}/{inner}", self.read(f"{name}/{inner}"))
        self.delete(name)

    def delete(self, name: str) -> None:
        """Deletes a folder. It stops counting before any of its content goes."""
        for inner in sorted(with_retries(requests.below, self._url(name)), key=_LAST_FILE.__ne__):
            with_retries(self._require_token)
            with_retries(requests.delete, self._url(f"{name}/{inner}"))

    def delete_leftovers(self) -> None:
        """Deletes what unfinished writes and deletions have left of its numbered folders."""
        with contextlib.suppress(OSError):
            for name in filter(str.isdecimal, set(self.names()) - set(self.folders())):
                self.delete(name)

    def lock(self, name: str, wait_seconds: float = 0) -> None:
        """A bucket has no locks."""

    def seize(self, token: str, name: str, expected: bytes, content: str) -> Store:
        """As `Store.seize`. The file is replaced by a conditional write."""
        own = TOKEN_PREFIX + token
        self.write_once(own, "")
        others = [
            other for other in self.names() if other.startswith(TOKEN_PREFIX) and other != own
        ]
        found = with_retries(requests.head, self._url(name))
        if self.read(name) == expected:
            with contextlib.suppress(requests.ConflictError, FileNotFoundError):
                with_retries(requests.put, self._url(name), content.encode(), found)
        is_won = self.read(name) == content.encode()  # A write may land, and its answer be lost.
        for other in others if is_won else [own]:
            with_retries(requests.delete, self._url(other))
        if not is_won:
            raise LockedError
        return self.fenced(token)

    def fenced(self, token: str) -> Store:
        """As `Store.fenced`, with a local copy in front."""
        return Mirror(Bucket(self.path, self.path / (TOKEN_PREFIX + token)))

    def pinned(self) -> Self:
        """A bucket's folder cannot be renamed."""
        return self

    def refresh(self) -> None:
        """A bucket shows each write at once."""

    def _url(self, name: str) -> str:
        return f"{self.path}/{name}"

    def _require_token(self) -> None:
        if self.scratch and not requests.head(str(self.scratch)):
            raise FileNotFoundError(errno.ENOENT, "this job no longer has it", str(self.path))


class Mirror(Store):
    """A local folder that stands in for a bucket's. A thread uploads whatever changes in it.

    So a row of metrics costs the loop no request, and libraries that need a folder have one. A
    store that `/` gives is the bucket's own.
    """

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="rn50-")))
        self._bucket = bucket
        self._sent: dict[Path, tuple[int, int, int]] = {}
        self._sending, self._closed = threading.Lock(), threading.Event()
        self._has_failed = False
        threading.Thread(target=self._keep_sending, daemon=True).start()

    def __truediv__(self, name: str) -> Store:
        return self._bucket / name

    @property
    def shown(self) -> Path:
        """The bucket's URL."""
        return self._bucket.path

    @property
    def is_surely_held(self) -> bool:
        """Whether the last upload went through, which it does only for the run's owner."""
        return not self._has_failed

    def read(self, name: str) -> bytes:
        """A file's bytes, with what has not been uploaded yet."""
        return super().read(name) if (self.path / name).exists() else self._bucket.read(name)

    def append(self, name: str, text: str) -> None:
        """Adds text to a file, which is fetched first if it has no copy yet."""
        if not (self.path / name).exists():
            (self.path / name).parent.mkdir(exist_ok=True)
            self.write(name, self._bucket.read(name))
        super().append(name, text)

    def delete(self, name: str) -> None:
        """Deletes a folder of the bucket's."""
        self._bucket.delete(name)

    def flush(self) -> None:
        """Uploads what has changed."""
        with self._sending:
            try:
                for path in sorted(self.path.rglob("[!.]*")):
                    status = path.stat()
                    stamp = status.st_ino, status.st_size, status.st_mtime_ns
                    if path.is_file() and self._sent.get(path) != stamp:
                        self._bucket.upload(str(path.relative_to(self.path)), path.read_bytes())
                        self._sent[path] = stamp
            except BaseException:
                self._has_failed = True
                raise
            self._has_failed = False

    def close(self) -> None:
        """Deletes the local copy."""
        self._closed.set()
        shutil.rmtree(self.path, ignore_errors=True)

    def _keep_sending(self) -> None:
        while not self._closed.wait(_UPLOAD_SECONDS):
            with contextlib.suppress(OSError, RunError):  # The next checkpoint's `flush` raises it.
                self.flush()
