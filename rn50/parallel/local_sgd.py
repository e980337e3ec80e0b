"""EASGD and GoSGD: sync rules under which every device trains weights of its own."""

import abc
import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.flatten_util import ravel_pytree

from rn50.config import Config
from rn50.models.spec import Tree
from rn50.parallel.reduction import AXIS, psum_flat
from rn50.parallel.replicas import Packed, Packing, Replicas, Update, broadcast
from rn50.parallel.state import DeviceBatch, Order, Sums, TrainState

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Independent(abc.ABC):
    """The base of rules under which each device trains its own copy, on its part of the batch."""

    config: Config
    logs_at: Callable[[Array], Array]  # Whether the loss of a step is logged.

    @abc.abstractmethod
    def start(self, state: TrainState, devices: int) -> TrainState: ...

    @abc.abstractmethod
    def consensus(self, state: TrainState) -> TrainState:
        """The state that is evaluated and exported. It is the same on every device."""

    def replicas(self, shapes: TrainState, devices: Sequence[jax.Device]) -> Replicas:
        return _IndependentReplicas(self, shapes, devices)

    def stored_shapes(self, shapes: TrainState, devices: int) -> TrainState:
        def stacked(state: TrainState) -> TrainState:
            return jax.vmap(lambda _: self.start(state, devices))(jnp.arange(devices))

        return shapes._replace(workers=jax.eval_shape(stacked, shapes))

    def combine(self, sums: Sums, batch: DeviceBatch, order: Order) -> Sums:
        return jax.tree.map(lambda part: part / self._fraction(batch), sums)

    def agree(self, value: Array) -> Array:
        return value

    def report(
        self, values: Tree, diverged: Array, step: Array, batch: DeviceBatch
    ) -> tuple[Tree, Array]:
        """Not even the loss travels, unless it is to be logged."""

        def everyones() -> tuple[Tree, Array]:
            parts = jax.tree.map(lambda value: self._fraction(batch) * value, values)
            means, count = psum_flat((parts, diverged.astype(jnp.float32)))
            return means, count > 0

        return lax.cond(self.logs_at(step), everyones, lambda: (values, diverged))

    def _fraction(self, batch: DeviceBatch) -> Array:
        return batch.weights.sum() / self.config.batch_size

    def _mean(self, state: TrainState, weight: Array | float) -> TrainState:
        """Counts are equal on all devices, and the least loss scale is safe for all."""
        parts, structure = jax.tree.flatten((state.params, state.batch_stats, state.opt_state))
        real = {n: part for n, part in enumerate(parts) if jnp.issubdtype(part.dtype, jnp.floating)}
        means = psum_flat(jax.tree.map(lambda part: weight * part, real))
        agreed = [means[n] if n in means else lax.pmin(part, AXIS) for n, part in enumerate(parts)]
        params, batch_stats, opt_state = jax.tree.unflatten(structure, agreed)
        return TrainState(
            state.step, params, batch_stats, opt_state, lax.pmin(state.loss_scale, AXIS)
        )


class Easgd(_Independent):
    """Elastic averaging (Zhang et al., 2015). Now and then, replicas and a centre pull together."""

    def start(self, state: TrainState, devices: int) -> TrainState:
        """Gives the device its copy of the centre, which starts at the weights."""
        return state._replace(sync={"centre": state.params})

    def exchange(self, state: TrainState) -> TrainState:
        """Every `sync.every_steps`, pulls the replicas and the centre towards each other."""
        strength = self.config.sync.elasticity / lax.axis_size(AXIS)

        def pull(own: Tree, centre: Tree) -> tuple[Tree, Tree]:
            moves = jax.tree.map(lambda x, c: strength * (x - c), own, centre)
            summed = psum_flat(moves)
            return jax.tree.map(jnp.subtract, own, moves), jax.tree.map(jnp.add, centre, summed)

        due = state.step % self.config.sync.every_steps == 0
        params, centre = lax.cond(due, pull, lambda *same: same, state.params, state.sync["centre"])
        return state._replace(params=params, sync={"centre": centre})

    def consensus(self, state: TrainState) -> TrainState:
        """The centre's weights, with the replicas' mean statistics and optimizer state."""
        return self._mean(state, 1 / lax.axis_size(AXIS))._replace(params=state.sync["centre"])

    def traffic(self, devices: int) -> float:
        """One all-reduce in every `sync.every_steps`."""
        return 1 / self.config.sync.every_steps


