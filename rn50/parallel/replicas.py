"""The `jax.pmap` boundary: how the state and batches get onto the devices, and back.

With several processes, pmap spends Python time on every leaf of every call. So the state crosses
the boundary as one flat buffer for each type, and is a named tree again on the other side.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rn50.models.spec import Tree
from rn50.parallel.cropping import Uncropped, as_batch, cropped
from rn50.parallel.reduction import AXIS
from rn50.parallel.state import DeviceBatch, TrainState

Packed = dict[str, Any]  # A flat buffer for each type.
_State = TypeVar("_State")
Update = Callable[[_State, DeviceBatch], tuple[_State, Tree]]
HostBatch = (
    tuple[np.ndarray, ...] | Uncropped | DeviceBatch
)  # The tuple has the fields of a `DeviceBatch`.


class Packing:
    """Converts between a state's named tree and its flat buffers, one for each type."""

    def __init__(self, state_shapes: TrainState) -> None:
        self._shapes, self._structure = jax.tree.flatten(state_shapes)
        self.shapes: Packed = jax.eval_shape(lambda state: self.pack(state, jnp), state_shapes)

    def pack(self, state: TrainState, xp: Any) -> Packed:
        """The state's buffers. `xp` is `numpy` on the host, and `jax.numpy` inside a step."""
        pieces = collections.defaultdict(list)
        for leaf in jax.tree.leaves(state):
            pieces[leaf.dtype.name].append(xp.ravel(xp.asarray(leaf)))
        return {dtype: xp.concatenate(leaves) for dtype, leaves in pieces.items()}

    def zeros(self) -> Packed:
        """Buffers of the right sizes, filled with zeros."""
        return {dtype: np.zeros(flat.shape, dtype) for dtype, flat in self.shapes.items()}

    def unpack(self, packed: Packed) -> TrainState:
        """The named state that those buffers hold."""
        ends = dict.fromkeys(packed, 0)
        leaves = []
        for leaf in self._shapes:
            dtype = leaf.dtype.name
            start, ends[dtype] = ends[dtype], ends[dtype] + math.prod(leaf.shape)
            leaves.append(packed[dtype][start : ends[dtype]].reshape(leaf.shape))
        return jax.tree.unflatten(self._structure, leaves)

    def around(self, step: Update[TrainState]) -> Update[Packed]:
        """The same step, taking and returning buffers."""

        def train_step(packed: Packed, batch: DeviceBatch) -> tuple[Packed, Tree]:
            state, outputs = step(self.unpack(packed), batch)
            return self.pack(state, jnp), outputs

        return train_step


