"""How devices keep in step. A rule's methods from `combine` to `exchange` run inside the step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from rn50.config import Config
from rn50.models.spec import Tree
from rn50.parallel.local_sgd import Easgd, Gosgd
from rn50.parallel.reduction import AXIS, psum_in_buckets
from rn50.parallel.replicas import Replicas
from rn50.parallel.state import DeviceBatch, Order, Sums, TrainState


class SyncRule(Protocol):
    """How devices share what they learn. To add one, write its class and list it in `build`."""

    def replicas(self, shapes: TrainState, devices: Sequence[jax.Device]) -> Replicas:
        """What holds a state of those shapes on this process's devices."""

    def start(self, state: TrainState, devices: int) -> TrainState:
        """One device's first state, from the state that all agree on."""

    def stored_shapes(self, shapes: TrainState, devices: int) -> TrainState:
        """The shapes of what a checkpoint of that many devices holds."""

    def combine(self, sums: Sums, batch: DeviceBatch, order: Order) -> Sums:
        """Turns this device's part of the batch's means into the means that it updates with."""

    def agree(self, value: Array) -> Array:
        """Makes a value that each device has worked out for itself equal to the last bit."""

    def report(
        self, values: Tree, diverged: Array, step: Array, batch: DeviceBatch
    ) -> tuple[Tree, Array]:
        """Turns this device's logged values, and whether it diverged, into what the host sees."""

    def exchange(self, state: TrainState) -> TrainState:
        """The state after any exchange of weights that follows the update."""

    def traffic(self, devices: int) -> float:
        """What an average step sends, against one all-reduce of the weights in float32."""


def build(config: Config, logs_at: Callable[[Array], Array]) -> SyncRule:
    """The sync rule that `config.sync` names. `logs_at` says which steps' losses are needed."""
    rules: dict[str, SyncRule] = {
        "bsp": Bsp(config.sync.precision),
        "easgd": Easgd(config, logs_at),
        "gosgd": Gosgd(config, logs_at),
    }
    return rules[config.sync.rule]


@dataclasses.dataclass(frozen=True)
class Bsp:
    """Bulk synchronous parallel: every device makes the same update, from the mean gradient."""

    precision: str

    def replicas(self, shapes: TrainState, devices: Sequence[jax.Device]) -> Replicas:
        """Devices that all hold the same state."""
        return Replicas(shapes, devices)

    def start(self, state: TrainState, devices: int) -> TrainState:
        """The state as it is: this rule keeps nothing of its own."""
        return state

    def stored_shapes(self, shapes: TrainState, devices: int) -> TrainState:
        """One state, for any number of devices."""
        return shapes._replace(teacher=None)

    def combine(self, sums: Sums, batch: DeviceBatch, order: Order) -> Sums:
        """Sums the gradients, the logged values and the running statistics over all devices."""
        return psum_in_buckets(sums[0], order, sums[1], self.precision)

    def agree(self, value: Array) -> Array:
        """The largest of the devices' values, which differ at most in their last bits."""
        return lax.pmax(value, AXIS)

    def report(
        self, values: Tree, diverged: Array, step: Array, batch: DeviceBatch
    ) -> tuple[Tree, Array]:
        """The values and the verdict as they are, since all devices have the same."""
        return values, diverged

    def exchange(self, state: TrainState) -> TrainState:
        """The state as it is, since the gradients were already shared."""
        return state

    def traffic(self, devices: int) -> float:
        """One all-reduce a step, which 16 bits halve."""
        return jnp.dtype(self.precision).itemsize / 4


def device_shapes(rule: SyncRule, shapes: TrainState, devices: int) -> TrainState:
    """The shapes of what one of that many devices holds."""
    return jax.eval_shape(lambda state: rule.start(state, devices), shapes)
