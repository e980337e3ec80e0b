"""Keeps the splits apart, and holds one out for a dataset that has none.

A family is the images that must share a split: those of one subject, such as a patient, and copies.
"""

import collections
import dataclasses
import itertools
import os
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from input_pipeline import sampling
from input_pipeline.errors import DataError
from input_pipeline.indexing import digests
from input_pipeline.indexing.digests import Seen
from input_pipeline.manifest import Manifest
from input_pipeline.options import NO_COLUMN, flag

Numbers = NDArray[np.int64]

VALIDATED, NEW, TRAINED = range(3)  # An image's past, with the weights that a run starts from.


class Splitting(NamedTuple):
    """The fields are the keys of `config.data` with those names, which document them."""

    holdout_fraction: float = 0.1
    holdout_seed: int = 0
    keep_copies: bool = False

    def of(self, manifest: Manifest, pasts: Numbers | None = None) -> Manifest:
        """The splits that a run uses, from a manifest that has its digests. One may be empty.

        `pasts` are for the training images and then the validation images.
        """
        pasts = np.full(sum(map(len, manifest.splits)), NEW) if pasts is None else pasts
        if not self.keep_copies:
            manifest = _with_copies_checked(manifest)
        if len(manifest.validation):
            return self._apart(manifest, pasts)
        return self._held_out(manifest, pasts)

    def _apart(self, manifest: Manifest, pasts: Numbers) -> Manifest:
        (train, validation), count = manifest.splits, len(manifest.train)
        family = families(manifest, with_copies=not self.keep_copies)
        is_trained = np.isin(family[count:], family[pasts == TRAINED])
        if is_trained.any():
            manifest = manifest.noting(
                "Validation images that the starting weights were trained on are left out "
                f"({is_trained.sum():,}, such as {validation.name(int(is_trained.argmax()))})."
            )
        if (is_shared := np.isin(family[:count], family[count:][~is_trained])).any():
            what = "copies of validation images" + " or of their subjects" * bool(
                train.subjects.any()
            )
            manifest = manifest.noting(
                f"Training images that are {what} are left out ({is_shared.sum():,}, such as "
                f"{train.name(int(is_shared.argmax()))}). {flag('keep_copies')} keeps copies."
            )
        kept = train.take(np.flatnonzero(~is_shared)), validation.take(np.flatnonzero(~is_trained))
        before, after = manifest.class_counts(train), manifest.class_counts(kept[0])
        for name, had, has in zip(manifest.classes, before, after, strict=True):
            if had > 1 and not has:
                raise DataError(f"{manifest.notes[-1]} That leaves none of {name}. Give it others.")
        return dataclasses.replace(manifest, train=kept[0], validation=kept[1])

    def _held_out(self, manifest: Manifest, pasts: Numbers) -> Manifest:
        """Takes families in the order of their hashes, which no other image changes."""
        split, strata, family = manifest.train, strata_of(manifest), families(manifest)
        own = np.where(split.subjects > 0, split.subjects, digests.identities(digests.of(split)))
        own = np.where(own > 0, own, np.arange(len(split), dtype=np.uint64))
        ranks = sampling.holdout_ranks(self.holdout_seed, own)
        np.minimum.at(ranks, family, ranks.copy())
        known = [TRAINED, VALIDATED]
        pasts = np.select([np.isin(family, family[pasts == past]) for past in known], known, NEW)
        order = np.lexsort((family, ranks[family], pasts))
        order = order[pasts[order] != TRAINED]

        counts = np.bincount(strata)
        wanted = np.minimum(np.rint(self.holdout_fraction * counts), counts - 1).astype(int).clip(0)
        wanted[counts.argmax()] = max(1, wanted[counts.argmax()])
        is_held = np.zeros(len(split), bool)
        is_held[_chosen(order, family, strata, counts.tolist(), wanted.tolist())] = True
        train, validation = (
            split.take(np.flatnonzero(~is_held)),
            split.take(np.flatnonzero(is_held)),
        )
        note = (
            f"There is no validation split, so "
            f"{len(validation):,} {'image is' if len(validation) == 1 else 'images are'} held out: "
            f"{self.holdout_fraction:.0%} of each class, chosen by "
            f"data.holdout_seed={self.holdout_seed}."
            + " The starting weights were trained on none of them."
            * bool((pasts == TRAINED).any())
        )
        if not len(validation):
            note = (
                "There is no validation split, and no class has a second image to hold out that is "
                "no copy, is of another subject, and was not trained on. Add images, or give "
                "data.validation_path."
                + f" Or add {flag('split_by', NO_COLUMN)}."
                * bool(split.subjects.any())
            )
        return dataclasses.replace(manifest.noting(note), train=train, validation=validation)


