"""`ModelSpec`: all that it takes to rebuild a model and to feed it. It is a plain value."""

import abc
import dataclasses
import importlib
import re
import typing
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from rn50 import seams
from rn50.config import Config, DataConfig, ModelConfig
from rn50.config.settings import names_in
from rn50.config.tuning import Tuning
from rn50.errors import InputError

if TYPE_CHECKING:
    import flax.linen as nn

COLLECTIONS = ("params", "batch_stats")
HEAD = "head"  # The layer that gives the logits.
_ALL_BUT_HEAD = "backbone"
# The settings that a model cannot do without, and then all that weights are stored with.
MODEL_KEYS = (
    *("model.name", "model.blur_pool", "model.blur_max_pool", "model.norm_epsilon"),
    *("model.position_grid", "model.antialias_positions", "model.with_patch_mean"),
    *("data.mean", "data.std"),
)
KEYS = (
    *MODEL_KEYS,
    *("model.module", "data.train_size", "data.eval_size", "data.eval_crop_fraction"),
    *("data.eval_interpolation", "data.eval_flip", "data.exif_orientation", "data.multi_label"),
    *("data.transparency", "data.pixel_range", "data.whole_above_aspect"),
)
Tree = Any  # Nested dicts of arrays.
Tensors = dict[str, np.ndarray]  # By PyTorch's names.


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How a file becomes a model's input. The keys of `config.data` document these fields."""

    train_size: int
    early_sizes: tuple[int, ...]
    eval_size: int
    eval_crop_fraction: float
    eval_interpolation: str
    eval_flip: bool
    exif_orientation: bool
    transparency: str
    pixel_range: tuple[float, ...] | str
    whole_above_aspect: float | None
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @classmethod
    def of(cls, data: DataConfig) -> Self:
        """The preprocessing that those settings describe."""
        return cls(*(getattr(data, field.name) for field in dataclasses.fields(cls)))

    @property
    def eval_resize(self) -> int:
        """The short side that evaluation resizes an image to, before it crops `eval_size`."""
        return round(self.eval_size / self.eval_crop_fraction)

    @property
    def sizes(self) -> dict[str, int]:
        """The image sizes that the model must take, each by its key."""
        sizes = {"data.train_size": self.train_size, "data.eval_size": self.eval_size}
        return sizes | ({"data.early_sizes": min(self.early_sizes)} if self.early_sizes else {})


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """A model's architecture, its class names in label order, and its preprocessing."""

    architecture: ModelConfig
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    multi_label: bool
    test_time: seams.TestTimeAugmentation | None

    @classmethod
    def of(cls, config: Config, classes: Iterable[str]) -> Self:
        """The config's model, for those classes."""
        rest = Preprocessing.of(config.data), config.data.multi_label, config.augment.test_time
        return cls(config.model, tuple(classes), *rest)

    @property
    def family(self) -> "Family":
        """The module that defines the architecture. Asking for it imports JAX."""
        return family_named(self.architecture.family)

    def is_frozen(self, layer: str) -> bool:
        """Whether `model.freeze` covers that top-level layer."""
        return any(_covers(name, layer) for name in names_in(self.architecture.freeze))

    def require_freezable(self, layers: Sequence[str]) -> None:
        """Raises `InputError` if `model.freeze` names an unknown layer, or leaves none to train."""
        freeze = self.architecture.freeze
        for name in names_in(freeze):
            if not any(_covers(name, layer) for layer in layers):
                choices = ", ".join(dict.fromkeys(layer.partition("_")[0] for layer in layers))
                raise InputError(
                    f"model.freeze names {name}, and the model has no such layer. "
                    f"Use {_ALL_BUT_HEAD}, or some of {choices}."
                )
        if all(map(self.is_frozen, layers)):
            raise InputError(f"model.freeze={freeze} leaves nothing to train. Leave out a layer.")


class TorchNames(abc.ABC):
    """How torchvision, timm and Transformers name a family's models and their weights."""

    title: str  # Of the family, for messages.
    models: Sequence[str]  # Those of the family that one of them has.
    model_types: Sequence[str]  # What Transformers calls the family.
    head: str  # The standard name of the last layer.
    first_tensor: str  # A pattern for a name that each model has just once, and no other family.
    renamings: Sequence[tuple[str, str]] = ()  # Patterns that make any library's name standard.

    @abc.abstractmethod
    def identify(self, tensors: Tensors) -> dict[str, Any]:
        """The settings of the model that those standard tensors are nearest to."""

    @abc.abstractmethod
    def of_path(self, model: str, path: tuple[str, ...]) -> str:
        """The standard name of the variable at a path such as (`params`, `stem`, `kernel`)."""

    @abc.abstractmethod
    def pretrained(self, model: str) -> str | None:
        """Any weights of that model which can be downloaded, as `init_from` takes them."""

    def has(self, architecture: ModelConfig) -> bool:
        """Whether one of the libraries has just that architecture."""
        return architecture.name in self.models

    def has_architecture(self, name: str) -> bool:
        """Whether timm's model of that name is of the family."""
        return name.removeprefix("tv_") in self.models

    def described(self, about: dict[str, Any]) -> dict[str, Any]:
        """The settings in Transformers' config. A variant raises `NotImplementedError`."""
        return {}

    def prefixes(self, names: Iterable[str]) -> set[str]:
        """What comes before the family's own names, for each such model among those tensors."""
        pattern = re.compile(rf"(|.*?\.)(?:{self.first_tensor})")
        return {found[1] for name in names if (found := pattern.fullmatch(name))}

    def standard(self, tensors: Tensors) -> Tensors:
        """Any library's tensors under the names that `of_path` gives."""
        for pattern, replacement in self.renamings:
            tensors = {re.sub(pattern, replacement, name): own for name, own in tensors.items()}
        return tensors

    def exported(self, spec: ModelSpec, variables: Tree) -> tuple[Tree, dict[str, Any]]:
        """The variables with which PyTorch gives rn50's logits, and the settings that change."""
        return variables, {}

    def constructor(self, spec: ModelSpec) -> str:
        """The line of Python that makes the model there."""
        return f"timm.create_model({spec.architecture.name!r}, num_classes={len(spec.classes)})"


class Family(Protocol):
    """A module that defines models.

    Freezing and layer decay go by a model's top-level layers, in the order in which it calls them.
    """

    TORCH: TorchNames | None

    def build(self, spec: ModelSpec, tuning: Tuning) -> "nn.Module":
        """The Flax module, from normalised NHWC images and `train` to logits."""


def family_named(name: str) -> Family:
    """The family that a module of this package defines."""
    return typing.cast(Family, importlib.import_module(f"{__package__}.{name}"))


def _covers(name: str, layer: str) -> bool:
    """`stage1` covers `stage1_block1` and its like."""
    return f"{layer}_".startswith(f"{name}_") or (name == _ALL_BUT_HEAD and layer != HEAD)