class Replicas:
    """This process's devices, each of which holds the whole state."""

    def __init__(self, state_shapes: TrainState, devices: Sequence[jax.Device]) -> None:
        self._packing = Packing(state_shapes)
        # With any axis name but pmap's own, the second step would compile again.
        mesh = Mesh(np.array(devices), (AXIS,))
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._split = NamedSharding(mesh, PartitionSpec(AXIS))

    def updating(self, step: Update[TrainState]) -> Update[Packed]:
        """Maps a step that returns a new state. The old one is donated, and must not be used."""
        packed_step = self._packing.around(step)
        return jax.pmap(packed_step, AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=0)

    def reading(
        self, step: Callable[[TrainState, DeviceBatch], Tree]
    ) -> Callable[[Packed, DeviceBatch], Tree]:
        """Maps a step that leaves the state alone, and gives the same result on every device."""

        def eval_step(packed: Packed, batch: DeviceBatch) -> Tree:
            return step(self._packing.unpack(packed), batch)

        return jax.pmap(eval_step, AXIS, in_axes=(None, 0), out_axes=None)

    def put(self, state: TrainState | None) -> Packed:
        """Copies process 0's state to every device. The other processes pass None."""
        packed = self._packing.zeros() if state is None else self._packing.pack(state, np)
        return jax.device_put(broadcast(packed), self._replicated)

    def agreed(self, packed: Packed) -> Packed:
        """The state to evaluate and to save. Every process must call it."""
        return packed

    def evened_out(self, packed: Packed, state: TrainState | None) -> Packed:
        """What to go on from, once rounding has parted the devices and `state` has been chosen."""
        return self.put(state)

    def each_state(self, packed: Packed) -> TrainState | None:
        """Every device's own state, stacked, where these differ. Only process 0 gets it."""
        return None

    def checksums(self, packed: Packed) -> list[int]:
        """A checksum of each local device's own copy of the state."""
        copies = zip(*(flat.addressable_shards for flat in packed.values()), strict=True)
        return [int(x) for x in [_checksum([shard.data for shard in copy]) for copy in copies]]

    def get(self, packed: Packed, device: int = 0) -> TrainState:
        """A NumPy copy of the state on a local device, which later steps do not disturb."""
        return self._packing.unpack(_copied(packed, device))

    def shared(self, packed: Packed, process: int, device: int) -> TrainState:
        """What `get` gives for one device of one process, in every process. All must call it."""
        return self._packing.unpack(broadcast(_copied(packed, device), process))

    def place(self, batch: HostBatch) -> DeviceBatch:
        """Starts a batch's transfer and any cropping, unless it is on the devices already."""
        if isinstance(batch, DeviceBatch):
            return batch
        return as_batch(jax.device_put(batch, self._split))

    def lowered(self, program: Any, blank: HostBatch, updates: bool) -> list[Any]:
        """Traces what a batch like `blank` will run: `program`, and any cropping before it.

        `program` is from `updating` or from `reading`. Nothing is run on the devices. With several
        processes pmap takes only real arrays, so it is given zeros.
        """
        placed, before = jax.device_put(blank, self._split), []
        if isinstance(placed, Uncropped):
            before = [cropped.lower(placed)]
            images = np.zeros((*placed.labels.shape, placed.size, placed.size, 3), np.uint8)
            placed = jax.device_put(images, self._split), placed.labels, placed.ids
        return [*before, program.lower(self.zeros(updates), DeviceBatch(*placed))]

    def zeros(self, to_update: bool) -> Packed:
        """A state of zeros on the devices, for a step that updates it or for one that reads it."""
        return jax.device_put(self._packing.zeros(), self._replicated)


def broadcast(packed: Packed, source: int = 0) -> Packed:
    """One process's NumPy buffers. They travel as a sum, which only integers survive exactly."""
    if jax.process_count() == 1:
        return packed
    bits = {dtype: flat.view(f"u{flat.itemsize}") for dtype, flat in packed.items()}
    bits = multihost_utils.broadcast_one_to_all(bits, jax.process_index() == source)
    return {dtype: np.asarray(flat).view(dtype) for dtype, flat in bits.items()}


def mapped_over(mesh: Mesh, step: Callable[[Tree, Tree], Tree], donate: bool = True) -> Any:
    """What pmap makes of a step, for devices that pmap cannot take: a few, or absent ones."""
    mapped = jax.shard_map(
        lambda state, batch: step(state, jax.tree.map(lambda leaf: leaf[0], batch)),
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec(AXIS)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return jax.jit(mapped, donate_argnums=(0,) if donate else ())


def _copied(packed: Packed, device: int) -> Packed:
    """`addressable_data` would give the first device's copy for any, since all should be equal."""
    return {dtype: np.array(flat.addressable_shards[device].data) for dtype, flat in packed.items()}


@jax.jit
def _checksum(buffers: list[jax.Array]) -> jax.Array:
    """Odd weights, so that any one changed word changes the sum."""
    words = [lax.bitcast_convert_type(flat, f"uint{8 * flat.dtype.itemsize}") for flat in buffers]
    sums = [jnp.sum(w * (2 * jnp.arange(w.size, dtype=jnp.uint32) + 1)) for w in words]
    return jnp.stack(sums).sum()
