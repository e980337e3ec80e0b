"""Paths that may lie in a bucket, so that the code which reads data need not know where it is."""

import errno
import fnmatch
import functools
import io
import os
import re
import stat
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path, PosixPath
from typing import Any, NamedTuple, Self

from rn50.buckets import requests

URL_STARTS = b"s3://", b"gs://"

_URL = re.compile(r"(s3|gs):/")  # A plain `Path` leaves only one of the two slashes.
_BLOCK_BYTES, _BLOCKS_KEPT = 2**22, 4  # A request takes as long as reading megabytes does.


def is_in_bucket(path: str | os.PathLike[str]) -> bool:
    """Whether it begins with `s3://` or `gs://`."""
    return bool(_URL.match(os.fspath(path)))


def as_path(text: str | os.PathLike[str]) -> Path:
    """As `Path`, and a `BucketPath` for a bucket's URL."""
    return BucketPath(text) if is_in_bucket(text) else Path(text)


def absolute(typed: str | os.PathLike[str]) -> Path:
    """The place that a user has typed, with no `~` or `..` left in it."""
    if is_in_bucket(typed):
        return BucketPath(os.path.normpath(typed))
    return Path(os.path.abspath(os.path.expanduser(typed)))


class Entry(NamedTuple):
    """A name in a bucket's folder. It stands in for an `os.DirEntry`."""

    name: str
    path: str
    file: requests.Object | None  # None for a folder.

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        """Whether it is a folder."""
        return self.file is None

    def is_file(self) -> bool:
        """Whether it is a file."""
        return self.file is not None

    def is_symlink(self) -> bool:
        """A bucket has no links."""
        return False


def scandir(folder: Path) -> Generator[os.DirEntry[str] | Entry]:
    """As `os.scandir`. A bucket's folder may be as it was when this process first looked."""
    if isinstance(folder, BucketPath):
        yield from _entries(str(folder))
    else:
        with os.scandir(folder) as found:
            yield from found


class BucketPath(PosixPath):
    """A file or a folder in a bucket, to read. The functions of `os` cannot take it."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    def absolute(self) -> Self:
        """A URL is absolute."""
        return self

    def resolve(self, strict: bool = False) -> Self:
        """A bucket has no links."""
        return self

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """Its kind and size. Its time is a checksum of its version, or of a folder's entries."""
        file = requests.head(str(self)) if len(self.parts) > 2 else None
        content = file or (len(self.parts) > 1 and _entries(str(self)))
        if not content:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        fields = stat.S_IFREG if file else stat.S_IFDIR, 0, 0, 1, 0, 0, file.size if file else 0
        return os.stat_result(
            (*fields, 0, 0, 0), {"st_mtime_ns": zlib.crc32(ascii(content).encode())}
        )

    def iterdir(self) -> Generator[Self]:
        """The paths in this folder."""
        return (self / entry.name for entry in _entries(str(self)))

    def glob(self, pattern: str, **_: Any) -> Iterator[Self]:  # type: ignore[override]
        """The paths in this folder whose names match."""
        return (path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, pattern))

    def read_bytes(self) -> bytes:
        """The whole file, by one request."""
        return requests.get(str(self))

    def open(self, mode: str = "r", buffering: int = -1, *text: Any, **named: Any) -> Any:
        """Opens the file to read. Only the parts that are read are fetched."""
        file = io.BufferedReader(_File(str(self), self.stat().st_size))
        return file if "b" in mode else io.TextIOWrapper(file, *text, **named)


class _File(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._size, self._position = size, 0
        self._block = functools.lru_cache(_BLOCKS_KEPT)(
            lambda number: requests.get(url, number * _BLOCK_BYTES, _BLOCK_BYTES)
        )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        number, start = divmod(self._position, _BLOCK_BYTES)
        part = (
            self._block(number)[start : start + len(buffer)] if self._position < self._size else b""
        )
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


@functools.lru_cache(64)
def _entries(url: str) -> list[Entry]:
    folders, files = requests.children(url)
    found = {file.url: file for file in files} | dict.fromkeys(folders)
    return [Entry(path.rpartition("/")[2], path, found[path]) for path in sorted(found)]
