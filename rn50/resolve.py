"""Decides a run once. Nothing changes its config, its model spec or its manifest afterwards.

This is the only place that combines what the user asks for with what is stored: a saved run,
trained weights and the data. It needs no JAX, so bad input is refused at once.
"""

import importlib.metadata
import logging
import multiprocessing
import os
import shlex
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from input_pipeline.indexing.sources import Source
from rn50 import files, store, text
from rn50.buckets.paths import is_in_bucket
from rn50.buckets.stores import store_at
from rn50.cluster import host
from rn50.config import Config, settings
from rn50.data import dataset as datasets
from rn50.data import locating, manifests
from rn50.data.dataset import SYNTHETIC, Dataset
from rn50.errors import InputError
from rn50.models.spec import MODEL_KEYS, ModelSpec
from rn50.parallel.layout import Layout
from rn50.reporting import console
from rn50.run_folder.saved import SavedRun
from rn50.startup import devices as device_choice
from rn50.startup.devices import Devices, NoGpuError
from rn50.supervision import job
from rn50.version import VERSION
from rn50.weights import classes, trained
from rn50.weights.trained import Weights

_log = logging.getLogger(__name__)
_TRY_THE_DEMO = "To try rn50 with no GPU and no download: make demo, or rn50 train --config=demo"
_OF_A_FROZEN_MODEL = "data.eval_interpolation", "data.eval_crop_fraction", "data.whole_above_aspect"
# These may differ between the hosts of a job. The data and the teacher are compared by content.
_OF_ONE_HOST = (
    *("teacher", "data.path", "data.labels", "data.corrections", "data.validation_"),
    *("network.interface", "network.ib_adapter"),
)


class TeacherWeights(NamedTuple):
    """The weights of `config.teacher`, and where the data's classes are among their logits."""

    weights: Weights
    spec: ModelSpec
    places: list[int]


class Resolved(NamedTuple):
    """All that is decided about a run before JAX starts."""

    config: Config  # Frozen.
    spec: ModelSpec
    dataset: Dataset
    devices: Devices
    layout: Layout
    init_from: Weights | None  # Only the leader has them, and only before the first checkpoint.
    teacher: TeacherWeights | None
    record: files.Json  # What the run's `config.json` is to hold.
    allowed_changes: list[str]  # How it differs from the saved run, in words.


def resolve(
    config: Config,
    overridden: Collection[str] = (),
    workdir: Path | None = None,
    devices: Devices | None = None,
    overwrite: bool = False,
) -> Resolved:
    """Settles and freezes a config, or raises `InputError`. Every process must call it.

    With a `workdir` it goes on from the run that is saved there, or else from `init_from`. The
    `overridden` keys keep their values, whatever those bring. Without `devices`, it finds its own.
    The config is changed in place, since the functions of its file may refer to it.
    """
    asked = settings.to_dict(config)
    with store.naming_errors(InputError):
        saved = SavedRun.read(store_at(workdir)) if workdir else None
        if saved:
            _keep_saved_settings(config, saved, overridden)
        require_same_setup(config)
        devices, source = _devices_and_source(config, devices)
        if source and saved and source.holds(saved.store.path):
            raise InputError(
                f"The run folder {saved.store.path} is inside the data, where rn50 never writes. "
                "Use another --workdir."
            )
        init_from = _adopt_init_from(config, saved, overridden) if saved else None
        taught = load_weights(config.teacher, "the teacher") if config.teacher else None
        dataset = _open_dataset(config, source, saved, init_from) if source else Dataset()
        _fit_batch(config, dataset.train_count, devices.total)
        config.validate()
        settings.freeze(config)

        layout = Layout.of(config, devices.processes, devices.count)
        teacher = _as_teacher(taught, config, dataset.classes) if taught else None
        data = dataset.describe(config.batch_size)
        if taught:
            data["teacher"] = trained.checksum(taught)
            job.require_same({"The teacher's checksum": data["teacher"]})
        keys = ("train", "validation", "fingerprint", "decoded_side")
        job.require_same({f"The data's {key}": data[key] for key in keys})

        changes = []
        if saved and job.is_leader():
            if not overwrite:
                saved.require_no_foreign_files()
            changes = saved.require_same_run(config, data)
    final = settings.to_dict(config)
    asked = {key: asked[key] for key in final if final[key] != asked.get(key, final[key])}
    record, spec = (
        {"config": final, "asked": asked, "data": data},
        ModelSpec.of(config, dataset.classes),
    )
    return Resolved(config, spec, dataset, devices, layout, init_from, teacher, record, changes)


