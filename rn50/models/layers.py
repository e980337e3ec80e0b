"""The layers that models share. Weights are float32, and it computes in the type of its input."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from rn50.config.tuning import PLAIN, Tuning
from rn50.models.kernels import norm, on_cpu, pooling
from rn50.models.kernels.convolution import convolve
from rn50.models.spec import HEAD, ModelSpec

_LEAST_BLURRED_CHANNELS = 16  # As in FFCV, the image itself is not blurred.


class NormPool(NamedTuple):
    """Lets batch norm see more than the images given: `average` is over `parts` sets like them."""

    average: Callable[[Array], Array]
    parts: int


class Initializers(NamedTuple):
    """How a model's weights start. The fields are the config's `model.*_init`."""

    weight: str = "fan_out"
    norm_scale: str = "ones"
    head_bias: str = "zeros"

    def he_normal(self) -> nn.initializers.Initializer:
        """The initializer of a convolution's weights."""
        mode: Any = self.weight
        return nn.initializers.variance_scaling(2.0, mode, "normal")

    def scale(self, factor: float) -> nn.initializers.Initializer:
        """The initializer of a norm's scale: `factor`, or uniform from 0 to it."""
        is_uniform = self.norm_scale == "uniform"
        return nn.initializers.uniform(factor) if is_uniform else nn.initializers.constant(factor)

    def head(self, classes: int) -> dict[str, Any]:
        """The initializers of the classifier, as arguments of `nn.Dense`."""
        small = nn.initializers.normal(0.01)
        bias = -math.log(classes) if self.head_bias == "prior" else 0.0
        return {
            "kernel_init": self.he_normal() if self.weight == "fan_in" else small,
            "bias_init": nn.initializers.constant(bias),
        }


class ConvNorm(nn.Module):
    """A convolution, batch norm over the images given, any shortcut, a ReLU and any pool."""

    features: int
    size: int | tuple[int, int]
    stride: int = 1
    padded: bool = True
    relu: bool = True
    max_pool: Callable[[Array], Array] | None = None
    initial_scale: float = 1.0
    blur: bool = False
    train: bool = False
    frozen: Callable[[str], bool] | None = None  # By top-level name. It keeps to its statistics.
    momentum: float = 0.9
    pool: NormPool | None = None
    initializers: Initializers = Initializers()
    tuning: Tuning = PLAIN

    @nn.compact
    def __call__(self, x: Array, shortcut: Array | None = None) -> Array:
        """The layer's result. `shortcut` is added after the norm, and before the ReLU."""
        he_normal, initial_scale = (
            self.initializers.he_normal(),
            self.initializers.scale(self.initial_scale),
        )
        window = (self.size, self.size) if isinstance(self.size, int) else self.size
        weights = self.param("kernel", he_normal, (*window, x.shape[-1], self.features))
        scale = self.param("scale", initial_scale, (self.features,))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, (self.features,))
        running_var = self.variable("batch_stats", "var", jnp.ones, (self.features,))

        if self.blur and self.stride > 1 and x.shape[-1] >= _LEAST_BLURRED_CHANNELS:
            x = pooling.blur(x)
        stride = self.stride
        if self.tuning.sliced_shortcuts and window == (1, 1):
            x, stride = lax.slice(x, (0,) * 4, x.shape, (1, stride, stride, 1)), 1

        if self._trains and stride == 1 and self._is_worth_folding(x):
            x, matrix = self._tied(x, weights[0, 0])
            y, (mean, var) = norm.folded(x, matrix, scale, bias, shortcut, self.relu)
            y = self._finished(y)
        else:
            x, weights = self._tied(x, weights.astype(x.dtype))
            x = self._stored(convolve(x, weights, stride, self.tuning, self.padded))
            if not self._trains:
                running = running_mean.value, running_var.value
                return self._finished(norm.normalize(x, running, scale, bias, shortcut, self.relu))
            y, (mean, var) = self._batch_norm(x, scale, bias, shortcut)

        count = x.size // x.shape[-1] * (self.pool.parts if self.pool else 1)
        unbiased = var * (count / max(count - 1, 1))  # As PyTorch keeps it.
        running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
        running_var.value += (1 - self.momentum) * (unbiased - running_var.value)
        return y

    def _batch_norm(
        self, x: Array, scale: Array, bias: Array, shortcut: Array | None
    ) -> tuple[Array, norm.Moments]:
        """The layer's result from its convolution's, in training, and the moments that it used."""
        if self.pool:
            y, moments = norm.pooled(self.pool.average, x, scale, bias, shortcut, self.relu)
        elif self.max_pool and self.tuning.pool_first and shortcut is None:
            return norm.then_max_pool(self.max_pool, x, scale, bias, self.relu)
        else:
            form = norm.fused if self.tuning.fused_norm else norm.plain
            y, moments = form(x, scale, bias, shortcut, self.relu)
        return self._finished(y), moments

    def _finished(self, y: Array) -> Array:
        return self.max_pool(self._stored(y)) if self.max_pool else self._stored(y)

    @property
    def _trains(self) -> bool:
        return self.train and not (self.frozen and self.frozen(self.path[0]))

    def _is_worth_folding(self, x: Array) -> bool:
        """The input must be narrow, and the group far larger than its own copy of the weights."""
        channels = x.shape[-1]
        narrow = self.size == 1 and 2 * channels <= self.features
        large = x.size // channels >= 16 * channels
        return self.tuning.folded_norm and narrow and large and not self.pool

    def _stored(self, x: Array) -> Array:
        return on_cpu.stored(x) if self.tuning.stored_layers else x

    def _tied(self, x: Array, weights: Array) -> tuple[Array, Array]:
        tie = self._trains and self.tuning.prompt_gradients
        return _with_tied_gradients((x, weights)) if tie else (x, weights)


