"""Inception-ResNet-v2 (Szegedy et al., 2016), with the layers of its TensorFlow release."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from rn50.config.tuning import Tuning
from rn50.errors import InputError
from rn50.models.layers import BundledModel, ConvNorm, shared_options
from rn50.models.spec import ModelSpec

TORCH = None  # Its weights are exported under Flax's names.
_LEAST_SIZE = 75


class _Conv(NamedTuple):
    """The arguments of one `ConvNorm` in a branch."""

    features: int
    size: int | tuple[int, int] = 1
    stride: int = 1
    padded: bool = True


def _halving(features: int) -> _Conv:
    return _Conv(features, 3, stride=2, padded=False)


def _max_pool(x: Array) -> Array:
    return nn.max_pool(x, (3, 3), (2, 2))


def _mean_pool(x: Array) -> Array:
    return nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False).astype(x.dtype)


_Branch = Sequence[_Conv | Callable[[Array], Array]]

# fmt: off
_STEM: list[_Branch] = [[
    _halving(32), _Conv(32, 3, padded=False), _Conv(64, 3), _max_pool,
    _Conv(80), _Conv(192, 3, padded=False), _max_pool,
]]
# Each stage: the branches that open it, then those of its residual blocks, and each block's scale.
_STAGES: tuple[tuple[list[_Branch], list[_Branch], list[float]], ...] = (
    (
        [[_Conv(96)], [_Conv(48), _Conv(64, 5)], [_Conv(64), _Conv(96, 3), _Conv(96, 3)],
         [_mean_pool, _Conv(64)]],
        [[_Conv(32)], [_Conv(32), _Conv(32, 3)], [_Conv(32), _Conv(48, 3), _Conv(64, 3)]],
        [0.17] * 10,
    ),
    (
        [[_halving(384)], [_Conv(256), _Conv(256, 3), _halving(384)], [_max_pool]],
        [[_Conv(192)], [_Conv(128), _Conv(160, (1, 7)), _Conv(192, (7, 1))]],
        [0.1] * 20,
    ),
    (
        [[_Conv(256), _halving(384)], [_Conv(256), _halving(288)],
         [_Conv(256), _Conv(288, 3), _halving(320)], [_max_pool]],
        [[_Conv(192)], [_Conv(192), _Conv(224, (1, 3)), _Conv(256, (3, 1))]],
        [0.2] * 9 + [1.0],
    ),
)
# fmt: on


class Branches(nn.Module):
    """Chains of layers side by side. With a `scale`, they are a residual to their input."""

    branches: Sequence[_Branch]
    layer: Callable[..., ConvNorm]
    scale: float | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """The branches' results, joined along the channels."""
        ends = []
        for number, branch in enumerate(self.branches, 1):
            y = x
            for depth, part in enumerate(branch, 1):
                name = f"branch{number}_conv{depth}"
                y = (
                    self.layer(**part._asdict(), name=name)(y)
                    if isinstance(part, _Conv)
                    else part(y)
                )
            ends.append(y)
        y = jnp.concatenate(ends, axis=-1)
        if self.scale is None:
            return y
        return x + self.scale * nn.Dense(x.shape[-1], dtype=x.dtype, name="join")(y)


class InceptionResNetV2(BundledModel):
    """Inception-ResNet-v2."""

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        """The logits of those images. With `train`, batch norm uses their own statistics."""
        layer = self.layer(train)
        x = Branches(_STEM, layer, name="stem")(x)
        for stage, (opening, residual, scales) in enumerate(_STAGES, 1):
            x = Branches(opening, layer, name=f"stage{stage}_opening")(x)
            for block, scale in enumerate(scales, 1):
                x = Branches(residual, layer, scale, name=f"stage{stage}_block{block}")(x)
                x = nn.relu(x) if scale < 1 else x  # The very last has none.
        x = layer(1536, 1, name="top")(x).mean((1, 2), dtype=jnp.float32)
        return self.classify(nn.Dropout(0.2, deterministic=not train)(x))


def build(spec: ModelSpec, tuning: Tuning) -> nn.Module:
    """The spec's model. Raises `InputError` for an image size that leaves it no pixels."""
    for key, size in spec.preprocessing.sizes.items():
        if size < _LEAST_SIZE:
            raise InputError(
                f"{key}={size} is too small for {spec.architecture.name}. "
                f"Use {_LEAST_SIZE} or more; it is meant for 299."
            )
    return InceptionResNetV2(**shared_options(spec, tuning))
