"""Update rules."""

from typing import Any

import jax
import optax

from rn50.config import OptimizerConfig


def build(config: OptimizerConfig, rate: optax.Schedule) -> optax.GradientTransformation:
    """SGD as PyTorch does it: decay joins the gradient, and the rate scales the velocity."""
    # Checkpoints store the state under these names.
    return optax.named_chain(
        ("decay", optax.add_decayed_weights(config.weight_decay, mask=_kernels)),
        ("momentum", optax.trace(config.momentum, config.nesterov)),
        ("rate", optax.scale_by_learning_rate(rate)),
    )


def _kernels(params: Any) -> Any:
    return jax.tree.map(lambda param: param.ndim > 1, params)
