"""ResNet v1.5 (He et al., 2015, with the stride on the 3x3 convolution)."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from rn50.models.layers import BatchNorm, Conv


class Architecture(NamedTuple):
    blocks: tuple[int, ...]  # In each stage.
    bottleneck: bool
    width: int = 64
    small_images: bool = False  # A 3x3 stem that keeps the resolution.


ARCHITECTURES = {
    "resnet8": Architecture((1, 1, 1), bottleneck=False, width=16, small_images=True),
    "resnet18": Architecture((2, 2, 2, 2), bottleneck=False),
    "resnet34": Architecture((3, 4, 6, 3), bottleneck=False),
    "resnet50": Architecture((3, 4, 6, 3), bottleneck=True),
    "resnet101": Architecture((3, 4, 23, 3), bottleneck=True),
    "resnet152": Architecture((3, 8, 36, 3), bottleneck=True),
}


class Block(nn.Module):
    """Two 3x3 convolutions, or a 1x1, 3x3, 1x1 bottleneck, added to a shortcut."""

    width: int
    stride: int
    bottleneck: bool
    norm: Callable[..., BatchNorm]
    last_scale: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.bottleneck:
            convs = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            convs = [(self.width, 3, self.stride), (self.width, 3, 1)]

        y = x
        for number, (features, size, stride) in enumerate(convs, 1):
            y = Conv(features, size, stride, name=f"conv{number}")(y)
            if number < len(convs):
                y = nn.relu(self.norm(name=f"norm{number}")(y))
        y = self.norm(initial_scale=self.last_scale, name=f"norm{len(convs)}")(y)

        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x = Conv(y.shape[-1], 1, self.stride, name="shortcut_conv")(x)
            x = self.norm(name="shortcut_norm")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Normalised NHWC images to float32 logits. It computes in the type of the images."""

    architecture: Architecture
    classes: int
    norm_momentum: float = 0.9
    zero_init_residual: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        blocks, bottleneck, width, small_images = self.architecture
        norm = functools.partial(BatchNorm, train=train, momentum=self.norm_momentum)

        size, stride = (3, 1) if small_images else (7, 2)
        x = Conv(width, size, stride, name="stem_conv")(x)
        x = nn.relu(norm(name="stem_norm")(x))
        if not small_images:
            x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

        for stage, count in enumerate(blocks):
            for block in range(count):
                x = Block(
                    width=width * 2**stage,
                    stride=2 if stage > 0 and block == 0 else 1,
                    bottleneck=bottleneck,
                    norm=norm,
                    last_scale=0.0 if self.zero_init_residual else 1.0,
                    name=f"stage{stage + 1}_block{block + 1}",
                )(x)

        x = x.mean((1, 2), dtype=jnp.float32)
        return nn.Dense(self.classes, kernel_init=nn.initializers.normal(0.01), name="head")(x)
