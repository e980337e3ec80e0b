"""A config whose network computes next to nothing, so that its steps take only the host's time."""

import flax.linen as nn
import jax

from rn50.config import Config


class OnePixel(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return nn.Dense(self.classes, name="head")(x[:, 0, 0])


def get_config() -> Config:
    config = Config()
    config.model.module = OnePixel
    return config
