"""Tells images apart by their bytes, wherever they lie and whatever they are called.

An image has two 64-bit hashes. The first is of its length and 4 KiB of it, which is all that most
images need. The second is of all its bytes, and is 0 unless another image shares the first. Both
are 0 for an image that is empty or cannot be read.
"""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from input_pipeline.errors import naming_unreadable_files
from input_pipeline.indexing import manifest_file
from input_pipeline.loading import reading
from input_pipeline.manifest import WHOLE_FILE, Manifest, Split, Stamp, Storage
from input_pipeline.parallel import Progress, in_parallel, no_progress
from rn50 import store
from rn50.buckets.paths import is_in_bucket
from rn50.store import with_retries

Digests = NDArray[np.uint64]  # A row of two for each image.

NONE: Digests = np.zeros((0, 2), np.uint64)

_PIECE = 1024
_WORTH_CACHING = 20_000  # Images. Fewer are hashed anew, which also notices one that was replaced.


class Seen(NamedTuple):
    """The images that some weights were trained on, and those that their run validated on."""

    trained: Digests = NONE
    validated: Digests = NONE
    subjects: NDArray[np.uint64] = NONE[:, 0]  # Those of the trained images. No export has them.
    paths: frozenset[bytes] = frozenset()  # Nor these, by which an edited file is known again.


def added(manifest: Manifest, cache_dir: Path | None, progress: Progress = no_progress) -> Manifest:
    """The manifest with its images' digests. ImageNet's images are not opened, and get none.

    Prepared data keeps the digests that it comes with, which are those of its originals.
    """
    if manifest.is_imagenet or all(split.digests.size for split in manifest.splits if len(split)):
        return manifest
    key = repr(["digests", manifest.fingerprint(), *(split.root for split in manifest.splits)])
    cache_dir = None if _is_quick_to_read(manifest) else cache_dir
    if cache_dir and (cached := manifest_file.load_cached(cache_dir, key)):
        return _with(manifest, [split.digests for split in cached.splits])
    samples = [_samples(split, progress) for split in manifest.splits]
    distinct, counts = np.unique(np.concatenate(samples), return_counts=True)
    shared = distinct[(counts > 1) & (distinct > 0)]
    wholes = (
        _wholes(s, np.isin(own, shared), progress)
        for s, own in zip(manifest.splits, samples, strict=True)
    )
    manifest = _with(manifest, list(map(np.column_stack, zip(samples, wholes, strict=True))))
    if cache_dir:
        with naming_unreadable_files():
            manifest_file.store_cached(cache_dir, key, manifest, _stamps(manifest))
    return manifest


def renewed(manifest: Manifest) -> Manifest:
    """The manifest with the digests that its images have now, if they are few enough to look."""
    if not _is_quick_to_read(manifest) or manifest.format == "tfds":
        return manifest
    return added(_with(manifest, [of(split)[:, :0] for split in manifest.splits]), None)


def of(split: Split) -> Digests:
    """A split's digests, which are all 0 where it has none."""
    return split.digests if split.digests.shape[1] else np.zeros((len(split), 2), np.uint64)


def identities(digests: Digests) -> NDArray[np.uint64]:
    """A number for each of one manifest's images, which only its copies share, or 0."""
    return np.where(digests[:, 1] > 0, digests[:, 1], digests[:, 0])


def are_among(split: Split, known: Digests) -> NDArray[np.bool_]:
    """Whether each image of a split is one of the `known` ones, from any other dataset."""
    samples = of(split)[:, 0]
    found = np.isin(samples, known[:, 0]) & (samples > 0)
    is_unsure = found & ~np.isin(samples, known[known[:, 1] == 0, 0])
    wholes = of(split)[:, 1] + _wholes(split, is_unsure & (of(split)[:, 1] == 0))
    found[is_unsure] = np.isin(wholes[is_unsure], known[:, 1])
    return found


