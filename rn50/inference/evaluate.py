"""Loss and accuracy of trained weights on a dataset, over any number of devices."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
import scipy.special

from input_pipeline.images.colors import Colors
from input_pipeline.loading import survey
from input_pipeline.manifest import Manifest
from rn50 import files
from rn50.config import Config, tuning
from rn50.data.batches import PrefetchBuffer, StreamedBatches, center_crop
from rn50.data.dataset import Dataset
from rn50.errors import InputError
from rn50.inference import scored_images, statistics
from rn50.inference.predict import device_batch_size
from rn50.loop.compiling import MappedStep, Precompiler
from rn50.models.classifier import Classifier
from rn50.models.spec import ModelSpec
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
    each_image: dict[str, np.ndarray]  # See `evaluation.sums_of_logits`.


class Model(NamedTuple):
    """Weights that have been resolved, with the config that they have settled."""

    config: Config
    spec: ModelSpec
    weights: Weights


def evaluate(
    models: Sequence[Model],
    wanted_split: str | None = None,
    limit_classes: bool = False,
    output: Output | None = None,
) -> list[Result]:
    """Evaluates each model on the same images of the config's data. Every process must call it.

    With `limit_classes`, only the data's classes can be predicted. `output` is a file that the
    caller will write, which must not be a table of the data's.
    """
    (config, _, first), every = models[0], [model.weights for model in models]
    for model in models:
        trained.require_head(model.weights)
        if model.spec.multi_label != config.data.multi_label:
            raise InputError(
                f"Only one of {first.origin} and {model.weights.origin} is multi-label, so their "
                "scores do not compare. Evaluate each by itself."
            )
    scored_images.locate(config.data, wanted_split, first)  # A wrong path is reported at once.
    require_same_setup(config)
    devices = choose(config)
    source, listed = scored_images.listed_for(config.data, wanted_split, every)
    if output:
        output.require_apart_from(listed.tables, "the data's labels")
    split, left_out, notes = scored_images.choose(source, listed, wanted_split, every)
    for said in (*listed.notes, *notes):
        _log.info(said)
    facts = {"The data": listed.fingerprint(), "The number of images": len(split)}
    job.require_same(facts | {"The number of devices": devices.count})
    listed = dataclasses.replace(listed, validation=split)
    with environment.jax_on_the_side():
        scorers = [_Scorer(model, listed, devices, limit_classes) for model in models]
    size = optax.tree.size(first.variables["params"])
    local_devices, _ = connection.connect(devices, config.network, size)
    return [scorer.result(local_devices, left_out, source.root) for scorer in scorers]


def reliability(each_image: dict[str, np.ndarray], subjects: np.ndarray) -> files.Json:
    """The 95% intervals of an evaluation's accuracies, and its calibration error."""
    counts = each_image["labels"] >= 0
    each = {name: values[counts] for name, values in each_image.items()}
    if "logits" in each:
        answers = scipy.special.expit(each["logits"]), each["targets"]
    else:
        answers = each["probability"], each["ranks"] == 0
    is_finite = np.isfinite(answers[0]).all()
    return _intervals(each["ranks"], subjects[counts]) | {
        "calibration_error": statistics.calibration_error(*answers) if is_finite else None
    }


def comparison(one: Result, other: Result) -> files.Json:
    """How many images only one of two models gets right, and the p-value of the difference."""
    counts = (one.each_image["labels"] >= 0) & (other.each_image["labels"] >= 0)
    ours, theirs = (result.each_image["ranks"][counts] == 0 for result in (one, other))
    return {
        "top1_difference": float(ours.mean() - theirs.mean()),
        "only_weights_right": int(np.sum(ours & ~theirs)),
        "only_against_right": int(np.sum(theirs & ~ours)),
        "p_value": statistics.paired_p_value(ours, theirs, one.data.validation.subjects[counts]),
    }


