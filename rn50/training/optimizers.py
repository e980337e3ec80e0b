"""The optimizers, as chains of Optax's transformations. `docs/recipes.md` has their equations.

To add one, give it a row in `_named`'s table, and its name to `optimizer.name` in
`config/sections.py`. `config/advice.py` says which optimizers each setting is for.
"""

import fnmatch
import functools
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax import Array
from jax.flatten_util import ravel_pytree

from rn50.config import OptimizerConfig
from rn50.config.settings import names_in
from rn50.errors import InputError
from rn50.models.spec import HEAD, Tree
from rn50.user_code import defined_at, error_context

_LARS_TRUST = 0.001
# The last word of a weight's own name, such as `bias`, `pos_embedding` or `cls`.
_EMBEDDING = re.compile(
    r"(^|_)(bias|scale|pos|position|embed|embedding|cls|token|register)s?$", re.IGNORECASE
)


Agree = Callable[[Array], Array]
_Stage = tuple[str, optax.GradientTransformation]  # Checkpoints store its state under that name.


def build(
    config: OptimizerConfig,
    learning_rate: Array | float,
    peak_learning_rate: float = 1.0,
    agree: Agree = lambda norms: norms,
    layers: Callable[[], Sequence[str]] = list,
) -> optax.GradientTransformation:
    """The optimizer that the config names, for one step's learning rate.

    It is built anew for each step, so that a run has one step count, skipped steps included. Every
    norm goes through `agree`: each process tunes its own GPU kernels, so they may add in different
    orders, and the devices' weights would drift apart in their last bits.

    `layers` gives the model's top-level names in forward order. Only an update calls it.
    """
    stages = [("clip", _clip(config.clip_norm, agree))] if config.clip_norm else []
    if config.transform:
        stages.append(("transform", _users_own(config, learning_rate, agree)))
    else:
        stages += _named(config, learning_rate, peak_learning_rate, agree)
    if config.head_rate_factor != 1:
        scale = optax.scale(config.head_rate_factor)
        stages.append(("head", optax.masked(scale, lambda p: {n: n == HEAD for n in p})))
    if config.layer_decay != 1:
        stages.append(("layers", _layer_decay(config.layer_decay, layers)))
    return optax.named_chain(*stages)


def require_exemptable(config: OptimizerConfig, paths: Sequence[tuple[str, ...]]) -> None:
    """Raises `InputError` if a name in `no_decay` covers none of the weights with those paths."""
    for name in names_in(config.no_decay):
        if not any(_covers(name, path) for path in paths):
            raise InputError(
                f"optimizer.no_decay names {name}, and the model has no such layer or weight. "
                f"Its weights go from {'/'.join(paths[0])} to {'/'.join(paths[-1])}."
            )


def _named(
    config: OptimizerConfig, learning_rate: Array | float, peak_learning_rate: float, agree: Agree
) -> Sequence[_Stage]:
    matrices = functools.partial(_not_exempted, config, least_axes=2)
    mask = functools.partial(_not_exempted, config, least_axes=0 if config.decay_norms else 2)
    decay = "decay", optax.add_decayed_weights(config.weight_decay, mask)
    scale = "rate", optax.scale(-learning_rate)
    nesterov = config.nesterov and config.name in ("sgd", "sgdw")
    momentum = "momentum", optax.trace(config.momentum, nesterov)
    # Loshchilov and Hutter's form: it follows the schedule, but not the size of the peak.
    decoupled = (
        "decay",
        optax.add_decayed_weights(config.weight_decay / (peak_learning_rate or 1), mask),
    )
    adam = "adam", optax.scale_by_adam(config.momentum, config.beta2, config.epsilon)
    rms = "rms", optax.scale_by_rms(config.beta2, config.epsilon, eps_in_sqrt=False)
    trust = functools.partial(_trust, agree=agree, mask=matrices)
    return {
        "sgd": (decay, momentum, scale),
        "sgdw": (momentum, decoupled, scale),
        "lars": (("trust", trust(_LARS_TRUST, config.weight_decay)), scale, momentum),
        "lamb": (adam, decay, ("trust", trust(1, 0)), scale),
        "adamw": (adam, decay, scale),
        "rmsprop": (decay, rms, momentum, scale),
    }[config.name]