@jax.custom_vjp
def _with_tied_gradients(pair: tuple[Array, Array]) -> tuple[Array, Array]:
    """The identity. Going backward, a barrier lets neither gradient on until both are done."""
    return pair


_with_tied_gradients.defvjp(
    lambda pair: (pair, None), lambda _, grads: (lax.optimization_barrier(grads),)
)


def patches(
    owner: nn.Module, x: Array, side: int, features: int, init: nn.initializers.Initializer
) -> Array:
    """A convolution whose stride is its side, as one matmul. The weights are the `owner`'s."""
    count, rows, columns, channels = len(x), x.shape[1] // side, x.shape[2] // side, x.shape[3]
    shape = side, side, channels, features
    kernel = owner.param(
        "kernel", lambda key: init(key, (side**2 * channels, features)).reshape(shape)
    )
    bias = owner.param("bias", nn.initializers.zeros, (features,))
    x = x[:, : rows * side, : columns * side].reshape(count, rows, side, columns, side * channels)
    x = x.swapaxes(2, 3).reshape(count, rows, columns, -1)
    return x @ kernel.reshape(-1, features).astype(x.dtype) + bias.astype(x.dtype)


def gelu(x: Array) -> Array:
    """The exact GELU, which pretrained weights expect. JAX's default is an approximation."""
    return x / 2 * (1 + lax.erf(x * math.sqrt(0.5)))


def unless_skipped(branch: Array, probability: float) -> Array:
    """Stochastic depth: each image has that chance to lose a block's branch."""
    within_an_image = range(1, branch.ndim)
    return (
        nn.Dropout(probability, within_an_image, deterministic=False)(branch)
        if probability
        else branch
    )


class BundledModel(nn.Module, kw_only=True):
    """The base of the bundled models: normalised NHWC images to float32 logits.

    It computes in the type of the images.
    """

    classes: int
    norm_momentum: float = 0.9
    blur_pool: bool = False
    frozen: Callable[[str], bool] | None = None
    pool: NormPool | None = None
    initializers: Initializers = Initializers()
    tuning: Tuning = PLAIN

    @nn.nowrap
    def layer(self, train: bool) -> Callable[..., ConvNorm]:
        """`ConvNorm`, with this model's settings filled in."""
        return functools.partial(
            ConvNorm,
            blur=self.blur_pool,
            train=train,
            frozen=self.frozen,
            momentum=self.norm_momentum,
            pool=self.pool,
            initializers=self.initializers,
            tuning=self.tuning,
        )

    @nn.nowrap
    def classify(self, features: Array) -> Array:
        """The logits for those features, from the layer called `head`."""
        return nn.Dense(self.classes, **self.initializers.head(self.classes), name=HEAD)(features)


def shared_options(spec: ModelSpec, tuning: Tuning) -> dict[str, Any]:
    """The fields of `BundledModel` for that spec."""
    own = spec.architecture
    return {
        "classes": len(spec.classes),
        "norm_momentum": own.norm_momentum,
        "blur_pool": own.blur_pool,
        "frozen": functools.partial(ModelSpec.is_frozen, spec),
        "initializers": Initializers(own.weight_init, own.norm_scale_init, own.head_bias_init),
        "tuning": tuning,
    }