def pasts_of(manifest: Manifest, seen: Seen) -> Numbers:
    """Each image's past with some weights: the training images', then the validation images'."""
    trained, validated = (
        np.concatenate([digests.are_among(split, known) for split in manifest.splits])
        for known in (seen.trained, seen.validated)
    )
    trained |= np.isin(np.concatenate([split.subjects for split in manifest.splits]), seen.subjects)
    if seen.paths:
        paths = (path for split in manifest.splits for path in split.paths(np.arange(len(split))))
        trained |= np.fromiter(map(seen.paths.__contains__, paths), bool)
    return np.select([trained, validated], [TRAINED, VALIDATED], NEW)


def families(manifest: Manifest, with_copies: bool = True) -> Numbers:
    """For each image of both splits in turn, the position of the first one in its family."""
    keys = [np.concatenate([split.subjects for split in manifest.splits])]
    if with_copies:
        keys.append(_identities(manifest))
    family, before = np.arange(len(keys[0])), np.arange(0)
    while not np.array_equal(family, before):
        before = family.copy()
        for key in keys:
            _, kinds = np.unique(key[key > 0], return_inverse=True)
            np.minimum.at(first := np.full(len(family), len(family)), kinds, family[key > 0])
            family[key > 0] = first[kinds]
    return family


def _chosen(
    order: Numbers, family: Numbers, strata: NDArray[np.int32], counts: list[int], wanted: list[int]
) -> list[int]:
    """Whole families in that order, until each class has as many images as are `wanted`.

    A family may be larger than that, if it leaves half of each class for training.
    """
    chosen: list[int] = []
    left, lacking = counts.copy(), sum(wanted)
    for _, own in itertools.groupby(order.tolist(), family.item):
        members = list(own)
        sizes = collections.Counter(map(strata.item, members)).items()
        fits = all(
            n < left[c] and (n <= wanted[c] or 2 * (left[c] - n) >= counts[c]) for c, n in sizes
        )
        if fits and any(wanted[c] for c, _ in sizes):
            chosen += members
            for c, n in sizes:
                lacking -= min(n, wanted[c])
                left[c], wanted[c] = left[c] - n, max(0, wanted[c] - n)
        if not lacking:
            break
    return chosen


def _identities(manifest: Manifest) -> NDArray[np.uint64]:
    return digests.identities(np.concatenate([digests.of(split) for split in manifest.splits]))


def _with_copies_checked(manifest: Manifest) -> Manifest:
    """Counts the images that have two labels. Raises `DataError` if links gave them those."""
    identities, count = _identities(manifest), len(manifest.train)
    labels = np.concatenate([split.labels for split in manifest.splits])
    order = np.flatnonzero(identities)
    order = order[np.lexsort((labels[order], identities[order]))]
    clashes = np.flatnonzero((np.diff(identities[order]) == 0) & (np.diff(labels[order]) != 0))
    pairs = [
        [manifest.train.name(n) if n < count else manifest.validation.name(n - count) for n in pair]
        for pair in zip(order[clashes].tolist(), order[clashes + 1].tolist(), strict=True)
    ]
    for one, other in pairs:
        if os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other):
            raise DataError(
                f"{one} and {other} are the same file, and links put it in two classes. Remove "
                f"the link, leave its folder out with {flag('skip_folders', 'NAME')}, or if both "
                f"are meant, add {flag('keep_copies')}."
            )
    if not pairs:
        return manifest
    return manifest.noting(
        f"Some images are copies with different labels ({len(pairs):,}, such as "
        f"{' and '.join(pairs[0])})."
    )


def strata_of(manifest: Manifest) -> NDArray[np.int32]:
    """Each training image's class. Of several it is the rarest, and none counts as one more."""
    if not manifest.label_sets:
        return manifest.train.labels
    counts, none = manifest.class_counts(manifest.train), len(manifest.classes)
    rarest = [min(own, key=counts.__getitem__, default=none) for own in manifest.label_sets]
    return np.array(rarest, np.int32)[manifest.train.labels]
