"""A transformer as a model of your own, to change as you like. The bundled one is `vit_s16`.

rn50 train --config=examples/vit.py --config.data.path=DIR
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from rn50 import load_config
from rn50.config import Config


def positions(rows: int, columns: int, width: int) -> jax.Array:
    """Fixed sines and cosines of each patch's row and column, so any image size will do."""
    frequencies = 1e-4 ** jnp.linspace(0, 1, width // 4)
    angles = jnp.indices((rows, columns)).reshape(2, -1, 1) * frequencies
    return jnp.concatenate([*jnp.sin(angles), *jnp.cos(angles)], axis=-1)


class Block(nn.Module):
    """Attention and an MLP, each after a layer norm."""

    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """The tokens after this block. It computes in their type."""
        width, dtype, xavier = x.shape[-1], x.dtype, nn.initializers.xavier_uniform()
        attention = nn.MultiHeadAttention(self.heads, dtype=dtype, kernel_init=xavier)
        x += attention(nn.LayerNorm(dtype=dtype)(x))
        y = nn.Dense(4 * width, dtype=dtype, kernel_init=xavier)(nn.LayerNorm(dtype=dtype)(x))
        return x + nn.Dense(width, dtype=dtype, kernel_init=xavier)(nn.gelu(y))


class ViT(nn.Module):
    """A vision transformer that averages its tokens. The defaults are ViT-S/16's."""

    classes: int
    width: int = 384
    depth: int = 12
    heads: int = 6
    patch: int = 16

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        """The logits of one group of normalised NHWC images."""
        window = self.patch, self.patch
        x = nn.Conv(self.width, window, window, "VALID", dtype=x.dtype, name="patches")(x)
        count, rows, columns, width = x.shape
        x = x.reshape(count, -1, width) + positions(rows, columns, width).astype(x.dtype)
        for _ in range(self.depth):
            x = Block(self.heads)(x)
        features = nn.LayerNorm()(x.astype(jnp.float32)).mean(axis=1)
        return nn.Dense(self.classes, kernel_init=nn.initializers.zeros, name="head")(features)


def get_config() -> Config:
    """The bundled recipe, on whatever devices there are."""
    config = load_config("vit_s16")
    config.platform, config.devices = "auto", None
    config.model.module = ViT
    return config