def _users_own(
    config: OptimizerConfig, learning_rate: Array | float, agree: Agree
) -> optax.GradientTransformation:
    """rn50 cannot see its norms and matmuls, so the devices agree on all that it gives."""
    assert config.transform is not None
    guarded = functools.partial(error_context, "optimizer.transform", config.transform)
    with guarded():
        own = config.transform(learning_rate)
    if not isinstance(own, optax.GradientTransformation):
        raise InputError(
            f"optimizer.transform{defined_at(config.transform)} must return an Optax optimizer, "
            f"and gave {type(own).__name__}."
        )

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        with guarded():
            state = jax.tree.map(_with_rate, state, own.init(params), is_leaf=_is_injected)
            leaves, structure = jax.tree.flatten(own.update(grads, state, params))
        real = {n: leaf for n, leaf in enumerate(leaves) if jnp.result_type(leaf) == jnp.float32}
        flat, unravel = ravel_pytree(real)
        agreed = dict(enumerate(leaves)) | unravel(agree(flat))
        return jax.tree.unflatten(structure, agreed.values())

    return optax.GradientTransformation(guarded()(own.init), update)  # type: ignore[arg-type]


def _is_injected(state: Tree) -> bool:
    return hasattr(state, "hyperparams")


def _with_rate(state: Tree, fresh: Tree) -> Tree:
    """`optax.inject_hyperparams` keeps the learning rate in its state, where it would stay 0."""
    return state._replace(hyperparams=fresh.hyperparams) if _is_injected(state) else state


def _layer_decay(
    factor: float, layers: Callable[[], Sequence[str]]
) -> optax.GradientTransformation:
    def update(updates: Tree, _: Tree) -> Tree:
        names = layers()
        last = names.index(HEAD) if HEAD in names else len(names) - 1  # Other heads may follow.
        depths = {name: max(0, last - place) for place, name in enumerate(names)}
        return {name: optax.tree.scale(factor ** depths[name], updates[name]) for name in updates}

    return optax.stateless(update)


def _trust(
    coefficient: float, decay: float, agree: Agree, mask: Callable[[Tree], Tree]
) -> optax.GradientTransformation:
    """The trust ratio of LARS and LAMB as MLPerf has it. `optax.lars` takes the sum's norm."""

    def scaled(grad: Array, weight: Array, grad_norm: Array, weight_norm: Array) -> Array:
        trust = coefficient * weight_norm / (grad_norm + decay * weight_norm)
        return jnp.where((grad_norm > 0) & (weight_norm > 0), trust, 1) * (grad + decay * weight)

    def update(grads: Tree, weights: Tree) -> Tree:
        leaves, structure = jax.tree.flatten((grads, weights))
        norms = agree(jnp.stack([jnp.linalg.norm(leaf.ravel()) for leaf in leaves]))
        return jax.tree.map(scaled, grads, weights, *jax.tree.unflatten(structure, norms))

    return optax.masked(optax.stateless(update), mask)


def _clip(limit: float, agree: Agree) -> optax.GradientTransformation:
    def update(grads: Tree, _: Tree) -> Tree:
        return optax.tree.scale(limit / jnp.maximum(agree(optax.tree.norm(grads)), limit), grads)

    return optax.stateless(update)


def _not_exempted(config: OptimizerConfig, params: Tree, least_axes: int) -> Tree:
    exempted = names_in(config.no_decay)

    def is_decayed(path: Tree, param: Array) -> bool:
        is_embedding = least_axes and not config.decay_embeddings and _EMBEDDING.search(path[-1])
        is_exempted = is_embedding or any(_covers(name, path) for name in exempted)
        return param.ndim >= least_axes and not is_exempted

    return traverse_util.path_aware_map(is_decayed, params)


def _covers(name: str, path: tuple[str, ...]) -> bool:
    """Whether the name, which may have wildcards, is a stretch of the path."""
    return fnmatch.fnmatchcase(f"/{'/'.join(path)}/", f"*/{name}/*")
