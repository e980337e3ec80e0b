"""The manifest: a row for each image, with where its bytes lie, its label and its split."""

import dataclasses
import enum
import hashlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from input_pipeline.errors import DataError
from input_pipeline.names import SYNSET
from rn50.buckets.paths import as_path, is_in_bucket

WHOLE_FILE = -1  # As a length. It spares indexing a `stat` of every image.
MAX_RECORD_BYTES = 2**28


class Storage(enum.StrEnum):
    """What an example's bytes are, and what its `details` mean."""

    FILE = "file"  # An image file.
    TFRECORD = "tfrecord"  # A record with its checksums. The image's start and length in it.
    ARRAY_RECORD = "array_record"  # The same, but the offset is the number of a record.
    BGR_PLANES = "bgr_planes"  # Pixels, a channel at a time. Their height, width and channels.
    BGR_ROWS = "bgr_rows"  # The same, a pixel at a time.


@dataclasses.dataclass(frozen=True)
class Split:
    """A table of examples. Number `i` is `lengths[i]` bytes at `offsets[i]` of `file_ids[i]`."""

    root: Path
    storage: Storage
    names: NDArray[np.uint8]  # The files' paths below `root`, end to end.
    name_bounds: NDArray[np.int64]
    file_ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int32]
    details: NDArray[np.int32]
    labels: NDArray[np.int32]
    subjects: NDArray[np.uint64]  # A hash of each one's id in `data.split_by`, or 0.
    digests: NDArray[np.uint64]  # Two hashes of each one's bytes. See `indexing.digests`.

    ROW_COLUMNS = ("file_ids", "offsets", "lengths", "details", "labels", "subjects", "digests")
    COLUMNS = ("names", "name_bounds", *ROW_COLUMNS)
    FINGERPRINTED = COLUMNS[:-2]

    @classmethod
    def of_rows(
        cls, root: Path, storage: Storage, files: Sequence[str], counts: ArrayLike, rows: NDArray
    ) -> Self:
        """A split from rows of (offset, length, label, details...), `counts` for each file."""
        names = [os.fsencode(file) for file in files]
        return cls(
            root,
            storage,
            names=np.frombuffer(b"".join(names), np.uint8),
            name_bounds=np.cumsum([0, *map(len, names)]),
            file_ids=np.repeat(np.arange(len(files), dtype=np.int32), np.asarray(counts)),
            offsets=rows[:, 0].astype(np.int64),
            lengths=rows[:, 1].astype(np.int32),
            labels=rows[:, 2].astype(np.int32),
            details=rows[:, 3:].astype(np.int32),
            subjects=np.zeros(len(rows), np.uint64),
            digests=np.zeros((len(rows), 0), np.uint64),
        )

    @classmethod
    def of_files(cls, root: Path, files: Sequence[str], labels: ArrayLike) -> Self:
        """A split with one file for each example."""
        rows = np.zeros((len(files), 3), np.int32)
        rows[:, 1], rows[:, 2] = WHOLE_FILE, labels
        return cls.of_rows(root, Storage.FILE, files, 1, rows)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """One split of those, end to end. They must have one `storage`."""
        if len(parts) == 1:
            return parts[0]
        if len({part.root.parts[:2] * is_in_bucket(part.root) for part in parts}) > 1:
            raise DataError(
                f"One split would have images from both {parts[0].root} and {parts[-1].root}. "
                "Put them in one bucket, or both on this machine."
            )
        root = as_path(os.path.commonpath([part.root for part in parts]))
        paths = [path for part in parts for path in part.paths(np.arange(len(part)))]
        runs = [(path, len(list(same))) for path, same in itertools.groupby(paths)]
        files = [os.fsdecode(path).removeprefix(f"{root}".rstrip("/") + "/") for path, _ in runs]
        rows = [np.column_stack([p.offsets, p.lengths, p.labels, p.details]) for p in parts]
        counts = [count for _, count in runs]
        split = cls.of_rows(root, parts[0].storage, files, counts, np.vstack(rows))
        return dataclasses.replace(split, subjects=np.hstack([part.subjects for part in parts]))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, examples: NDArray[np.int64]) -> Self:
        """The split of just those examples, in that order."""
        columns = {column: getattr(self, column)[examples] for column in self.ROW_COLUMNS}
        return dataclasses.replace(self, **columns)

    def only(self, examples: NDArray[np.int64]) -> Self:
        """As `take`, but without the other files' names: small enough to send to a process."""
        files = self.file_ids[examples]
        starts, lengths = (
            self.name_bounds[files],
            self.name_bounds[files + 1] - self.name_bounds[files],
        )
        bounds = np.cumsum(np.append(0, lengths))
        letters = np.repeat(starts - bounds[:-1], lengths) + np.arange(bounds[-1])
        return dataclasses.replace(
            self.take(examples),
            names=self.names[letters],
            name_bounds=bounds,
            file_ids=np.arange(len(files), dtype=np.int32),
        )

    def paths(self, examples: NDArray[np.int64]) -> list[bytes]:
        """The path of the file that holds each of those examples."""
        prefix, names, files = (
            os.fsencode(self.root) + b"/",
            self.names.data,
            self.file_ids[examples],
        )
        bounds = zip(*(self.name_bounds[files + end].tolist() for end in (0, 1)), strict=True)
        return [prefix + names[start:end] for start, end in bounds]

    def places(self) -> NDArray[np.int64]:
        """A number for each example, which `take` leaves as it is. They rise in a scan's order."""
        return (self.file_ids.astype(np.int64) << 40) + self.offsets

    def name(self, example: int) -> str:
        """Where an example lies, for messages."""
        path = os.path.normpath(os.fsdecode(self.paths(np.array([example]))[0]))
        path = str(as_path(path)) if is_in_bucket(path) else path
        if self.lengths[example] == WHOLE_FILE:
            return path
        unit = "record" if self.storage == Storage.ARRAY_RECORD else "byte"
        return f"{path} at {unit} {self.offsets[example]}"

    def names_from(self, folder: Path) -> list[str]:
        """Each example's `name`, from that folder if it lies in it."""
        prefix = os.path.join(folder, "")
        return [self.name(example).removeprefix(prefix) for example in range(len(self))]


