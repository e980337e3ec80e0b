"""A manifest as a file, and the cache of such files, by which data is scanned only once.

The file is NumPy's `.npz`, with an array for each column and a header of JSON. A cache that fails
only costs time.
"""

import contextlib
import functools
import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from input_pipeline.manifest import Ambiguity, Manifest, Split, Stamp, Storage
from input_pipeline.names import TRAIN, VALIDATION
from input_pipeline.parallel import in_parallel
from rn50.buckets.paths import as_path
from rn50.store import Store

_DAMAGE = (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error)
_FORMAT_VERSION = 3


def serialized(manifest: Manifest, header: dict[str, Any], **arrays: Any) -> bytes:
    """The file's content. `header` and `arrays` are the caller's own, and `parsed` returns them."""
    fields = ("format", "classes", "notes", "label_sets")
    header = header | {field: getattr(manifest, field) for field in fields}
    header["doubts"] = manifest.ambiguities
    header["tables"] = list(map(str, manifest.tables))
    for name, split in zip((TRAIN, VALIDATION), manifest.splits, strict=True):
        header[name] = {"root": str(split.root), "storage": split.storage}
        arrays |= {f"{name}.{column}": getattr(split, column) for column in Split.COLUMNS}
    np.savez(file := io.BytesIO(), header=np.bytes_(json.dumps(header)), **arrays)
    return file.getvalue()


def parsed(content: bytes) -> tuple[Manifest, dict[str, Any], dict[str, NDArray]] | None:
    """The manifest in that content, with its header and all its arrays. None if it is damaged."""
    try:
        with np.load(io.BytesIO(content)) as stored:
            arrays = dict(stored)
        header = json.loads(arrays["header"].tobytes())
        manifest = Manifest(
            header["format"],
            tuple(header["classes"]),
            _split(TRAIN, header, arrays),
            _split(VALIDATION, header, arrays),
            tuple(header["notes"]),
            tuple(map(tuple, header.get("label_sets", ()))),
            tuple(map(as_path, header.get("tables", ()))),
            tuple(Ambiguity(*ambiguity) for ambiguity in header.get("doubts", ())),
        )
    except _DAMAGE:
        return None
    return manifest, header, arrays


def load_cached(cache_dir: Path, key: str) -> Manifest | None:
    """What was stored under `key`, unless it is absent, damaged, stale or other code's."""
    with contextlib.suppress(OSError):
        if found := parsed(_cache_file(cache_dir, key).read_bytes()):
            manifest, header, _ = found
            stamps = [Stamp(*stamp) for stamp in header["stamps"]]
            is_ours = header.get("code") == _code_hash()
            if is_ours and list(in_parallel(Stamp.of, [stamp.path for stamp in stamps])) == stamps:
                return manifest
    return None


def store_cached(cache_dir: Path, key: str, manifest: Manifest, stamps: Sequence[Stamp]) -> None:
    """Writes the manifest whole or not at all, since other hosts may be reading it."""
    header = {"format_version": _FORMAT_VERSION, "code": _code_hash(), "stamps": stamps}
    content = serialized(manifest, header)
    with contextlib.suppress(OSError):
        Store(cache_dir).create().write(_cache_file(cache_dir, key).name, content)


def _split(name: str, header: dict[str, Any], arrays: dict[str, NDArray]) -> Split:
    count = len(arrays[f"{name}.labels"])
    columns: dict[str, Any] = {
        "subjects": np.zeros(count, "u8"),
        "digests": np.zeros((count, 0), "u8"),
    }
    columns |= {
        c: arrays[f"{name}.{c}"]
        for c in Split.COLUMNS
        if f"{name}.{c}" in arrays or c not in columns
    }
    return Split(as_path(header[name]["root"]), Storage(header[name]["storage"]), **columns)


@functools.cache
def _code_hash() -> str:
    """Of this package's source, since any correction to it may read the same data otherwise."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def _cache_file(cache_dir: Path, key: str) -> Path:
    return cache_dir / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:24]}.npz"
