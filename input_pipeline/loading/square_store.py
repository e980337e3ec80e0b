"""Training images stored decoded, each squeezed into a square, so that a run need only copy them.

A prepared dataset keeps them in its folder `decoded`. `pixels.u8` there is the squares end to end,
in the order of the training split. `table.npz` has a row for each, and is written last.
"""

import ctypes
import dataclasses
import math
import mmap
import os
import resource
import zipfile
import zlib
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from input_pipeline.errors import DataError, naming_unreadable_files
from input_pipeline.images.pictures import Pixels
from input_pipeline.manifest import Split
from input_pipeline.parallel import Progress, in_parallel, no_progress
from rn50.buckets import requests
from rn50.buckets.paths import is_in_bucket
from rn50.store import with_retries

FORMAT_VERSION = 1
FOLDER, PIXELS, TABLE = "decoded", "pixels.u8", "table.npz"

# The original's height and width as stored, or 0 for a bad image, and its EXIF orientation. A
# square is not turned, since that is the config's choice.
ROW = np.dtype([("size", "<i4", 2), ("orientation", "u1"), ("checksum", "<u8")])

_SAMPLE_BYTES = 2**28
_BLOCK_BYTES = 2**23  # What a thread verifies at a time.
_MOST_PIECES = 1024  # Linux's IOV_MAX.
_LIBC = ctypes.CDLL(None)


def checksums(squares: Pixels) -> NDArray[np.uint64]:
    """The sum of each square's words. A CRC would take the GIL once for every image."""
    length = math.prod(squares.shape[1:])
    return squares.reshape(-1, length).view(f"<u{math.gcd(length, 8)}").sum(1, np.uint64)


def signature(split: Split) -> int:
    """Tells whether a table was made from this split, by its records' lengths and labels."""
    return zlib.crc32(np.stack([split.lengths, split.labels]).astype("<i4").tobytes())


