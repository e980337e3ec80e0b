"""The `jax.pmap` boundary for sync rules under which every device holds a state of its own."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from rn50.training.recipe import Recipe
from rn50.training.reduction import AXIS
from rn50.training.replicas import Packed, Packing, Replicas, Update, from_leader
from rn50.training.state import TrainState


def replicas_for(recipe: Recipe, devices: Sequence[jax.Device]) -> Replicas:
    if recipe.rule.devices_differ:
        return Workers(recipe, devices)
    return Replicas(recipe.state_shapes, devices)


def device_shapes(recipe: Recipe, devices: int) -> TrainState:
    """The shapes of what one of that many devices holds."""
    return jax.eval_shape(lambda state: recipe.rule.start(state, devices), recipe.state_shapes)


def stored_shapes(recipe: Recipe, devices: int) -> TrainState:
    """The shapes of what a checkpoint holds."""
    if not recipe.rule.devices_differ:
        return recipe.state_shapes
    stacked = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((devices, *leaf.shape), leaf.dtype),
        device_shapes(recipe, devices),
    )
    return recipe.state_shapes._replace(workers=stacked)


class Workers(Replicas):
    """Its buffers have a row for each device. `agreed` gives those that `Replicas` would hold."""

    def __init__(self, recipe: Recipe, devices: Sequence[jax.Device]) -> None:
        super().__init__(recipe.state_shapes, devices)
        self._rule = recipe.rule
        self._local = len(devices)
        self._count = self._local * jax.process_count()
        self._own = Packing(device_shapes(recipe, self._count))

        def consensus(packed: Packed) -> Packed:
            return self._packing.pack(recipe.rule.consensus(self._own.unpack(packed)), jnp)

        self._consensus = jax.pmap(consensus, AXIS, out_axes=None)

    def updating(self, step: Update[TrainState]) -> Update[Packed]:
        return jax.pmap(self._own.around(step), AXIS, out_axes=(0, None), donate_argnums=0)

    def put(self, state: TrainState | None) -> Packed:
        """A state without `workers` starts every device from the same weights."""
        count, local = self._count, self._local
        if state is None:
            rows = {k: np.zeros((count, *s.shape), s.dtype) for k, s in self._own.shapes.items()}
        else:
            each = (
                [self._rule.start(state, count)] * count
                if state.workers is None
                else [jax.tree.map(lambda x, n=n: x[n], state.workers) for n in range(count)]
            )
            rows = jax.tree.map(
                lambda *flat: np.stack(flat), *(self._own.pack(s, np) for s in each)
            )
        first = jax.process_index() * local
        own = {dtype: flat[first : first + local] for dtype, flat in from_leader(rows).items()}
        return jax.device_put(own, self._split)

    def agreed(self, packed: Packed) -> Packed:
        return self._consensus(packed)

    def workers(self, packed: Packed) -> TrainState:
        rows = jax.tree.map(np.array, packed)
        if jax.process_count() > 1:
            rows = multihost_utils.process_allgather(rows, tiled=True)
        each = [
            self._own.unpack({k: flat[n] for k, flat in rows.items()}) for n in range(self._count)
        ]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *each)
