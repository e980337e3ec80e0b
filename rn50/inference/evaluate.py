"""Loss and accuracy of trained weights on a dataset, over any number of devices."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax

from input_pipeline.images.colors import Colors
from input_pipeline.manifest import Manifest
from rn50 import files
from rn50.config import Config, tuning
from rn50.data import locating
from rn50.data.batches import PrefetchBuffer, StreamedBatches, center_crop
from rn50.data.dataset import Dataset
from rn50.errors import InputError
from rn50.inference import scored_images
from rn50.inference.predict import device_batch_size
from rn50.loop.compiling import MappedStep, Precompiler
from rn50.models.classifier import Classifier
from rn50.models.spec import ModelSpec, Tree
from rn50.outputs import Output
from rn50.parallel.layout import Layout
from rn50.parallel.replicas import Replicas
from rn50.parallel.state import DeviceBatch
from rn50.reporting import console
from rn50.resolve import require_same_setup
from rn50.run_folder.metrics import EvalRecord
from rn50.startup import connection, environment, runtime
from rn50.startup.devices import Devices, choose
from rn50.supervision import job
from rn50.training import evaluation
from rn50.weights import classes, trained
from rn50.weights.trained import Weights

_log = logging.getLogger(__name__)


class Result(NamedTuple):
    """An evaluation's totals, and a row of scores for each class that has images.

    `data` has the weights' classes, and the images that were scored as its validation split.
    """

    record: EvalRecord
    by_class: list[files.Json]
    macro_means: dict[str, float]
    matching: str | None  # How the classes were matched, unless it was by their own names.
    left_out: int  # Images that the weights were trained on.
    origin: str
    root: Path
    data: Manifest
    colors: Colors
    each_image: dict[str, np.ndarray]  # If it was asked for. See `evaluation.sums_for`.


def evaluate(
    config: Config,
    spec: ModelSpec,
    weights: Weights,
    wanted_split: str | None = None,
    limit_classes: bool = False,
    each_image: bool = False,
    output: Output | None = None,
) -> Result:
    """Evaluates resolved weights on the config's data. Every process must call it.

    With `limit_classes`, only the data's classes can be predicted. `output` is a file that the
    caller will write, which must not be a table of the data's.
    """
    trained.require_head(weights)
    source = scored_images.locate(config.data, wanted_split, weights)
    require_same_setup(config)
    devices = choose(config)
    manifest = locating.scan(source)
    if output:
        output.require_apart_from(manifest.tables, "the data's labels")
    split, left_out, note = scored_images.choose(source, manifest, wanted_split, weights)
    for said in filter(None, [*manifest.notes, note]):
        _log.info(said)
    facts = {"The data": manifest.fingerprint(), "The number of images": len(split)}
    job.require_same(facts | {"The number of devices": devices.count})

    places, matching = classes.match_for_scoring(
        manifest.classes, weights.classes, weights._has_names
    )
    if matching:
        console.warn_once(matching)
    manifest = _relabelled(dataclasses.replace(manifest, validation=split), places, weights)
    allowed = None
    if limit_classes:
        allowed = np.isin(np.arange(len(weights.classes)), [p for p in places if p is not None])
        _log.info(f"Only the data's {allowed.sum():,} classes are predicted, of {len(allowed):,}.")
    with environment.jax_on_the_side():
        chosen = tuning.choose(config.model.tuning, devices.platform)
        classifier = Classifier(spec, devices.precision, chosen, manifest.label_sets)
        trained.require_usable(weights, classifier.variable_shapes(), config.model.title)
    sums_for = functools.partial(
        evaluation.sums_for, classifier, config.metrics, each_image=each_image, allowed=allowed
    )
    sums = _add_up(sums_for, weights.variables, config, manifest, devices)
    record = EvalRecord.of(weights.step, evaluation.scores_of(sums))
    by_class = evaluation.ByClass.of(sums[0])
    each = evaluation.each_image(sums[0]) if each_image else {}
    return Result(
        record,
        _rows(by_class, sums[0], weights.classes),
        by_class.macro_means(),
        matching,
        left_out,
        weights.origin,
        source.root,
        manifest,
        center_crop(spec.preprocessing).colors,
        {name: values[: len(split)] for name, values in each.items()},
    )


def _add_up(
    sums_for: Callable[[Tree, DeviceBatch], evaluation.Sums],
    variables: Tree,
    config: Config,
    manifest: Manifest,
    devices: Devices,
) -> list[evaluation.Totals]:
    """Starts JAX, and adds up the validation split in batches that suit the devices."""
    count, most = (
        len(manifest.validation),
        device_batch_size(devices.platform, config.device_batch_limit),
    )
    batch_size = devices.total * min(most, math.ceil(count / devices.total))
    layout = Layout(batch_size, 1, devices.processes, devices.count)
    batches = StreamedBatches(config, Dataset(manifest), layout, devices.cores)
    local_devices, _ = connection.connect(
        devices, config.network, optax.tree.size(variables["params"])
    )
    replicas = Replicas(variables, local_devices)
    step = MappedStep(
        lambda own, batch: [sums_for(own, batch)],
        *(replicas, batches.blank, Precompiler()),
        updates=False,
        together=runtime.may_compile_apart(devices),
    )
    packed, done = replicas.put(variables if job.is_leader() else None), itertools.count(1)

    def sums_of(batch: DeviceBatch) -> list[evaluation.Sums]:
        progress("Evaluating", next(done), math.ceil(count / batch_size))
        return list(step(packed, batch))

    with console.showing_progress(None) as progress:
        sums = evaluation.add_up(sums_of, PrefetchBuffer(batches.evaluation(), replicas))
    for bad in batches.bad_images():
        _log.warning(f"Not counting {bad.name}: {bad.reason}.")
    return sums


def _rows(
    by_class: evaluation.ByClass, sums: evaluation.Totals, names: Sequence[str]
) -> list[files.Json]:
    columns = by_class.scores()
    if by_class.average_precision is None:
        columns = {n: sums[n] / np.maximum(by_class.images, 1) for n in ("top1", "top5")} | columns
    else:
        columns["average_precision"] = by_class.average_precision
    return [
        {"class": names[n], "name": classes.readable(names[n]), "count": round(by_class.images[n])}
        | {key: float(values[n]) for key, values in columns.items()}
        for n in np.flatnonzero(by_class.images).tolist()
    ]


def _relabelled(manifest: Manifest, places: list[int | None], weights: Weights) -> Manifest:
    """The manifest with the weights' classes, and a validation split that is labelled by them."""
    counts, split = manifest.class_counts(manifest.validation), manifest.validation
    lacking = zip(manifest.classes, counts, places, strict=True)
    if unknown := [name for name, count, place in lacking if count and place is None]:
        raise InputError(
            f"{weights.origin} has no class {unknown[0]} ({len(unknown):,} of the data's classes "
            f"are unknown to it). Its own are called {', '.join(weights.classes[:3])} and so on. "
            "Rename the classes to match, or fine-tune with --config=finetune."
        )
    numbers = np.array([-1 if place is None else place for place in places], np.int32)
    if manifest.label_sets:
        label_sets = tuple(tuple(numbers[list(own)].tolist()) for own in manifest.label_sets)
        return dataclasses.replace(manifest, classes=weights.classes, label_sets=label_sets)
    split = dataclasses.replace(split, labels=numbers[split.labels])
    return dataclasses.replace(manifest, classes=weights.classes, validation=split)
