"""A model and a loss of your own, on the demo's data.

rn50 train --config=examples/own_network.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from rn50 import paths
from rn50.config import Config


class SmallNet(nn.Module):
    """Three convolutions, each with batch norm and pooling, and a linear head."""

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        """The logits of one group of normalised NHWC images."""
        for features in (16, 32, 64):
            x = nn.Conv(features, (3, 3), use_bias=False, dtype=x.dtype)(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9, dtype=x.dtype)(x)
            x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        x = nn.Dropout(0.1, deterministic=not train)(x.mean((1, 2)))
        return nn.Dense(self.classes, name="head")(x)  # Under that name, init_from can replace it.


def focal_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """One number for each image. A target has each class's fraction, after smoothing and mixing."""
    log_p = jax.nn.log_softmax(logits)
    return -jnp.sum(targets * (1 - jnp.exp(log_p)) ** 2 * log_p, axis=-1)


def get_config() -> Config:
    """A short run of that model and that loss."""
    config = Config(platform="cpu", batch_size=64, group_size=16, epochs=3, loss=focal_loss)
    config.model.module = SmallNet
    config.optimizer.warmup_epochs = 0.5
    config.data.path = str(paths.DEMO_DATA)
    config.data.train_size = config.data.eval_size = 28
    config.data.eval_crop_fraction = 1.0
    config.data.crop_min_area = 0.9
    return config