def resolve_weights(
    config: Config, name: str, overridden: Collection[str]
) -> tuple[ModelSpec, Weights]:
    """As `resolve`, for a command that only uses the weights of that name.

    They bring their model and their preprocessing, except for the `overridden` keys.
    """
    weights = load_weights(name, "the weights")
    trained.require_module(weights, config)
    if "data.mean" not in overridden:
        trained.require_normalisation(weights)
    settings.update(config, {k: v for k, v in weights.settings.items() if k not in overridden})
    settings.freeze(config)
    remarks = list(weights._remarks)
    views = weights._run and weights._run.settings.get("augment.test_time")
    if views and not config.augment.test_time:
        remarks.append(f"The run validated with {views}, which needs its config file as --config.")
    if (weights.step or remarks) and job.is_leader():  # Not on stdout, with the results.
        print(text.inline(" ".join([f"Using {weights.origin}.", *remarks])), file=sys.stderr)
    return ModelSpec.of(config, weights.classes), weights


def load_weights(name: str, what: str) -> Weights:
    """Loads weights in a child, so that it cannot start JAX here before the devices are chosen."""
    job.phase(f"loading {what}", compiling=True)  # It may be a long download.
    from rn50.weights import loading  # noqa: PLC0415 - It imports JAX, which only weights need.

    context = multiprocessing.get_context("spawn" if is_in_bucket(name) else "fork")
    with ProcessPoolExecutor(1, context, host.serve, (os.getpid(),)) as child:
        return child.submit(loading.load_off_gpus, name).result()


def require_same_setup(config: Config, together: bool = False) -> None:
    """Raises `InputError` in a process whose config or software differs from process 0's."""
    if job.launch.count == 1:
        return
    facts = {k: v for k, v in settings.to_dict(config).items() if not k.startswith(_OF_ONE_HOST)}
    facts |= {"rn50's version": VERSION, "rn50's source hash": host.source_hash()}
    for package in ("jax", "jaxlib", "flax", "optax"):
        facts[f"{package}'s version"] = importlib.metadata.version(package)
    job.require_same(facts, together)


def _keep_saved_settings(config: Config, saved: SavedRun, overridden: Collection[str]) -> None:
    if kept := job.from_leader("kept settings", saved.kept_settings(config, overridden)):
        shown = ", ".join(f"{key}={value}" for key, value in kept.items())
        _log.info(f"This run began with {shown}, so it keeps that.")
        settings.update(config, kept)


def _devices_and_source(config: Config, devices: Devices | None) -> tuple[Devices, Source | None]:
    """Someone new may lack both the GPUs and the data, and should hear of both at once."""
    problems = []
    try:
        devices = devices or device_choice.choose(config)
    except InputError as error:
        problems.append(error)
    try:
        source = locating.locate(config.data)
    except InputError as error:
        problems.append(error)
    if problems or not devices:
        is_new = isinstance(problems[0], NoGpuError) or config.data.path == Config().data.path
        raise InputError("\n".join([*map(str, problems), *[_TRY_THE_DEMO] * is_new]))
    job.require_same({"The number of devices": devices.count})
    return devices, source


