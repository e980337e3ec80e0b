"""Training images that stay in device memory, and the program that cuts batches from them.

The host sends only which examples to take, and their boxes. Where the images are sharded, example
`e` is row `e // devices` of device `e % devices`, which crops it and sends the crop.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rn50.models.spec import Tree
from rn50.parallel.cropping import Resize
from rn50.parallel.reduction import AXIS
from rn50.parallel.state import DeviceBatch

_BLOCK_BYTES = 2**25  # What loading sends to a device at a time.
_SPARE_DEVIATIONS = 4  # Room in an exchange, beyond an even share. More takes a second round.


@dataclasses.dataclass(frozen=True)
class ResidentImages:
    """How `count` images of one shape lie on the devices: whole on each, or in `shards` parts."""

    count: int
    shape: tuple[int, int]
    shards: int = 1

    @property
    def rows(self) -> tuple[int, int]:
        """The shape of a device's array. Flat rows give XLA no layout to copy them into."""
        return math.ceil(self.count / self.shards), 3 * math.prod(self.shape)

    @property
    def device_bytes(self) -> int:
        """The memory that it takes on each device."""
        return math.prod(self.rows)

    def load(
        self,
        devices: Sequence[jax.Device],
        read: Callable[[np.ndarray], np.ndarray],
        progress: Callable[[int, int], None],
    ) -> Array:
        """This process's arrays, filled from `read`. The host holds only a block at a time."""
        split, (rows, length) = split_over(devices), self.rows
        images = jnp.zeros((len(devices), rows, length), jnp.uint8, device=split)
        numbers = jax.process_index() * len(devices) + np.arange(len(devices))
        shards = numbers[:, None] if self.shards > 1 else np.zeros((1, 1), int)
        block = min(rows, max(1, _BLOCK_BYTES // length))
        for start in [*range(0, rows - block, block), rows - block]:
            examples = np.minimum((start + np.arange(block)) * self.shards + shards, self.count - 1)
            pixels = read(examples.ravel()).reshape(len(shards), block, length)
            placed = jax.device_put(np.broadcast_to(pixels, (len(devices), block, length)), split)
            images = _written(images.block_until_ready(), placed, start)
            progress(start + block, rows)
        return images

    def batches(
        self, resize: Resize | None, with_ids: bool, images: Array, crops: Tree
    ) -> list[DeviceBatch]:
        """One device's part of several batches. It is mapped over the devices, as a step is.

        `crops` has `examples`, `boxes`, `flips` and `labels`, each with the steps as its first
        axis. Without `resize`, a crop is the whole image.
        """
        shape = crops.labels.shape
        wanted = [a.reshape(-1, *a.shape[len(shape) :]) for a in crops[:3]]
        cut = functools.partial(self._cut, resize, math.prod(shape[2:]), images)
        pixels = _exchanged(cut, *wanted) if self.shards > 1 else cut(*wanted)
        pixels = jnp.where(wanted[0][:, None] < 0, 0, pixels).reshape(shape[0], -1)
        size = resize.size if resize else self.shape[0]
        return [
            DeviceBatch(own.reshape(*shape[1:], size, size, 3), labels, ids if with_ids else None)
            for own, labels, ids in zip(pixels, crops.labels, crops.examples, strict=True)
        ]

    def _cut(self, resize: Resize | None, at_once: int, images: Array, *wanted: Array) -> Array:
        """The flat crops of examples that this device holds. Going in turns saves memory."""

        def one(example_box_and_flip: tuple[Array, ...]) -> Array:
            example, box, flip = example_box_and_flip
            image = images[jnp.maximum(example, 0) // self.shards].reshape(*self.shape, 3)
            crop = resize(image, box, flip) if resize else jnp.where(flip, image[:, ::-1], image)
            return crop.ravel()

        return lax.map(one, wanted, batch_size=at_once)


def split_over(devices: Sequence[jax.Device]) -> NamedSharding:
    """The sharding that gives each of those devices one row of an array."""
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))


@functools.partial(jax.jit, donate_argnums=0)
def _written(images: Array, block: Array, start: int) -> Array:
    return lax.dynamic_update_slice_in_dim(images, block, start, axis=1)


def _exchanged(cut: Callable[..., Array], examples: Array, *details: Array) -> Array:
    """`cut(examples, *details)`, each row done by the device that holds its example.

    Requests go out in one all-to-all, and crops come back in another. Those have a fixed number of
    places for each pair of devices, so rounds repeat until every request has had one.
    """
    devices, share = lax.axis_size(AXIS), len(examples) / lax.axis_size(AXIS)
    places = min(len(examples), math.ceil(share + _SPARE_DEVIATIONS * math.sqrt(share)))
    holders = jnp.where(examples < 0, devices, examples % devices)  # Nobody is asked for padding.
    asked = jax.nn.one_hot(holders, devices, dtype=jnp.int32)
    turns, place = jnp.divmod((asked * asked.cumsum(0)).sum(1) - 1, places)

    def swapped(for_each: Array) -> Array:
        return lax.all_to_all(for_each, AXIS, 0, 0)

    def one_round(turn: Array, crops: Array) -> Array:
        def sent(column: Array) -> Array:
            outbox = jnp.zeros((devices, places, *column.shape[1:]), column.dtype)
            to = jnp.where(turns == turn, holders, devices)
            return lax.collapse(swapped(outbox.at[to, place].set(column, mode="drop")), 0, 2)

        answers = swapped(cut(*map(sent, (examples, *details))).reshape(devices, places, -1))
        return jnp.where((turns == turn)[:, None], answers[holders, place], crops)

    empty = jnp.zeros_like(jax.eval_shape(cut, examples, *details))
    return lax.fori_loop(0, lax.pmax(turns.max(), AXIS) + 1, one_round, empty)
