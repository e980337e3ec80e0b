"""The campaign's run: a model of one layer, which saves and evaluates all the time."""

import flax.linen as nn
import jax

from rn50.config import Config


class OneLayer(nn.Module):
    """Batch norm and a linear head, so that a run has every kind of state."""

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        """The logits of those images."""
        half = x.shape[1] // 2  # Four pixels, at any size.
        x = nn.BatchNorm(use_running_average=not train)(x[:, ::half, ::half])
        return nn.Dense(self.classes, name="head")(x.reshape(len(x), -1))


def get_config() -> Config:
    """160 steps, with a save after every fifth, and an evaluation after every twentieth."""
    config = Config(platform="cpu", devices=1, batch_size=16, group_size=4, steps=160, log_every=1)
    config.model.module = OneLayer
    config.eval_every_epochs, config.checkpoint.every_steps = 5, 5
    config.optimizer.learning_rate, config.optimizer.warmup_epochs = 0.05, 1
    config.ema.decay = 0.9
    config.data.train_size = config.data.eval_size = 8
    config.stall_timeout = 60
    return config
