"""What is trained and how: everything that the step closes over, and the state that it updates."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

from rn50.config import Config
from rn50.models.resnet import ARCHITECTURES, ResNet
from rn50.models.tuning import PLAIN, Tuning
from rn50.training import optimizers
from rn50.training.loss_scale import LossScale
from rn50.training.schedule import Schedule

Tree = Any  # Nested dicts of arrays.


class TrainState(NamedTuple):
    step: jax.Array  # Finished updates.
    params: Tree
    batch_stats: Tree
    opt_state: optax.OptState
    loss_scale: LossScale


class Batch(NamedTuple):
    """On a device, labels are (passes, groups, group size), and uint8 images add (H, W, 3)."""

    images: jax.Array
    labels: jax.Array

    @property
    def weights(self) -> jax.Array:
        """1 for an image and 0 for padding, whose label is negative."""
        return (self.labels >= 0).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Recipe:
    config: Config
    model: nn.Module
    optimizer: Callable[[jax.Array | float], optax.GradientTransformation]  # From a rate.
    schedule: Schedule
    dtype: np.dtype[Any]

    @classmethod
    def from_config(
        cls, config: Config, classes: int, train_count: int, precision: str, tuning: Tuning = PLAIN
    ) -> Self:
        model = ResNet(
            ARCHITECTURES[config.model.name],
            classes,
            norm_momentum=config.model.norm_momentum,
            zero_init_residual=config.model.zero_init_residual,
            tuning=tuning,
        )
        schedule = Schedule.from_config(config, train_count)
        optimizer = functools.partial(optimizers.build, config.optimizer)
        return cls(config, model, optimizer, schedule, jnp.dtype(precision))

    def normalize(self, images: jax.Array) -> jax.Array:
        """uint8 pixels to the network's input."""
        mean, std = 255 * jnp.array([self.config.data.mean, self.config.data.std])
        return ((images - mean) / std).astype(self.dtype)

    def initial_state(self) -> TrainState:
        return jax.jit(self._initialize)(np.uint32(self.config.seed))

    @property
    def state_shapes(self) -> TrainState:
        """The state's shapes and types, with nothing computed."""
        return self._traced[0]

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.state_shapes.params))

    @property
    def forward_order(self) -> list[tuple[str, ...]]:
        """The path of each parameter, in the order in which the network first uses them."""
        return self._traced[1]

    @functools.cached_property
    def _traced(self) -> tuple[TrainState, list[tuple[str, ...]]]:
        """It makes no array, so it does not start JAX's backend."""
        paths: list[tuple[str, ...]] = []

        def initialize(seed: jax.Array) -> TrainState:
            state = self._initialize(seed)
            paths.extend(traverse_util.flatten_dict(state.params))  # JAX sorts what is returned.
            return state

        return jax.eval_shape(initialize, jax.ShapeDtypeStruct((), np.uint32)), paths

    def _initialize(self, seed: jax.Array) -> TrainState:
        key = jax.random.key(seed)
        size = self.config.data.train_size
        variables = self.model.init(key, jnp.zeros((1, size, size, 3), self.dtype), train=False)
        params = variables["params"]
        step = jnp.zeros((), jnp.int32)
        opt_state = self.optimizer(0.0).init(params)
        return TrainState(step, params, variables["batch_stats"], opt_state, LossScale.initial())
