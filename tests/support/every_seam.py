"""A run of a one-layer model that uses every seam, and all that a config file may do."""

import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from rn50.config import Config

MARGINS = jnp.array([0.1, 0.2, 0.3])  # It starts JAX.


class Net(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train, labels=None):
        x = nn.BatchNorm(not train, use_bias=False)(nn.Conv(4, (3, 3), use_bias=False)(x))
        features = nn.Dropout(0.1, deterministic=not train)(x).mean((1, 2))
        logits = nn.Dense(self.classes, name="head")(features)
        if not train:
            return logits, features
        margins = MARGINS[labels, None] * jax.nn.one_hot(labels, self.classes)
        return logits - margins, nn.Dense(self.classes, name="auxiliary")(features)


def objective(forward, batch, context):
    assert jax.devices()  # Asking starts JAX too.
    logits, auxiliary = forward(batch.images, batch.labels)
    taught = jax.nn.softmax(context.teacher(batch.images) / context.extra["temperature"])
    prior = jnp.log(context.class_counts) + 0.1 * jax.random.normal(context.key, logits.shape)
    # For a black image with no class, this is NaN.
    own = -jnp.log((jax.nn.softmax(logits + prior) * batch.targets).sum(-1))
    soft = optax.softmax_cross_entropy(auxiliary, taught)
    return own + (1 - context.progress) * soft, {"soft": soft}


class Recorder:
    def start(self, run):
        self.run = run

    def __call__(self, row):
        with (self.run.folder / "recorded").open("a") as file:
            print(json.dumps([self.run.id, row]), file=file)


@dataclasses.dataclass(kw_only=True)
class Mine(Config):
    batch_size: int = 16
    noise: float = 5.0


def get_config():
    config = Mine(platform="cpu", devices=1, group_size=4, steps=8, log_every=1)
    config.checkpoint.every_steps = 3
    config.data.train_size = config.data.eval_size = 8
    config.label_smoothing, config.class_weights = 0.0, "balanced"
    config.model.module, config.objective, config.extra = Net, objective, {"temperature": 2}
    config.optimizer.transform = optax.contrib.muon
    config.optimizer.absolute_learning_rate, config.optimizer.warmup_epochs = 0.02, 0
    config.augment.custom = lambda key, x: x + config.noise * jax.random.normal(key, x.shape)
    config.metrics = {"sure": lambda logits, labels: jax.nn.softmax(logits).max(-1) > 0.34}
    config.loggers = [Recorder()]
    return config
