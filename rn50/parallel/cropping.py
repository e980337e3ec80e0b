"""Cuts training crops from whole images, on the devices.

It is never part of the step's program, so the step is the same whichever source its images have.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from rn50.models.spec import Tree
from rn50.parallel.state import DeviceBatch

_AXES_FROM_THE_MICROBATCHES = 3  # Microbatches, groups and images.

# For each pixel of a whole image, as compiled for an H100 at 168 px. Smaller crops take less.
CROP_BYTES_PER_PIXEL, CROP_MEMORY_PER_PIXEL = 85, 25


@dataclasses.dataclass(frozen=True)
class Resize:
    """How a box of an image becomes a crop: bilinearly, and rounded to uint8 as the host would."""

    size: int
    antialias: bool
    keeps_to_box: bool = False  # As for an original, of which the host decodes only the box.

    def __call__(self, image: Array, box: Array, flip: Array) -> Array:
        """The crop at that (top, left, height, width), mirrored if `flip`."""
        down = self._weights(box[0], box[2], image.shape[0])
        across = self._weights(box[1], box[3], image.shape[1])
        across = jnp.where(flip, across[::-1], across)
        rows = jnp.einsum("yh,hwc->ywc", down, image.astype(jnp.float32), precision="highest")
        crop = jnp.einsum("xw,ywc->yxc", across, rows, precision="highest")
        return (crop + 0.5).astype(jnp.uint8)  # Bilinear weights cannot leave 0..255.

    def _weights(self, start: Array, extent: Array, length: int) -> Array:
        """Along one axis, how much each pixel of the crop takes from each of the image."""
        step, pixels = extent / self.size, jnp.arange(length) + 0.5
        centres = start + (jnp.arange(self.size) + 0.5) * step
        reach = jnp.maximum(step, 1) if self.antialias else 1
        weights = jnp.maximum(1 - jnp.abs(pixels - centres[:, None]) / reach, 0)
        if self.keeps_to_box:
            weights = jnp.where((start < pixels) & (pixels < start + extent), weights, 0)
        return weights / jnp.maximum(weights.sum(1, keepdims=True), 1e-6)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Uncropped:
    """A batch of whole squares. Each array starts with the axes of `labels`."""

    squares: Tree
    boxes: Tree  # Top, left, height and width, in the square's pixels.
    flips: Tree
    labels: Tree
    size: int = dataclasses.field(metadata={"static": True})
    antialias: bool = dataclasses.field(metadata={"static": True})
    ids: Tree = None


@jax.jit
def cropped(batch: Uncropped) -> DeviceBatch:
    """The batch, with each box resized to `size`."""

    def over(axes: int, *arrays: Array) -> Array:
        """Maps the resize over that many leading axes. Reshaping would mix the devices' parts.

        A device's microbatches go in turn, to save memory.
        """
        if not axes:
            return Resize(batch.size, batch.antialias)(*arrays)
        inner = functools.partial(over, axes - 1)
        if axes == _AXES_FROM_THE_MICROBATCHES and len(arrays[0]) > 1:
            return jax.lax.map(lambda own: inner(*own), arrays)
        return jax.vmap(inner)(*arrays)

    images = over(batch.labels.ndim, batch.squares, batch.boxes, batch.flips)
    return DeviceBatch(images, batch.labels, batch.ids)


def as_batch(placed: Uncropped | tuple[Array, ...]) -> DeviceBatch:
    """What the step takes, from a host's batch of either kind that is already on the devices."""
    return cropped(placed) if isinstance(placed, Uncropped) else DeviceBatch(*placed)