class Stamp(NamedTuple):
    """The size and time of a folder or shard. An index is stale once any of its stamps differs."""

    path: str
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: str | Path) -> Self:
        """The stamp that a path has now."""
        status = as_path(path).stat()
        return cls(str(path), status.st_size, status.st_mtime_ns)


class Ambiguity(NamedTuple):
    """A reason to think that the data was misread. `data.accept` dismisses it by its `kind`."""

    kind: str
    message: str


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A dataset. `classes` holds the class names in label order. `validation` may be empty.

    In a multi-label dataset, an example's label is a position in `label_sets`.
    """

    format: str
    classes: tuple[str, ...]
    train: Split
    validation: Split
    notes: tuple[str, ...] = ()  # What a person should know of how it was read.
    label_sets: tuple[tuple[int, ...], ...] = ()
    tables: tuple[Path, ...] = ()  # The label files that it was read from.
    ambiguities: tuple[Ambiguity, ...] = ()

    @property
    def splits(self) -> tuple[Split, Split]:
        """The training split, and the validation split."""
        return self.train, self.validation

    @property
    def is_imagenet(self) -> bool:
        """Whether it is ImageNet-1k, whose published splits are taken as they are."""
        has_synsets = len(self.train) >= 100_000 and all(map(SYNSET.fullmatch, self.classes))
        return len(self.classes) == 1000 and (has_synsets or len(self.train) == 1_281_167)

    def noting(self, *notes: str) -> Self:
        """The manifest with those notes added."""
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def classes_of(self, label: int) -> tuple[int, ...]:
        """The classes that an example with that label has."""
        return self.label_sets[label] if self.label_sets else (label,)

    def class_counts(self, split: Split) -> list[int]:
        """How many of that split's examples each class has."""
        counts = [0] * len(self.classes)
        for label, count in enumerate(np.bincount(split.labels).tolist()):
            for number in self.classes_of(label):
                counts[number] += count
        return counts

    def validation_fingerprint(self) -> str:
        """As `fingerprint`, for the validation images and their labels alone."""
        own = self.validation.only(np.arange(len(self.validation)))
        labels = np.unique(own.labels).tolist()
        classes = [[self.classes[number] for number in self.classes_of(n)] for n in labels]
        digest = hashlib.sha256(ascii(classes).encode())
        for column in (
            own.names,
            own.offsets,
            np.searchsorted(labels, own.labels),
            own.digests[:, :1],
        ):
            digest.update(column.tobytes())
        return digest.hexdigest()[:16]

    def fingerprint(self) -> str:
        """Tells datasets apart by their classes, examples and order, wherever they are mounted."""
        digest = hashlib.sha256("\n".join(self.classes).encode(errors="surrogatepass"))
        digest.update(repr(self.label_sets).encode() if self.label_sets else b"")
        for split in self.splits:
            for column in Split.FINGERPRINTED:
                digest.update(getattr(split, column).tobytes())
        return digest.hexdigest()[:16]