def paths_of(split: Split) -> frozenset[bytes]:
    """The paths of a split's images that are files of their own, and could be read."""
    is_file = (split.lengths == WHOLE_FILE) & (of(split)[:, 0] > 0)
    return frozenset(split.paths(np.flatnonzero(is_file)))


def _is_quick_to_read(manifest: Manifest) -> bool:
    return sum(map(len, manifest.splits)) <= _WORTH_CACHING and not is_in_bucket(
        manifest.train.root
    )


def _with(manifest: Manifest, digests: list[Digests]) -> Manifest:
    pairs = zip(manifest.splits, digests, strict=True)
    train, validation = (dataclasses.replace(split, digests=own) for split, own in pairs)
    return dataclasses.replace(manifest, train=train, validation=validation)


def _stamps(manifest: Manifest) -> list[Stamp]:
    """Of each folder of image files, and of each shard."""
    paths = {
        os.path.dirname(path) if length == WHOLE_FILE else path
        for split in manifest.splits
        for path, length in zip(
            split.paths(np.arange(len(split))), split.lengths.tolist(), strict=True
        )
    }
    return [with_retries(Stamp.of, os.fsdecode(path)) for path in sorted(paths)]


def _samples(split: Split, progress: Progress) -> NDArray[np.uint64]:
    def of_chunk(examples: NDArray[np.int64]) -> list[int]:
        # An ArrayRecord is compressed whole, and in a bucket one request costs less than three.
        if split.storage == Storage.ARRAY_RECORD or is_in_bucket(split.root):
            contents = (c if isinstance(c, bytes) else b"" for c in reading.read(split, examples))
            return list(map(_sample_of_content, contents))
        starts, lengths = split.offsets[examples], split.lengths[examples]
        if split.storage == Storage.TFRECORD:
            starts, lengths = starts + split.details[examples, 0], split.details[examples, 1]
        places = zip(split.paths(examples), starts.tolist(), lengths.tolist(), strict=True)
        return [with_retries(_sample_of_file, *place) for place in places]

    return _for_each(of_chunk, np.arange(len(split)), progress)


def _wholes(
    split: Split, is_wanted: NDArray[np.bool_], progress: Progress = no_progress
) -> NDArray[np.uint64]:
    def of_chunk(examples: NDArray[np.int64]) -> list[int]:
        return [_hash(c) if isinstance(c, bytes) else 0 for c in reading.read(split, examples)]

    wholes = np.zeros(len(split), np.uint64)
    wholes[is_wanted] = _for_each(of_chunk, np.flatnonzero(is_wanted), progress)
    return wholes


def _for_each(
    work: Callable[[NDArray[np.int64]], list[int]], examples: NDArray[np.int64], progress: Progress
) -> NDArray[np.uint64]:
    with naming_unreadable_files():
        parts = in_parallel(work, reading.chunks(examples), "Looking for copies", progress)
        return np.array([number for part in parts for number in part], np.uint64)


def _sample_of_content(content: bytes) -> int:
    return _sample(len(content), lambda count, at: content[at : at + count])


def _sample_of_file(path: bytes, start: int, length: int) -> int:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not block.
        try:
            length = os.fstat(descriptor).st_size if length == WHOLE_FILE else length
            return _sample(length, lambda count, at: os.pread(descriptor, count, start + at))
        finally:
            os.close(descriptor)
    except OSError as error:
        if store.is_transient(error):
            raise OSError(error.errno, error.strerror, os.fsdecode(path)) from error
        return 0  # Whoever reads it in earnest names the failure.


def _sample(length: int, read: Callable[[int, int], bytes]) -> int:
    """`read` takes a count of bytes, and where they start."""
    if length <= 4 * _PIECE:
        return _hash(read(length, 0)) if length else 0
    pieces = read(2 * _PIECE, 0), read(_PIECE, length // 2), read(_PIECE, length - _PIECE)
    return _hash(b"".join([length.to_bytes(8), *pieces]))


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
