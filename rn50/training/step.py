"""One update, as each device runs it. `Replicas` maps it over the devices with `jax.pmap`.

Everything is a weighted sum over groups: within a microbatch, over microbatches (which is gradient
accumulation), then over devices. So the update does not depend on how the groups were dealt.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from rn50.config import Config
from rn50.models.classifier import Classifier
from rn50.models.layers import NormPool
from rn50.models.spec import COLLECTIONS, Tree
from rn50.parallel import sync
from rn50.parallel.layout import first_group
from rn50.parallel.reduction import AXIS, sum_over_microbatches
from rn50.parallel.state import DeviceBatch, TrainState
from rn50.training import loss_scaling, optimizers
from rn50.training.objective import Objective, Teacher
from rn50.training.schedule import Schedule

_GROUPS = "groups"
_UNOPTIMISED = {"xla_backend_optimization_level": 0}


class StepMetrics(NamedTuple):
    """What a step reports to the host."""

    loss: jax.Array
    learning_rate: jax.Array
    diverged: jax.Array
    others: dict[str, jax.Array]  # `top1`, `grad_norm` and the user's own.


class TrainStep:
    """A config's update for that classifier, on data with `train_count` training images.

    Without `class_counts`, the classes are taken to be equally large.
    """

    def __init__(
        self,
        config: Config,
        classifier: Classifier,
        train_count: int,
        class_counts: Sequence[int] = (),
        teacher: Teacher | None = None,
    ) -> None:
        counts = class_counts or [max(1, train_count // classifier.classes)] * classifier.classes
        self.config = config
        self.classifier = classifier
        self.schedule = Schedule.from_config(config, train_count)
        self.objective = Objective(self.schedule, classifier, counts, teacher)
        self.rule = sync.build(config, self.schedule.logs_at)

    def __call__(self, state: TrainState, batch: DeviceBatch) -> tuple[TrainState, StepMetrics]:
        """One update: gradients of this device's groups, the all-reduce, and then the optimizer."""
        in_float16 = self.classifier.dtype == jnp.float16
        scale = state.loss_scale.factor if in_float16 else jnp.float32(1)

        def one_microbatch(groups: DeviceBatch, keys: Array) -> tuple[Tree, Tree]:
            loss_of = functools.partial(self._weighted_loss, state, groups, keys)
            _, backward, results = jax.vjp(loss_of, state.params, has_aux=True)
            return jax.tree.map(lambda grad: grad / scale, backward(scale)[0]), results

        sums = sum_over_microbatches(one_microbatch, batch, self._group_keys(state.step, batch))
        # Communication stays outside the gradient, which would otherwise sum twice.
        grads, (values, batch_stats) = self.rule.combine(sums, batch, self.forward_order)

        learning_rate = self.schedule.learning_rate(state.step)
        optimizer = self.optimizer(learning_rate)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        updated = state._replace(
            step=state.step + 1,
            params=self._unless_frozen(optax.apply_updates(state.params, updates), state.params),
            batch_stats=self._unless_frozen(batch_stats, state.batch_stats),
            opt_state=opt_state,
        )
        if state.ema is not None:
            step_size = self.schedule.ema_step_size(updated.step)
            ema = optax.incremental_update(updated.variables, state.ema, step_size)
            updated = updated._replace(ema=ema)

        diverged = ~jnp.isfinite(values["loss"])
        if in_float16:
            results = grads, values["loss"], batch_stats
            updated, diverged = loss_scaling.unless_overflowed(state, updated, results)
        values["grad_norm"] = jnp.linalg.norm(ravel_pytree(grads)[0])  # One kernel for all layers.
        values, diverged = self.rule.report(values, diverged, updated.step, batch)
        loss = values.pop("loss")
        return self.rule.exchange(updated), StepMetrics(loss, learning_rate, diverged, values)

    def _weighted_loss(
        self, state: TrainState, groups: DeviceBatch, keys: Array, params: Tree
    ) -> tuple[Array, Tree]:
        """These groups' part of the batch's mean loss, its logged values and its new statistics."""
        state = state._replace(params=self._unless_frozen(params, lax.stop_gradient(params)))

        def of_group(group: DeviceBatch, key: Array) -> tuple[Tree, Tree]:
            fractions = group.weights / self.config.batch_size
            values, stats = self.objective(self._module(fractions.sum()), state, group, key)
            values = jax.tree.map(lambda value: jnp.sum(fractions * value), values)
            return values, jax.tree.map(lambda stat: fractions.sum() * stat, stats)

        # Batch norm sees one group at a time, and yet each convolution stays one operation.
        if len(keys) == 1 and not self.config.sync.batch_norm:  # A CPU would copy to move the axis.
            values, stats = of_group(*jax.tree.map(lambda array: array[0], (groups, keys)))
        else:
            each = jax.vmap(of_group, axis_name=_GROUPS)(groups, keys)
            values, stats = jax.tree.map(lambda value: value.sum(axis=0), each)
        return values["loss"], (values, stats)

    def _module(self, fraction: Array) -> nn.Module:
        """With `sync.batch_norm`, a group's statistics count by `fraction` among all groups'."""
        if not self.config.sync.batch_norm:
            return self.classifier.module
        groups = self.config.batch_size // self.config.group_size
        pool = NormPool(lambda own: lax.psum(lax.psum(fraction * own, _GROUPS), AXIS), groups)
        return self.classifier.module.clone(pool=pool)

    def _group_keys(self, step: Array, batch: DeviceBatch) -> Array:
        """A random key for each group, from the step and its place in the global batch."""
        config, shape = self.config, batch.labels.shape[:2]
        groups = config.batch_size // config.group_size
        first = first_group(lax.axis_index(AXIS), lax.axis_size(AXIS), groups)
        key = jax.random.fold_in(jax.random.key(jnp.uint32(config.seed)), step)
        places = first + jnp.arange(shape[0] * shape[1])
        return jax.vmap(functools.partial(jax.random.fold_in, key))(places).reshape(shape)

    def _unless_frozen(self, changed: Tree, unchanged: Tree) -> Tree:
        is_frozen = self.classifier.spec.is_frozen
        return {name: (unchanged if is_frozen(name) else changed)[name] for name in changed}

    def optimizer(self, learning_rate: Array | float) -> optax.GradientTransformation:
        """The optimizer for one step's learning rate."""
        return optimizers.build(
            dataclasses.replace(
                self.config.optimizer, head_rate_factor=self.config.rate_factors[1]
            ),
            learning_rate,
            self.schedule.peak_learning_rate,
            self.rule.agree,
            layers=lambda: list(dict.fromkeys(path[0] for path in self.forward_order)),
        )

    def initial_state(self, variables: Tree = None) -> TrainState:
        """The state before step 1. Any `variables` replace the new ones, layer by layer."""
        # It runs once, so optimising it would not pay. XLA cannot do without that for a GPU.
        options = _UNOPTIMISED if jax.default_backend() == "cpu" else None
        initialize = jax.jit(self._initialize, compiler_options=options)
        return self.with_teacher(initialize(np.uint32(self.config.seed), variables))

    def state_from(self, variables: Tree) -> TrainState:
        """The state before step 1, with just those variables and no teacher."""
        params, batch_stats = variables["params"], variables["batch_stats"]
        opt_state = self.optimizer(0.0).init(params)
        state = TrainState(jnp.int32(0), params, batch_stats, opt_state, loss_scaling.initial())
        return state._replace(ema=state.variables) if self.config.ema.decay else state

    def with_teacher(self, state: TrainState) -> TrainState:
        """A new or restored state, with the variables of any teacher."""
        return state._replace(teacher=self.objective.teacher and self.objective.teacher.variables)

    @property
    def state_shapes(self) -> TrainState:
        """The state's shapes and types, with nothing computed."""
        return self._traced[0]

    @property
    def forward_order(self) -> list[tuple[str, ...]]:
        """The path of each parameter, in the order in which the model first uses them."""
        return self._traced[1]

    @property
    def parameter_count(self) -> int:
        """How many trainable numbers the model has."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.state_shapes.params))

    def batch_shapes(self, slots: tuple[int, ...], size: int) -> DeviceBatch:
        """The shapes of a batch of that image size. `slots` is its labels' shape."""
        images: Tree = jax.ShapeDtypeStruct((*slots, size, size, 3), np.uint8)
        numbers: Tree = jax.ShapeDtypeStruct(slots, np.int32)
        return DeviceBatch(images, numbers, numbers if self.config.augment.needs_examples else None)

    @functools.cached_property
    def _traced(self) -> tuple[TrainState, list[tuple[str, ...]]]:
        """The state's shapes and the forward order. It makes no array, so JAX does not start."""
        paths: list[tuple[str, ...]] = []

        def initialize(seed: Array) -> TrainState:
            state = self._initialize(seed)
            paths.extend(traverse_util.flatten_dict(state.params))  # JAX sorts what is returned.
            return state

        shapes = jax.eval_shape(initialize, jax.ShapeDtypeStruct((), np.uint32))
        self.classifier.spec.require_freezable(list(shapes.params))
        optimizers.require_exemptable(self.config.optimizer, paths)
        return jax.eval_shape(self.with_teacher, shapes), paths

    def _initialize(self, seed: Array, given: Tree = None) -> TrainState:
        size, given = self.config.data.train_size, given or {}
        images = jnp.zeros((1, size, size, 3), self.classifier.dtype)
        new = self.classifier.module.init(jax.random.key(seed), images, train=False)
        if self.config.model.module:
            new = self.objective.with_training_variables(new, jax.random.key(seed))
        return self.state_from({k: {**new.get(k, {}), **given.get(k, {})} for k in COLLECTIONS})
