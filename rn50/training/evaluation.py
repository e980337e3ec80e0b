"""Loss and accuracy over a whole split. Padding has weight 0, so each image counts once."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rn50.reporting.records import EvalRecord
from rn50.training.recipe import Batch, Recipe, TrainState
from rn50.training.reduction import AXIS, sum_over_passes
from rn50.training.step import cross_entropy


class _Sums(NamedTuple):
    loss: jax.Array
    top1: jax.Array
    top5: jax.Array
    images: jax.Array


def eval_step(recipe: Recipe, state: TrainState, batch: Batch) -> _Sums:
    """The sums over one global batch, as each device runs it. The loss is not smoothed."""

    def one_pass(groups: Batch) -> _Sums:
        images = recipe.normalize(lax.collapse(groups.images, 0, 2))
        labels, weights = groups.labels.ravel(), groups.weights.ravel()
        variables = {"params": state.params, "batch_stats": state.batch_stats}
        logits = jnp.asarray(recipe.model.apply(variables, images, train=False))
        ranks = label_ranks(logits, labels)
        scores = cross_entropy(logits, labels), ranks < 1, ranks < 5, 1
        return _Sums(*(jnp.where(weights > 0, score, 0.0).sum() for score in scores))

    return lax.psum(sum_over_passes(one_pass, batch), AXIS)


def label_ranks(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """How many classes come before the right one. Ties go to the lower class, as in `argmax`."""
    own = jnp.take_along_axis(logits, labels[:, None], axis=1)
    lower_class = jnp.arange(logits.shape[1]) < labels[:, None]
    ranks = jnp.sum((logits > own) | ((logits == own) & lower_class), axis=1)
    return jnp.where(jnp.isnan(logits).any(axis=1), jnp.iinfo(ranks.dtype).max, ranks)


def evaluate(step: int, sums_of: Callable[[Batch], _Sums], batches: Iterable[Batch]) -> EvalRecord:
    sums = []
    for batch in batches:
        sums.append(sums_of(batch))
        # One batch ahead, or they pile up on the device. The first is awaited, as it compiles.
        jax.block_until_ready(sums[-2:][0])
    loss, top1, top5, count = np.array(jax.device_get(sums), np.float64).sum(axis=0).tolist()
    return EvalRecord(step, loss / count, top1 / count, top5 / count, round(count))
