"""The index: a table of where every example's bytes lie, and its label."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from input_pipeline.errors import DataError

WHOLE_FILE = -1  # As a length. It spares indexing a `stat` of every image.


@dataclasses.dataclass(frozen=True)
class Split:
    """Example `i` is `lengths[i]` bytes at `offsets[i]` of `root / files[file_ids[i]]`."""

    root: Path
    files: NDArray[np.bytes_]
    file_ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]
    labels: NDArray[np.int32]

    COLUMNS = ("files", "file_ids", "offsets", "lengths", "labels")

    @classmethod
    def of_files(cls, root: Path, files: Sequence[str], labels: ArrayLike) -> Self:
        """A split with one file for each example."""
        count = len(files)
        return cls(
            root,
            files=_encode(files),
            file_ids=np.arange(count, dtype=np.int32),
            offsets=np.zeros(count, np.int64),
            lengths=np.full(count, WHOLE_FILE, np.int64),
            labels=np.asarray(labels, np.int32),
        )

    @classmethod
    def of_shards(cls, root: Path, shards: dict[str, NDArray[np.int64]]) -> Self:
        """A split from each shard's rows of (offset, length, label)."""
        offsets, lengths, labels = np.concatenate(list(shards.values())).T
        counts = [len(rows) for rows in shards.values()]
        return cls(
            root,
            files=_encode(list(shards)),
            file_ids=np.repeat(np.arange(len(shards), dtype=np.int32), counts),
            offsets=offsets.copy(),
            lengths=lengths.copy(),
            labels=labels.astype(np.int32),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, example: int) -> str:
        """Where an example lies, for messages."""
        path = str(self.root / os.fsdecode(self.files[self.file_ids[example]]))
        if self.lengths[example] == WHOLE_FILE:
            return path
        return f"{path} at byte {self.offsets[example]}"

    def read(self, examples: NDArray[np.int64]) -> list[bytes]:
        """The stored bytes of these examples. Safe to call from many threads."""
        prefix = os.fsencode(self.root) + b"/"
        rows = zip(
            examples.tolist(),
            self.files[self.file_ids[examples]].tolist(),
            self.offsets[examples].tolist(),
            self.lengths[examples].tolist(),
            strict=True,
        )
        contents = []
        for example, file, offset, length in rows:
            try:
                contents.append(_read_range(prefix + file, offset, length))
            except OSError as error:
                raise DataError(
                    f"Cannot read {self.name(example)}: {error.strerror}. "
                    "Restore the file, then run the same command."
                ) from error
        return contents


class Stamp(NamedTuple):
    """The size and time of a folder or shard. An index is stale once any of its stamps differs."""

    path: str
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: str | Path) -> Self:
        status = os.stat(path)
        return cls(str(path), status.st_size, status.st_mtime_ns)


@dataclasses.dataclass(frozen=True)
class Index:
    """A dataset. `classes` holds the class names in label order."""

    format: str
    classes: tuple[str, ...]
    train: Split
    validation: Split
    stamps: tuple[Stamp, ...]

    def fingerprint(self) -> str:
        """Tells datasets apart by their classes, examples and order, wherever they are mounted."""
        digest = hashlib.sha256(os.fsencode("\n".join(self.classes)))
        for split in (self.train, self.validation):
            for column in Split.COLUMNS:
                digest.update(getattr(split, column).tobytes())
        return digest.hexdigest()[:16]


def _encode(files: Sequence[str]) -> NDArray[np.bytes_]:
    return np.array([os.fsencode(file) for file in files], np.bytes_)


def _read_range(path: bytes, offset: int, length: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if length == WHOLE_FILE:
            length = os.lseek(descriptor, 0, os.SEEK_END)
        return os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)
