"""The one layer of the networks. Weights are float32, and it computes in the type of its input."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from rn50.models import norm, on_cpu, pooling
from rn50.models.convolution import convolve
from rn50.models.tuning import PLAIN, Tuning

_LEAST_BLURRED_CHANNELS = 16  # As in FFCV, the image itself is not blurred.


class NormPool(NamedTuple):
    """Lets batch norm see more than the images given: `average` is over `parts` sets like them."""

    average: Callable[[Array], Array]
    parts: int


class ConvNorm(nn.Module):
    """A convolution, batch norm over the images given, any shortcut, and a ReLU."""

    features: int
    size: int | tuple[int, int]
    stride: int = 1
    padded: bool = True
    relu: bool = True
    initial_scale: float = 1.0
    blur: bool = False
    train: bool = False
    frozen: Callable[[str], bool] | None = None  # By top-level name. It keeps to its statistics.
    momentum: float = 0.9
    pool: NormPool | None = None
    tuning: Tuning = PLAIN

    @nn.compact
    def __call__(self, x: Array, shortcut: Array | None = None) -> Array:
        he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        window = (self.size, self.size) if isinstance(self.size, int) else self.size
        kernel = self.param("kernel", he_normal, (*window, x.shape[-1], self.features))
        scale = self.param("scale", nn.initializers.constant(self.initial_scale), (self.features,))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, (self.features,))
        running_var = self.variable("batch_stats", "var", jnp.ones, (self.features,))
        after = scale, bias, shortcut, self.relu

        if self.blur and self.stride > 1 and x.shape[-1] >= _LEAST_BLURRED_CHANNELS:
            x = pooling.blur(x)
        if self._trains and self._is_worth_folding(x):
            x, matrix = self._tied(x, kernel[0, 0])
            y, (mean, var) = norm.folded(x, matrix, *after)
        else:
            x, kernel = self._tied(x, kernel.astype(x.dtype))
            y = self._stored(convolve(x, kernel, self.stride, self.tuning, self.padded))
            if not self._trains:
                running = running_mean.value, running_var.value
                return self._stored(norm.normalize(y, running, *after))
            if self.pool:
                y, (mean, var) = norm.pooled(self.pool.average, y, *after)
            else:
                y, (mean, var) = (norm.fused if self.tuning.fused_norm else norm.plain)(y, *after)

        count = y.size // self.features * (self.pool.parts if self.pool else 1)
        unbiased = var * (count / max(count - 1, 1))  # As PyTorch keeps it.
        running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
        running_var.value += (1 - self.momentum) * (unbiased - running_var.value)
        return self._stored(y)

    @property
    def _trains(self) -> bool:
        return self.train and not (self.frozen and self.frozen(self.path[0]))

    def _is_worth_folding(self, x: Array) -> bool:
        """The input must be narrow, and the group far larger than its own copy of the kernel."""
        channels = x.shape[-1]
        narrow = (self.size, self.stride) == (1, 1) and 4 * channels <= self.features
        large = x.size // channels >= 16 * channels
        return self.tuning.folded_norm and narrow and large and not self.pool

    def _stored(self, x: Array) -> Array:
        return on_cpu.stored(x) if self.tuning.stored_layers else x

    def _tied(self, x: Array, kernel: Array) -> tuple[Array, Array]:
        """Going backward, the barrier lets neither gradient on until both are done."""
        tie = self._trains and self.tuning.prompt_gradients
        return lax.optimization_barrier((x, kernel)) if tie else (x, kernel)


class Network(nn.Module, kw_only=True):
    """Normalised NHWC images to float32 logits. It computes in the type of the images."""

    classes: int
    norm_momentum: float = 0.9
    blur_pool: bool = False
    frozen: Callable[[str], bool] | None = None
    pool: NormPool | None = None
    tuning: Tuning = PLAIN

    @nn.nowrap
    def layer(self, train: bool) -> Callable[..., ConvNorm]:
        return functools.partial(
            ConvNorm,
            blur=self.blur_pool,
            train=train,
            frozen=self.frozen,
            momentum=self.norm_momentum,
            pool=self.pool,
            tuning=self.tuning,
        )

    @nn.nowrap
    def classify(self, features: Array) -> Array:
        return nn.Dense(self.classes, kernel_init=nn.initializers.normal(0.01), name="head")(
            features
        )