class Gosgd(_Independent):
    """Gossip (Blot et al., 2016). Now and then a replica sends half its weight to a random peer."""

    def start(self, state: TrainState, devices: int) -> TrainState:
        """Gives the replica an equal part of the mixing weight."""
        return state._replace(sync={"weight": jnp.float32(1 / devices)})

    def draw(self, step: Array | int, devices: int) -> tuple[Array, Array]:
        """Who sends after this step, and how many places on. Every device draws the same."""
        key = random.fold_in(random.key(jnp.uint32(self.config.seed)), step)
        who, where = random.split(random.fold_in(key, 2**31))  # Past any group's own key.
        senders = random.bernoulli(who, self.config.sync.probability, (devices,))
        return senders, random.randint(where, (), 1, devices)

    def exchange(self, state: TrainState) -> TrainState:
        """Mixes each sender's weights into its peer's, by the mixing weight that it sends."""
        devices = lax.axis_size(AXIS)
        senders, distance = self.draw(state.step, devices)

        def gossip(places: int, params: Tree, weight: Array) -> tuple[Tree, Array]:
            if not places:
                return params, weight
            sent = jnp.where(senders[lax.axis_index(AXIS)], weight / 2, 0)
            own, unravel = ravel_pytree(params)
            pairs = [(device, (device + places) % devices) for device in range(devices)]
            theirs, received = lax.ppermute((own, sent), AXIS, pairs)
            weight += received - sent
            return unravel(own + received / weight * (theirs - own)), weight

        # XLA must know a transfer's pairs, so a step has one distance, and a branch for each.
        branches = [functools.partial(gossip, places) for places in range(devices)]
        chosen = jnp.where(senders.any(), distance, 0)
        params, weight = lax.switch(chosen, branches, state.params, state.sync["weight"])
        return state._replace(params=params, sync={"weight": weight})

    def traffic(self, devices: int) -> float:
        """All devices send if any has to, and a copy is half of what an all-reduce sends."""
        return (1 - (1 - self.config.sync.probability) ** devices) / 2

    def consensus(self, state: TrainState) -> TrainState:
        """The mean of the replicas, each counted by its mixing weight."""
        return self._mean(state, state.sync["weight"])


class _IndependentReplicas(Replicas):
    """`Replicas` whose devices each train their own weights, so buffers have a row for each."""

    def __init__(
        self, rule: _Independent, shapes: TrainState, devices: Sequence[jax.Device]
    ) -> None:
        super().__init__(shapes, devices)
        self._rule = rule
        self._local = len(devices)
        self._count = self._local * jax.process_count()
        self._own = Packing(jax.eval_shape(lambda state: rule.start(state, self._count), shapes))

        def consensus(packed: Packed) -> Packed:
            return self._packing.pack(rule.consensus(self._own.unpack(packed)), jnp)

        self._consensus = jax.pmap(consensus, AXIS, out_axes=None)

    def updating(self, step: Update[TrainState]) -> Update[Packed]:
        """Maps a step that returns each device's new state. The old one is donated."""
        return jax.pmap(self._own.around(step), AXIS, out_axes=(0, None), donate_argnums=0)

    def put(self, state: TrainState | None) -> Packed:
        """Gives each device its state from `state.workers`, or else all the same weights."""
        if state and state.step and state.workers is None:
            _log.warning(
                f"The checkpoint was not made by {self._count} replicas, so they all start from "
                "its consensus weights."
            )
        rows = []
        for device in range(self._count):  # One at a time, or every host would hold them all.
            if state is None:
                own = self._own.zeros()
            elif state.workers is None:
                own = self._own.pack(self._rule.start(state, self._count), np)
            else:
                own = self._own.pack(jax.tree.map(operator.itemgetter(device), state.workers), np)
            own = broadcast(own)
            if device // self._local == jax.process_index():
                rows.append(own)
        return jax.device_put(_stacked(rows), self._split)

    def agreed(self, packed: Packed) -> Packed:
        """The sync rule's consensus of the devices' states. Every process must call it."""
        return self._consensus(packed)

    def evened_out(self, packed: Packed, state: TrainState | None) -> Packed:
        """The states as they are, since only their consensus was compared."""
        return packed

    def each_state(self, packed: Packed) -> TrainState | None:
        """Every device's own state, stacked. All must call it, and only process 0 gets it."""
        local, each = jax.tree.map(np.array, packed), []
        for process, row in np.ndindex(jax.process_count(), self._local):
            own = broadcast(jax.tree.map(operator.itemgetter(row), local), process)
            if jax.process_index() == 0:
                each.append(self._own.unpack(own))
        return _stacked(each) if each else None

    def zeros(self, to_update: bool) -> Packed:
        """A state of zeros on the devices, for a step that updates it or for one that reads it."""
        if not to_update:
            return super().zeros(to_update)
        return jax.device_put(_stacked([self._own.zeros()] * self._local), self._split)


def _stacked(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
