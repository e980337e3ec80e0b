"""What `eval`, `predict` and the Python API share: weights in a network, and images through it."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from input_pipeline import names, sources
from input_pipeline.formats import folders
from input_pipeline.index import Index, Split
from input_pipeline.listing import Scan
from rn50.cluster import host
from rn50.commands import datasets
from rn50.commands.host_batches import HostBatches
from rn50.config import Config
from rn50.errors import InputError
from rn50.models import tuning
from rn50.training import evaluation
from rn50.training.recipe import Recipe
from rn50.weights import classes, trained
from rn50.weights.trained import Weights

_DEVICE_BATCH = {"cpu": 16, "gpu": 256}


class Guess(NamedTuple):
    label: str  # The class, as the weights call it.
    name: str  # In words, if it is a synset.
    probability: float


class Prediction(NamedTuple):
    """An image that cannot be read has no guesses, and an `error`."""

    path: str
    guesses: tuple[Guess, ...]
    error: str | None = None


def recipe_for(
    weights: Weights, config: Config, images: int, platform: str, precision: str, devices: int = 1
) -> Recipe:
    """Nothing is trained, so its batch is simply as large as suits the devices and the images."""
    most = min(_DEVICE_BATCH.get(platform, 256), config.device_batch_limit or 256)
    batch_size = devices * min(most, math.ceil(images / devices))
    config = dataclasses.replace(config, batch_size=batch_size, group_size=1, epoch_images=None)
    form = tuning.choose(config.model.tuning, platform)
    recipe = Recipe.from_config(config, len(weights.classes), batch_size, precision, form)
    trained.require_fit(
        weights.variables, recipe.state_shapes.variables, weights.origin, config.model.name
    )
    return recipe


def image_files(paths: Sequence[str]) -> list[str]:
    """Each file as it was given, and the images at any depth in each folder."""
    found = []
    for path in map(os.path.expanduser, paths):
        if os.path.isdir(path):
            with datasets.as_input_errors(), sources.naming_unreadable_files():
                inside = folders.list_images(Path(path), Scan(names.VALIDATION))
            if not inside:
                suffixes = " ".join(names.IMAGE_SUFFIXES)
                raise InputError(
                    f"{path} holds no images. Their names must end in one of {suffixes}."
                )
            found += [os.path.join(path, image) for image in inside]
        else:
            found.append(path)
    return found


def predictions(
    weights: Weights, config: Config, paths: Sequence[str], top: int, precision: str = "float32"
) -> Iterator[Prediction]:
    """In the order of `paths`, on JAX's default device."""
    recipe = recipe_for(weights, config, len(paths), jax.default_backend(), precision)
    absolute = [os.path.abspath(path) for path in paths]
    split = Split.of_files(Path("/"), [path.lstrip("/") for path in absolute], 0)
    dataset = datasets.Dataset(recipe.config, Index("files", (), split, split))
    slots = np.arange(recipe.config.batch_size)
    batches = HostBatches(dataset, slots, host.usable_cores())

    @jax.jit
    def best(variables: dict[str, object], pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        probabilities = jax.nn.softmax(evaluation.logits_of(recipe, variables, pixels))
        return jax.lax.top_k(probabilities, min(top, recipe.classes))

    best_of = functools.partial(best, jax.device_put(weights.variables))
    reasons: dict[str, str] = {}
    remaining = zip(paths, absolute, strict=True)
    for pixels, labels in batches.evaluation():
        reasons |= {os.path.realpath(bad.name): bad.reason for bad in batches.bad_images()}
        rows = zip(labels, *jax.device_get(best_of(pixels)), remaining, strict=False)
        for label, probabilities, places, (path, whole_path) in rows:
            if label < 0:
                yield Prediction(path, (), reasons[os.path.realpath(whole_path)])
                continue
            found = [weights.classes[place] for place in places]
            words = map(classes.readable, found)
            yield Prediction(path, tuple(map(Guess, found, words, probabilities.tolist())))
