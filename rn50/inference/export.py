"""Writes trained weights in a format that other libraries load."""

import dataclasses
import functools
import importlib.util
from pathlib import Path

from rn50 import files
from rn50.config import Config, settings
from rn50.data import manifests
from rn50.errors import InputError
from rn50.models.classifier import Classifier
from rn50.models.spec import Preprocessing
from rn50.outputs import Output
from rn50.weights import tensor_files, trained
from rn50.weights.trained import Weights


def write(weights: Weights, output: Output) -> None:
    """Writes an ONNX or a safetensors file, as its suffix says."""
    trained.require_head(weights)
    trained.require_normalisation(weights)
    output.require_apart_from([weights._path], "the weights that are exported")
    weights = dataclasses.replace(weights, _seen=manifests.seen_by(weights))
    output.write(_onnx(weights) if is_onnx(output.path) else tensor_files.serialized(weights))


def is_onnx(output: Path) -> bool:
    """Whether that output is for ONNX."""
    return output.suffix.lower() == ".onnx"


def preprocessing(weights: Weights) -> files.Json:
    """How a photo becomes the model's input, and its logits become probabilities."""
    settings.update(config := Config(), weights.settings)
    data = Preprocessing.of(config.data)
    return {
        "resize": data.eval_resize,
        "interpolation": data.eval_interpolation,
        "crop": data.eval_size,
        "whole_above_aspect": data.whole_above_aspect,
        "transparency": data.transparency,
        "pixel_range": data.pixel_range,
        "mean": list(data.mean),
        "std": list(data.std),
        "average_with_mirror": data.eval_flip,
        "activation": "sigmoid" if config.data.multi_label else "softmax",
    }


def _onnx(weights: Weights) -> bytes:
    if not importlib.util.find_spec("onnx"):
        raise InputError("Writing ONNX needs the onnx package. Run: pip install onnx")
    from rn50.inference import onnx_graph  # noqa: PLC0415 - It imports onnx, which is an extra.

    classifier = Classifier(spec := trained.spec_of(weights, weights._config))
    title = spec.architecture.title
    trained.require_usable(weights, classifier.variable_shapes(), title)
    about = {"format_version": files.FORMAT_VERSIONS[files.ONNX], "classes": weights.classes}
    about["preprocessing"] = preprocessing(weights)
    forward = functools.partial(classifier.forward, weights.variables)
    try:
        return onnx_graph.serialized(forward, spec.preprocessing.eval_size, title, about)
    except onnx_graph.UnsupportedError as error:
        raise InputError(
            f"{title} uses {error}, which rn50 cannot write as ONNX. Export it as .safetensors, "
            "or write that part with other operations."
        ) from error
