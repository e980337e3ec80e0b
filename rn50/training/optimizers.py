"""Update rules."""

from typing import Any

import jax
import optax

from rn50.config import OptimizerConfig


def build(config: OptimizerConfig, rate: jax.Array | float) -> optax.GradientTransformation:
    """SGD as PyTorch does it: decay joins the gradient, and the rate scales the velocity."""
    # It is built for each step's rate, so that the run has one step count, skipped steps included.
    # Checkpoints store the state under these names.
    return optax.named_chain(
        ("decay", optax.add_decayed_weights(config.weight_decay, mask=_kernels)),
        ("momentum", optax.trace(config.momentum, config.nesterov)),
        ("rate", optax.scale(-rate)),
    )


def _kernels(params: Any) -> Any:
    return jax.tree.map(lambda param: param.ndim > 1, params)
