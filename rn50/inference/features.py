"""The features of a whole dataset, with each image's name, classes and split."""

import itertools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline.manifest import Manifest, Split
from rn50.errors import InputError
from rn50.inference.predict import ForwardPass, require_features
from rn50.reporting import console
from rn50.supervision import job
from rn50.weights.trained import Weights

_log = logging.getLogger(__name__)


class Embedded(NamedTuple):
    """A row for each image of a dataset that can be read."""

    features: np.ndarray
    names: list[str]
    classes: list[tuple[str, ...]]
    splits: list[str]
    subjects: np.ndarray
    places: list[tuple[Split, int]]


def of_dataset(
    forward: ForwardPass,
    weights: Weights,
    splits: Mapping[str, Manifest],
    root: Path,
    on_pixels: Callable[[np.ndarray], object] = lambda _: None,
) -> Embedded:
    """Embeds the result of `manifests.every_split`. `on_pixels` is given each row's crop."""
    total, done = sum(len(manifest.validation) for manifest in splits.values()), itertools.count(1)
    features, rows = [], []
    job.phase("compiling", compiling=True)
    with console.showing_progress(None) as progress:
        for title, manifest in splits.items():
            split, examples = manifest.validation, itertools.count()
            names = split.names_from(root)
            for batch in forward.batches(weights, split):
                job.phase("embedding")
                pairs = zip(batch.pixels, require_features(batch.features, weights), strict=True)
                for (pixels, own), example in zip(pairs, examples, strict=False):
                    progress("Embedding", next(done), total)
                    if reason := batch.bad.get(example):
                        _log.warning(f"Skipping {split.name(example)}: {reason}.")
                        continue
                    on_pixels(pixels)
                    features.append(own)
                    numbers = manifest.classes_of(split.labels[example])
                    classes = tuple(manifest.classes[number] for number in numbers)
                    rows.append((names[example], classes, title, (split, example)))
    if not rows:
        raise InputError("None of the images could be read. rn50 data PATH --check says why.")
    names, labels, titles, places = map(list, zip(*rows, strict=True))
    subjects = np.array([split.subjects[example] for split, example in places])
    return Embedded(np.array(features), names, labels, titles, subjects, places)
