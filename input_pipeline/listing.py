"""What a format makes of one split: its examples, and what each says of its class."""

import array
import dataclasses
import os
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from input_pipeline.containers import records
from input_pipeline.containers.window import Span, opened
from input_pipeline.errors import DataError, NotInPlaceError
from input_pipeline.manifest import MAX_RECORD_BYTES, Ambiguity, Split, Stamp, Storage
from input_pipeline.options import LayoutOptions
from input_pipeline.parallel import Progress, in_parallel, no_progress
from rn50.buckets.paths import as_path, is_in_bucket
from rn50.store import Store, with_retries

_Result = TypeVar("_Result")
_SURELY_NO_IMAGES = (
    ".txt",
    ".csv",
    ".tsv",
    ".xlsx",
    ".xml",
    ".json",
    ".jsonl",
    ".md",
    ".db",
    ".ini",
)
MAX_TABLE_BYTES = 2**28
_SMALLEST_BUFFER = 2  # So that a glance at a file reads no more of it.


class Tag(NamedTuple):
    """A class as it is stored: by name, by number, or both. `ClassMap` makes it a label."""

    name: str | None = None
    number: int | None = None

    @classmethod
    def of(cls, text: str) -> Self:
        """The tag that a cell's text means: a number if it is one, or else a name."""
        return cls(number=int(text)) if re.fullmatch(r"-?[0-9]{1,18}", text) else cls(text or None)


class Table:
    """The examples of one file, while it is being scanned."""

    def __init__(self) -> None:
        self.tags: dict[Tag, int] = {}
        self.count = 0
        self._values = array.array("q")

    def add(self, offset: int, length: int, tag: Tag, *details: int) -> None:
        """Adds an example of `length` bytes at that offset. `Storage` explains the `details`."""
        if length > MAX_RECORD_BYTES:
            raise ValueError(
                f"a record has {length:,} bytes, over the limit of {MAX_RECORD_BYTES:,}"
            )
        self._values.extend((offset, length, self.tags.setdefault(tag, len(self.tags)), *details))
        self.count += 1

    def rows(self, numbers: dict[Tag, int]) -> np.ndarray:
        """The rows for `Split.of_rows`. `numbers` is the whole split's, and gains new tags."""
        rows = np.array(self._values).reshape(self.count, -1)
        own = np.array([numbers.setdefault(tag, len(numbers)) for tag in self.tags])
        rows[:, 2] = own[rows[:, 2]]
        return rows


class Document(NamedTuple):
    """A file that may hold labels. If it lies in an `archive`, it is `length` bytes at `offset`."""

    path: Path
    archive: Path | None = None
    offset: int = 0
    length: int | None = None

    def head(self, count: int) -> bytes:
        """Up to that many of its first bytes."""
        with (self.archive or self.path).open("rb", buffering=_SMALLEST_BUFFER) as file:
            file.seek(self.offset)
            return file.read(count if self.length is None else min(count, self.length))

    def content(self) -> bytes:
        """All its bytes. Raises `DataError` past the limit."""
        if (self.path.stat().st_size if self.length is None else self.length) > MAX_TABLE_BYTES:
            raise DataError(
                f"{self.path} is over the limit of {MAX_TABLE_BYTES // 2**20} MiB for a table. "
                "Keep only the columns of images, labels and splits."
            )
        return self.head(MAX_TABLE_BYTES)


class Listing(NamedTuple):
    """A scanned split. Until `ClassMap` labels it, its labels are positions in `tags`."""

    format: str
    split: Split
    tags: Sequence[Tag]
    origin: Path  # Where the tags were read, for messages.
    images: Sequence[str] = ()  # From a format that stores no labels: paths, to be tagged by.
    documents: Sequence[Document] = ()  # Those in its archives.
    roles: Sequence[str] = ()  # Each example's split, where a table says.

    @classmethod
    def of_tables(
        cls, format: str, storage: Storage, paths: Sequence[Path], tables: Sequence[Table]
    ) -> Self:
        """A listing from the table of each of `paths`."""
        numbers: dict[Tag, int] = {}
        rows = [table.rows(numbers) for table in tables if table.count] or [np.zeros((0, 3))]
        root = as_path(os.path.commonpath([path.parent for path in paths]))
        files, counts = [str(p.relative_to(root)) for p in paths], [t.count for t in tables]
        split = Split.of_rows(root, storage, files, counts, np.concatenate(rows))
        return cls(format, split, list(numbers), paths[0])

    def first_with(self, position: int) -> str:
        """Names an example that has that one of `tags`."""
        return self.split.name(int((self.split.labels == position).argmax()))

    def tagged(self, tags: Iterable[Tag], origin: Path, subjects: Sequence[int] = ()) -> "Listing":
        """The listing with a new tag, and any subject, for each example, as `origin` gives them."""
        numbers: dict[Tag, int] = {}
        labels = np.array([numbers.setdefault(tag, len(numbers)) for tag in tags], np.int32)
        own = np.array(subjects, np.uint64) if subjects else self.split.subjects
        split = dataclasses.replace(self.split, labels=labels, subjects=own)
        return self._replace(split=split, tags=list(numbers), origin=origin)

    def only(self, examples: Sequence[int]) -> "Listing":
        """The listing of just those examples. It keeps its tags, used or not."""
        return self._replace(
            split=self.split.take(np.array(examples, np.int64)),
            images=self.images and [self.images[example] for example in examples],
            roles=self.roles and [self.roles[example] for example in examples],
        )

    def named(self, classes: Sequence[str]) -> "Listing":
        """The listing with a name for each class number from 0, whether it is used or not."""
        numbers = np.array(
            [-1 if tag.number is None else tag.number for tag in self.tags], np.int64
        )
        labels = numbers[self.split.labels]
        if (wrong := (labels < 0) | (labels >= len(classes))).any():
            example = int(wrong.argmax())
            raise DataError(
                f"{self.split.name(example)} has the label {labels[example]}, outside 0 to "
                f"{len(classes) - 1}. Write {self.origin} again, with a label for every image."
            )
        distinct: dict[str, Tag] = {}
        for number, name in enumerate(classes):  # ImageNet has two classes called crane.
            name = f"{name} ({number})" if name in distinct or not name else name
            distinct[name] = Tag(name, number)
        split = dataclasses.replace(self.split, labels=labels.astype(np.int32))
        return self._replace(split=split, tags=list(distinct.values()))


