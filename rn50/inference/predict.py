"""The likeliest classes of images and their features, from one compiled forward pass."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from input_pipeline.loading import preloading, survey
from input_pipeline.manifest import Split
from rn50.cluster import host
from rn50.config import tuning
from rn50.data.batches import center_crop
from rn50.errors import InputError
from rn50.inference import inputs
from rn50.models.classifier import Classifier
from rn50.models.spec import HEAD, ModelSpec, Tree
from rn50.weights import classes, trained
from rn50.weights.trained import Weights

_WORTH_BATCHING = 4  # Whole batches. Fewer images go singly, so few shapes are ever compiled.
_KEPT_MODELS = 8
_kept: dict[object, "ForwardPass"] = {}


class Guess(NamedTuple):
    """One class that an image may be of, and its probability."""

    label: str  # The class, as the weights call it.
    name: str  # In words, if it is a synset.
    probability: float


class Prediction(NamedTuple):
    """An image's likeliest classes, best first. An unreadable one has none, and an `error`."""

    path: str
    guesses: tuple[Guess, ...]
    error: str | None = None


class ImageResult(NamedTuple):
    """What the model made of one image. An unreadable one has only an `error`."""

    path: str
    logits: np.ndarray | None = None
    features: np.ndarray | None = None  # The input of the layer called `head`, if there is one.
    error: str | None = None


class BatchResult(NamedTuple):
    """What the model made of some images of a split. A bad one's outputs are NaN."""

    pixels: np.ndarray
    logits: Any
    features: Any
    bad: dict[int, str]  # By example, with the reason.


class ForwardPass:
    """A spec's model on JAX's default device, for any weights of the same shapes as those given."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, precision: str = "float32", most: int | None = None
    ) -> None:
        platform, self.spec = jax.default_backend(), spec
        # A bare backbone gets a head of zeros for one class, so that it can run.
        with_head = dataclasses.replace(spec, classes=spec.classes or ("",))
        classifier = Classifier(
            with_head, precision, tuning.choose(spec.architecture.tuning, platform)
        )
        shapes, self._head = classifier.variable_shapes(), {}
        if not spec.classes:
            head = shapes["params"].pop(HEAD)
            self._head = {
                HEAD: {name: np.zeros(own.shape, own.dtype) for name, own in head.items()}
            }
        trained.require_usable(weights, shapes, spec.architecture.title)
        self._batch_size = device_batch_size(platform, most)
        self.compiled = jax.jit(functools.partial(_logits_and_features, classifier))

    @classmethod
    def kept_for(cls, weights: Weights) -> "ForwardPass":
        """The pass for those weights, as an earlier call compiled it."""
        trained.require_normalisation(weights)
        leaves, structure = jax.tree.flatten(weights.variables)
        shapes = structure, tuple(leaf.shape for leaf in leaves), len(weights.classes)
        # ImageNet's recipes ignore the EXIF tag, and people's own photos need it.
        upright = weights.settings | {"data.exif_orientation": True}
        spec = trained.spec_of(dataclasses.replace(weights, settings=upright), weights._config)
        key = json.dumps(upright), shapes, spec.architecture.module, spec.test_time
        if key not in _kept:
            _kept[key] = cls(spec, weights)
            if len(_kept) > _KEPT_MODELS:
                del _kept[next(iter(_kept))]
        return _kept[key]

    def outputs(self, weights: Weights, images: Sequence[inputs.Given]) -> Iterator[ImageResult]:
        """Each image's output, in order."""
        whole, crop = self._batch_size, center_crop(self.spec.preprocessing)
        size = whole if len(images) >= _WORTH_BATCHING * whole else 1
        variables = self._on_device(weights)
        crops = enumerate(inputs.cropped(images, crop))
        while batch := list(itertools.islice(crops, size)):
            pixels = np.zeros((size, crop.size, crop.size, 3), np.uint8)
            for row, (_, found) in enumerate(batch):
                pixels[row] = 0 if isinstance(found, str) else found
            logits, features = jax.device_get(self.compiled(variables, pixels))
            for row, (number, found) in enumerate(batch):
                path = inputs.name_of(images[number], number)
                if isinstance(found, str):
                    yield ImageResult(path, error=found)
                else:
                    yield ImageResult(
                        path, logits[row], None if features is None else features[row]
                    )

    def batches(self, weights: Weights, split: Split) -> Iterator[BatchResult]:
        """The outputs for a dataset's split, in order. Each batch is read during the one before."""
        size, crop = self._batch_size, center_crop(self.spec.preprocessing)
        survey.require_visible(split, crop.colors.pixel_range)
        variables, cores = self._on_device(weights), host.usable_cores()

        def launch(start: int) -> BatchResult:
            examples = np.arange(start, min(start + size, len(split)))
            pixels, bad = preloading.center_crops(split, examples, crop, cores)
            padded = np.pad(pixels, [(0, size - len(pixels)), *[(0, 0)] * 3])
            logits, features = self.compiled(variables, padded)
            return BatchResult(pixels, logits, features, bad)

        starts = range(0, len(split), size)
        launched = itertools.pairwise(itertools.chain(map(launch, starts), [None]))
        for start, (batch, _) in zip(starts, launched, strict=True):
            assert batch is not None
            examples = range(start, start + len(batch.pixels))
            is_bad = np.isin(examples, list(batch.bad))[:, None]
            logits, features = (
                None if own is None else np.where(is_bad, np.nan, np.asarray(own)[: len(is_bad)])
                for own in (batch.logits, batch.features)
            )
            yield batch._replace(logits=logits, features=features)

    def _on_device(self, weights: Weights) -> Tree:
        params = {**weights.variables["params"], **self._head}
        return jax.device_put(weights.variables | {"params": params})


