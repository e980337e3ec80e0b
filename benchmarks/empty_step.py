"""A config whose model computes next to nothing, so that its steps take only the host's time."""

import flax.linen as nn
import jax

from rn50.config import Config


class OnePixel(nn.Module):
    """A classifier of each image's first pixel."""

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        """The logits of those images."""
        return nn.Dense(self.classes, name="head")(x[:, 0, 0])


def get_config() -> Config:
    """That model, on whole images, and never evaluated or saved on the way."""
    config = Config(eval_every_epochs=0)
    config.model.module = OnePixel
    config.data.crop_min_area = 1.0
    return config
