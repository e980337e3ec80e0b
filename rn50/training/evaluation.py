"""Loss and accuracy over a whole split. Padding has weight 0, so each image counts once."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rn50 import seams
from rn50.config.row_keys import EMA, MEAN_AP
from rn50.errors import InputError
from rn50.models.classifier import Classifier
from rn50.models.spec import Tree
from rn50.parallel.reduction import AXIS, sum_over_microbatches
from rn50.parallel.state import DeviceBatch, TrainState
from rn50.training import objective

# For each class: the sums of `loss`, `top1`, `top5` and the user's metrics over its images, the
# `count` of those images, and how many images were `PREDICTED` to be of it.
# Multi-label data has one sum for all classes. `EACH_IMAGE` holds arrays over the global batch.
Sums = dict[str, Any]
PREDICTED, EACH_IMAGE = "predicted class", "each image"  # No metric can have these names.
_RULED_OUT = -1e9  # As a logit. Times a target of 0, infinity would give NaN.
Totals = dict[str, Any]  # `Sums` over a whole split. `EACH_IMAGE` is a list of the batches'.


def eval_step(
    classifier: Classifier,
    metrics: Mapping[str, seams.Metric],
    state: TrainState,
    batch: DeviceBatch,
) -> list[Sums]:
    """The sums over one global batch, for the weights and for any moving average of them."""
    each = (variables for variables in (state.variables, state.ema) if variables is not None)
    return [sums_for(classifier, metrics, variables, batch) for variables in each]


def sums_for(
    classifier: Classifier,
    metrics: Mapping[str, seams.Metric],
    variables: Tree,
    batch: DeviceBatch,
    each_image: bool = False,
    allowed: np.ndarray | None = None,
) -> Sums:
    """The sums over one global batch for those variables. The loss is plain cross-entropy.

    `each_image` adds what `sums_of_logits` gives for each image, which multi-label data always
    gets. `allowed` masks the classes.
    """
    count = batch.labels.size

    def one_microbatch(groups: DeviceBatch, places: jax.Array) -> Sums:
        logits = classifier.logits(variables, lax.collapse(groups.images, 0, 2))
        logits = logits if allowed is None else jnp.where(allowed, logits, _RULED_OUT)
        sums, each = sums_of_logits(classifier, metrics, logits, groups.labels.ravel())
        if (
            each_image or classifier.spec.multi_label
        ):  # Zeros elsewhere, so that a sum gathers them.
            sums[EACH_IMAGE] = {
                name: jnp.zeros((total, *part.shape[1:]), part.dtype).at[places].set(part)
                for name, part in each.items()
            }
        return sums

    total = count * lax.axis_size(AXIS)
    places = count * lax.axis_index(AXIS) + jnp.arange(count).reshape(len(batch.labels), -1)
    return lax.psum(sum_over_microbatches(one_microbatch, batch, places), AXIS)


def sums_of_logits(
    classifier: Classifier,
    metrics: Mapping[str, seams.Metric],
    logits: jax.Array,
    labels: jax.Array,
) -> tuple[Sums, dict[str, jax.Array]]:
    """The sums over those images, and arrays that have a row for each.

    These are its `labels` and its label's `ranks`, with its `predicted` class and `probability`,
    or in multi-label data with its `logits` and `targets`.
    """
    multi_label, targets = classifier.spec.multi_label, classifier.one_hot(labels)
    best_own = jnp.where(targets > 0, logits, -jnp.inf).argmax(-1)
    ranks = label_ranks(logits, best_own if multi_label else labels)
    rightly_none = (labels >= 0) & (logits.max(-1) <= 0)  # Padding has no class either.
    ranks = jnp.where(targets.any(-1), ranks, ~rightly_none * jnp.iinfo(ranks.dtype).max)
    scores = {"loss": objective.criterion(multi_label)(logits, targets), "count": labels >= 0}
    scores |= {f"top{k}": ranks < k for k in (1, 5)}
    scores |= objective.own_metrics(
        metrics, logits, classifier.users_labels(jnp.maximum(labels, 0))
    )
    rows = labels[:, None] >= 0 if multi_label else targets > 0
    sums: Sums = {n: jnp.where(rows, s[:, None], 0.0).sum(0) for n, s in scores.items()}
    predicted = jnp.where(labels < 0, -1, logits.argmax(-1))
    sums[PREDICTED] = jax.nn.one_hot(predicted, classifier.classes).sum(0)
    each = {"labels": labels, "ranks": ranks}
    if multi_label:
        return sums, each | {"logits": logits, "targets": targets}
    return sums, each | {"predicted": predicted, "probability": jax.nn.softmax(logits).max(-1)}


def totals_of_logits(
    classifier: Classifier,
    metrics: Mapping[str, seams.Metric],
    logits: np.ndarray,
    labels: np.ndarray,
) -> list[Totals]:
    """What `add_up` gives with `each_image`, from all of a split's logits."""
    sums, each = jax.jit(functools.partial(sums_of_logits, classifier, metrics))(logits, labels)
    return _added([], [sums | {EACH_IMAGE: each}])


