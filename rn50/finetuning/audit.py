"""Finds the likely faults in a dataset from its features: wrong labels, and near-duplicates."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import sparse, special
from scipy.sparse import csgraph

from rn50.finetuning import linear
from rn50.inference.features import Embedded

WRONG_LABEL, NEAR_DUPLICATE = "wrong_label", "near_duplicate"

_SKETCH_SIDE = 16
_NEIGHBOURS = 8  # Of each image by its features, among which its copies are looked for.
_SIMILARITIES = 2**24  # That exist at once.
_BLOCK = 4096
# Two images are one picture if their features are nearly the same, or if their features are alike
# and their sketches are nearly the same. Shrinking and recompressing change only the features.
_SAME_FEATURES, _ALIKE_FEATURES, _SAME_SKETCH = 0.97, 0.5, 0.97
_RAREST = 10  # Images. A class with fewer gains no more weight, or its noise would hide mistakes.
_LEAST_ODDS = 2  # Of another label against the image's own.


class Finding(NamedTuple):
    """A likely fault of one image, which is given by its row. A score of 1 is the surest."""

    image: int
    kind: str
    score: float
    suggested: tuple[str, ...] | None = None  # The classes that it seems to have.
    other: int | None = None  # The image that it duplicates.


def sketch(pixels: np.ndarray) -> np.ndarray:
    """A few of an image's pixels, which resizing and recompressing leave as they are."""
    small = Image.fromarray(pixels).resize((_SKETCH_SIDE,) * 2, Image.Resampling.BOX)
    return np.asarray(small).ravel()


def findings(
    data: Embedded, sketches: np.ndarray, multi_label: bool, on_progress: Callable[[], object]
) -> list[Finding]:
    """The wrong labels, and then the near-duplicates, with the likeliest of each first.

    Duplicates across splits or classes come before the rest. An image has at most one of its own.
    """
    pairs = list(_near_duplicates(data.features, sketches, on_progress))

    def rank(pair: tuple[int, int, float]) -> tuple[bool, float]:
        one, other, score = pair
        is_alike = all(own[one] == own[other] for own in (data.splits, data.classes))
        return is_alike, -score

    duplicates, listed = [], set[int]()
    for one, other, score in sorted(pairs, key=rank):
        if not {one, other} <= listed:
            listed |= {one, other}
            duplicates.append(
                Finding(min(one, other), NEAR_DUPLICATE, score, other=max(one, other))
            )
    wrong = _wrong_labels(data, _families(data.subjects, pairs), multi_label, on_progress)
    return [*sorted(wrong, key=lambda finding: -finding.score), *duplicates]


def _near_duplicates(
    features: np.ndarray, sketches: np.ndarray, on_progress: Callable[[], object]
) -> Iterator[tuple[int, int, float]]:
    """What all images share is taken away first, or any two X-rays would be alike."""
    usual = sketches.mean(0, dtype=np.float32)

    def outline(rows: np.ndarray) -> np.ndarray:
        own = sketches[rows] - usual
        return _unit(own - own.mean(-1, keepdims=True))

    features, count = _unit(features - features.mean(0)), len(features)
    most = min(_NEIGHBOURS, count - 1)
    for rows in np.array_split(np.arange(count), 1 + count * max(count, 2**13) // _SIMILARITIES):
        on_progress()
        similarities = features[rows] @ features.T
        similarities[np.arange(len(rows)), rows] = -np.inf
        nearest = np.argpartition(similarities, -most)[:, count - most :]
        by_features = np.take_along_axis(similarities, nearest, 1)
        by_sketch = np.einsum("ip,inp->in", outline(rows), outline(nearest))
        is_copy = (by_features >= _ALIKE_FEATURES) & (by_sketch >= _SAME_SKETCH)
        is_copy |= by_features >= _SAME_FEATURES
        scores = np.minimum((by_features + by_sketch) / 2, 1)
        for row, place in np.argwhere(is_copy).tolist():
            yield int(rows[row]), int(nearest[row, place]), float(scores[row, place])


def _wrong_labels(
    data: Embedded, families: np.ndarray, multi_label: bool, on_progress: Callable[[], object]
) -> Iterator[Finding]:
    """Each image is judged by a head that has seen none of its family."""
    names = sorted({name for own in data.classes for name in own})
    numbers = {name: number for number, name in enumerate(names)}
    classes = [[numbers[name] for name in own] for own in data.classes]
    strata = np.array([min(own, default=len(names)) for own in classes])
    parts, weights = linear.folds(families, strata), np.ones(len(classes))
    if len(parts) < 2 or len(names) < 2:
        return
    if not multi_label:  # Or a rare class would seem to be all mistakes.
        weights /= np.maximum(np.bincount(strata), _RAREST)[strata]
        weights /= weights.mean()
    regression = linear.Regression(data.features, classes, len(names), multi_label, on_progress)
    is_small = len(classes) <= linear.MOST_FOR_CROSS_VALIDATION
    penalty, heads = regression.tuned(weights, parts if is_small else parts[:1])
    heads += [regression.fit(weights * ~part, penalty) for part in parts[len(heads) :]]

    for part, head in zip(parts, heads, strict=True):
        is_known = np.isin(strata, strata[~part]) | multi_label
        judged = np.flatnonzero(part & is_known)
        for rows in np.array_split(judged, 1 + len(judged) // _BLOCK):
            for row, logits in zip(rows.tolist(), head(data.features[rows]), strict=True):
                if verdict := _verdict(logits, classes[row], multi_label):
                    yield Finding(row, WRONG_LABEL, verdict[0], tuple(names[n] for n in verdict[1]))


def _verdict(
    logits: np.ndarray, own: list[int], multi_label: bool
) -> tuple[float, list[int]] | None:
    """By how much probability other classes lead an image's own, and which, if that is much."""
    if multi_label:
        odds = np.where(np.isin(np.arange(len(logits)), own), -logits, logits).max()
        likely = np.flatnonzero(logits > 0).tolist()
        return (float(np.tanh(odds / 2)), likely) if odds > np.log(_LEAST_ODDS) else None
    if logits[best := int(logits.argmax())] - logits[own[0]] <= np.log(_LEAST_ODDS):
        return None
    chances = special.softmax(logits)
    return float(chances[best] - chances[own[0]]), [best]


def _families(subjects: np.ndarray, pairs: list[tuple[int, int, float]]) -> np.ndarray:
    """For each image, the first one that it is tied to by subjects and duplicates."""
    _, firsts, kinds = np.unique(subjects, return_index=True, return_inverse=True)
    ties = [(image, firsts[kinds[image]]) for image in np.flatnonzero(subjects)]
    ends = np.array([*ties, *(pair[:2] for pair in pairs)], int).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), (len(subjects),) * 2)
    parts = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(parts, return_index=True)[1][parts]


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)
