"""The part of the API that uses weights in this process."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from rn50.api.runs import PathLike, load_config
from rn50.config import Config
from rn50.errors import InputError
from rn50.inference import inputs
from rn50.inference.export import write
from rn50.inference.inputs import Given
from rn50.inference.predict import ForwardPass, Prediction, embeddings, predictions
from rn50.outputs import Output
from rn50.paths import refuse_url
from rn50.weights import loading
from rn50.weights.trained import Weights


def export(
    weights: Weights | PathLike,
    path: PathLike,
    config: Config | PathLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes weights as `rn50 export` does, and returns the file."""

    refuse_url(os.fspath(path))
    output = Output.checked(os.fspath(path), "export", overwrite, ".safetensors", ".onnx")
    write(_loaded(weights, config), output)
    return output.path


def load_weights(weights: PathLike, config: Config | PathLike | None = None) -> Weights:
    """Loads weights from a run folder, a weights file or `hf:OWNER/NAME`, like `--weights`.

    `config` is needed only for a model of your own, and supplies its `model.module`.
    """

    loaded = loading.load(os.fspath(weights))
    return dataclasses.replace(loaded, _config=load_config(config)) if config else loaded


def predict(
    weights: Weights | PathLike, images: Any, top: int = 5, config: Config | PathLike | None = None
) -> list[Prediction]:
    """Each image's `top` likeliest classes. A model compiles once, and not at each call.

    `images` is a file, a folder, a PIL image or a uint8 array, or several of them. `config` is
    needed only for a model of your own, unless `load_weights` was given it.
    """

    if top < 1:
        raise InputError(f"top={top} must be 1 or more.")
    return list(predictions(*_ready(weights, images, config), top))


def embed(
    weights: Weights | PathLike, images: Any, config: Config | PathLike | None = None
) -> np.ndarray:
    """The features before the head: a float32 row for each image, in the order of `predict`."""

    rows = []
    for output in embeddings(*_ready(weights, images, config)):
        if output.error:
            raise InputError(f"Cannot embed {output.path}: {output.error}. Leave it out.")
        rows.append(output.features)
    return np.array(rows, np.float32)


def _ready(
    weights: Weights | PathLike, images: Any, config: Config | PathLike | None
) -> tuple[ForwardPass, Weights, list[Given]]:

    loaded, given = _loaded(weights, config), inputs.listed(images)
    return ForwardPass.kept_for(loaded), loaded, given


def _loaded(weights: Weights | PathLike, config: Config | PathLike | None) -> Weights:

    if isinstance(weights, str | os.PathLike):
        weights = loading.load_again(os.fspath(weights))
    own = load_config(config) if isinstance(config, str | os.PathLike) else config
    return dataclasses.replace(weights, _config=own) if own else weights
