"""Dynamic loss scaling, without which small gradients would vanish in float16."""

import functools

import jax
import jax.numpy as jnp

from rn50.models.spec import Tree
from rn50.parallel.state import LossScale, TrainState

_FIRST, _LEAST, _GREATEST = 2.0**15, 1.0, 2.0**24
_STEPS_TO_DOUBLE = 2000


def initial() -> LossScale:
    """The loss scale of a new run."""
    return LossScale(jnp.float32(_FIRST), jnp.int32(0))


def adjusted(scale: LossScale, overflowed: jax.Array) -> LossScale:
    """The loss scale for the next step: halved after an overflow, doubled after long without."""
    doubles = scale.steady_steps + 1 >= _STEPS_TO_DOUBLE
    factor = scale.factor * jnp.where(overflowed, 0.5, jnp.where(doubles, 2.0, 1.0))
    steady_steps = jnp.where(overflowed | doubles, 0, scale.steady_steps + 1)
    return LossScale(jnp.clip(factor, _LEAST, _GREATEST), steady_steps)


def unless_overflowed(old: TrainState, new: TrainState, sums: Tree) -> tuple[TrainState, jax.Array]:
    """The state after a step, whose update is skipped if any of `sums` is not finite.

    Also returns whether the run has diverged, which is an overflow at the lowest scale.
    """
    overflowed = ~jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(sums)]).all()
    state = jax.tree.map(functools.partial(jnp.where, overflowed), old, new)
    state = state._replace(step=new.step, loss_scale=adjusted(old.loss_scale, overflowed))
    return state, overflowed & (old.loss_scale.factor <= _LEAST)
