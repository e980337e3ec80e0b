"""`rn50 export`: writes weights as safetensors or ONNX, and says how to load them."""

import dataclasses
import logging
from pathlib import Path

from rn50.cli.options import Options
from rn50.config import Config, settings
from rn50.inference import export
from rn50.models.spec import KEYS
from rn50.supervision import job
from rn50.weights import loading, tensor_files, trained
from rn50.weights.trained import Weights

_log = logging.getLogger(__name__)


def run(options: Options, config: Config) -> None:
    """Exports `--weights`, with any of their data keys that a flag has changed."""
    output = options.outputs["output"].path
    job.phase("loading the weights", compiling=True)
    weights = loading.load_off_gpus(options.values.weights)
    keys = {key for key in options.overridden_keys if key in KEYS and key.startswith("data.")}
    changed = {key: value for key, value in settings.to_dict(config).items() if key in keys}
    weights = dataclasses.replace(weights, _has_mean=weights._has_mean or "data.mean" in keys)
    weights = dataclasses.replace(weights, settings=weights.settings | changed, _config=config)
    export.write(weights, options.outputs["output"])
    steps = export.preprocessing(weights)
    _log.info(f"Wrote {weights.origin} to {output}. {_how_to_load(weights, output)}")
    _log.info(
        "Preprocessing: turn the RGB photo upright, resize its short side to {resize} "
        "({interpolation}, antialiased), crop the central {crop} x {crop}, divide by 255, subtract "
        "the mean {mean} and divide by the std {std}.".format_map(steps)
        + f" An image over {steps['whole_above_aspect']} times as long as it is wide is squeezed "
        "in whole."
        * bool(steps["whole_above_aspect"])
        + " Transparency gets a background that contrasts." * (steps["transparency"] == "contrast")
        + f" 16-bit and float pixels are scaled from {steps['pixel_range']}."
        * isinstance(steps["pixel_range"], tuple)
        + " rn50 averages the logits with the mirror image's." * steps["average_with_mirror"]
        + f" A {steps['activation']} of the logits gives the probabilities."
    )
    key = "classes" if export.is_onnx(output) else "rn50, as classes"
    _log.info(f"The {len(weights.classes):,} class names are JSON in its metadata, under {key}.")


def _how_to_load(weights: Weights, output: Path) -> str:
    if export.is_onnx(output):
        return (
            "For float32 images of (batch, 3, height, width):\n"
            f"  session = onnxruntime.InferenceSession({str(output)!r})\n"
            "  (logits,) = session.run(None, {'images': images})"
        )
    if not (names := tensor_files.torch_names(weights)):
        return (
            "Neither torchvision nor timm has this model, so its tensors have Flax's names:\n"
            f"  weights = rn50.load_weights({str(output)!r})"
        )
    constructor = names.constructor(trained.spec_of(weights))
    return (
        f"In PyTorch:\n  model = {constructor}\n"
        f"  model.load_state_dict(safetensors.torch.load_file({str(output)!r}))"
    )
