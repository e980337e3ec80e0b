"""The demo with a metric of your own, which also picks the best checkpoint and stops the run.

rn50 train --config=examples/metric.py
"""

import jax

import rn50
from rn50.config import Config


def brier_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Each image's squared error of its probabilities."""
    errors = jax.nn.softmax(logits) - jax.nn.one_hot(labels, logits.shape[-1])
    return (errors**2).sum(-1)


def get_config() -> Config:
    """The demo's model and data."""
    config = rn50.load_config("demo")
    config.metrics = {"brier_loss": brier_loss}
    config.best_metric = "brier_loss"  # Lower is better, since the name ends in "loss".
    config.early_stopping_patience = 3
    return config
