"""The one layer of a ResNet. Weights are float32, and it computes in the type of its input."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from rn50.models import norm
from rn50.models.convolution import convolve
from rn50.models.tuning import PLAIN, Tuning


class ConvNorm(nn.Module):
    """A square convolution, batch norm over the images given, any shortcut, and a ReLU."""

    features: int
    size: int
    stride: int = 1
    relu: bool = True
    initial_scale: float = 1.0
    train: bool = False
    momentum: float = 0.9
    tuning: Tuning = PLAIN

    @nn.compact
    def __call__(self, x: Array, shortcut: Array | None = None) -> Array:
        he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        kernel = self.param("kernel", he_normal, (self.size, self.size, x.shape[-1], self.features))
        scale = self.param("scale", nn.initializers.constant(self.initial_scale), (self.features,))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, (self.features,))
        running_var = self.variable("batch_stats", "var", jnp.ones, (self.features,))
        after = scale, bias, shortcut, self.relu

        if self.train and self._is_worth_folding(x):
            x, matrix = self._tied(x, kernel[0, 0])
            y, (mean, var) = norm.folded(x, matrix, *after)
        else:
            y = convolve(*self._tied(x, kernel.astype(x.dtype)), self.stride, self.tuning)
            if not self.train:
                return norm.normalize(y, (running_mean.value, running_var.value), *after)
            y, (mean, var) = (norm.fused if self.tuning.fused_norm else norm.plain)(y, *after)

        count = y.size // self.features
        unbiased = var * (count / max(count - 1, 1))  # As PyTorch keeps it.
        running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
        running_var.value += (1 - self.momentum) * (unbiased - running_var.value)
        return y

    def _is_worth_folding(self, x: Array) -> bool:
        """The input must be narrow, and the group far larger than its own copy of the kernel."""
        channels = x.shape[-1]
        narrow = (self.size, self.stride) == (1, 1) and 4 * channels <= self.features
        return self.tuning.folded_norm and narrow and x.size // channels >= 16 * channels

    def _tied(self, x: Array, kernel: Array) -> tuple[Array, Array]:
        """Going backward, the barrier lets neither gradient on until both are done."""
        tie = self.train and self.tuning.prompt_gradients
        return lax.optimization_barrier((x, kernel)) if tie else (x, kernel)
