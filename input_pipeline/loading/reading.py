"""The one reader: from examples of a split to the bytes of their image files."""

import contextlib
import errno
import functools
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from input_pipeline.containers import records
from input_pipeline.errors import BadImageError, DataError
from input_pipeline.manifest import MAX_RECORD_BYTES, WHOLE_FILE, Split, Storage
from rn50 import crashes, store
from rn50.buckets import requests
from rn50.buckets.paths import URL_STARTS
from rn50.errors import StorageError
from rn50.store import with_retries

PARALLEL_CHUNKS = 8  # How many calls of `read` a pipeline has under way.
CHUNK_SIZE = 64

_THREADS, _READS_A_THREAD = 256, 2
_PATIENCE_SECONDS, _QUICK_READ_SECONDS = 2e-3, 2e-4
# These say something of one file, as long as its folder is there. Any other is the storage's.
_FILE_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ELOOP, errno.ESPIPE, errno.ENXIO)


def read(split: Split, examples: NDArray[np.int64]) -> list[bytes | BadImageError]:
    """Each example's image file as bytes, or what is wrong with it. Any thread may call it.

    From memory or a quick disk, reading in turn costs least. Once the storage shows itself slow,
    the rest of the reads are issued at once. A failure of the storage is retried, and then raises
    `StorageError` or `DataError`. It is never a bad image, whose substitute would change the batch.
    """
    columns = (split.offsets, split.lengths, split.details)
    rows = examples.tolist(), split.paths(examples), *(c[examples].tolist() for c in columns)
    read_one = functools.partial(_read_example, split)
    pending = zip(*rows, strict=True)
    contents, deadline = [], time.perf_counter() + _PATIENCE_SECONDS
    for row in pending:
        contents.append(read_one(row))
        if time.perf_counter() > (deadline := deadline + _QUICK_READ_SECONDS):
            rest = list(pending)
            parts = (rest[n : n + _READS_A_THREAD] for n in range(0, len(rest), _READS_A_THREAD))
            return sum(_pool().map(lambda part: list(map(read_one, part)), parts), contents)
    return contents


@contextlib.contextmanager
def to_decode(split: Split, examples: NDArray[np.int64]) -> Iterator[list[bytes | BadImageError]]:
    """As `read`, for a block that decodes them. If that crashes, the image can be found."""
    contents = read(split, examples)
    with crashes.decoding(split.only(examples)):
        yield contents


def chunks(examples: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The examples, in pieces of the size that one call of `read` should fetch."""
    return np.array_split(examples, max(1, -(-len(examples) // CHUNK_SIZE)))


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS)


def _read_example(split: Split, row: tuple[Any, ...]) -> bytes | BadImageError:
    example, path, offset, length, details = row
    try:
        if split.storage == Storage.ARRAY_RECORD:
            content = with_retries(_read_array_record, path, offset)
        else:
            content = with_retries(_read_range, path, offset, length)
        content = _as_image_file(split.storage, content, details)
        return BadImageError(crashes.REASON) if crashes.is_known(content) else content
    except BadImageError as error:
        return error
    except OSError as error:
        is_own = length == WHOLE_FILE and error.errno in _FILE_ERRORS
        if is_own and os.access(os.path.dirname(path), os.X_OK):
            return BadImageError(f"it cannot be read ({error.strerror})")
        raise (StorageError if store.is_transient(error) else DataError)(
            f"Cannot read {split.name(example)}: {error.strerror}. Restore the file or its storage."
        ) from error


def _read_range(path: bytes, offset: int, length: int) -> bytes:
    if path.startswith(URL_STARTS):
        return requests.get(os.fsdecode(path), offset, MAX_RECORD_BYTES if length < 0 else length)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not block.
    try:
        if length == WHOLE_FILE:
            length = os.fstat(descriptor).st_size
            if length > MAX_RECORD_BYTES:
                raise BadImageError(
                    f"it has {length:,} bytes, over the limit of {MAX_RECORD_BYTES:,}"
                )
        content = os.pread(descriptor, length, offset)
        while len(content) < length and (  # FUSE may give less than there is.
            more := os.pread(descriptor, length - len(content), offset + len(content))
        ):
            content += more
        return content
    finally:
        os.close(descriptor)


def _read_array_record(path: bytes, number: int, attempts: int = 4) -> bytes:
    """A transient error may be over by the time of the plain read, so it tries a few times."""
    try:
        return bytes(_array_record(path).read([number])[0])
    except (RuntimeError, IndexError) as error:
        _array_record.cache_clear()  # A reader that has failed stays so.
        store.read_through(path)
        if attempts > 1:
            return _read_array_record(path, number, attempts - 1)
        raise OSError(errno.EBADMSG, str(error).partition("\n")[0]) from error


@functools.lru_cache(512)  # Half of the usual limit on open files.
def _array_record(path: bytes) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader  # noqa: PLC0415

    reader = ArrayRecordReader(os.fsdecode(path), "readahead_buffer_size:0,max_parallelism:0")
    if not reader.ok():
        reader.close()  # Which raises the reason.
    return reader


def _as_image_file(storage: Storage, content: bytes, details: list[int]) -> bytes:
    if storage == Storage.FILE:
        return content
    if storage in (Storage.TFRECORD, Storage.ARRAY_RECORD):
        if storage == Storage.TFRECORD and not records.is_intact_tfrecord(content):
            raise BadImageError("its record fails its checksum")
        start, length = details
        return content[start : start + length]
    height, width, channels = details
    pixels = np.frombuffer(content, np.uint8)
    if pixels.size != height * width * channels:
        raise BadImageError("it is cut short")
    if storage == Storage.BGR_PLANES:
        pixels = pixels.reshape(channels, height * width).T
    header = f"P{5 if channels == 1 else 6} {width} {height} 255\n"  # A PGM or PPM file.
    return header.encode() + pixels.reshape(-1, channels)[:, ::-1].tobytes()
