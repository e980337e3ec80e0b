"""Gradient accumulation over a device's microbatches, and all-reduces over all devices."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import lax
from jax.flatten_util import ravel_pytree

from rn50.models.spec import Tree

AXIS = "devices"

# Where a bucket ends, as a fraction of all gradient elements in backward order. Most of a ResNet's
# weights are in its last layers, whose gradients come first and travel while the rest are
# computed. Nothing is left to hide the last bucket behind, so it is small.
_BUCKET_ENDS = (0.35, 0.7, 0.95)
_SCALE_IN_16_BITS = 256  # So that float16 holds gradients from about 2e-10 to 250.
_EXTRAS = ()  # The path of no parameter.


def sum_over_microbatches(function: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Gradient accumulation: the sum of `function` over its arguments' first axis.

    Only one microbatch's activations are in memory at a time.
    """
    first = jax.tree.map(lambda array: array[0], arguments)
    if len(jax.tree.leaves(arguments)[0]) == 1:
        return function(*first)
    function = jax.jit(function)  # So that finding its shapes and looping share one trace.
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *first))

    def accumulate(total: Tree, one: Tree) -> tuple[Tree, None]:
        return jax.tree.map(jnp.add, total, function(*one)), None

    return lax.scan(accumulate, zeros, arguments)[0]


def psum_in_buckets(
    grads: Tree, forward_order: Sequence[tuple[str, ...]], extras: Tree, precision: str
) -> tuple[Tree, Tree]:
    """Sums `grads` over devices in a few flat buffers. The small `extras` ride in the last."""
    if lax.axis_size(AXIS) == 1:
        return grads, extras
    by_path = traverse_util.flatten_dict(grads)
    backward_order = forward_order[::-1]
    sizes = np.array([by_path[path].size for path in backward_order])
    numbers = np.searchsorted(_BUCKET_ENDS, (sizes.cumsum() - sizes) / sizes.sum())

    places = list(zip(backward_order, numbers, strict=True))
    buckets = [
        ({p: by_path[p] for p, n in places if n == k}, precision) for k in np.unique(numbers)
    ]
    if precision != "float32":
        buckets.append(({}, "float32"))
    buckets[-1][0][_EXTRAS] = extras

    summed, previous = {}, None
    for bucket, sent_as in buckets:
        flat, unravel = ravel_pytree(bucket)
        # Each waits for the one before. Left to choose, XLA may put a late bucket first, and
        # processes that compile apart may choose differently and deadlock.
        flat, _ = lax.optimization_barrier((flat, previous))
        previous = _psum_as(sent_as, flat)
        summed.update(unravel(previous))
    extras = summed.pop(_EXTRAS)
    return traverse_util.unflatten_dict(summed), extras


def psum_flat(tree: Tree) -> Tree:
    """Sums a tree over all devices, in one all-reduce."""
    flat, unravel = ravel_pytree(tree)
    return unravel(lax.psum(flat, AXIS))


def _psum_as(precision: str, flat: jax.Array) -> jax.Array:
    if precision == "float32":
        return lax.psum(flat, AXIS)
    summed = lax.psum((flat * _SCALE_IN_16_BITS).astype(precision), AXIS)
    return summed.astype(flat.dtype) / _SCALE_IN_16_BITS
