"""What training minimises, for one group: from its pixels to each image's loss.

The bundled criteria, `loss` and `objective` all take one path.
"""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jax import Array

from rn50 import seams
from rn50.config import Config, row_keys, settings
from rn50.errors import InputError
from rn50.models.classifier import Classifier, first_output
from rn50.models.spec import ModelSpec, Preprocessing, Tree
from rn50.parallel.state import DeviceBatch, TrainState
from rn50.training import augmentation
from rn50.training.schedule import Schedule
from rn50.user_code import error_context, require_shape

_CRITERIA: dict[str, Any] = {
    "cross_entropy": optax.softmax_cross_entropy,
    "binary_cross_entropy": lambda *pair: optax.sigmoid_binary_cross_entropy(*pair).sum(-1),
    "mean_binary_cross_entropy": lambda *pair: optax.sigmoid_binary_cross_entropy(*pair).mean(-1),
}
_EACH = "one number for each image"


@dataclasses.dataclass(frozen=True)
class Teacher:
    """The model of `config.teacher`. A step finds its `variables` in the state, on the device."""

    classifier: Classifier
    variables: Tree
    places: Sequence[int]  # Of the data's classes, among its logits.

    def logits(self, student: Preprocessing, variables: Tree, images: Array) -> Array:
        """Its float32 logits, for images that were normalised for the student."""
        own = self.classifier.spec.preprocessing
        scale, shift = (
            np.divide(student.std, own.std),
            np.subtract(student.mean, own.mean) / own.std,
        )
        logits = self.classifier.forward(variables, (images * scale + shift).astype(images.dtype))
        return jax.lax.stop_gradient(logits[:, np.array(self.places)])


class Objective:
    """A config's loss, on data whose classes have `class_counts` training images."""

    def __init__(
        self,
        schedule: Schedule,
        classifier: Classifier,
        class_counts: Sequence[int],
        teacher: Teacher | None,
    ) -> None:
        self.config, self.schedule = schedule.config, schedule
        self.classifier = classifier
        self.class_counts = class_counts
        self.class_weights = class_weights(self.config, class_counts)
        self.teacher = teacher

    def __call__(
        self, module: nn.Module, state: TrainState, group: DeviceBatch, key: Array
    ) -> tuple[dict[str, Array], Tree]:
        """Each image's `loss` and other logged values, and the running statistics afterwards."""
        config, classifier = self.config, self.classifier
        if settings.runs_own_code(config):
            group = _without_blanks(group)
        augment_key, dropout_key = jax.random.split(key)
        epoch = state.step // self.schedule.steps_per_pass
        images, mixed = augmentation.inputs(config, classifier, group, augment_key, epoch)
        batch = seams.Batch(images, targets(config, mixed), classifier.users_labels(group.labels))
        forward = _Forward(classifier.spec, module, state.variables, dropout_key)
        context = self._context(state.step, state.teacher, jax.random.fold_in(key, 2))
        values = self._values(forward, batch, context)
        if self.class_weights is not None:
            values["loss"] *= (mixed * self.class_weights).sum(-1)

        outputs = map(first_output, forward.outputs)
        logits = next((o for o in outputs if getattr(o, "shape", None) == mixed.shape), None)
        if logits is not None:
            values["top1"] = _top1(logits, batch.labels).astype(jnp.float32)
            values |= own_metrics(config.metrics, logits.astype(jnp.float32), batch.labels)
        return values, forward.variables["batch_stats"]

    def with_training_variables(self, variables: Tree, key: Array) -> Tree:
        """Adds those that a user's module makes only in training, such as an auxiliary head's."""
        classifier, count, size = (
            self.classifier,
            self.config.group_size,
            self.config.data.train_size,
        )
        images, labels = jnp.zeros((count, size, size, 3), classifier.dtype), jnp.zeros(count, int)
        batch = seams.Batch(images, classifier.one_hot(labels), classifier.users_labels(labels))
        forward = _Forward(classifier.spec, classifier.module, variables, key, first_key=key)
        teacher = self.teacher and jax.tree.map(jnp.zeros_like, self.teacher.variables)
        self._values(forward, batch, self._context(jnp.int32(0), teacher, key))
        known, made = map(traverse_util.flatten_dict, (variables, forward.variables))
        return traverse_util.unflatten_dict(made | known)

    def _values(
        self, forward: seams.Forward, batch: seams.Batch, context: seams.Context
    ) -> dict[str, Array]:
        config = self.config
        key, own = ("loss", config.loss) if config.loss else ("objective", config.objective)
        with error_context(key, own):
            if config.objective:
                result: Any = config.objective(forward, batch, context)
            else:
                logits = first_output(forward(batch.images)).astype(jnp.float32)
                result = losses(config, logits, batch.targets)
        has_others = (
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        )
        loss, others = result if has_others else (result, {})
        row_keys.require_unused(key, others, taken=config.metrics)
        return {
            name: require_shape(key, own, value, batch.labels.shape[:1], f"{_EACH} as its {name}")
            for name, value in {"loss": loss, **others}.items()
        }

    def _context(self, step: Array, teacher_variables: Tree, key: Array) -> seams.Context:
        def teacher(images: Array) -> Array:
            if not self.teacher:
                raise InputError("objective calls context.teacher. Set teacher to its weights.")
            return self.teacher.logits(
                self.classifier.spec.preprocessing, teacher_variables, images
            )

        progress, counts = step / self.schedule.total_steps, jnp.array(self.class_counts)
        classes, extra = self.classifier.classes, self.config.extra
        return seams.Context(key, progress, classes, counts, extra, teacher)