def predictions(
    forward: ForwardPass, weights: Weights, images: Sequence[inputs.Given], top: int
) -> Iterator[Prediction]:
    """Yields each image's `top` likeliest classes, in order.

    Their probabilities add up to 1 over all classes, or under `data.multi_label` are independent.
    """
    trained.require_head(weights)
    activation = scipy.special.expit if forward.spec.multi_label else scipy.special.softmax
    for path, logits, _, error in forward.outputs(weights, images):
        if logits is None:
            yield Prediction(path, (), error)
            continue
        places = np.argsort(-logits, kind="stable")[:top]
        found, chances = [weights.classes[n] for n in places], activation(logits)[places].tolist()
        yield Prediction(path, tuple(map(Guess, found, map(classes.readable, found), chances)))


def embeddings(
    forward: ForwardPass, weights: Weights, images: Sequence[inputs.Given]
) -> Iterator[ImageResult]:
    """Yields each image's output with only its `features`, or its `error`, in order."""
    for output in forward.outputs(weights, images):
        if not output.error:
            require_features(output.features, weights)
        yield output._replace(logits=None)


def require_features(features: np.ndarray | None, weights: Weights) -> np.ndarray:
    """Those features. Raises `InputError` for a model that gives none."""
    if features is None:
        raise InputError(
            f"{weights.origin} has no layer called {HEAD} that is called once, so nothing says "
            f"where its features end. Train it with its last layer named {HEAD}."
        )
    return features


def device_batch_size(platform: str, limit: int | None) -> int:
    """How many images a device takes at once when nothing is trained."""
    return min(16 if platform == "cpu" else 256, limit or 256)


def _logits_and_features(
    classifier: Classifier, variables: Tree, pixels: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """Where an image has several views, its features are the mean of theirs."""
    views, seen = [], []

    def note(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "__call__" and not context.module.path:
            views.append(context)
        elif context.method_name == "__call__" and context.module.path == (HEAD,) and args:
            seen.append(args[0])
        return call(*args, **kwargs)

    with nn.intercept_methods(note):
        logits = classifier.logits(variables, pixels)
    is_of_images = all(isinstance(x, jax.Array) and len(x) == len(pixels) for x in seen)
    if len(seen) != len(views) or not is_of_images:
        return logits, None
    return logits, jnp.mean(jnp.stack(seen), 0, jnp.float32).reshape(len(pixels), -1)
