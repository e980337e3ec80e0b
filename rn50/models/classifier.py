"""A spec's model in JAX: from pixels to logits, and from labels to targets."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rn50.config.tuning import PLAIN, Tuning
from rn50.models.spec import ModelSpec, Tree
from rn50.user_code import error_context, require_shape


class Classifier:
    """A spec's Flax module with its preprocessing, in one precision and with those speed-ups.

    In multi-label data a label is a position in `label_sets`, which has each label's classes.
    """

    def __init__(
        self,
        spec: ModelSpec,
        precision: str = "float32",
        tuning: Tuning = PLAIN,
        label_sets: Sequence[Sequence[int]] = (),
    ) -> None:
        self.spec = spec
        self.module = spec.family.build(spec, tuning)
        self.classes = len(spec.classes)
        self.dtype = jnp.dtype(precision)
        self._label_sets = label_sets

    def normalize(self, images: Array, dtype: np.dtype[Any] | None = None) -> Array:
        """The module's input, from pixels between 0 and 255."""
        mean, std = 255 * jnp.array([self.spec.preprocessing.mean, self.spec.preprocessing.std])
        return ((images - mean) / std).astype(self.dtype if dtype is None else dtype)

    def forward(self, variables: Tree, images: Array) -> Array:
        """The float32 logits of normalised images, as in evaluation."""
        return first_output(self.module.apply(variables, images, train=False)).astype(jnp.float32)

    def logits(self, variables: Tree, pixels: Array) -> Array:
        """The float32 logits of uint8 images, with any test-time augmentation."""
        forward, images = functools.partial(self.forward, variables), self.normalize(pixels)
        if own := self.spec.test_time:
            key, shape = "augment.test_time", (len(pixels), self.classes)
            with error_context(key, own):
                return require_shape(key, own, own(forward, images), shape, "logits")
        if self.spec.preprocessing.eval_flip:
            return (forward(images) + forward(images[:, :, ::-1])) / 2
        return forward(images)

    def variable_shapes(self) -> Tree:
        """The shapes of the variables that evaluation uses."""
        size = self.spec.preprocessing.train_size
        images = jax.ShapeDtypeStruct((1, size, size, 3), jnp.float32)
        return jax.eval_shape(functools.partial(initialized, self.module), images)[1]

    def one_hot(self, labels: Array) -> Array:
        """For each label, a 1 for each of its classes. Padding has none."""
        if not (sets := self._label_sets):
            return jax.nn.one_hot(labels, self.classes)
        members = np.full((len(sets) + 1, max(map(len, sets))), -1, np.int32)
        for row, classes in zip(members, sets, strict=False):  # The last row is padding's.
            row[: len(classes)] = classes
        return jax.nn.one_hot(jnp.asarray(members)[labels], self.classes).sum(-2)

    def users_labels(self, labels: Array) -> Array:
        """Labels for a user's code: class numbers, or in multi-label data, 0s and 1s."""
        return self.one_hot(labels) if self.spec.multi_label else labels


def initialized(module: nn.Module, images: Array) -> tuple[Any, Tree]:
    """A module's logits for those images as in evaluation, and the variables that it then makes."""
    output, variables = module.init_with_output(jax.random.key(0), images, train=False)
    return first_output(output), variables


def first_output(output: Any) -> Any:
    """The logits in what a module returns: all of it, its first item, or its `logits`."""
    if isinstance(output, Mapping):
        return output.get("logits", next(iter(output.values()), None))
    return output[0] if isinstance(output, tuple | list) and output else output
