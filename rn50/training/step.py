"""One update, as each device runs it. `Replicas` maps it over the devices with `jax.pmap`.

Everything is a weighted sum over groups: within a pass, over passes, then over devices. So the
update does not depend on how the groups were dealt.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rn50.training.recipe import Batch, Recipe, TrainState, Tree
from rn50.training.reduction import psum_in_buckets, sum_over_passes


class StepMetrics(NamedTuple):
    loss: jax.Array
    learning_rate: jax.Array
    diverged: jax.Array


def train_step(recipe: Recipe, state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
    in_float16 = recipe.dtype == jnp.float16
    scale = state.loss_scale.factor if in_float16 else jnp.float32(1)

    def one_pass(groups: Batch) -> tuple[Tree, tuple[jax.Array, Tree]]:
        loss_of = functools.partial(_loss_share, recipe, state.batch_stats, groups)
        loss, backward, batch_stats = jax.vjp(loss_of, state.params, has_aux=True)
        (grads,) = backward(scale)
        return jax.tree.map(lambda grad: grad / scale, grads), (loss, batch_stats)

    grads, sums = sum_over_passes(one_pass, batch)
    # The only communication. It stays outside the gradient, which would otherwise sum twice.
    grads, (loss, batch_stats) = psum_in_buckets(grads, recipe.forward_order, sums)

    rate = recipe.schedule.learning_rate(state.step)
    updates, opt_state = recipe.optimizer(rate).update(grads, state.opt_state, state.params)
    params = optax.apply_updates(state.params, updates)
    updated = TrainState(state.step + 1, params, batch_stats, opt_state, state.loss_scale)
    diverged = ~jnp.isfinite(loss)
    if in_float16:
        updated, diverged = _unless_overflowed(state, updated, (grads, loss, batch_stats))
    return updated, StepMetrics(loss, rate, diverged)


def _unless_overflowed(
    old: TrainState, new: TrainState, sums: Tree
) -> tuple[TrainState, jax.Array]:
    """Skips the update, on every device alike. It is divergence if no lower scale is left."""
    overflowed = ~jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(sums)]).all()
    state = jax.tree.map(functools.partial(jnp.where, overflowed), old, new)
    state = state._replace(step=new.step, loss_scale=old.loss_scale.after(overflowed))
    return state, overflowed & old.loss_scale.is_least


def _loss_share(
    recipe: Recipe, batch_stats: Tree, groups: Batch, params: Tree
) -> tuple[jax.Array, Tree]:
    """These groups' share of the global batch's mean loss, and of its new running statistics."""

    def forward(images: jax.Array) -> tuple[jax.Array, Tree]:
        variables = {"params": params, "batch_stats": batch_stats}
        logits, updated = recipe.model.apply(variables, images, train=True, mutable="batch_stats")
        return logits, updated["batch_stats"]

    # The model sees one group at a time, so its batch norm does. Convolutions stay one operation.
    logits, group_stats = jax.vmap(forward)(recipe.normalize(groups.images))
    losses = cross_entropy(logits, groups.labels, recipe.config.label_smoothing)

    shares = groups.weights / recipe.config.batch_size
    group_shares = shares.sum(axis=1, keepdims=True)
    stats = jax.tree.map(lambda stat: jnp.sum(group_shares * stat, axis=0), group_stats)
    return jnp.sum(shares * losses), stats


def cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float = 0.0) -> jax.Array:
    """Each example's loss."""
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(logits, targets)
