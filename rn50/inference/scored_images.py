"""Which images an evaluation scores: one split, less those that the weights were trained on."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline import names
from input_pipeline.indexing import splitting
from input_pipeline.indexing.sources import Source
from input_pipeline.manifest import Manifest, Split
from input_pipeline.names import TEST, TRAIN
from rn50.config import DataConfig
from rn50.data import locating, manifests
from rn50.errors import InputError
from rn50.reporting import console
from rn50.run_folder.manifest import RunManifest
from rn50.weights.trained import Weights

_NO_SUBJECTS = (
    "An export holds no patient's id, so it knows its subjects only by the trained images in this "
    "data. To leave out all of them, evaluate its run."
)


class Scored(NamedTuple):
    """The images to score, how many more were left out, and sentences on that."""

    split: Split
    left_out: int = 0
    notes: Sequence[str] = ()


def listed_for(
    data: DataConfig, wanted: str | None, every: Sequence[Weights]
) -> tuple[Source, Manifest]:
    """The data and all that it lists, with the subjects that a run kept apart if it has those."""
    data = locating.for_scoring(data)
    columns = (weights._run.settings.get("data.split_by") for weights in every if weights._run)
    for column in filter(None, () if data.split_by else columns):
        with contextlib.suppress(InputError):
            source = locate(dataclasses.replace(data, split_by=column), wanted, every[0])
            if not source.options.ignores_subjects:
                return source, locating.scan(source)
    return (source := locate(data, wanted, every[0])), locating.scan(source)


def locate(data: DataConfig, wanted: str | None, weights: Weights) -> Source:
    """The data, read so that the test split takes the validation's place if it is `wanted`."""
    source = locating.locate_files(data)
    on_test = dataclasses.replace(data, validation_split=TEST)
    for key in ("validation_path", "validation_labels"):
        if names.role_of(Path(getattr(data, key) or "").name):
            setattr(on_test, key, None)
    if wanted == TEST:
        is_given_alone = names.is_test(Path(data.path).name) and not source.validation
        return source if is_given_alone else locating.locate_files(on_test)
    runs_own = weights._run and weights._run.settings.get("data.validation_split")
    if not wanted and runs_own == TEST and not source.validation:
        # Read in the usual way, the run's own data would be its training images alone.
        return found if (found := locating.locate_files(on_test)).validation else source
    return source


def choose(
    source: Source, listed: Manifest, wanted: str | None, every: Sequence[Weights]
) -> Scored:
    """The `wanted` split. By default that is the validation split, or all of a lone one.

    It has only the images that can be scored with each of the weights.
    """
    first, *others = chosen = [_chosen(source, listed, wanted, weights) for weights in every]
    split = first.split
    for other in others:
        split = split.take(np.flatnonzero(_are_in(split, other.split)))
    if not len(split):
        raise InputError("Each image was trained on by one of the weights. Give new images.")
    notes = [
        f"{weights.origin}: {note}" if others else note
        for weights, scored in zip(every, chosen, strict=True)
        for note in filter(None, scored.notes)
    ]
    return Scored(split, first.left_out + len(first.split) - len(split), notes)


def _chosen(source: Source, listed: Manifest, wanted: str | None, weights: Weights) -> Scored:
    is_lone = not len(listed.validation)
    if wanted == TRAIN and (source.is_only_validation or not len(listed.train)):
        raise InputError(f"{source.typed[0]} has no training split. Leave out --split.")
    split = listed.train if is_lone or wanted == TRAIN else listed.validation
    is_trained = _are_trained(source, listed, wanted == TRAIN, weights)
    if is_trained is None:
        is_training = wanted == TRAIN or (is_lone and not source.is_only_validation)
        unknown = f"The weights do not say what they were trained on, so all {len(split):,} count."
        return Scored(split, notes=[unknown * is_training])
    if wanted == TRAIN:
        split = split.take(np.flatnonzero(is_trained)) if is_lone and is_trained.any() else split
        return Scored(
            split, notes=[f"The weights were trained on {is_trained.sum():,} of these images."]
        )
    if is_trained.all():
        raise InputError(
            f"{weights.origin} was trained on all {len(split):,} of these images, such as "
            f"{split.name(0)}. Give images that are new to it, or to score training images, give "
            "their folder and add --split=train."
        )
    count = int(is_trained.sum())
    subjects = ", or on others with their ids (see data.split_by)" * bool(split.subjects.any())
    note = f"The weights were trained on {count:,} of the images{subjects}, so those are left out."
    notes = [note * bool(count), _NO_SUBJECTS * (not weights._run and bool(split.subjects.any()))]
    return Scored(split.take(np.flatnonzero(~is_trained)), count, notes)


def _are_trained(
    source: Source, listed: Manifest, of_training: bool, weights: Weights
) -> np.ndarray | None:
    """For each image of the split to score, whether the weights know it or its subject."""
    if not (seen := manifests.seen_by(weights, source, listed, may_leak=of_training)):
        return None
    is_first = of_training or not len(listed.validation)
    if not len(seen.trained):  # They are of ImageNet, whose images have no digests.
        if not is_first or not listed.is_imagenet:
            return np.zeros(len(listed.splits[not is_first]), bool)
        kept = weights._run and RunManifest.read(weights._run.store)
        own = kept.manifest if kept and kept.listing == listed.fingerprint() else listed
        return _are_in(listed.train, own.train)
    if not is_first and not listed.validation.subjects.any():
        listed = dataclasses.replace(listed, train=listed.train.take(np.arange(0)))
    listed = manifests.with_digests(listed)
    with console.showing_progress("indexing"):
        is_trained = splitting.pasts_of(listed, seen) == splitting.TRAINED
    if not of_training:
        family = splitting.families(listed)
        is_trained = np.isin(family, family[is_trained])
    return is_trained[: len(listed.train)] if is_first else is_trained[len(listed.train) :]


def _are_in(whole: Split, part: Split) -> np.ndarray:
    return np.isin(whole.places(), part.places())
