"""From what a user typed to weights."""

import dataclasses
import functools
import os
import re
import tempfile
from pathlib import Path

import jax
import numpy as np

from input_pipeline.manifest import Stamp
from rn50 import files, paths, store
from rn50.buckets.paths import absolute, is_in_bucket
from rn50.buckets.stores import store_at
from rn50.config import migration
from rn50.errors import InputError, StorageError
from rn50.models.spec import KEYS
from rn50.run_folder.checkpoints import Checkpoints
from rn50.run_folder.manifest import RunManifest
from rn50.run_folder.metrics import Evaluations
from rn50.run_folder.saved import SavedRun
from rn50.startup import runtime
from rn50.store import with_retries
from rn50.weights import descriptions, hugging_face, pytorch, tensor_files, trained
from rn50.weights.trained import Weights

FORMS = (
    "RUN, RUN:latest or RUN:STEP (then perhaps :ema), FILE.safetensors, FILE.pth or hf:OWNER/NAME"
)

_ALIGNMENT = 64
_OF_A_RUN = re.compile(r"(.*?)(?::(best|latest|[0-9]+))?(?::(ema|raw))?", re.DOTALL)


def load(typed: str) -> Weights:
    """The weights that `typed` names, in one of the `FORMS`.

    A run folder alone means its best checkpoint, or its latest if none has been evaluated. Where
    only the moving average reached `target_top1`, it means that average.
    """
    paths.refuse_url(typed, unless_bucket=True)
    try:
        if typed.startswith(hugging_face.PREFIX):
            with hugging_face.downloaded(typed.removeprefix(hugging_face.PREFIX)) as path:
                return _aligned(with_retries(tensor_files.read, path, typed))
        return _aligned(
            _load_stored(typed) if is_in_bucket(typed) else with_retries(_load_stored, typed)
        )
    except OSError as error:
        raise (StorageError if store.is_transient(error) else InputError)(
            f"Cannot read {error.filename or typed}: {error.strerror or error}. Check your access."
        ) from error


def load_off_gpus(typed: str) -> Weights:
    """As `load`, for a process that has no other use for JAX."""
    runtime.keep_off_gpus()
    return load(typed)


def load_again(typed: str) -> Weights:
    """As `load`, but it gives the last call's weights while their files are unchanged."""
    if is_in_bucket(typed):
        return load(typed)
    parts = _OF_A_RUN.fullmatch(typed)
    assert parts is not None
    places = [Path(os.path.abspath(os.path.expanduser(name))) for name in (typed, parts[1])]
    of_a_run = files.CHECKPOINTS, files.METRICS, files.RESULTS
    inner = "", *of_a_run, descriptions.WEIGHTS, *descriptions.FILES
    stamps = (
        Stamp.of(place / name) for place in places for name in inner if os.path.exists(place / name)
    )
    return _remembered(typed, tuple(stamps))


def of_run(run: SavedRun, choice: str | None = None, kind: str | None = None) -> Weights:
    """A run's weights as they were saved, with no temperature. By default they are its best."""
    folder, steps, checkpoints = run.store.path, run.steps, Checkpoints(run.store)
    rows = [row for row in run.rows() if row["step"] in steps]
    rows += checkpoints.evaluations().values()
    evaluations = Evaluations(rows, run.settings, run.since)
    is_open = kind is None and choice in (None, "best")
    ema = evaluations.only_ema_reached_target() if is_open else kind == "ema"
    best = evaluations.best(ema)
    step = int(choice) if choice and choice.isdecimal() else steps[-1]
    if best and choice in (None, "best"):
        step = best[0]
    if step not in steps:
        raise InputError(f"{folder} has no checkpoint {step}. It has {', '.join(map(str, steps))}.")
    state, about = checkpoints.load(step)
    if ema and "ema" not in state:
        raise InputError(f"{folder} was trained without ema.decay. Leave out :ema.")
    if choice == "best" and not best:
        raise InputError(f"No checkpoint in {folder} has been evaluated yet. Use {folder}:latest.")
    chosen = state["ema"] if ema else state
    variables = {"params": chosen["params"], "batch_stats": chosen.get("batch_stats", {})}
    config = migration.completed(about["config"])
    return Weights(
        f"{folder}:{step}{':ema' * ema}",
        variables,
        tuple(about["classes"]),
        {key: config[key] for key in KEYS},
        step,
        run,
        folder,
        (kept := RunManifest.read(run.store)) and kept.seen,
        _is_ema=ema,
        _training_only=frozenset(map(tuple, about.get("training_only", ()))),
    )


@functools.lru_cache(1)
def _remembered(typed: str, _: tuple[Stamp, ...]) -> Weights:
    return load(typed)


def _aligned(weights: Weights) -> Weights:
    """The weights in memory that XLA's CPU runtime uses as it is.

    They go to the device at each `predict`, since a caller may have changed them in place.
    """

    def copied(array: np.ndarray) -> np.ndarray:
        memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
        copy: np.ndarray = np.ndarray(
            array.shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT
        )
        copy[...] = array
        return copy

    return dataclasses.replace(weights, variables=jax.tree.map(copied, weights.variables))


def _load_stored(typed: str) -> Weights:
    parts = _OF_A_RUN.fullmatch(typed)
    assert parts is not None
    whole = os.path.exists(os.path.expanduser(typed))
    name, choice, kind = (typed, None, None) if whole else parts.groups()
    path = absolute(name)
    if path.parent.name == files.CHECKPOINTS and path.name.isdecimal() and path.is_dir():
        path, choice = path.parents[1], path.name
    if files.saved_steps(store_at(path)):
        run = SavedRun.read(store_at(path))
        weights, results = of_run(run, choice, kind), run.results()
        is_calibrated = (results.get("step"), results.get("ema")) == (weights.step, weights._is_ema)
        return trained.calibrated(weights, results["temperature"]) if is_calibrated else weights
    if not path.exists():
        raise InputError(f"There are no weights at {path}. Give {FORMS}.")
    file = _only_file(path) if path.is_dir() else path
    if choice or kind:
        raise InputError(
            f"{path} is not a run folder, and holds one set of weights. Give it alone."
        )
    if not is_in_bucket(file):
        return tensor_files.read(file, name)
    with tempfile.TemporaryDirectory(prefix="rn50-") as scratch:
        for own in (file.name, *descriptions.FILES):
            if content := store_at(file.parent).read(own):
                Path(scratch, own).write_bytes(content)
        return tensor_files.read(Path(scratch, file.name), name)


def _only_file(folder: Path) -> Path:
    if (folder / descriptions.WEIGHTS).is_file():
        return folder / descriptions.WEIGHTS
    found = sorted(path for path in folder.iterdir() if path.name.endswith(pytorch.PICKLE_SUFFIXES))
    if len(found) > 1:
        raise InputError(f"{folder} holds {found[0].name} and {found[1].name}. Give one of them.")
    if not found:
        raise InputError(
            f"{folder} holds no checkpoint, and no {descriptions.WEIGHTS}. Give {FORMS}."
        )
    return found[0]
