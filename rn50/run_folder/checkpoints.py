"""Checkpoints on disk. `checkpoints/<step>/` is an Orbax checkpoint with two items.

`state` is the named tree of NumPy arrays, which fits any layout of devices. `about` is JSON: the
format version, the config, the class names, and a checksum of both items. Orbax alone would
restore overwritten bytes without a word. One that has been evaluated also has `evaluation.json`.
"""

import contextlib
import errno
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from rn50 import files, store
from rn50.errors import InputError, RunError, StorageError
from rn50.models.spec import Tree
from rn50.parallel.state import TrainState
from rn50.store import Store, with_retries

_log = logging.getLogger(__name__)

Arrays = dict[tuple[str, ...], np.ndarray]

# Orbax takes a failed `stat` for an absent folder, and then raises an error that hides the cause.
# So a save that fails with no cause from the system is tried this many times.
_SAVE_TRIES = 8
_ERRNO = re.compile(r"os_error_code='(\d+)'")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Restored(NamedTuple):
    """The checkpoint that a run resumes from."""

    step: int
    state: TrainState | None  # None in a new run.
    damaged: dict[int, str]  # The newer steps that were passed over, and why.


class _DamagedError(Exception):
    """A checkpoint cannot be used. The message is only the reason."""


class Checkpoints:
    """The checkpoints of a run folder. One process uses them, with no other taking part."""

    def __init__(self, run: Store) -> None:
        self._run = run
        self._store = self._run / files.CHECKPOINTS

    @property
    def _shown(self) -> Path:
        return self._store.shown

    def steps(self) -> list[int]:
        """The steps that have a complete checkpoint, in order."""
        return files.saved_steps(self._run)

    def save(self, step: int, state: TrainState, about: files.Json) -> None:
        """Writes the checkpoint of a step, whole or not at all."""
        ocp = _orbax()
        arrays = _flatten(state)
        about = {**about, "format_version": files.FORMAT_VERSIONS[files.CHECKPOINTS], "step": step}
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(traverse_util.unflatten_dict(arrays)),
            about=ocp.args.JsonSave({**about, "checksum": _checksum(arrays, about)}),
        )

        def write(path: Path, tries: int = _SAVE_TRIES) -> None:
            try:
                shutil.rmtree(path.parent, ignore_errors=True)  # What an earlier try has left.
                _checkpointer(ocp.StandardCheckpointHandler).save(path.absolute(), items)
            except (OSError, ValueError) as error:
                if (cause := _system_error(error)) and cause is not error:
                    raise cause from error
                if cause or tries == 1:
                    raise
                write(path, tries - 1)

        try:
            self._run.flush()  # So that no checkpoint is stored without its config and its metrics.
            with self._store.writing_folder(str(step)) as path:
                with_retries(write, path)
        except (OSError, ValueError) as error:
            raise (StorageError if store.is_transient(error) else RunError)(
                f"Cannot save step {step} in {self._shown}: {_reason(error)}. Earlier checkpoints "
                "are intact. Make room or fix the storage, then run the same command."
            ) from error

    def save_evaluation(self, row: files.Json) -> None:
        """Stores an evaluation with its checkpoint, since that decides whether to keep it."""
        record = {"row": row, "checksum": _checksum({}, row)}
        files.write_json(self._store / str(row["step"]), files.EVALUATION, record)

    def evaluations(self) -> dict[int, files.Json]:
        """The intact evaluations that the checkpoints hold, as rows of `metrics.jsonl` by step."""
        stored = (files.read_json(self._store / str(s), files.EVALUATION) for s in self.steps())
        rows = (s["row"] for s in stored if s and s.get("checksum") == _checksum({}, s.get("row")))
        return {row["step"]: row for row in rows}

    def restore_latest(self, shapes: TrainState) -> Restored:
        """The newest intact checkpoint. It changes nothing on disk.

        `workers` is left out unless the checkpoint has just the ones that `shapes` asks for.
        """
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            try:
                return Restored(step, self._fit(self._read(step)[0], shapes, step), damaged)
            except _DamagedError as error:
                damaged[step] = str(error)
        if damaged:
            raise InputError(
                f"No checkpoint in {self._shown} is intact ("
                + "; ".join(f"step {step}: {reason}" for step, reason in damaged.items())
                + "). Restore one from a backup, or start anew with another --workdir."
            )
        return Restored(0, None, damaged)

    def load(self, step: int) -> tuple[Tree, files.Json]:
        """The state of one step as nested dicts, and what the checkpoint says about it."""
        try:
            arrays, about = self._read(step)
        except _DamagedError as error:
            raise InputError(
                f"Checkpoint {step} in {self._shown} is damaged: {error}. Choose another step."
            ) from error
        return traverse_util.unflatten_dict(arrays), about

    def tidy(self, damaged: dict[int, str], resumed_step: int) -> None:
        """Removes partial checkpoints, and moves aside the damaged ones that were passed over."""
        self._store.create().delete_leftovers()
        for step, reason in damaged.items():
            aside, name = (self._run / "damaged").create(), f"{step}-{time.time_ns()}"
            self._store.move(str(step), aside, name)
            _log.warning(
                f"Checkpoint {step} is damaged: {reason}. It is now in "
                f"{aside.shown / name}, and the run resumes from step {resumed_step}."
            )

    def delete(self, step: int) -> None:
        """Deletes a checkpoint. What cannot be deleted only takes room, until the next start."""
        with contextlib.suppress(OSError):
            self._store.delete(str(step))

    def _read(self, step: int) -> tuple[Arrays, files.Json]:
        """Only wrong content is damage. An error of the storage raises `OSError`.

        Orbax's errors do not tell the two apart. So after a failure the files are copied by plain
        reads, and it is the copy that is judged.
        """
        with self._store.local(str(step)) as path:
            with contextlib.suppress(_DamagedError):
                return _restore(path.absolute(), step, path.absolute())
            with tempfile.TemporaryDirectory() as scratch:
                _copy(path, copy := Path(scratch, path.name))
                return _restore(copy, step, path)

    def _fit(self, arrays: Arrays, shapes: TrainState, step: int) -> TrainState:
        found = {path: array.shape for path, array in arrays.items()}
        wanted = {path: leaf.shape for path, leaf in _flatten(shapes).items()}
        if _workers_in(found) != _workers_in(wanted):
            rest = {path: arrays[path] for path in found.keys() - _workers_in(found).keys()}
            return self._fit(rest, shapes._replace(workers=None), step)
        for path in wanted | found:
            if found.get(path) != wanted.get(path):
                raise InputError(
                    f"Checkpoint {step} in {self._shown} does not fit this config: "
                    f"{'/'.join(path)} is {found.get(path, 'absent')} there, and "
                    f"{wanted.get(path, 'absent')} here. Use another --workdir."
                )
        return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[path] for path in wanted])


