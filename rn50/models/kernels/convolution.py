"""Convolution with PyTorch's padding, which is equal on all sides. Activations are NHWC."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rn50.config.tuning import Tuning
from rn50.models.kernels import fourier, on_cpu, winograd

_FEW_PIXELS = 49


def convolve(x: Array, weights: Array, stride: int, tuning: Tuning, padded: bool = True) -> Array:
    """Convolves `x` with HWIO weights, in the quickest form that `tuning` allows."""
    window = weights.shape[:2]
    if tuning.matrix_convs and window == (1, 1):
        x = on_cpu.stored(x[:, ::stride, ::stride]) if stride > 1 else x
        return matmul(x, weights[0, 0])
    if tuning.space_to_depth and (window, stride, padded) == ((7, 7), 2, True):
        return _stem_on_blocks(x, weights)
    if tuning.fourier and (stride, padded) == (1, True) and fourier.suits(x, weights):
        return fourier.convolve(x, weights)
    if tuning.winograd and (stride, padded) == (1, True) and winograd.suits(x, weights):
        return winograd.convolve(x, weights)
    if tuning.matrix_convs and _is_small(x, window, stride):
        return _by_patches(x, weights, stride, padded)
    return (_by_taps if tuning.matrix_convs else _plain)(x, weights, stride, padded)


@jax.custom_vjp
def matmul(x: Array, matrix: Array) -> Array:
    """`x @ matrix`. For the matrix's gradient, XLA's CPU code transposes the narrower side."""
    return x @ matrix


def _matmul_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, matrix = saved
    rows, grad_rows = (a.reshape(-1, a.shape[-1]) for a in lax.optimization_barrier((x, grad)))
    x_grad = (grad_rows @ matrix.T).reshape(x.shape)
    if len(matrix) <= matrix.shape[1]:
        return x_grad, rows.T @ grad_rows
    return x_grad, lax.optimization_barrier(grad_rows.T @ rows).T


matmul.defvjp(lambda x, matrix: (x @ matrix, (x, matrix)), _matmul_backward)


def _plain(x: Array, weights: Array, stride: int, padded: bool) -> Array:
    padding = _padding(weights, padded)
    return lax.conv_general_dilated(
        x, weights, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _padding(weights: Array, padded: bool) -> list[tuple[int, int]]:
    return [(side // 2 * padded, side // 2 * padded) for side in weights.shape[:2]]


def _is_small(x: Array, window: tuple[int, ...], stride: int) -> bool:
    """Whether one matmul on patches is quicker than XLA's convolution, as up to 7x7 pixels.

    By far so where the result is smaller than the window. XLA then swaps a convolution's operands,
    into a form that its CPU code runs up to twenty times as slowly.
    """
    height, width = (-(-side // stride) for side in x.shape[1:3])
    return height * width <= _FEW_PIXELS or height < window[0] or width < window[1]


def _by_patches(x: Array, weights: Array, stride: int, padded: bool) -> Array:
    """One matmul, with a row for each window's pixels: im2col."""
    x = jnp.pad(x, [(0, 0), *_padding(weights, padded), (0, 0)])
    height, width = (x.shape[axis + 1] - weights.shape[axis] + 1 for axis in (0, 1))
    taps = [
        x[:, top : top + height : stride, left : left + width : stride]
        for top, left in np.ndindex(weights.shape[:2])
    ]
    patches = on_cpu.stored(jnp.concatenate(taps, axis=-1))
    return matmul(patches, weights.reshape(-1, weights.shape[-1]))


def _taps_backward(
    stride: int, padded: bool, saved: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    x, weights = saved
    (x_grad,) = jax.linear_transpose(lambda x: _plain(x, weights, stride, padded), x)(grad)
    x = jnp.pad(x, [(0, 0), *_padding(weights, padded), (0, 0)])
    return x_grad, on_cpu.weight_gradient(x, grad, weights.shape[:2], stride)


_by_taps = jax.custom_vjp(_plain, nondiff_argnums=(2, 3))
_by_taps.defvjp(lambda x, weights, *how: (_plain(x, weights, *how), (x, weights)), _taps_backward)


def _stem_on_blocks(x: Array, weights: Array) -> Array:
    """7x7 at stride 2 is 4x4 at stride 1 on 2x2 blocks. Tensor cores want their 16 channels."""
    _, height, width, channels = x.shape
    spare = (0, -channels % 4)
    x = jnp.pad(x, ((0, 0), (4, 2 + height % 2), (4, 2 + width % 2), spare))
    weights = jnp.pad(weights, ((1, 0), (1, 0), spare, (0, 0)))
    weights = _in_blocks(weights.transpose(3, 0, 1, 2)).transpose(1, 2, 3, 0)
    return _plain(_in_blocks(x), weights, stride=1, padded=False)


def _in_blocks(x: Array) -> Array:
    count, height, width, channels = x.shape
    split = x.reshape(count, height // 2, 2, width // 2, 2 * channels)
    return split.swapaxes(2, 3).reshape(count, height // 2, width // 2, 4 * channels)


def depthwise(x: Array, weights: Array, tuning: Tuning) -> Array:
    """Convolves each channel with its own square of `weights`, and keeps the image's size."""
    side, (_, height, width, channels) = len(weights), x.shape
    if not tuning.matrix_convs:
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, weights, (1, 1), "SAME", None, None, numbers, channels)
    # XLA's CPU compiler would convolve one channel at a time. This adds up shifted images.
    padded = jnp.pad(x, [(0, 0), *[(side // 2, side // 2)] * 2, (0, 0)])

    @jax.checkpoint
    def add_row(total: Array, row: Array) -> tuple[Array, None]:
        seen = lax.dynamic_slice_in_dim(padded, row, height, axis=1)
        return sum((seen[:, :, n : n + width] * weights[row, n] for n in range(side)), total), None

    return lax.scan(add_row, jnp.zeros_like(x), jnp.arange(side))[0]