def _adopt_init_from(
    config: Config, saved: SavedRun, overridden: Collection[str]
) -> Weights | None:
    """Takes the weights' model and normalisation. A run with a checkpoint has them already."""
    if not config.init_from:
        return None
    weights, theirs = None, saved.settings
    job.phase("loading init_from", compiling=True)
    if job.is_leader() and not saved.steps:
        weights = load_weights(config.init_from, "init_from")
        trained.require_module(weights, config)
        theirs = weights.settings
        if "model.name" in overridden and not config.model.module:
            _require_model(weights, ModelSpec.of(config, ()))
    keys = [*MODEL_KEYS, *(key for key in _OF_A_FROZEN_MODEL if config.probe and theirs.get(key))]
    adopted = {key: theirs[key] for key in keys if key in theirs and key not in overridden}
    adopted, before = job.from_leader("init_from", adopted), settings.to_dict(config)
    if changed := [f"{key}={value}" for key, value in adopted.items() if value != before[key]]:
        _log.info(f"init_from brings {', '.join(changed)}.")
    settings.update(config, adopted)
    return weights


def _require_model(weights: Weights, spec: ModelSpec) -> None:
    name, theirs = spec.architecture.name, weights.settings["model.name"]
    if name == theirs:
        return
    remedy = f"Give a run of {name} as init_from, or start anew with --config.init_from=None"
    if (torch := spec.family.TORCH) and name in torch.models and (own := torch.pretrained(name)):
        remedy = f"To fine-tune {name}, add --config.init_from={own}"
    raise InputError(
        f"{weights.origin} does not fit {name}: it is {theirs}. Leave out model.name to keep "
        f"that. {remedy}"
    )


def _open_dataset(
    config: Config, source: Source, saved: SavedRun | None, init_from: Weights | None
) -> Dataset:
    """The run records what it really trains on, so squares that are added later change nothing."""
    found, data, squares = manifests.for_a_job(config, source, saved, init_from), config.data, None
    manifest = found.kept.manifest
    if data.decoded_max_size >= data.smallest_size:
        squares = datasets.squares_in(source, found.listed.train, manifest.train)
        if not squares:
            data.decoded_max_size = 0
            console.warn_once(
                f"{data.path} has no decoded squares, so data.decoded_max_size is 0 for this run "
                "and every size is cut from the originals. That takes more cores. To make squares:"
                f"\n  rn50 prepare --data={shlex.quote(data.path)} --output=DIR --decoded_side=256"
            )
    settings.update(config, datasets.color_settings(data, source, manifest, bool(squares)))
    whole = datasets.whole_images(data, source, manifest.train, squares) if data.resident else None
    return Dataset(manifest.noting(*found.notes), squares, whole, found.kept)


def _fit_batch(config: Config, images: int, devices: int) -> None:
    """Makes the batch no larger than the training split, with a group for every device."""
    if images < config.batch_size:
        config.group_size = min(config.group_size, max(1, images // devices))
        config.batch_size = images - images % config.group_size
        _log.info(f"There are only {images} training images, so the batch is made to fit.")


def _as_teacher(weights: Weights, student: Config, names: Sequence[str]) -> TeacherWeights:
    """If the weights are of a user's own model, that must be the student's `model.module`."""
    if (module := weights.settings.get("model.module")) and module != student.model.title:
        raise InputError(
            f"teacher={student.teacher} is of the model {module}, and this run's is "
            f"{student.model.title}. Use a teacher of a bundled model, or of this same one."
        )
    trained.require_head(weights)
    found = classes.match(names, weights.classes)
    places = [place for place in found if place is not None]
    if None in found:
        if student.teacher_classes == "matched" and student.data.path != SYNTHETIC:
            raise InputError(
                f"teacher={student.teacher} has no class {names[found.index(None)]}. Its own are "
                f"called {', '.join(weights.classes[:3])} and so on. Rename the classes to match, "
                "or if your objective takes its logits in its own order, add "
                "--config.teacher_classes=any."
            )
        places = list(range(len(weights.classes)))
    return TeacherWeights(weights, trained.spec_of(weights, student if module else None), places)
