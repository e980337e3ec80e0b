"""The family of `model.module`, a user's own model. It refuses one that cannot work."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from rn50.config.tuning import Tuning
from rn50.errors import InputError
from rn50.models.classifier import initialized
from rn50.models.spec import COLLECTIONS, ModelSpec
from rn50.user_code import defined_at, error_context

TORCH = None


def build(spec: ModelSpec, tuning: Tuning) -> nn.Module:
    """The user's module. It is traced at each size, so that a mistake shows before training."""
    module, classes = spec.architecture.module, len(spec.classes)
    assert module is not None
    shapes = set()
    for key, size in spec.preprocessing.sizes.items():
        remedy = (
            f"Either {key}={size} is too small for it, or module(classes) is not a Flax module of "
            "(images, train). Any further argument needs a default."
        )
        with error_context("model.module", module, remedy):
            model = module(classes)
            if isinstance(getattr(model, "tuning", None), Tuning):
                model = model.clone(tuning=tuning)
            images = jax.ShapeDtypeStruct((2, size, size, 3), jnp.float32)
            trace = jax.make_jaxpr(functools.partial(initialized, model), return_shape=True)
            program, (logits, variables) = trace(images)
        made = (variable.aval for equation in program.eqns for variable in equation.outvars)
        if any(len(getattr(array, "shape", ())) == 4 and not array.size for array in made):
            raise InputError(
                f"{key}={size} is too small for model.module, which is left no pixels."
            )
        if getattr(logits, "shape", None) != (2, classes):
            raise InputError(
                f"model.module{defined_at(model)} must return (images, {classes}) logits, alone or "
                f"as its first output, not {logits}."
            )
        if "params" not in variables or not set(variables) <= set(COLLECTIONS):
            raise InputError(
                f"model.module has the collections {', '.join(variables) or '(none)'}. "
                "Give it params, and at most batch_stats besides."
            )
        if any(leaf.dtype != jnp.float32 for leaf in jax.tree.leaves(variables)):
            raise InputError("model.module has variables that are not float32. Leave param_dtype.")
        shapes.add(tuple(leaf.shape for leaf in jax.tree.leaves(variables)))
        if len(shapes) > 1:
            raise InputError(
                f"model.module has other weights at {key}={size} than at data.train_size. "
                "Make the sizes equal, or average over the pixels before its last layer."
            )
    return model
