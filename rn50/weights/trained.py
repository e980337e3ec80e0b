"""Weights, with all that it takes to use them. Nothing here imports JAX."""

import dataclasses
import hashlib
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from input_pipeline.indexing import digests
from input_pipeline.indexing.digests import Seen
from input_pipeline.manifest import Manifest
from rn50.config import Config, settings, tuning
from rn50.errors import InputError
from rn50.models.spec import HEAD, ModelSpec, Tree
from rn50.run_folder.saved import SavedRun
from rn50.weights import classes

if TYPE_CHECKING:
    import flax.linen as nn

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Weights:
    """Trained weights with their class names and preprocessing.

    `variables` are Flax's, as NumPy arrays. `settings` are config keys with their values. A bare
    backbone has no `classes`.
    """

    origin: str
    variables: Tree
    classes: tuple[str, ...]
    settings: dict[str, Any]
    step: int = 0
    _run: SavedRun | None = None  # The run that they are from.
    _path: Path | None = None  # Of that run, or of their file.
    _seen: Seen | None = None  # The images that they know, where that was recorded.
    _counters: dict[str, Any] = dataclasses.field(default_factory=dict)  # PyTorch's, per norm.
    _training_only: Collection[tuple[str, ...]] = ()  # Paths of variables.
    _is_ema: bool = False  # Whether they are their run's moving average.
    _config: Config | None = None  # The one that has the code of a user's own model.
    _has_names: bool = True  # Whether `classes` came with them.
    _has_mean: bool = True  # Whether their file said how images are normalised.
    _remarks: Sequence[str] = ()  # On how their file was read.

    def __repr__(self) -> str:
        model = self.settings.get("model.module") or self.settings.get("model.name")
        return f"<Weights of {model} for {len(self.classes):,} classes, from {self.origin}>"

    @property
    def model(self) -> "nn.Module":
        """The Flax module, for `model.apply(variables, normalised_images, train=False)`."""
        require_head(self)
        spec = spec_of(self, self._config)
        return spec.family.build(spec, tuning.PLAIN)


def spec_of(weights: Weights, code: Config | None = None) -> ModelSpec:
    """The model and the preprocessing that came with the weights. `code` has any of the user's."""
    config = Config()
    if code:
        config.model.module, config.augment.test_time = code.model.module, code.augment.test_time
    require_module(weights, config)
    settings.update(config, weights.settings)
    return ModelSpec.of(config, weights.classes)