class _Scorer:
    """Scores one model on a manifest's validation split. Making one checks that it can."""

    def __init__(
        self, model: Model, listed: Manifest, devices: Devices, limit_classes: bool
    ) -> None:
        (config, spec, weights), self._model, self._devices = model, model, devices
        survey.require_visible(listed.validation, spec.preprocessing.pixel_range)
        places, self._matching = classes.match_for_scoring(
            listed.classes, weights.classes, weights._has_names
        )
        if self._matching:
            console.warn_once(self._matching)
        self._manifest, allowed = relabelled(listed, places, weights), None
        if limit_classes:
            allowed = np.isin(np.arange(len(weights.classes)), [p for p in places if p is not None])
            _log.info(
                f"Only the data's {allowed.sum():,} classes are predicted, of {len(allowed):,}."
            )
        chosen = tuning.choose(config.model.tuning, devices.platform)
        classifier = Classifier(spec, devices.precision, chosen, self._manifest.label_sets)
        trained.require_usable(weights, classifier.variable_shapes(), config.model.title)
        self._sums_for = functools.partial(
            evaluation.sums_for, classifier, config.metrics, each_image=True, allowed=allowed
        )

    def result(self, local_devices: Sequence[jax.Device], left_out: int, root: Path) -> Result:
        (_, spec, weights), count = self._model, len(self._manifest.validation)
        sums = self._add_up(local_devices)
        by_class = evaluation.ByClass.of(sums[0])
        each = {name: values[:count] for name, values in evaluation.each_image(sums[0]).items()}
        return Result(
            EvalRecord.of(weights.step, evaluation.scores_of(sums)),
            _rows(by_class, each, self._manifest),
            by_class.macro_means(),
            self._matching,
            left_out,
            weights.origin,
            root,
            self._manifest,
            center_crop(spec.preprocessing).colors,
            each,
        )

    def _add_up(self, local_devices: Sequence[jax.Device]) -> list[evaluation.Totals]:
        """Adds up the split in batches that suit the devices."""
        (config, _, weights), devices = self._model, self._devices
        count = len(self._manifest.validation)
        most = device_batch_size(devices.platform, config.device_batch_limit)
        batch_size = devices.total * min(most, math.ceil(count / devices.total))
        layout = Layout(batch_size, 1, devices.processes, devices.count)
        batches = StreamedBatches(config, Dataset(self._manifest), layout, devices.cores)
        replicas = Replicas(weights.variables, local_devices)
        step = MappedStep(
            lambda own, batch: [self._sums_for(own, batch)],
            *(replicas, batches.blank, Precompiler()),
            updates=False,
            together=runtime.may_compile_apart(devices),
        )
        packed = replicas.put(weights.variables if job.is_leader() else None)
        done = itertools.count(1)

        def sums_of(batch: DeviceBatch) -> list[evaluation.Sums]:
            progress("Evaluating", next(done), math.ceil(count / batch_size))
            return list(step(packed, batch))

        with console.showing_progress(None) as progress:
            sums = evaluation.add_up(sums_of, PrefetchBuffer(batches.evaluation(), replicas))
        for bad in batches.bad_images():
            _log.warning(f"Not counting {bad.name}: {bad.reason}.")
        return sums


def _rows(
    by_class: evaluation.ByClass, each_image: dict[str, np.ndarray], data: Manifest
) -> list[files.Json]:
    scores = by_class.scores()

    def row(number: int) -> files.Json:
        name, count = data.classes[number], round(by_class.images[number])
        about = {"class": name, "name": classes.readable(name), "count": count}
        own = {key: float(values[number]) for key, values in scores.items()}
        if by_class.average_precision is not None:
            return about | own | {"average_precision": float(by_class.average_precision[number])}
        is_own = each_image["labels"] == number
        ranks, subjects = each_image["ranks"][is_own], data.validation.subjects[is_own]
        accuracies = {f"top{k}": float(np.mean(ranks < k)) for k in (1, 5)}
        return about | accuracies | own | _intervals(ranks, subjects)

    return list(map(row, np.flatnonzero(by_class.images).tolist()))


def _intervals(ranks: np.ndarray, subjects: np.ndarray) -> files.Json:
    return {f"top{k}_interval": statistics.interval(ranks < k, subjects) for k in (1, 5)}


def relabelled(manifest: Manifest, places: list[int | None], weights: Weights) -> Manifest:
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
