"""The stem's 3x3 max-pool of stride 2, padded by 1 on every side as in PyTorch, and a blur."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax


def blur(x: jax.Array) -> jax.Array:
    """BlurPool's binomial filter (Zhang, 2019), which goes before a stride."""
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    x = (x[:, :-2] + x[:, 2:]) / 4 + x[:, 1:-1] / 2
    return (x[:, :, :-2] + x[:, :, 2:]) / 4 + x[:, :, 1:-1] / 2


def plain(x: jax.Array) -> jax.Array:
    return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))


def indexed(x: jax.Array) -> jax.Array:
    """The same, but its gradient needs only a byte for each output: which tap won."""
    _, height, width, _ = x.shape
    even = jnp.pad(x, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), constant_values=-jnp.inf)
    return _indexed_even(even)


@jax.custom_vjp
def _indexed_even(x: jax.Array) -> jax.Array:
    return plain(x)


def _forward(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    _, height, width, _ = x.shape
    padded = jnp.pad(x, ((0, 0), (1, 0), (1, 0), (0, 0)), constant_values=-jnp.inf)
    first, *others = (
        padded[:, row : row + height - 1 : 2, column : column + width - 1 : 2]
        for row, column in itertools.product(range(3), repeat=2)
    )
    best, winner = first, jnp.zeros(first.shape, jnp.int8)
    for tap, value in enumerate(others, 1):
        winner = jnp.where(value > best, tap, winner)  # A tie goes to the first, as in autodiff.
        best = jnp.maximum(best, value)
    return lax.optimization_barrier((best, winner))


def _backward(winner: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    """Each pixel gathers from the windows that hold it: its own, and those below and right."""
    images, height, width, channels = grad.shape
    ring = ((0, 0), (0, 1), (0, 1), (0, 0))
    grad, winner = jnp.pad(grad, ring), jnp.pad(winner, ring)
    shape = (images, height, 2, width, 2, channels)  # Pixels, in blocks of 2x2.
    row, column = (lax.broadcasted_iota(jnp.int8, shape, axis) for axis in (2, 4))
    total = jnp.zeros(shape, jnp.promote_types(grad.dtype, jnp.float32))
    for down, right in itertools.product(range(2), repeat=2):
        window_grad, window_winner = (
            array[:, down : down + height, right : right + width][:, :, None, :, None]
            for array in (grad, winner)
        )
        tap_row, tap_column = row + 1 - 2 * down, column + 1 - 2 * right
        won = (tap_row >= 0) & (tap_column >= 0) & (window_winner == 3 * tap_row + tap_column)
        total += jnp.where(won, window_grad, 0)
    return (total.astype(grad.dtype).reshape(images, 2 * height, 2 * width, channels),)


_indexed_even.defvjp(_forward, _backward)
