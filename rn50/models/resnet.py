"""ResNet v1.5 (He et al., 2015, with the stride on the 3x3 convolution), and its weights' names."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rn50.config import ModelConfig
from rn50.config.tuning import Tuning
from rn50.models.kernels import pooling
from rn50.models.layers import BundledModel, ConvNorm, shared_options, unless_skipped
from rn50.models.spec import HEAD, ModelSpec, Tensors, TorchNames


class Architecture(NamedTuple):
    """What tells one ResNet from another: its depth, its kind of block and its stem."""

    blocks: tuple[int, ...]  # In each stage.
    bottleneck: bool
    width: int = 64
    small_images: bool = False  # A 3x3 stem that keeps the resolution.
    is_d: bool = False  # ResNet-D (He et al., 2018): a deep stem, and shortcuts that average.
    pads_shortcuts: bool = False  # They have no parameters, and new channels get zeros.


ARCHITECTURES = {
    "resnet8": Architecture((1, 1, 1), bottleneck=False, width=16, small_images=True),
    "resnet20": Architecture(
        (3, 3, 3), bottleneck=False, width=16, small_images=True, pads_shortcuts=True
    ),
    "resnet18": Architecture((2, 2, 2, 2), bottleneck=False),
    "resnet34": Architecture((3, 4, 6, 3), bottleneck=False),
    "resnet50": Architecture((3, 4, 6, 3), bottleneck=True),
    "resnet101": Architecture((3, 4, 23, 3), bottleneck=True),
    "resnet152": Architecture((3, 8, 36, 3), bottleneck=True),
}
ARCHITECTURES |= {
    f"{name}d": plain._replace(is_d=True)
    for name, plain in ARCHITECTURES.items()
    if not plain.small_images
}


class DeepStem(nn.Module):
    """ResNet-D's three 3x3 convolutions, in place of one 7x7."""

    width: int
    layer: Callable[..., ConvNorm]
    max_pool: Callable[[jax.Array], jax.Array] | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """The stem's result, after any `max_pool`."""
        x = self.layer(self.width // 2, 3, stride=2, name="conv1")(x)
        x = self.layer(self.width // 2, 3, name="conv2")(x)
        return self.layer(self.width, 3, max_pool=self.max_pool, name="conv3")(x)


class Block(nn.Module):
    """Two 3x3 convolutions, or a 1x1, 3x3, 1x1 bottleneck, added to a shortcut."""

    width: int
    stride: int
    bottleneck: bool
    last_scale: float
    layer: Callable[..., ConvNorm]
    averages_shortcut: bool = False
    pads_shortcut: bool = False
    skip_probability: float = 0.0  # Stochastic depth: an image's chance to take the shortcut alone.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """The block's result. Where the shape changes, the shortcut is padded or convolved."""
        layer, width, stride = self.layer, self.width, self.stride
        ending = {"initial_scale": self.last_scale, "relu": not self.skip_probability}
        if self.bottleneck:
            y = layer(width, 1, name="conv1")(x)
            y = layer(width, 3, stride, name="conv2")(y)
            last = layer(4 * width, 1, **ending, name="conv3")
        else:
            y = layer(width, 3, stride, name="conv1")(x)
            last = layer(width, 3, **ending, name="conv2")

        if stride > 1 and self.pads_shortcut:
            x = lax.slice(x, (0,) * 4, x.shape, (1, stride, stride, 1))
            x = jnp.pad(x, [(0, 0)] * 3 + [(0, last.features - x.shape[-1])])
        elif stride > 1 or x.shape[-1] != last.features:
            if stride > 1 and self.averages_shortcut:
                x, stride = pooling.halved(x), 1
            x = layer(last.features, 1, stride, relu=False, name="shortcut")(x)
        if self.skip_probability:
            return nn.relu(x + unless_skipped(last(y), self.skip_probability))
        return last(y, shortcut=x)


class ResNet(BundledModel):
    """A ResNet v1.5 of that architecture, with torchvision's layers and padding."""

    architecture: Architecture
    zero_init_residual: bool = True
    blur_max_pool: bool = False
    stochastic_depth: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        """The logits of those images. With `train`, batch norm uses their own statistics."""
        blocks, bottleneck, width, small_images, is_d, pads_shortcuts = self.architecture
        layer = self.layer(train)
        max_pool = pooling.indexed if self.tuning.indexed_pool else pooling.plain

        if small_images:
            x = layer(width, 3, name="stem")(x)
        else:
            pool = None if self.blur_max_pool else max_pool
            if is_d:
                x = DeepStem(width, layer, pool, name="stem")(x)
            else:
                x = layer(width, 7, stride=2, max_pool=pool, name="stem")(x)
            x = x if pool else pooling.blurred(max_pool, x)

        skip_probabilities = iter(
            np.linspace(0, train * self.stochastic_depth, sum(blocks)).tolist()
        )
        for stage, count in enumerate(blocks):
            for block in range(count):
                x = Block(
                    width=width * 2**stage,
                    stride=2 if stage > 0 and block == 0 else 1,
                    bottleneck=bottleneck,
                    last_scale=0.0 if self.zero_init_residual else 1.0,
                    layer=layer,
                    averages_shortcut=is_d,
                    pads_shortcut=pads_shortcuts,
                    skip_probability=next(skip_probabilities),
                    name=f"stage{stage + 1}_block{block + 1}",
                )(x)

        return self.classify(x.mean((1, 2), dtype=jnp.float32))


def build(spec: ModelSpec, tuning: Tuning) -> nn.Module:
    """The spec's ResNet."""
    own = spec.architecture
    options = own.zero_init_residual, own.blur_max_pool, own.stochastic_depth
    return ResNet(ARCHITECTURES[own.name], *options, **shared_options(spec, tuning))


class _TorchNames(TorchNames):
    """torchvision's names are the standard, and timm's for a ResNet-D."""

    title = "ResNet"
    models = tuple(name for name, own in ARCHITECTURES.items() if not own.small_images)
    model_types = ("resnet",)
    head = "fc"
    first_tensor = (
        r"(?:(?:layer1|4)\.0\.conv1|(?:resnet\.)?embedder\.embedder\.convolution)\.weight"
    )

    _SEQUENTIAL = (("0", "conv1"), ("1", "bn1"), *((str(3 + n), f"layer{n}") for n in range(1, 5)))
    _TRANSFORMERS = re.compile(
        r"(?:resnet\.)?"
        r"(?:embedder\.embedder|encoder\.stages\.(\d+)\.layers\.(\d+)\.(?:layer\.(\d+)|shortcut))"
        r"\.(convolution|normalization)\.(\w+)"
    )
    _DEEP_STEM = (("conv1.0", "conv1.1"), ("conv1.3", "conv1.4"), ("conv1.6", "bn1"))

    def has(self, architecture: ModelConfig) -> bool:
        is_blurred = architecture.blur_pool or architecture.blur_max_pool
        return architecture.name in self.models and not is_blurred

    def described(self, about: dict[str, Any]) -> dict[str, Any]:
        if about.get("downsample_in_bottleneck") or about.get("downsample_in_first_stage"):
            raise NotImplementedError("a ResNet with other strides than v1.5's")
        return {}

    def standard(self, tensors: Tensors) -> Tensors:
        return {self._standard(name): tensor for name, tensor in tensors.items()}

    def _standard(self, name: str) -> str:
        if not (found := self._TRANSFORMERS.fullmatch(name)):
            first, dot, rest = re.sub(r"^classifier\.1\.", "fc.", name).partition(".")
            return dict(self._SEQUENTIAL).get(first, first) + dot + rest
        stage, block, number, kind, leaf = found.groups()
        is_conv = kind == "convolution"
        part = f"{'conv' if is_conv else 'bn'}{int(number or 0) + 1}"
        if stage is None:
            return f"{part}.{leaf}"
        part = part if number else f"downsample.{0 if is_conv else 1}"
        return f"layer{int(stage) + 1}.{block}.{part}.{leaf}"

    def identify(self, tensors: Tensors) -> dict[str, Any]:
        def distance(model: str) -> int:
            blocks, bottleneck, *_ = ARCHITECTURES[model]
            convolutions = {
                f"layer{stage}.{block}.conv{number + 1}.weight"
                for stage, count in enumerate(blocks, 1)
                for block in range(count)
                for number in range(3 if bottleneck else 2)
            }
            return len(convolutions ^ {name for name in tensors if ".conv" in name})

        is_d = "conv1.0.weight" in tensors
        alike = (model for model in self.models if ARCHITECTURES[model].is_d == is_d)
        return {"model.name": min(alike, key=distance)}

    def of_path(self, model: str, path: tuple[str, ...]) -> str:
        """In a ResNet-D, timm numbers the stem's layers, and a shortcut's after its pool."""
        _, layer, *inner, leaf = path
        is_conv, is_d = leaf == "kernel", ARCHITECTURES[model].is_d
        if layer == HEAD:
            module = self.head
        elif layer == "stem":
            pair = self._DEEP_STEM[int(inner[0][-1]) - 1] if is_d else ("conv1", "bn1")
            module = pair[not is_conv]
        else:
            stage, block = map(int, re.findall(r"\d+", layer))
            part = f"downsample.{is_d + (not is_conv)}"
            if inner != ["shortcut"]:
                part = inner[0] if is_conv else inner[0].replace("conv", "bn")
            module = f"layer{stage}.{block - 1}.{part}"
        leaves = {"bias": "bias", "mean": "running_mean", "var": "running_var"}
        return f"{module}.{leaves.get(leaf, 'weight')}"

    def constructor(self, spec: ModelSpec) -> str:
        if ARCHITECTURES[model := spec.architecture.name].is_d:
            return super().constructor(spec)
        return f"torchvision.models.{model}(num_classes={len(spec.classes)})"

    def pretrained(self, model: str) -> str:
        return f"hf:timm/{model}.{'ra2' if ARCHITECTURES[model].is_d else 'a1'}_in1k"


TORCH = _TorchNames()
