"""The probe: a run of one step, which embeds each image once and fits the head to the features."""

import dataclasses
import hashlib
import io
import logging
import zipfile

import jax
import numpy as np

from input_pipeline.indexing import splitting
from input_pipeline.manifest import Manifest, Split
from input_pipeline.names import TRAIN, VALIDATION
from rn50 import files
from rn50.config import settings
from rn50.data.batches import BadImage
from rn50.errors import InputError
from rn50.finetuning import linear
from rn50.inference.predict import ForwardPass
from rn50.loop.monitoring import BadImages
from rn50.loop.saving import description
from rn50.models.spec import HEAD, KEYS, Tree
from rn50.reporting import console
from rn50.reporting.reporter import Reporter
from rn50.resolve import Resolved
from rn50.run_folder.folder import RunFolder
from rn50.run_folder.metrics import EvalRecord, to_row
from rn50.store import Store
from rn50.supervision import job
from rn50.training import evaluation, objective
from rn50.training.step import TrainStep
from rn50.weights import trained

_log = logging.getLogger(__name__)
_BLOCK = 1024  # Images whose features are stored together.


def train(
    run: Resolved, update: TrainStep, variables: Tree, folder: RunFolder, reporter: Reporter
) -> tuple[EvalRecord, np.ndarray]:
    """Saves the probe as step 1. Returns its evaluation, and the validation images' logits.

    The leader does it alone. A bad image's logits are NaN.
    """
    manifest, config = run.dataset.manifest, run.config
    if manifest is None:
        raise InputError("A probe has nothing to fit in synthetic data. Give data.path.")
    with reporter.times.spent("step"):
        features, is_good = _embedded(run, manifest, folder)
        head = _fitted(run, manifest, features, is_good)

    count = len(manifest.train)
    logits = head(features[count:])
    labels = np.where(is_good[count:], manifest.validation.labels, -1)
    totals = evaluation.totals_of_logits(update.classifier, config.metrics, logits, labels)
    record = EvalRecord.of(1, evaluation.scores_of(totals))
    with reporter.times.spent("saving"):
        job.phase("saving")
        state = update.state_from(
            variables | {"params": variables["params"] | {HEAD: head._asdict()}}
        )
        folder.require_own()
        folder.checkpoints.save(
            1, jax.device_get(state._replace(step=state.step + 1)), description(update)
        )
        folder.checkpoints.save_evaluation(to_row(record))
        folder.held.delete(files.FEATURES)
    reporter.record_eval(record)
    return record, np.where(is_good[count:, None], logits, np.nan)


def _embedded(
    run: Resolved, manifest: Manifest, folder: RunFolder
) -> tuple[np.ndarray, np.ndarray]:
    """The features of the training and then the validation images, and which could be read.

    They are stored block by block, so that a run which is stopped loses little.
    """
    assert run.init_from is not None
    config, precision = run.config, run.devices.precision
    weights = trained.backbone(run.init_from)
    spec = dataclasses.replace(run.spec, classes=())
    forward = ForwardPass(spec, weights, precision, config.device_batch_limit)
    own = {key: value for key, value in settings.to_dict(config).items() if key in KEYS}
    model = repr(
        [trained.checksum(weights), own, precision, run.record["config"]["augment.test_time"]]
    )
    cache, met = (folder.held / files.FEATURES).create(), list[BadImage]()
    bad_images = BadImages(folder.held, met.copy, run.record["data"], config.data.max_bad_fraction)
    total, done, blocks = sum(map(len, manifest.splits)), 0, []

    def computed(title: str, images: Split) -> np.ndarray:
        features: list[np.ndarray] = []
        for batch in forward.batches(weights, images):
            features.extend(batch.features)
            for example, reason in batch.bad.items():
                met.append(BadImage(title, images.name(example), reason))
            job.phase("embedding")
            progress("Embedding", done + len(features), total)
        return np.array(features)

    job.phase("compiling", compiling=True)
    with console.showing_progress(None) as progress:
        for title, split in zip((TRAIN, VALIDATION), manifest.splits, strict=True):
            for start in range(0, len(split), _BLOCK):
                images = split.only(np.arange(start, min(start + _BLOCK, len(split))))
                key = b"".join(
                    getattr(images, c).tobytes() for c in ("names", "offsets", "digests")
                )
                name = f"{hashlib.sha256(model.encode() + key).hexdigest()[:24]}.npz"
                if (block := _stored(cache, name)) is None:
                    block = computed(title, images)
                    bad_images.review()
                    folder.require_own()
                    _store(cache, name, block)
                blocks.append(block)
                done += len(images)
    features = np.concatenate(blocks)
    is_good = np.isfinite(features).all(1)
    features[~is_good] = 0
    return features, is_good


def _fitted(
    run: Resolved, manifest: Manifest, features: np.ndarray, is_good: np.ndarray
) -> linear.Head:
    """The validation images never enter the head. With many images, they choose its penalty."""
    count, classes = len(manifest.train), len(manifest.classes)
    labels = np.concatenate([split.labels for split in manifest.splits])
    own = list(map(manifest.classes_of, labels.tolist()))
    regression = linear.Regression(
        features, own, classes, run.spec.multi_label, lambda: job.phase("fitting the head")
    )
    weights, is_training = is_good.astype(float), np.arange(len(labels)) < count
    by_class = objective.class_weights(run.config, run.dataset.class_counts)
    if by_class is not None and not run.spec.multi_label:
        weights *= by_class[labels]

    strata, families = splitting.strata_of(manifest), splitting.families(manifest)[:count]
    can_spare = np.bincount(np.unique([strata, families], axis=1)[0]).max() > 1
    if count > linear.MOST_FOR_CROSS_VALIDATION or not can_spare:
        how = "on the validation images"
        penalty, (head,) = regression.tuned(weights, [~is_training])
    else:
        parts = linear.folds(families, strata, run.config.seed)
        parts = [np.pad(part, (0, len(labels) - count)) for part in parts]
        how, (penalty, _) = "by cross-validation", regression.tuned(weights * is_training, parts)
        head = regression.fit(weights * is_training, penalty)
    _log.info(f"The head's penalty is {penalty:.2g}, chosen {how}.")
    return head


def _stored(cache: Store, name: str) -> np.ndarray | None:
    """A block's features, unless they are absent, damaged or of another format."""
    try:
        with np.load(io.BytesIO(cache.read(name))) as stored:
            is_ours = stored["format_version"] == files.FORMAT_VERSIONS[files.FEATURES]
            return stored["features"] if is_ours else None
    except (EOFError, KeyError, ValueError, zipfile.BadZipFile):
        return None


def _store(cache: Store, name: str, features: np.ndarray) -> None:
    version = files.FORMAT_VERSIONS[files.FEATURES]
    np.savez(file := io.BytesIO(), features=features, format_version=version)
    cache.write(name, file.getvalue())
