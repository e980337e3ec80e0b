"""Safetensors files. rn50's describe their weights in their metadata, and others beside them."""

import base64
import dataclasses
import json
import zlib
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from input_pipeline.indexing.digests import Seen
from rn50 import files, store
from rn50.config import Config, migration, settings
from rn50.errors import InputError
from rn50.models.spec import COLLECTIONS, HEAD, KEYS, Tensors, TorchNames
from rn50.weights import classes, descriptions, pytorch, trained
from rn50.weights.trained import Weights

_METADATA_KEY, _FLAX, _TRAINED_ON = "rn50", "flax", "trained_on"
_MOST_DIGESTS = 4_000_000  # A safetensors header may have 100 MB.


def read(path: Path, origin: str) -> Weights:
    """The model in a safetensors file or a PyTorch pickle, with its classes and preprocessing.

    `origin` is what messages call it.
    """
    if pytorch.is_pickle(path):
        with pytorch.converted(path) as plain:
            tensors, metadata = _contents(plain)
    else:
        tensors, metadata = _contents(path)
    try:
        about = json.loads(metadata.get(_METADATA_KEY, "{}"))
        if about:
            files.check_version(files.EXPORT, about["format_version"], path)
        names, own = (
            (about["classes"], about["settings"]) if about else descriptions.beside(path, origin)
        )
        has_mean = "data.mean" in own
        own = {key: value for key, value in migration.completed(own).items() if key in KEYS}
        settings.update(config := Config(), own)
        seen = Seen(_unpacked(about[_TRAINED_ON])) if _TRAINED_ON in about else None
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        ZeroDivisionError,
        zlib.error,
    ) as error:
        raise InputError(
            f"What {origin} says of itself cannot be read ({type(error).__name__}: {error}). "
            "Copy or download it again, with the JSON files beside it."
        ) from error
    if about.get("names") == _FLAX:
        nested = traverse_util.unflatten_dict(tensors, sep="/")
        variables = {kind: nested.get(kind, {}) for kind in COLLECTIONS}
        unused = frozenset(map(tuple, about.get("training_only", ())))
        weights = Weights(origin, variables, tuple(names), own, _training_only=unused)
    else:
        weights = _of_pytorch(tensors, origin, names, config)
    return dataclasses.replace(weights, _path=path, _seen=seen, _has_mean=has_mean)


def torch_names(weights: Weights) -> TorchNames | None:
    """What PyTorch calls those weights, if torchvision or timm has their model."""
    return None if weights.settings["model.module"] else pytorch.names_for(trained.spec_of(weights))


def serialized(weights: Weights) -> bytes:
    """The content of a safetensors file: as PyTorch loads it strictly, or else in Flax's names."""
    about = {
        "format_version": files.FORMAT_VERSIONS[files.EXPORT],
        "classes": weights.classes,
        "settings": weights.settings,
    }
    if weights._seen and len(digests := weights._seen.trained) <= _MOST_DIGESTS:
        about[_TRAINED_ON] = base64.b64encode(
            zlib.compress(digests.astype("<u8").tobytes())
        ).decode()
    if not (names := torch_names(weights)):
        flat = traverse_util.flatten_dict(weights.variables, sep="/")
        tensors = {name: np.asarray(array, order="C") for name, array in flat.items()}
        about |= {"names": _FLAX, "training_only": sorted(weights._training_only)}
        return safetensors.numpy.save(tensors, {"format": _FLAX, _METADATA_KEY: json.dumps(about)})
    variables, changed = names.exported(trained.spec_of(weights), weights.variables)
    about["settings"] = weights.settings | changed
    tensors = pytorch.to_torch(variables, names, weights.settings["model.name"])
    for name in [name for name in tensors if name.endswith("running_mean")]:
        counter = name.replace("running_mean", pytorch.COUNTER)
        tensors[counter] = weights._counters.get(counter, np.array(weights.step, np.int64))
    return safetensors.numpy.save(tensors, {"format": "pt", _METADATA_KEY: json.dumps(about)})


def _unpacked(digests: str) -> np.ndarray:
    content = zlib.decompressobj().decompress(base64.b64decode(digests), 16 * _MOST_DIGESTS)
    return np.frombuffer(content, "<u8").reshape(-1, 2)


def _contents(path: Path) -> tuple[Tensors, dict[str, str]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        store.read_through(path)
        raise InputError(
            f"{path} is not a complete safetensors file ({error}). Copy or download it again."
        ) from error


def _of_pytorch(tensors: Tensors, origin: str, given: list[str], config: Config) -> Weights:
    model, variables, counters, remarks = pytorch.from_torch(tensors, origin)
    settings.update(config, model)
    config.validate()
    count = len(variables["params"].get(HEAD, {}).get("bias", ()))
    names = tuple(map(str, given)) if len(given) == count else classes.numbered(count)
    if classes.match(names, list(classes.imagenet())) == list(range(len(classes.imagenet()))):
        names = tuple(classes.imagenet())
    chosen = {key: value for key, value in settings.to_dict(config).items() if key in KEYS}
    has_names = len(given) == count
    return Weights(
        origin, variables, names, chosen, _counters=counters, _has_names=has_names, _remarks=remarks
    )
