"""Finds the image that has crashed a decoder, so that later starts skip it.

A crash in native code leaves no exception. So each thread notes what it is decoding, in a file that
outlives it, and the parent process then decodes those images one by one in a child of its own.
"""

import contextlib
import functools
import hashlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

REASON = "it crashes the decoder"

known_folder: Path | None = None
"""Has an empty file for each such image, named after its size and its hash."""

_SLOTS, _SLOT_BYTES = 1024, 2**16  # The file is sparse, and a thread has one slot of it.
_SEARCH_SECONDS = 60

_record: int | None = None


def keep_record(folder: Path) -> None:
    """Has this process and its forks note what they decode. `folder` becomes `known_folder`."""
    global _record, known_folder
    known_folder = folder
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
        _record = os.dup(file.fileno())


@contextlib.contextmanager
def decoding(images: object) -> Iterator[None]:
    """Makes those images, a `Split`, the suspects of any crash in the block."""
    _note(pickle.dumps(images))
    yield
    _note(b"")


def is_known(content: bytes) -> bool:
    """Whether an image file with those bytes has crashed a decoder before."""
    names = _known(known_folder).get(len(content))
    return names is not None and file_name(content) in names


def file_name(content: bytes) -> str:
    """The name in `known_folder` that stands for an image."""
    return f"{len(content)}-{hashlib.sha256(content).hexdigest()}"


def find_culprit() -> tuple[str, bool] | None:
    """After a crash, the image that crashes a decoder again, and whether it will be skipped now."""
    if _record is None or known_folder is None:
        return None
    slots = (os.pread(_record, _SLOT_BYTES, _SLOT_BYTES * slot) for slot in range(_SLOTS))
    if not (noted := b"".join(slot[4 : 4 + int.from_bytes(slot[:4])] for slot in slots)):
        return None
    command = [sys.executable, "-P", "-m", "input_pipeline.loading.survey", str(known_folder)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    try:
        child = subprocess.run(
            command, input=noted, capture_output=True, timeout=_SEARCH_SECONDS, env=env
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    if child.returncode >= 0 or not (last := json.loads([b"null", *child.stdout.splitlines()][-1])):
        return None
    try:
        known_folder.mkdir(parents=True, exist_ok=True)
        (known_folder / last["file_name"]).touch(exist_ok=False)
    except OSError:
        return last["image"], False
    return last["image"], True


def _note(pickled: bytes) -> None:
    if _record is not None and len(pickled) + 4 <= _SLOT_BYTES:
        with contextlib.suppress(OSError):  # A full disk must not stop the decoding.
            slot = threading.get_native_id() % _SLOTS
            os.pwrite(_record, len(pickled).to_bytes(4) + pickled, _SLOT_BYTES * slot)


@functools.cache
def _known(folder: Path | None) -> dict[int, set[str]]:
    by_size: dict[int, set[str]] = {}
    with contextlib.suppress(OSError, ValueError):
        for name in os.listdir(folder) if folder else ():
            by_size.setdefault(int(name.partition("-")[0]), set()).add(name)
    return by_size