def flattened(tree: Tree, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """The arrays of nested dicts by their paths, in JAX's order."""
    if not isinstance(tree, Mapping):
        return {path: tree}
    return {
        p: leaf for key in sorted(tree) for p, leaf in flattened(tree[key], (*path, key)).items()
    }


def checksum(weights: Weights) -> str:
    """A short hash of their variables."""
    digest = hashlib.sha256()
    for leaf in flattened(weights.variables).values():
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()[:12]


def backbone(weights: Weights) -> Weights:
    """The weights without their head."""
    params = {name: layer for name, layer in weights.variables["params"].items() if name != HEAD}
    return dataclasses.replace(
        weights, variables=weights.variables | {"params": params}, classes=()
    )


def calibrated(weights: Weights, temperature: float) -> Weights:
    """The weights whose logits are these ones' over that temperature. It goes into the head."""
    if temperature == 1:
        return weights
    params = weights.variables["params"]
    head = {name: array / temperature for name, array in params[HEAD].items()}
    variables = weights.variables | {"params": params | {HEAD: head}}
    return dataclasses.replace(weights, variables=variables)


def require_head(weights: Weights) -> None:
    """Raises `InputError` for a bare backbone."""
    if not weights.classes:
        raise InputError(
            f"{weights.origin} is a backbone with no linear head, so it knows no classes. "
            "Fine-tune it as init_from, or give it to rn50 embed."
        )


def require_normalisation(weights: Weights) -> None:
    """Raises `InputError` for a bare ViT classifier, as those are published with either of two."""
    is_bare = weights.classes and not weights._has_mean
    if is_bare and weights.settings["model.name"].startswith("vit"):
        raise InputError(
            f"{weights.origin} does not say how its images are normalised. Give the model's "
            "whole folder, or its name on the hub. Or add --config.data.mean and "
            "--config.data.std, which rn50 export then stores. Both are 0.5,0.5,0.5 for Google's "
            "ViTs, and they are 0.485,0.456,0.406 and 0.229,0.224,0.225 for DeiT."
        )


def require_module(weights: Weights, config: Config) -> None:
    """Raises `InputError` if the weights are of a user's own model, and the config has none."""
    if (name := weights.settings.get("model.module")) and not config.model.module:
        raise InputError(
            f"{weights.origin} is of the model {name}, whose code is in the run's config file. "
            "Give that file as the config."
        )


def require_usable(weights: Weights, shapes: Tree, model: str) -> None:
    """Raises `InputError` unless they have just the variables that a model evaluates with."""
    used = {
        p: v for p, v in flattened(weights.variables).items() if p not in weights._training_only
    }
    _require_fit(used, flattened(shapes), weights.origin, model)


def first_variables(
    weights: Weights, spec: ModelSpec, shapes: Tree, data: Manifest | None = None
) -> Tree:
    """The variables that a run starts from, if its own have those shapes.

    Classes keep their part of the head by name, if the weights know all of the spec's, or if half
    of their own are among those. A new class then starts as the mean of the others.
    """
    params, wanted = dict(weights.variables["params"]), flattened(shapes)
    places = classes.match(spec.classes, weights.classes)
    if HEAD not in params and weights.classes not in ((), spec.classes):
        raise InputError(
            f"{weights.origin} has other classes than this data, and no layer called {HEAD} to "
            f"replace. Train it with its last layer named {HEAD}."
        )
    known = [place for place in places if place is not None]
    is_kept = len(known) == len(places) or 2 * len(known) >= max(1, len(weights.classes))
    if classes.are_only_numbers(spec.classes):  # They mean the same only in the same dataset.
        seen = (weights._seen or Seen()).trained
        is_kept &= bool(data and np.isin(digests.of(data.train)[:, 0], seen[:, 0]).any())
    if HEAD in params and is_kept:
        places = [-1 if place is None else place for place in places]
        params[HEAD] = {
            name: np.append(array, array[..., known].mean(-1, keepdims=True), -1)[..., places]
            for name, array in params[HEAD].items()
        }
    else:
        params.pop(HEAD, None)
        wanted = {path: leaf for path, leaf in wanted.items() if path[:2] != ("params", HEAD)}
    variables = weights.variables | {"params": params}
    model = "model.module" if spec.architecture.module else spec.architecture.name
    _require_fit(flattened(variables), wanted, weights.origin, model)
    head = "its own head" if HEAD in params else f"a new head for {len(spec.classes):,} classes"
    if HEAD in params and len(known) < len(places):
        head += f" for {len(known):,} of the {len(places):,} classes"
    _log.info(" ".join([f"Starting from {weights.origin}, with {head}.", *weights._remarks]))
    return variables


def _require_fit(found: Tree, wanted: Tree, origin: str, model: str) -> None:
    have, want = ({path: tuple(v.shape) for path, v in flat.items()} for flat in (found, wanted))
    if wrong := [path for path in want | have if have.get(path) != want.get(path)]:
        there, here = (shapes.get(wrong[0], "absent") for shapes in (have, want))
        raise InputError(
            f"{origin} does not fit {model}: {'/'.join(wrong[0])} is {there} there, and "
            f"should be {here}"
            + (f" ({len(wrong) - 1} more tensors differ)" if len(wrong) > 1 else "")
            + ". Use weights of that model, or leave model.name to the weights."
        )
