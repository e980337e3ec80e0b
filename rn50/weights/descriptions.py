"""The JSON files in which timm and Transformers describe a model and its preprocessing."""

import json
import math
from pathlib import Path
from typing import Any

from rn50.config import Config
from rn50.files import Json
from rn50.weights import pytorch

WEIGHTS = "model.safetensors"
FILES = ("config.json", "preprocessor_config.json")  # timm has one, and Transformers both.

_BICUBIC = ("bicubic", 3)  # timm's word, and Pillow's number.
_UNCROPPED = 384  # From this size on, Transformers squeezes a convolutional network's image.


def beside(path: Path, origin: str) -> tuple[list[str], dict[str, Any]]:
    """The class names and the settings. Without any, they are those of torchvision's V1."""
    is_described = path.name in (WEIGHTS, "pytorch_model.bin")
    parsed: list[Json] = [
        json.loads(file.read_bytes()) if is_described and file.is_file() else {}
        for file in map(path.with_name, FILES)
    ]
    about, processor = parsed
    by_number = about.get("id2label", {})
    names = about.get("label_names") or [by_number[key] for key in sorted(by_number, key=int)]
    model = model_settings(about, origin)
    view = about.get("pretrained_cfg") or _as_timms(processor, about.get("model_type"))
    size, default = view.get("input_size", [224])[-1], Config().data
    return names, model | {
        "data.train_size": size,
        "data.eval_size": size,
        "data.eval_crop_fraction": size / math.floor(size / view.get("crop_pct", 0.875) + 1e-9),
        "data.eval_interpolation": "bicubic"
        if view.get("interpolation") in _BICUBIC
        else "bilinear",
        "data.whole_above_aspect": 1.0 if view.get("crop_mode") == "squash" else None,
        "data.transparency": default.transparency,
        "data.pixel_range": default.pixel_range,
        **{f"data.{key}": view[key] for key in ("mean", "std") if view.get(key)},
    }


def model_settings(about: Json, origin: str) -> dict[str, Any]:
    """What a `config.json` says that the tensors do not. It refuses another architecture."""
    kind, architecture = about.get("model_type"), about.get("architecture")
    if not (name := architecture or kind):
        return {}
    for family in pytorch.families():
        if architecture and family.has_architecture(architecture):
            return {}
        if not architecture and kind in family.model_types:
            if (activation := about.get("hidden_act", "gelu")) not in ("gelu", "relu"):
                raise pytorch.unknown(f"{origin} is a {kind} with the activation {activation}.")
            try:
                return family.described(about)
            except NotImplementedError as variant:
                raise pytorch.unknown(f"{origin} is {variant}.") from None
    raise pytorch.unknown(f"{origin} has the architecture {name}.")


def _as_timms(processor: Json, kind: str | None) -> Json:
    """What an image processor of Transformers does, in the words of timm's `pretrained_cfg`."""
    if not processor:
        return {}
    size = side = _side(processor.get("size", 224))
    fraction = processor.get("crop_pct", 0.875)
    is_squeezed = kind == "vit" or side >= _UNCROPPED
    if processor.get("do_center_crop") and processor.get("crop_size"):
        size = _side(processor["crop_size"])
        fraction, is_squeezed = size / side, False
    return {
        "input_size": [size],
        "crop_pct": 1.0 if is_squeezed else fraction,
        "crop_mode": "squash" if is_squeezed else "center",
        "interpolation": processor.get("resample"),
        "mean": processor.get("image_mean"),
        "std": processor.get("image_std"),
    }


def _side(size: int | Json) -> int:
    return int(size.get("shortest_edge") or size["height"]) if isinstance(size, dict) else size
