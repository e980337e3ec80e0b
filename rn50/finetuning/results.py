"""What follows fine-tuning: a temperature for the chosen weights, and their one test score."""

import dataclasses
import logging

import numpy as np

from input_pipeline.indexing.digests import Seen, paths_of
from input_pipeline.indexing.sources import Source
from input_pipeline.manifest import Manifest, Split
from input_pipeline.names import TEST
from rn50 import files
from rn50.data import locating, manifests
from rn50.errors import InputError
from rn50.inference import evaluate, scored_images, statistics
from rn50.inference.predict import ForwardPass
from rn50.models.classifier import Classifier
from rn50.reporting import console
from rn50.resolve import Resolved
from rn50.run_folder import metrics
from rn50.run_folder.folder import RunFolder
from rn50.run_folder.metrics import EvalRecord
from rn50.run_folder.saved import SavedRun
from rn50.supervision import job
from rn50.training import evaluation
from rn50.weights import classes, loading, trained
from rn50.weights.trained import Weights

_log = logging.getLogger(__name__)


def record(run: Resolved, folder: RunFolder, logits: np.ndarray | None = None) -> files.Json:
    """Writes and returns a finished run's `results.json`. The leader does it alone.

    `logits` are those of the validation images, if they are known. Only a bundled model is
    calibrated, since the temperature goes into a head that is known to be linear.
    """
    config, manifest = run.config, run.dataset.manifest
    if manifest is None:
        return {}
    calibrates = config.calibrate and not (config.model.module or config.augment.test_time)
    test = locating.with_test_split(config.data, manifest.validation)
    saved = SavedRun.read(folder.named)
    if not (calibrates or test or saved.results()):  # An extended run replaces its earlier ones.
        return {}
    job.phase("loading the best weights", compiling=True)
    weights = loading.of_run(saved)
    forward = ForwardPass(run.spec, weights, run.devices.precision, config.device_batch_limit)
    results: files.Json = {"step": weights.step, "ema": weights._is_ema, "temperature": 1.0}
    if calibrates:
        logits = _logits(forward, weights, manifest.validation) if logits is None else logits
        is_good = np.isfinite(logits).all(1)
        targets = Classifier(run.spec, label_sets=manifest.label_sets).one_hot
        own = np.asarray(targets(manifest.validation.labels[is_good]))
        results["temperature"] = statistics.temperature(logits[is_good], own, run.spec.multi_label)
        _log.info(f"The validation images give a temperature of {results['temperature']:.3g}.")
    if test:
        try:
            weights = trained.calibrated(weights, results["temperature"])
            results["test"] = _test_scores(run, forward, weights, *test)
        except InputError as error:
            _log.info(f"The test split is not scored. {error}")
    folder.require_own()
    files.write_json(folder.held, files.RESULTS, results)
    return results


def _test_scores(
    run: Resolved, forward: ForwardPass, weights: Weights, source: Source, listed: Manifest
) -> files.Json:
    """As `rn50 eval --split=test --json` gives them, but without any validation image."""
    listed, corrected = manifests.with_digests(listed), _corrected(source, listed)
    try:
        used = dataclasses.replace(weights, _seen=_trained_or_validated_on(run, weights))
        split, left_out, _ = scored_images.choose(source, listed, TEST, [used])
    except InputError:
        raise InputError("The run trained or validated on all of its images or subjects.") from None
    if left_out:
        _log.info(
            f"The run trained or validated on {left_out:,} of the test images, or on others of "
            "their subjects, so those are left out."
        )
    places = classes.match(listed.classes, weights.classes)
    manifest = evaluate.relabelled(dataclasses.replace(listed, validation=split), places, weights)
    logits = _logits(forward, weights, split)
    labels = np.where(np.isnan(logits).any(1), -1, manifest.validation.labels)
    if (labels < 0).all():
        raise InputError("None of its images can be decoded.")
    classifier = Classifier(run.spec, label_sets=manifest.label_sets)
    totals = evaluation.totals_of_logits(
        classifier, run.config.metrics, np.nan_to_num(logits), labels
    )
    row = metrics.to_row(EvalRecord.of(weights.step, evaluation.scores_of(totals)))
    row |= evaluate.reliability(evaluation.each_image(totals[0]), split.subjects)
    fingerprint = manifest.validation_fingerprint()
    return row | {"left_out": left_out, "corrected": corrected, "fingerprint": fingerprint}


def _corrected(source: Source, listed: Manifest) -> int:
    """How many of the test images `data.corrections` relabels or leaves out."""

    def rows(own: Manifest) -> set[tuple[str, frozenset[int]]]:
        labels = enumerate(own.validation.labels.tolist())
        return {(own.validation.name(n), frozenset(own.classes_of(label))) for n, label in labels}

    if not source.corrections:
        return 0
    return len(rows(locating.scan(dataclasses.replace(source, corrections=None))) - rows(listed))


def _trained_or_validated_on(run: Resolved, weights: Weights) -> Seen:
    """The validation images chose the checkpoint, the temperature and perhaps the penalty."""
    assert run.dataset.manifest is not None
    seen, validation = weights._seen or Seen(), run.dataset.manifest.validation
    return Seen(
        np.unique(np.concatenate([seen.trained, seen.validated]), axis=0),
        subjects=np.union1d(seen.subjects, validation.subjects[validation.subjects > 0]),
        paths=seen.paths | paths_of(validation),
    )


def _logits(forward: ForwardPass, weights: Weights, split: Split) -> np.ndarray:
    """A bad image's are NaN."""
    found: list[np.ndarray] = []
    job.phase("compiling", compiling=True)
    with console.showing_progress(None) as progress:
        for batch in forward.batches(weights, split):
            found.extend(batch.logits)
            for example, reason in batch.bad.items():
                _log.warning(f"Not counting {split.name(example)}: {reason}.")
            job.phase("scoring")
            progress("Scoring", len(found), len(split))
    return np.array(found)
