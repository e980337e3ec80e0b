"""What a step is given: the state that it updates, and a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rn50.models.spec import Tree

Sums = tuple[Tree, tuple[Tree, Tree]]  # Gradients; the logged values and the running statistics.
Order = Sequence[tuple[str, ...]]


class LossScale(NamedTuple):
    """The state of dynamic loss scaling. Only float16 uses it.

    Every `TrainState` has one, so that a run may change its precision when it resumes.
    """

    factor: jax.Array
    steady_steps: jax.Array  # Since the factor last changed.


class TrainState(NamedTuple):
    """All that a step updates and a checkpoint holds. A part that a run does not use is None."""

    step: jax.Array  # Finished updates.
    params: Tree
    batch_stats: Tree
    opt_state: optax.OptState
    loss_scale: LossScale
    ema: Tree = None  # The moving average of `variables`.
    sync: Tree = None  # What a sync rule keeps on each device.
    workers: Tree = None  # Only in a checkpoint of independent replicas: their states, stacked.
    teacher: Tree = None  # Its variables, which never change and which no checkpoint holds.

    @property
    def variables(self) -> Tree:
        """The weights and the running statistics, as Flax's `apply` takes them."""
        return {"params": self.params, "batch_stats": self.batch_stats}


class DeviceBatch(NamedTuple):
    """Images and their labels.

    On a device, the labels have the shape (microbatches, groups, group size), and the uint8 images
    add (height, width, 3).
    """

    images: jax.Array
    labels: jax.Array
    ids: jax.Array | None = None  # Numbers in the training split, if an augmentation needs them.

    @property
    def weights(self) -> jax.Array:
        """Each image's weight in the loss: 1, or 0 for padding, whose label is negative."""
        return (self.labels >= 0).astype(jnp.float32)
