"""ConvNeXt (Liu et al., 2022), and its weights' names."""

import re
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from rn50.config.tuning import Tuning
from rn50.errors import InputError
from rn50.models.kernels.convolution import depthwise
from rn50.models.layers import BundledModel, gelu, patches, shared_options, unless_skipped
from rn50.models.spec import HEAD, ModelSpec, Tensors, TorchNames

_STRIDE = 32  # Of the whole model.
_FIRST_LAYER_SCALE = 1e-6
_SMALL = nn.initializers.truncated_normal(0.02)


class Architecture(NamedTuple):
    """The blocks in each stage, and the first stage's width, which each later one doubles."""

    blocks: tuple[int, ...]
    width: int


ARCHITECTURES = {
    "convnext_tiny": Architecture((3, 3, 9, 3), 96),
    "convnext_small": Architecture((3, 3, 27, 3), 96),
    "convnext_base": Architecture((3, 3, 27, 3), 128),
    "convnext_large": Architecture((3, 3, 27, 3), 192),
}


class Downsample(nn.Module):
    """A layer over patches that do not overlap. The stem's norm follows it, and any other leads."""

    width: int
    is_stem: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """The image at a quarter of its side in the stem, and elsewhere at half."""
        norm = nn.LayerNorm(dtype=x.dtype, name="norm")
        if self.is_stem:
            return norm(patches(self, x, 4, self.width, _SMALL))
        return patches(self, norm(x), 2, self.width, _SMALL)


class Block(nn.Module):
    """A 7x7 depthwise convolution, a layer norm, an MLP and a scale, added to the input."""

    skip_probability: float
    tuning: Tuning

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """The block's result."""
        width, dtype = x.shape[-1], x.dtype
        kernel = self.param("kernel", _SMALL, (7, 7, 1, width))
        bias = self.param("bias", nn.initializers.zeros, (width,))
        y = depthwise(x, kernel.astype(dtype), self.tuning) + bias.astype(dtype)
        y = nn.LayerNorm(dtype=dtype, name="norm")(y)
        y = gelu(nn.Dense(4 * width, dtype=dtype, kernel_init=_SMALL, name="fc1")(y))
        y = nn.Dense(width, dtype=dtype, kernel_init=_SMALL, name="fc2")(y)
        scale = self.param("layer_scale", nn.initializers.constant(_FIRST_LAYER_SCALE), (width,))
        return x + unless_skipped(y * scale.astype(dtype), self.skip_probability)


class ConvNeXt(BundledModel):
    """A ConvNeXt of that architecture."""

    architecture: Architecture
    stochastic_depth: float = 0.0

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        """The logits of those images."""
        blocks, width = self.architecture
        skips = iter(np.linspace(0, train * self.stochastic_depth, sum(blocks)).tolist())
        for stage, count in enumerate(blocks, 1):
            name = "stem" if stage == 1 else f"stage{stage}_downsample"
            x = Downsample(width * 2 ** (stage - 1), is_stem=stage == 1, name=name)(x)
            for block in range(1, count + 1):
                x = Block(next(skips), self.tuning, name=f"stage{stage}_block{block}")(x)
        return self.classify(nn.LayerNorm(name="norm")(x.mean((1, 2), dtype=jnp.float32)))


def build(spec: ModelSpec, tuning: Tuning) -> nn.Module:
    """The spec's ConvNeXt."""
    own = spec.architecture
    for key, size in spec.preprocessing.sizes.items():
        if size < _STRIDE:
            raise InputError(f"{key}={size} is too small for {own.name}. Use {_STRIDE} or more.")
    return ConvNeXt(ARCHITECTURES[own.name], own.stochastic_depth, **shared_options(spec, tuning))


class _TorchNames(TorchNames):
    """timm's names are the standard. Transformers and the authors have their own."""

    title = "ConvNeXt"
    models = tuple(ARCHITECTURES)
    model_types = ("convnext",)
    head = "head.fc"
    first_tensor = (
        r"(?:convnext\.)?(?:encoder\.)?stages\.0\.(?:\w+\.)?0\.(?:gamma|layer_scale_parameter)"
    )
    renamings = (
        (r"^(convnext\.)?(encoder\.)?", ""),
        (r"^embeddings\.patch_embeddings", "stem.0"),
        (r"^embeddings\.layernorm", "stem.1"),
        (r"^downsample_layers\.0", "stem"),
        (r"^downsample_layers\.(\d)|^stages\.(\d)\.downsampling_layer", r"stages.\1\2.downsample"),
        (r"^(stages\.\d)\.(?:layers\.)?(\d+)", r"\1.blocks.\2"),
        (r"^(layer)?norm\.", "head.norm."),
        (r"^(classifier|head)\.(weight|bias)", r"head.fc.\2"),
        (r"layernorm", "norm"),
        (r"dwconv", "conv_dw"),
        (r"pwconv", "mlp.fc"),
        (r"layer_scale_parameter", "gamma"),
    )

    def identify(self, tensors: Tensors) -> dict[str, Any]:
        width = len(tensors.get("stem.0.weight", ()))
        depth = sum(name.endswith(".gamma") for name in tensors)

        def distance(model: str) -> tuple[int, int]:
            own = ARCHITECTURES[model]
            return abs(own.width - width), abs(sum(own.blocks) - depth)

        return {"model.name": min(self.models, key=distance)}

    def of_path(self, model: str, path: tuple[str, ...]) -> str:
        _, layer, *inner, leaf = path
        stage, block = (int(number) - 1 for number in [*re.findall(r"\d+", layer), 0, 0][:2])
        within = f"stages.{stage}.blocks.{block}"
        if leaf == "layer_scale":
            return f"{within}.gamma"
        if layer in (HEAD, "norm"):
            module = self.head if layer == HEAD else "head.norm"
        elif layer == "stem":
            module = f"stem.{len(inner)}"
        elif layer.endswith("downsample"):
            module = f"stages.{stage}.downsample.{1 - len(inner)}"
        else:
            module = f"{within}.{inner[0].replace('fc', 'mlp.fc') if inner else 'conv_dw'}"
        return f"{module}.{'bias' if leaf == 'bias' else 'weight'}"

    def pretrained(self, model: str) -> str:
        return f"hf:timm/{model}.fb_in1k"


TORCH = _TorchNames()
