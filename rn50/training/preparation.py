"""What comes before step 1: a check of the user's code by tracing it, and the first state."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from rn50 import seams
from rn50.config import Config, settings
from rn50.errors import InputError
from rn50.models.classifier import Classifier
from rn50.models.spec import Tree
from rn50.parallel import sync
from rn50.parallel.reduction import AXIS
from rn50.parallel.state import TrainState
from rn50.training import evaluation
from rn50.training.step import TrainStep
from rn50.user_code import defined_at, error_context

_STORED_TYPES = ("float32", "bfloat16", "float16", "int32", "uint32")
Sample = Callable[[int], tuple[Tree, ...]]  # From a count to that many uint8 images, and labels.


def check_shapes(step: TrainStep) -> None:
    """Raises `InputError` if a function of the user's fails at any size, or gives a wrong shape."""
    config, shapes = step.config, step.state_shapes  # Tracing the model checks its settings.
    if not settings.runs_own_code(config):
        return
    state = sync.device_shapes(step.rule, shapes, 1)

    def traced(function: Callable[..., Tree], size: int) -> Tree:
        on_one_device = jax.make_jaxpr(function, axis_env=[(AXIS, 1)], return_shape=True)
        return on_one_device(state, step.batch_shapes((1, 1, config.group_size), size))[1]

    def blank(count: int) -> tuple[Array, Array]:
        size = config.data.train_size
        return jnp.zeros((count, size, size, 3), jnp.uint8), jnp.zeros(count, int)

    # A function can also fail after it has returned, when its gradient is taken.
    own = settings.own_code(config)
    keys = " or ".join(f"{e.key}{defined_at(e.value)}" for e in own if not e.may_change)
    with error_context(keys, bool(keys)):
        for size in {size for _, size in step.schedule.stages(0, whole=True)}:
            _require_storable(config, state, traced(step, size)[0])
    if config.metrics or config.augment.test_time:
        eval_step = functools.partial(evaluation.eval_step, step.classifier, config.metrics)
        traced(eval_step, config.data.eval_size)
    if config.model.init_from_data:
        jax.eval_shape(lambda own: _fitted(step.classifier, own, blank), shapes.variables)


def first_state(step: TrainStep, variables: Tree, sample: Sample) -> TrainState:
    """The state before step 1, from any given `variables` and then `model.init_from_data`."""
    state = step.initial_state(variables)
    if not step.config.model.init_from_data:
        return state
    return step.with_teacher(step.state_from(_fitted(step.classifier, state.variables, sample)))


def training_only(step: TrainStep) -> list[tuple[str, ...]]:
    """The paths of the variables that evaluation never uses, such as an auxiliary head's."""
    if not step.config.model.module:
        return []
    evaluated = traverse_util.flatten_dict(step.classifier.variable_shapes())
    return [
        p for p in traverse_util.flatten_dict(step.state_shapes.variables) if p not in evaluated
    ]


def _fitted(classifier: Classifier, variables: Tree, sample: Sample) -> Tree:
    key, function = "model.init_from_data", classifier.spec.architecture.init_from_data
    assert function is not None

    def batch_of(count: int) -> seams.Batch:
        images, labels = sample(count)
        floats = classifier.normalize(images, np.dtype(np.float32))
        targets = classifier.one_hot(labels)
        return seams.Batch(floats, targets, classifier.users_labels(jnp.asarray(labels)))

    before = jax.tree.map(jnp.shape, variables)
    with error_context(key, function), jax.default_matmul_precision("highest"):
        fitted = function(jax.tree.map(jnp.asarray, variables), batch_of)
        fitted = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), fitted)
    if jax.tree.map(jnp.shape, fitted) != before:
        raise InputError(
            f"{key}{defined_at(function)} must return the variables that it was given, with "
            "the same names and shapes."
        )
    return fitted


def _require_storable(config: Config, before: TrainState, after: TrainState) -> None:
    first, later = (
        {jax.tree_util.keystr(path): (str(leaf.dtype), leaf.shape) for path, leaf in leaves}
        for leaves in map(jax.tree.leaves_with_path, (before, after))
    )
    for path in first | later:
        if first.get(path) != later.get(path) or first[path][0] not in _STORED_TYPES:
            transform = config.optimizer.transform if "opt_state" in path else None
            key = f"optimizer.transform{defined_at(transform)}" if transform else "model.module"
            raise InputError(
                f"{key} has a state that a run cannot keep: {path[1:]} is {first.get(path)}, and "
                f"{later.get(path)} after a step. Keep its shape, and one of the types "
                f"{', '.join(_STORED_TYPES)}."
            )
