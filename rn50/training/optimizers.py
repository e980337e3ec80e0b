"""Update rules. `docs/recipes.md` has their equations."""

import jax
import jax.numpy as jnp
import optax

from rn50.config import OptimizerConfig
from rn50.training.networks import HEAD
from rn50.training.state import Tree

_LARS_TRUST = 0.001


def build(config: OptimizerConfig, rate: jax.Array | float) -> optax.GradientTransformation:
    """Built for each step's rate, so that a run has one step count, skipped steps included."""
    mask = None if config.decay_norms else _kernels
    # Checkpoints store the state under these names.
    decay = "decay", optax.add_decayed_weights(config.weight_decay, mask)
    scale = "rate", optax.scale(-rate)
    momentum = "momentum", optax.trace(config.momentum, config.nesterov and config.name == "sgd")
    adam = "adam", optax.scale_by_adam(config.momentum, config.beta2, config.epsilon)
    rms = "rms", optax.scale_by_rms(config.beta2, config.epsilon, eps_in_sqrt=False)
    stages = {
        "sgd": (decay, momentum, scale),
        "lars": (
            ("trust", optax.masked(_lars_trust(config.weight_decay), _kernels)),
            scale,
            momentum,
        ),
        "lamb": (
            adam,
            decay,
            ("trust", optax.masked(optax.scale_by_trust_ratio(), _kernels)),
            scale,
        ),
        "adamw": (adam, decay, scale),
        "rmsprop": (decay, rms, momentum, scale),
    }[config.name]
    clip = [("clip", optax.clip_by_global_norm(config.clip_norm))] if config.clip_norm else []
    hasten = optax.masked(optax.scale(config.head_rate_factor), lambda p: {n: n == HEAD for n in p})
    head = [("head", hasten)] if config.head_rate_factor != 1 else []
    return optax.named_chain(*clip, *stages, *head)


def _lars_trust(decay: float) -> optax.GradientTransformation:
    """MLPerf's form. `optax.lars` divides by the norm of the sum instead."""

    def scaled(grad: jax.Array, weight: jax.Array) -> jax.Array:
        grad_norm, weight_norm = jnp.linalg.norm(grad.ravel()), jnp.linalg.norm(weight.ravel())
        trust = _LARS_TRUST * weight_norm / (grad_norm + decay * weight_norm)
        return jnp.where((grad_norm > 0) & (weight_norm > 0), trust, 1) * (grad + decay * weight)

    return optax.stateless_with_tree_map(scaled)


def _kernels(params: Tree) -> Tree:
    return jax.tree.map(lambda param: param.ndim > 1, params)
