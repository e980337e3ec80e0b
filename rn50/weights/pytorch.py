"""PyTorch's checkpoints: finds the model among their tensors, and converts it in either direction.

A model's family knows its tensors' names. PyTorch itself opens a `.pth` file, in another process
and for its weights only.
"""

import contextlib
import importlib.util
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from rn50.config import Config, settings
from rn50.config.sections import FAMILIES
from rn50.errors import InputError
from rn50.models.classifier import Classifier
from rn50.models.spec import COLLECTIONS, HEAD, ModelSpec, Tensors, TorchNames, Tree, family_named

COUNTER = "num_batches_tracked"
_TO_TORCH = {4: (3, 2, 0, 1), 3: (0, 1, 2), 2: (1, 0), 1: (0,)}  # The axes, by their number.
_WRAPPERS = re.compile(r"^((module|model|state_dict|_orig_mod)\.)+")  # Of DDP, compiling and such.
# Of several models in one file: copies that only follow another, and then DINO's student.
_SECOND_CHOICES = (r"encoder_k|key_encoder|momentum|target|(?<![a-z])ema(?![a-z])", "student")
_HEADS = "fc|head|classifier|last_linear|linear|output|logits"
_OF_A_HEAD = re.compile(rf"{_HEADS}|classifi|proj|pred|proto|neck|mlp|queue|\d+\.")
_LONE_LAYER = re.compile(rf"({_HEADS})(\.\w+)?\.(weight|bias)")
PICKLE_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".pth.tar")
_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_CONVERTER = Path(__file__).with_name("convert_pth.py")


class Imported(NamedTuple):
    """The model in a checkpoint. It has a head only if that is one linear layer."""

    settings: dict[str, Any]
    variables: Tree
    counters: Tensors  # Of each norm's batches, which only PyTorch keeps.
    remarks: list[str]  # On what was chosen.


def families() -> list[TorchNames]:
    """The names of every family that torchvision or timm has."""
    return [own for name in dict.fromkeys(FAMILIES.values()) if (own := family_named(name).TORCH)]


def unknown(what: str) -> InputError:
    """The error for weights of another architecture. `what` is a sentence that names it."""
    return InputError(
        f"{what} rn50 has the families {', '.join(names.title for names in families())}. Use "
        "weights of one of those, or write the model as model.module."
    )


def names_for(spec: ModelSpec) -> TorchNames | None:
    """What PyTorch calls the weights of a spec's model, if torchvision or timm has it."""
    names = spec.family.TORCH
    return names if names and names.has(spec.architecture) else None


def to_torch(variables: Tree, names: TorchNames, model: str) -> Tensors:
    """A model's variables as PyTorch's tensors, with its names and its order of axes."""
    return {
        names.of_path(model, path): np.ascontiguousarray(np.transpose(array, _TO_TORCH[array.ndim]))
        for path, array in traverse_util.flatten_dict(variables).items()
    }


def from_torch(tensors: Tensors, origin: str) -> Imported:
    """The model among those tensors, whatever wraps it and whatever head it has."""
    names = max(families(), key=lambda names: len(names.prefixes(tensors)))
    prefixes = names.prefixes(tensors)
    if not prefixes:
        raise unknown(
            f"{origin} is of another architecture, with {min(tensors, default='nothing')}."
        )
    prefix = _chosen(sorted(prefixes), origin)
    rivals = tuple(other for other in prefixes if not prefix.startswith(other))
    own = names.standard(
        {
            _WRAPPERS.sub("", name.removeprefix(prefix)): tensor
            for name, tensor in tensors.items()
            if name.startswith(prefix) and not name.startswith(rivals)
        }
    )
    settings.update(config := Config(), found := names.identify(own))
    model, shapes = config.model.name, Classifier(ModelSpec.of(config, "0")).variable_shapes()
    features = len(shapes["params"].pop(HEAD)["kernel"])
    body = {names.of_path(model, path) for path in traverse_util.flatten_dict(shapes)}
    head = [(n, own.pop(n)) for n in list(own) if _OF_A_HEAD.match(n) and n not in body]
    head += _beside(prefix, tensors)
    counters = {name: own.pop(name) for name in list(own) if name.endswith(COUNTER)}
    remarks = [f"Its model is the one under {prefix[:-1]}."] * bool(_WRAPPERS.sub("", prefix))

    if (linear := _as_linear(head)) and linear["weight"].shape[1:] == (features,):
        own |= {f"{names.head}.{leaf}": tensor for leaf, tensor in linear.items()}
        count = linear["bias"].size
        shapes["params"][HEAD] = {"kernel": np.empty((features, count)), "bias": np.empty(count)}
    elif head:
        first = min(name for name, _ in head)
        remarks.append(f"Its head is no single linear layer, and is left out ({first}).")
    return Imported(found, _as_variables(own, shapes, names, model, origin), counters, remarks)


