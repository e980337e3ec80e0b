"""The demo with an optimizer of your own: Muon for the convolutions, and AdamW for the rest.

rn50 train --config=examples/muon.py
"""

from typing import Any

import jax
import optax

import rn50
from rn50.config import Config, OptimizerConfig


def as_matrices(params: Any) -> Any:
    """Muon takes a convolution as a matrix from its window and inputs to its outputs."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    return jax.tree.map(lambda weights: axes if weights.ndim == 4 else None, params)


def muon(rate: jax.Array) -> optax.GradientTransformation:
    """The optimizer for one step. rn50 follows the schedule, and keeps the state."""
    return optax.contrib.muon(rate, weight_decay=0.01, muon_weight_dimension_numbers=as_matrices)


def get_config() -> Config:
    """The demo's model and data."""
    config = rn50.load_config("demo")
    config.optimizer = OptimizerConfig(transform=muon, absolute_learning_rate=0.02, warmup_epochs=1)
    return config
