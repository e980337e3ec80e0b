"""Flax layers for your own model, which use rn50's speed-ups for the CPU or the GPU.

Give your module the field `tuning: Tuning = PLAIN`, which rn50 fills in, and pass it on to these.
They take NHWC, keep float32 weights, and compute in the type of their input.
"""

import flax.linen as nn
from jax import Array

from rn50.config.tuning import PLAIN, Tuning
from rn50.models.kernels import convolution, pooling

__all__ = ["PLAIN", "Conv", "Tuning", "max_pool"]


class Conv(nn.Module):
    """A square convolution with no bias. It pads by `size // 2` on every side, as PyTorch does."""

    features: int
    size: int
    stride: int = 1
    kernel_init: nn.initializers.Initializer = nn.initializers.he_normal()
    tuning: Tuning = PLAIN

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """The convolution of those images."""
        shape = self.size, self.size, x.shape[-1], self.features
        kernel = self.param("kernel", self.kernel_init, shape)
        return convolution.convolve(x, kernel.astype(x.dtype), self.stride, self.tuning)


def max_pool(x: Array, size: int, tuning: Tuning = PLAIN) -> Array:
    """The maximum of each block of `size` x `size` pixels. What is left over is dropped."""
    if tuning.indexed_pool and size**2 < 128:  # A byte says which pixel won.
        return pooling.of_blocks(x, size)
    return nn.max_pool(x, (size, size), (size, size))
