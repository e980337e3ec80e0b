"""Keeps indexes on disk, so that a dataset is scanned once. A cache that fails only costs time."""

import contextlib
import hashlib
import json
import os
import uuid
import zipfile
from pathlib import Path

import numpy as np

from input_pipeline.index import Index, Split, Stamp
from input_pipeline.parallel import in_parallel

_FORMAT_VERSION = 1
_SPLITS = ("train", "validation")


def load(cache_dir: Path, root: Path) -> Index | None:
    """The cached index of `root`, unless it is absent, damaged or stale."""
    try:
        with _cache_file(cache_dir, root).open("rb") as file, np.load(file) as stored:
            header = json.loads(stored["header"].tobytes())
            if header["format_version"] != _FORMAT_VERSION:
                return None
            stamps = tuple(Stamp(*stamp) for stamp in header["stamps"])
            if tuple(in_parallel(Stamp.of, [stamp.path for stamp in stamps])) != stamps:
                return None
            train, validation = (
                Split(root, **{column: stored[f"{split}.{column}"] for column in Split.COLUMNS})
                for split in _SPLITS
            )
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        return None
    return Index(header["format"], tuple(header["classes"]), train, validation, stamps)


def store(cache_dir: Path, root: Path, index: Index) -> None:
    """Writes the index whole or not at all, since other hosts may be reading it."""
    header = {
        "format_version": _FORMAT_VERSION,
        "format": index.format,
        "classes": index.classes,
        "stamps": index.stamps,
    }
    arrays = {
        f"{split}.{column}": getattr(getattr(index, split), column)
        for split in _SPLITS
        for column in Split.COLUMNS
    }
    partial = cache_dir / f"{uuid.uuid4().hex}.partial"
    with contextlib.suppress(OSError):
        try:
            cache_dir.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                np.savez(file, header=np.bytes_(json.dumps(header)), **arrays)
            partial.replace(_cache_file(cache_dir, root))
        finally:
            partial.unlink(missing_ok=True)


def _cache_file(cache_dir: Path, root: Path) -> Path:
    return cache_dir / f"{hashlib.sha256(os.fsencode(root)).hexdigest()[:24]}.npz"