@dataclasses.dataclass(frozen=True)
class Scan:
    """What a format is told of the split that it scans, and where it records what it relied on."""

    role: str
    is_certain: bool = True  # If not, the files may well hold only the other split.
    is_alone: bool = False  # Whether the dataset has no other split.
    near: Sequence[Path] = ()  # Folders that may hold label files, the nearest first.
    label_file: Path | None = None  # One that the user has named.
    options: LayoutOptions = dataclasses.field(default_factory=LayoutOptions)
    scratch: Path | None = None  # For copies of what has no random access. Only `prepare` has it.
    progress: Progress = no_progress
    stamps: list[Stamp] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    tables: list[Path] = dataclasses.field(default_factory=list)  # The label files that were used.
    unread: list[Document] = dataclasses.field(default_factory=list)  # Lists, in archives.
    others: set[str] = dataclasses.field(default_factory=set)  # Files that are not images.
    ambiguities: list[Ambiguity] = dataclasses.field(default_factory=list)
    unmatched: dict[Path, set[str]] = dataclasses.field(default_factory=dict)  # Names, by table.
    numbering: dict[str, int] = dataclasses.field(default_factory=dict)  # If one was assumed.
    is_output: Callable[[Path], bool] = lambda _: False  # Whether rn50 wrote that file.

    @property
    def unused(self) -> list[str]:
        """Those of the `others` that may be images all the same, in order."""
        return sorted(p for p in self.others if not p.lower().endswith(_SURELY_NO_IMAGES))

    def report_ambiguity(self, kind: str, message: str) -> None:
        """Has the reading refused with that message, unless `data.accept` names its kind."""
        if kind not in self.options.accepted:
            self.ambiguities.append(Ambiguity(kind, message))

    def stamp(self, path: Path) -> Path:
        """Makes the index depend on `path`, and returns it. Call it before reading the path."""
        self.stamps.append(Stamp.of(path))
        return path

    def each(self, work: Callable[[Path], _Result], paths: Sequence[Path]) -> list[_Result]:
        """The result of `work` for each path, which is stamped. They run in parallel."""
        title = f"Indexing the {self.role} split"

        def stamped(path: Path) -> _Result:
            return with_retries(lambda: work(self.stamp(path)))

        return list(in_parallel(stamped, paths, title, self.progress))

    def require_scratch(self, path: Path, kind: str) -> None:
        """Raises `DataError` unless it is `prepare` that scans, and the file is local."""
        if is_in_bucket(path):
            raise DataError(
                f"{path} is {kind}, which cannot be read in a bucket. Download it, convert it with "
                "rn50 prepare, and upload the result."
            )
        if self.scratch is None:
            raise NotInPlaceError(f"{path} is {kind}, which cannot be read in a random order.")

    def copy_images(
        self, path: Path, images: Callable[[], Iterable[bytes]]
    ) -> tuple[Path, list[Span]]:
        """A file that holds the `images` of `path`, each after its length, and where each lies."""

        def write(target: IO[bytes]) -> None:
            for content in images():
                target.write(len(content).to_bytes(8, "little") + content)

        with opened(copied := self.copy(path, path.name, write)) as window:
            return copied, [image for _, image in records.walk(window, checksums=False)]

    def copy(self, source: Path, name: str, write: Callable[[IO[bytes]], None]) -> Path:
        """Has `write` make a file from `source`, unless an earlier start has finished that."""
        assert self.scratch is not None
        folder = self.scratch / uuid.uuid5(uuid.NAMESPACE_URL, ascii(source.parent)).hex
        if not (folder / name).exists():
            with Store(folder).create().writing(name) as file:
                write(file)
        return folder / name


class Format(Protocol):
    """A storage format. The modules of `input_pipeline.formats` are its implementations."""

    def scan(self, paths: Sequence[Path], scan: Scan) -> Listing:
        """Lists every example, without reading the images."""


class FileFormat(Format, Protocol):
    """A storage format that is told from the first bytes of a file."""

    def recognises(self, head: bytes) -> bool:
        """Whether a file that begins with these bytes is in this format."""