def _restore(path: Path, step: int, original: Path) -> tuple[Arrays, files.Json]:
    ocp = _orbax()

    # The standard handler would ask for every array's metadata, which TensorStore never frees.
    reader = _checkpointer(ocp.PyTreeCheckpointHandler)

    def read(name: str, args: Any) -> Any:
        try:
            return reader.restore(path, ocp.args.Composite(**{name: args}))[name]
        except MemoryError:
            raise
        except Exception as error:  # Damage shows as any of a dozen kinds.
            if path != original and (cause := _system_error(error)) and store.is_transient(cause):
                raise OSError(cause.errno, cause.strerror, str(original)) from error
            raise _DamagedError(f"it cannot be read ({_reason(error)})") from error

    about = read("about", ocp.args.JsonRestore())
    if not isinstance(about, dict) or not isinstance(about.get("format_version"), int):
        raise _DamagedError("it has no format version")
    files.check_version(files.CHECKPOINTS, about["format_version"], original)
    arrays = traverse_util.flatten_dict(read("state", ocp.args.PyTreeRestore()))
    if about.pop("checksum", None) != _checksum(arrays, about) or about["step"] != step:
        raise _DamagedError("its checksum is wrong")
    return arrays, about


def _copy(source: Path, target: Path) -> None:
    """`shutil.copytree` would try each file once, and turn its `OSError` into text."""
    if not with_retries(source.is_dir):
        target.write_bytes(with_retries(source.read_bytes))
        return
    target.mkdir()
    for name in with_retries(os.listdir, source):
        _copy(source / name, target / name)


@functools.cache
def _orbax() -> Any:
    """Orbax is slow to import, so a new run leaves that to the thread that saves."""
    import orbax.checkpoint as ocp  # noqa: PLC0415
    from orbax.checkpoint._src.serialization import tensorstore_utils  # noqa: PLC0415

    # Lustre and Cray DVS may have no locks, and lock files need none. Orbax has no option for it.
    tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT["file_io_locking"] = {"mode": "lockfile"}
    return ocp


def _checkpointer(state_handler: Any) -> Any:
    ocp = _orbax()
    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    handlers = ocp.handlers.create_default_handler_registry(
        state=state_handler(multiprocessing_options=alone),
        about=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
    )
    # The store makes it whole at once. In a mounted bucket, each further rename would be a copy.
    in_place = ocp.path.atomicity.CommitFileTemporaryPath
    options = {"multiprocessing_options": alone, "temporary_path_class": in_place}
    handler = ocp.handlers.CompositeCheckpointHandler(
        handler_registry=handlers, composite_options=ocp.CompositeOptions(**options)
    )
    return ocp.Checkpointer(handler, **options)


def _flatten(state: TrainState) -> Arrays:
    """Only the arrays, so that Optax's empty states may differ between its releases."""
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _workers_in(shapes: dict[tuple[str, ...], Any]) -> dict[tuple[str, ...], Any]:
    return {path: shape for path, shape in shapes.items() if path[0] == "workers"}


def _checksum(arrays: Arrays, about: object) -> str:
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
    for path in sorted(arrays):
        array = np.asarray(arrays[path])
        digest.update(f"{'/'.join(path)} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()


def _system_error(error: BaseException | None) -> OSError | None:
    """The full disk or the transient error behind one of Orbax's, if there is one.

    TensorStore raises `ValueError` for everything, and attaches the system's number.
    """
    if error is None:
        return None
    if found := _ERRNO.search(str(error)):
        cause: BaseException = OSError(int(found[1]), os.strerror(int(found[1])))
    else:
        cause = error
    if isinstance(cause, OSError) and (cause.errno in _FULL or store.is_transient(cause)):
        return cause
    return _system_error(error.__cause__)


def _reason(error: Exception) -> str:
    """A line at most, since TensorStore's errors run to a page."""
    cause = _system_error(error)
    return (
        getattr(cause or error, "strerror", None)
        or str(error).partition("\n")[0][:200]
        or type(error).__name__
    )