def is_pickle(path: Path) -> bool:
    """Whether a file begins as PyTorch's do. A safetensors file's length may look so too."""
    with path.open("rb") as file:
        head = file.read(9)
    return head.startswith(_STARTS) and head[8:] != b"{"


@contextlib.contextmanager
def converted(path: Path) -> Iterator[Path]:
    """Gives a safetensors file of a pickle's tensors, which lasts for the block."""
    if not importlib.util.find_spec("torch"):
        stem = path.stem + ".converted" * (path.suffix == ".safetensors")
        files = _CONVERTER, path, path.with_name(f"{stem}.safetensors")
        raise InputError(
            f"{path} is a pickle, which only PyTorch opens safely. Run pip install torch, or "
            f"convert it where that is installed:\n  python {shlex.join(map(str, files))}"
        )
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", str(_CONVERTER), str(path), f"{folder}/converted"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if unsafe := re.search(
            r"Unsupported (?:global|class|operand):? (?:GLOBAL )?(\S+)", done.stderr
        ):
            raise InputError(
                f"{path} holds more than weights ({unsafe[1]}), and opening it could run code. If "
                "you trust it, load it in PyTorch, and save its state_dict alone."
            )
        if done.returncode:
            last = (done.stderr.strip() or f"exit {done.returncode}").splitlines()[-1]
            raise InputError(
                f"PyTorch cannot open {path}: {last[:300]}. Copy or download it again."
            )
        yield Path(command[-1])


def _as_variables(left: Tensors, shapes: Tree, names: TorchNames, model: str, origin: str) -> Tree:
    def refuse(problem: str) -> InputError:
        return unknown(f"{origin} is nearest to {model}, but {problem}.")

    flat = {}
    for path, leaf in traverse_util.flatten_dict(shapes).items():
        name, axes = names.of_path(model, path), _TO_TORCH[leaf.ndim]
        shape = tuple(leaf.shape[axis] for axis in axes)
        if name not in left:
            raise refuse(f"it lacks {name}")
        if left[name].shape != shape:
            raise refuse(f"its {name} is {left[name].shape}, and should be {shape}")
        flat[path] = np.transpose(left.pop(name).astype(np.float32), np.argsort(axes))
        if not np.isfinite(flat[path]).all():
            raise InputError(f"{name} in {origin} is not finite. Use weights from before that.")
    if left:
        raise refuse(f"it also has {min(left)}")
    return {kind: {} for kind in COLLECTIONS} | traverse_util.unflatten_dict(flat)


def _as_linear(head: list[tuple[str, np.ndarray]]) -> Tensors:
    """A head's `weight` and `bias`, if it is one layer that has no more."""
    layers = {name.rpartition(".")[0] for name, _ in head}
    leaves = {name.rpartition(".")[2]: t for name, t in head if _LONE_LAYER.fullmatch(name)}
    return leaves if len(head) == len(leaves) == 2 and len(layers) == 1 else {}


def _beside(prefix: str, tensors: Tensors) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors of any head that a wrapper holds beside the model, as `fc` by `backbone`."""
    for parent in [prefix[: found.end()] for found in re.finditer(r"^|\.", prefix)][:-1]:
        for name, tensor in tensors.items():
            is_beside = name.startswith(parent) and not name.startswith(prefix)
            if is_beside and re.fullmatch(rf"({_HEADS})\..+", name.removeprefix(parent)):
                yield name.removeprefix(parent), tensor


def _chosen(prefixes: list[str], origin: str) -> str:
    for pattern in _SECOND_CHOICES:
        prefixes = [prefix for prefix in prefixes if not re.search(pattern, prefix)] or prefixes
    if len(prefixes) > 1:
        found = " and ".join(prefix[:-1] or "no prefix" for prefix in prefixes)
        raise InputError(f"{origin} holds several models, under {found}. Save one by itself.")
    return prefixes[0] if prefixes else ""