def losses(config: Config, logits: Array, targets: Array) -> Array:
    """Each image's `loss` or `criterion`. A target gives each class its fraction of the image."""
    return (config.loss or criterion(config.data.multi_label, config.criterion))(logits, targets)


def criterion(multi_label: bool, name: str = "cross_entropy") -> seams.Loss:
    """The bundled loss of that name. For multi-label data, cross-entropy is the binary one."""
    return _CRITERIA["binary_cross_entropy" if multi_label and name == "cross_entropy" else name]


def targets(config: Config, mixed: Array) -> Array:
    """What training aims at, from each class's fraction of each image."""
    smoothed = optax.smooth_labels(mixed, config.label_smoothing)
    threshold = config.target_threshold
    return smoothed if threshold is None else (smoothed > threshold).astype(smoothed.dtype)


def class_weights(config: Config, counts: Sequence[int]) -> np.ndarray | None:
    """Each class's weight in the loss, such that their mean over the training images is 1."""
    if not (given := config.class_weights):
        return None
    weights = 1 / np.maximum(counts, 1) if given == "balanced" else np.array(given, float)
    if len(weights) != len(counts) or not weights @ counts:
        raise InputError(
            f"class_weights={given} must have a number for each of the {len(counts):,} classes, "
            "above 0 for one that has images. rn50 data PATH lists them in order."
        )
    return (weights * sum(counts) / (weights @ counts)).astype(np.float32)


def own_metrics(
    metrics: Mapping[str, seams.Metric], logits: Array, labels: Array
) -> dict[str, Array]:
    """Each image's value for each of `config.metrics`."""
    found = {}
    for name, metric in metrics.items():
        with error_context(key := f"metrics[{name!r}]", metric):
            result = metric(logits, labels)
        found[name] = require_shape(
            key, metric, result, labels.shape[:1], "one value for each image"
        )
    return found


class _Forward:
    """Runs the model on one group, and keeps the variables that its calls have changed.

    With a `first_key`, it also makes any weights that are missing.
    """

    def __init__(
        self,
        spec: ModelSpec,
        model: nn.Module,
        variables: Tree,
        key: jax.Array,
        first_key: jax.Array | None = None,
    ) -> None:
        self.variables = variables
        self.outputs: list[Any] = []
        self._module, self._model = spec.architecture.module, model
        self._key, self._first_key = key, first_key

    def __call__(self, images: jax.Array, /, *args: Any, train: bool = True, **kwargs: Any) -> Any:
        """What the module returns. Further arguments are passed on, around `train`."""
        key = jax.random.fold_in(self._key, len(self.outputs)) if self.outputs else self._key
        rngs, mutable = {"dropout": key}, ["batch_stats"] * train
        if self._first_key is not None:
            rngs, mutable = rngs | {"params": self._first_key}, ["params", "batch_stats"]
        if list(inspect.signature(self._model.__call__).parameters)[1:2] == ["train"] and args:
            args = train, *args
        else:
            kwargs |= {"train": train}
        with error_context("model.module", self._module):
            output, changed = self._model.apply(
                self.variables, images, *args, **kwargs, mutable=mutable, rngs=rngs
            )
        if train:  # Other calls leave no trace, so that they can be made inside `jax.grad`.
            self.variables = {**self.variables, **changed}
            self.outputs.append(output)
        return output


def _top1(logits: Array, labels: Array) -> Array:
    """Whether each image's likeliest class is its own, or one of its own."""
    best = logits.argmax(-1)
    if labels.ndim == 1:
        return best == labels
    return jnp.take_along_axis(labels, best[:, None], axis=1)[:, 0] > 0


def _without_blanks(group: DeviceBatch) -> DeviceBatch:
    """The group with noise in place of padding, which is black and has no class.

    Padding has weight 0. But a user's code may make NaN of it, and 0 times that is not 0.
    """
    places = jnp.arange(group.images.size, dtype=jnp.uint32).reshape(group.images.shape)
    noise = ((places * places * np.uint32(2654435761)) >> 24).astype(group.images.dtype)
    is_padding = group.labels[:, None, None, None] < 0
    labels, ids = jax.tree.map(lambda numbers: jnp.maximum(numbers, 0), (group.labels, group.ids))
    return DeviceBatch(jnp.where(is_padding, noise, group.images), labels, ids)