@dataclasses.dataclass
class Squares:
    """The decoded squares of a split's examples. Every read is checked against the table."""

    folder: Path
    side: int
    table: NDArray[np.void]
    rows: NDArray[np.int64]  # Of each example.
    _blocks_read: int = 0

    @classmethod
    def open(cls, folder: Path, split: Split) -> Self:
        """Opens the squares of that split, and checks a sample of them.

        Raises `DataError` for a store that is unfinished, cut, altered or another dataset's.
        """
        if not (folder / TABLE).exists():
            raise DataError(
                f"{folder} is half-written. Run the same rn50 prepare command to finish it."
            )
        with (folder / TABLE).open("rb") as file:
            try:
                stored = dict(np.load(file))
                if (version := int(stored["format_version"])) > FORMAT_VERSION:
                    raise DataError(
                        f"{folder / TABLE} has format version {version}, and this rn50 reads up "
                        f"to {FORMAT_VERSION}. Upgrade rn50."
                    )
                side, table, made_from = int(stored["side"]), stored["rows"], stored["signature"]
            except (EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
                raise _damaged(folder / TABLE, "is cut short or altered") from error
        if made_from != signature(split):
            raise _damaged(folder / TABLE, "was made from other images than those beside it")
        squares = cls(folder, side, table, np.arange(len(table)))
        squares.verify(every=math.ceil(squares.nbytes / _SAMPLE_BYTES))
        return squares

    @property
    def square_bytes(self) -> int:
        """The bytes of one square."""
        return 3 * self.side**2

    @property
    def nbytes(self) -> int:
        """The bytes of the whole store."""
        return len(self.table) * self.square_bytes

    def of_subset(self, whole: Split, subset: Split) -> Self:
        """The squares of `subset`, which is some examples of the split that they were made from."""
        return dataclasses.replace(self, rows=np.searchsorted(whole.places(), subset.places()))

    def original_sizes(self, examples: NDArray[np.int64], upright: bool) -> NDArray[np.int64]:
        """Each example's (height, width) before it was squeezed, or zeros if it is bad."""
        rows = self.table[self.rows[examples]]
        sizes = rows["size"].astype(np.int64)
        return (
            np.where(rows["orientation"][:, None] > 4, sizes[:, ::-1], sizes) if upright else sizes
        )

    def read(self, examples: NDArray[np.int64], upright: bool, out: Pixels | None = None) -> Pixels:
        """The examples' squares. With `upright`, they are turned as their EXIF tags said.

        Any `out` must be contiguous.
        """
        rows = self.rows[examples]
        out = np.empty((len(rows), self.side, self.side, 3), np.uint8) if out is None else out
        with naming_unreadable_files(self.folder / PIXELS):
            with_retries(self._fetch if is_in_bucket(self.folder) else self._copy, rows, out)
        expected = self.table[rows]
        if (wrong := rows[checksums(out) != expected["checksum"]]).size:
            raise _damaged(self.folder / PIXELS, f"has been altered, in square {wrong[0]:,}")
        if upright:
            for place in np.flatnonzero(expected["orientation"] > 1):
                out[place] = _turned(out[place], expected["orientation"][place])
        return out

    def verify(self, every: int = 1, progress: Progress = no_progress) -> None:
        """Reads one square in `every`, and raises `DataError` if one is not as it was written."""
        examples = np.arange(0, len(self.rows), every)
        parts = np.array_split(examples, math.ceil(self.nbytes / every / _BLOCK_BYTES))
        list(in_parallel(lambda e: len(self.read(e, False)), parts, "Checking squares", progress))

    def _fetch(self, rows: NDArray[np.int64], out: Pixels) -> None:
        url, size = str(self.folder / PIXELS), self.square_bytes
        contents = in_parallel(lambda row: requests.get(url, row * size, size), rows.tolist())
        for square, content in zip(out, contents, strict=True):
            square.reshape(-1)[: len(content)] = np.frombuffer(content, np.uint8)

    def _copy(self, rows: NDArray[np.int64], out: Pixels) -> None:
        """The map lasts only for this call, so that resident memory does not grow to its size."""
        path = self.folder / PIXELS
        with path.open("rb", buffering=0) as file:
            if (found := os.fstat(file.fileno()).st_size) != self.nbytes:
                raise _damaged(path, f"has {found:,} bytes, and should have {self.nbytes:,}")
            # Page faults would fetch one square after another, and their neighbours too. So while
            # this process is seen to read from storage, the kernel is told all that is wanted.
            before, self._blocks_read = self._blocks_read, _blocks_read()
            if self._blocks_read != before:
                for offset in (rows * self.square_bytes).tolist():
                    os.posix_fadvise(
                        file.fileno(), offset, self.square_bytes, os.POSIX_FADV_WILLNEED
                    )
            mapped = mmap.mmap(file.fileno(), self.nbytes, prot=mmap.PROT_READ)
            if not _gathered(np.frombuffer(mapped, np.uint8), rows, out):
                for square, row in zip(out, rows.tolist(), strict=True):  # These tell the cause.
                    file.seek(row * self.square_bytes)
                    file.readinto(square.data)


def _gathered(mapped: NDArray[np.uint8], rows: NDArray[np.int64], out: Pixels) -> bool:
    """Has the kernel copy those squares of a memory map, in few calls and without the GIL.

    A failed read then fails the call. In a copy by NumPy, it would be a SIGBUS that ends the run.
    """
    assert out.flags.c_contiguous
    size, pointer, count = math.prod(out.shape[1:]), ctypes.c_void_p, ctypes.c_size_t
    _LIBC.process_vm_readv.restype = ctypes.c_ssize_t
    for first in range(0, len(rows), _MOST_PIECES):
        own, part = rows[first : first + _MOST_PIECES], out[first : first + _MOST_PIECES]
        sources = np.column_stack([mapped.ctypes.data + size * own, np.full(len(own), size)])
        target = np.array([part.ctypes.data, part.nbytes])
        to = pointer(target.ctypes.data), count(1)
        source = pointer(sources.ctypes.data), count(len(own))
        if _LIBC.process_vm_readv(os.getpid(), *to, *source, count(0)) != part.nbytes:
            return False
    return True


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _turned(square: Pixels, orientation: int) -> Pixels:
    """EXIF's 1 to 4 mirror nothing, columns, both and rows. 5 to 8 do so after a transpose."""
    square = square.swapaxes(0, 1) if orientation > 4 else square
    return np.flip(square, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4])


def _damaged(path: Path, problem: str) -> DataError:
    return DataError(
        f"{path} {problem}. Copy it again, or delete {path.parent} and run the same rn50 prepare "
        "command."
    )