def label_ranks(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """How many classes come before the right one. Ties go to the lower class, as in `argmax`."""
    own = jnp.take_along_axis(logits, labels[:, None], axis=1)
    lower_class = jnp.arange(logits.shape[1]) < labels[:, None]
    ranks = jnp.sum((logits > own) | ((logits == own) & lower_class), axis=1)
    return jnp.where(jnp.isnan(logits).any(axis=1), jnp.iinfo(ranks.dtype).max, ranks)


def add_up(
    sums_of: Callable[[DeviceBatch], list[Sums]], batches: Iterable[DeviceBatch]
) -> list[Totals]:
    """The total of `sums_of` over the batches: for the weights, and for any moving average."""
    total: list[Totals] = []
    launched: list[Sums] = []
    for batch in batches:
        # One batch ahead, or they pile up on the device. The first is awaited, as it compiles.
        previous, launched = launched, sums_of(batch)
        jax.block_until_ready(previous or launched)
        total = _added(total, previous)
    return _added(total, launched)


def scores_of(totals: list[Totals]) -> dict[str, float]:
    """The `count` of images, the mean loss and the other scores, from the result of `add_up`."""
    if not (count := round(totals[0]["count"].sum())):
        raise InputError("No validation image can be decoded. rn50 data PATH --check names them.")
    scores, *ema = map(_scores, totals)
    return scores | {"count": count} | {EMA + n: v for of_ema in ema for n, v in of_ema.items()}


def each_image(totals: Totals) -> dict[str, np.ndarray]:
    """The arrays of `EACH_IMAGE`, end to end, with padding."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *totals[EACH_IMAGE])


class ByClass(NamedTuple):
    """For each class: its images, how many were predicted to be of it, and how many rightly."""

    images: np.ndarray
    predicted: np.ndarray
    right: np.ndarray
    average_precision: np.ndarray | None = None  # Of multi-label data.

    @classmethod
    def of(cls, totals: Totals) -> "ByClass":
        """The counts in those totals. In multi-label data, a class is predicted above a half."""
        if "logits" not in totals.get(EACH_IMAGE, [{}])[0]:
            return cls(totals["count"], totals[PREDICTED], totals["top1"])
        each = each_image(totals)
        logits, own = (each[name][each["labels"] >= 0] for name in ("logits", "targets"))
        precisions = np.array(list(map(average_precision, logits.T, own.T > 0)))
        return cls(
            own.sum(0, float), (logits > 0).sum(0), own.sum(0, float, where=logits > 0), precisions
        )

    def scores(self) -> dict[str, np.ndarray]:
        """Each class's `precision`, `recall` and `f1`. What would be 0 over 0 is 0."""
        wholes = self.predicted, self.images, (self.images + self.predicted) / 2
        names = "precision", "recall", "f1"
        return {
            n: self.right / np.maximum(whole, 0.5) for n, whole in zip(names, wholes, strict=True)
        }

    def macro_means(self) -> dict[str, float]:
        """As in scikit-learn, a class counts if it has images or is ever predicted."""
        seen = self.images + self.predicted > 0
        return {f"macro_{name}": _mean(values[seen]) for name, values in self.scores().items()}


def average_precision(scores: np.ndarray, is_own: np.ndarray) -> float:
    """The mean, over a class's images, of the precision at each one's score. Ties share theirs."""
    every, own = np.sort(scores), np.sort(scores[is_own])
    above = [len(among) - np.searchsorted(among, own) for among in (own, every)]
    return _mean(above[0] / above[1])


def _scores(totals: Totals) -> dict[str, float]:
    by_class = ByClass.of(totals)
    has_images = by_class.images > 0
    means = (name for name in totals if name not in ("count", PREDICTED, EACH_IMAGE))
    scores = {
        "macro_f1": by_class.macro_means()["macro_f1"],
        "balanced_accuracy": _mean(by_class.scores()["recall"][has_images]),
        **{name: float(totals[name].sum() / totals["count"].sum()) for name in means},
    }
    if by_class.average_precision is not None:
        scores[MEAN_AP] = _mean(by_class.average_precision[has_images])
    return scores


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0


def _added(totals: list[Totals], launched: list[Sums]) -> list[Totals]:
    totals = totals or [{} for _ in launched]
    for total, sums in zip(totals, jax.device_get(launched), strict=False):
        if EACH_IMAGE in sums:
            total.setdefault(EACH_IMAGE, []).append(jax.tree.map(np.array, sums.pop(EACH_IMAGE)))
        total |= {name: total.get(name, 0) + np.array(part, float) for name, part in sums.items()}
    return totals
