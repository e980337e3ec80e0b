"""The vision transformer (Dosovitskiy et al., 2021), and its weights' names.

One model covers the original and DeiT, DeiT III, DINOv2 with or without registers, and the plain
ViT of Beyer et al. (2022). Each has timm's name, which also says what it is made of.
"""

import functools
import math
import re
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rn50.config import ModelConfig
from rn50.config.sections import VITS
from rn50.config.tuning import Tuning
from rn50.errors import InputError
from rn50.models.layers import BundledModel, gelu, patches, shared_options, unless_skipped
from rn50.models.spec import ModelSpec, Tensors, TorchNames, Tree

_WIDTHS = {"tiny": 192, "small": 384, "base": 768, "large": 1024}
_HEAD_WIDTH = 64
_FIRST_LAYER_SCALE = 1e-5
_XAVIER, _SMALL = nn.initializers.xavier_uniform(), nn.initializers.normal(0.02)


class Architecture(NamedTuple):
    """What tells one ViT from another."""

    width: int
    depth: int
    patch: int
    grid: int  # It has positions for a square of patches with this side.
    is_plain: bool  # It has fixed positions and no class token, and averages its patches.
    class_position: bool  # Whether the class token has a position, which comes first.
    layer_scale: bool
    registers: int

    @classmethod
    def named(cls, name: str, grid: int | None = None) -> Self:
        """The one that a name such as `vit_small_patch14_reg4_dinov2` describes."""
        kind, size, patches, *rest = name.split("_")
        patch, is_dinov2 = int(patches.removeprefix("patch")), "dinov2" in rest
        return cls(
            width=_WIDTHS[size],
            depth=24 if size == "large" else 12,
            patch=patch,
            grid=grid or (518 if is_dinov2 else 224) // patch,
            is_plain="plain" in rest,
            class_position=kind == "vit" and {"plain", "reg4"}.isdisjoint(rest),
            layer_scale=is_dinov2 or kind == "deit3",
            registers=4 * ("reg4" in rest),
        )


class Stem(nn.Module):
    """From images to tokens: the class token, any registers, and then the patches."""

    architecture: Architecture
    antialias: bool

    @nn.compact
    def __call__(self, images: Array) -> Array:
        """The tokens, with positions that are resized to the images' grid of patches."""
        own, width = self.architecture, self.architecture.width
        _require_whole_patches(own, "The image size", *images.shape[1:3])
        x = patches(self, images, own.patch, width, _XAVIER)
        count, rows, columns, _ = x.shape
        shape = 1, own.class_position + own.grid**2, width
        positions = self.param("positions", _sines_and_cosines if own.is_plain else _SMALL, shape)
        positions = resized(positions, own, (rows, columns), self.antialias).astype(x.dtype)
        x = x.reshape(count, -1, width)
        if own.is_plain:
            return x + lax.stop_gradient(positions)

        def tokens(name: str, length: int) -> Array:
            learnt = self.param(name, _SMALL, (1, length, width)).astype(x.dtype)
            return jnp.broadcast_to(learnt, (count, length, width))

        first = [tokens("class_token", 1)]
        if own.class_position:
            return jnp.concatenate([*first, x], axis=1) + positions
        if own.registers:
            first.append(tokens("registers", own.registers))
        return jnp.concatenate([*first, x + positions], axis=1)


class Block(nn.Module):
    """Attention and then an MLP. Each follows a layer norm, and is added to its input."""

    layer_scale: bool
    norm_epsilon: float
    skip_probability: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """The tokens after this block."""
        width = x.shape[-1]
        dense = functools.partial(nn.Dense, dtype=x.dtype, kernel_init=_XAVIER)
        norm = functools.partial(nn.LayerNorm, self.norm_epsilon, x.dtype)

        def branch(name: str, y: Array) -> Array:
            if self.layer_scale:
                first = nn.initializers.constant(_FIRST_LAYER_SCALE)
                y *= self.param(name, first, (width,)).astype(y.dtype)
            return unless_skipped(y, self.skip_probability)

        y = attention(dense(3 * width, name="qkv")(norm(name="norm1")(x)))
        x += branch("scale1", dense(width, name="projection")(y))
        y = gelu(dense(4 * width, name="fc1")(norm(name="norm2")(x)))
        return x + branch("scale2", dense(width, name="fc2")(y))


class ViT(BundledModel):
    """A ViT of that architecture."""

    architecture: Architecture
    norm_epsilon: float = 1e-6
    antialias_positions: bool = True
    with_patch_mean: bool = False
    stochastic_depth: float = 0.0

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        """The logits of those images, whose sides may be any multiple of the patch's."""
        own = self.architecture
        x = Stem(own, self.antialias_positions, name="stem")(x)
        skip_probabilities = np.linspace(0, train * self.stochastic_depth, own.depth).tolist()
        for number, skip in enumerate(skip_probabilities, 1):
            x = Block(own.layer_scale, self.norm_epsilon, skip, name=f"block{number}")(x)
        x = nn.LayerNorm(self.norm_epsilon, jnp.float32, name="norm")(x)
        if own.is_plain:
            return self.classify(x.mean(1))
        features = [x[:, 0], *[x[:, 1 + own.registers :].mean(1)] * self.with_patch_mean]
        return self.classify(jnp.concatenate(features, axis=1))


def attention(qkv: Array) -> Array:
    """Self-attention, from each token's queries, keys and values end to end."""
    count, length, width = *qkv.shape[:2], qkv.shape[2] // 3
    heads = (qkv[..., part * width : (part + 1) * width] for part in range(3))
    query, key, value = (x.reshape(count, length, -1, _HEAD_WIDTH) for x in heads)
    if _has_fused_attention(qkv):
        return _fused_attention(query, key, value).reshape(count, length, width)
    query, key, value = (x.swapaxes(1, 2) for x in (query * _HEAD_WIDTH**-0.5, key, value))
    scores = jnp.einsum("nhqd,nhkd->nhqk", query, key, preferred_element_type=jnp.float32)
    y = jnp.einsum("nhqk,nhkd->nhqd", jax.nn.softmax(scores).astype(qkv.dtype), value)
    return y.swapaxes(1, 2).reshape(count, length, width)


def resized(positions: Array, own: Architecture, grid: tuple[int, int], antialias: bool) -> Array:
    """The positions for another grid of patches. PyTorch has a cubic of each kind."""
    if grid == (own.grid, own.grid):
        return positions
    first, square = positions[:, : int(own.class_position)], positions[0, -(own.grid**2) :]
    method = "cubic" if antialias else "cubic-pytorch"
    square = square.reshape(own.grid, own.grid, own.width)
    square = jax.image.resize(square, (*grid, own.width), method, antialias)
    return jnp.concatenate([first, square.reshape(1, -1, own.width)], axis=1)


def build(spec: ModelSpec, tuning: Tuning) -> nn.Module:
    """The spec's ViT."""
    own, sizes = spec.architecture, spec.preprocessing
    architecture = _architecture_of(own)
    for key, size in sizes.sizes.items():
        _require_whole_patches(architecture, key, size)
    _require_whole_patches(architecture, "data.early_sizes", *sizes.early_sizes)
    options = own.norm_epsilon, own.antialias_positions, own.with_patch_mean, own.stochastic_depth
    return ViT(architecture, *options, **shared_options(spec, tuning))


def _architecture_of(model: ModelConfig) -> Architecture:
    return Architecture.named(model.name, model.position_grid)


def _fused_attention(query: Array, key: Array, value: Array) -> Array:
    """JAX trains cuDNN's kernel only on an even number of tokens, so it may get a masked one."""
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    if (length := query.shape[1]) % 2 == 0:
        return attend(query, key, value)
    # JAX maps the kernel over groups only if its lengths are mapped too, as the queries are.
    lengths = jnp.where(query[:, 0, 0, 0] > 0, length, length)
    padded = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in (query, key, value))
    return attend(*padded, query_seq_lengths=lengths, key_value_seq_lengths=lengths)[:, :length]


def _has_fused_attention(x: Array) -> bool:
    """cuDNN has it for the cards that have bfloat16. Asking for the backend would start JAX."""
    return x.dtype == jnp.bfloat16 and "cuda" in (jax.config.values["jax_platforms"] or "")


def _require_whole_patches(own: Architecture, what: str, *sides: int) -> None:
    for side in (side for side in sides if side % own.patch):
        below = max(own.patch, side - side % own.patch)
        raise InputError(
            f"{what} is {side}, which is no multiple of this ViT's patches of {own.patch} px. "
            f"Use {below} or {below + own.patch}."
        )


def _sines_and_cosines(_: Array, shape: tuple[int, ...]) -> Array:
    count, width = shape[1:]
    places = np.indices((math.isqrt(count),) * 2).reshape(2, -1, 1)
    y, x = places * 1e-4 ** np.linspace(0, 1, width // 4)
    return jnp.float32(np.hstack([np.sin(x), np.cos(x), np.sin(y), np.cos(y)])[None])


class _TorchNames(TorchNames):
    """timm's names are the standard. Meta's are nearly the same, and Transformers has its own."""

    title = "ViT (plain, DeiT and DINOv2)"
    models = VITS
    model_types = ("vit", "dinov2", "dinov2_with_registers")
    head = "head"
    first_tensor = r"(?:(?:vit|dinov2\w*)\.)?embeddings\.cls_token|patch_embed\.proj\.weight"
    renamings = (
        (r"^(vit|dinov2\w*)\.", ""),
        (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
        (r"^embeddings\.position_embeddings", "pos_embed"),
        (r"^embeddings\.", ""),
        (r"^register_tokens", "reg_token"),
        (r"^encoder\.layer\.", "blocks."),
        (r"layernorm_before", "norm1"),
        (r"layernorm_after", "norm2"),
        (r"attention\.attention", "attn"),
        (r"attention\.output\.dense", "attn.proj"),
        (r"intermediate\.dense", "mlp.fc1"),
        (r"output\.dense", "mlp.fc2"),
        (r"layer_scale(\d)\.lambda1|gamma_(\d)", r"ls\1\2.gamma"),
        (r"^layernorm\.", "norm."),
        (r"^classifier\.", "head."),
    )
    _IN_THE_STEM = (
        *(("kernel", "patch_embed.proj.weight"), ("bias", "patch_embed.proj.bias")),
        *(("positions", "pos_embed"), ("class_token", "cls_token"), ("registers", "reg_token")),
    )
    _IN_A_BLOCK = (
        *(("qkv", "attn.qkv"), ("projection", "attn.proj"), ("fc1", "mlp.fc1"), ("fc2", "mlp.fc2")),
        *(("scale1", "ls1.gamma"), ("scale2", "ls2.gamma")),
    )

    def has(self, architecture: ModelConfig) -> bool:
        return not architecture.with_patch_mean

    def has_architecture(self, name: str) -> bool:
        return re.sub(r"_\d{3}$", "_224", name.replace("deit_", "vit_")) in self.models

    def standard(self, tensors: Tensors) -> Tensors:
        """With registers, timm folds the class token's position into the token."""
        own = super().standard(tensors)
        own = {n: t for n, t in own.items() if not n.startswith(("mask_token", "pooler."))}
        for query in [name for name in own if ".attn.query." in name]:
            parts = [query.replace("query", part) for part in ("query", "key", "value")]
            if all(part in own for part in parts):
                own[query.replace("query", "qkv")] = np.concatenate([own.pop(p) for p in parts])
        if {"reg_token", "cls_token", "pos_embed"} <= own.keys():
            first, own["pos_embed"] = np.split(own["pos_embed"], [-(_grid_in(own) ** 2)], axis=1)
            own["cls_token"] = own["cls_token"] + first.sum(1, keepdims=True)
        return own

    def identify(self, tensors: Tensors) -> dict[str, Any]:
        width, *_, patch = np.shape(tensors.get("patch_embed.proj.weight", [[0]]))
        depth = sum(name.endswith(".norm1.weight") for name in tensors)
        marks = "cls_token" not in tensors, "blocks.0.ls1.gamma" in tensors, "reg_token" in tensors

        def distance(model: str) -> tuple[object, ...]:
            own = Architecture.named(model)
            kind = own.is_plain, own.layer_scale, bool(own.registers)
            return abs(own.width - width), abs(own.patch - patch), kind != marks, own.depth != depth

        name, grid = min(self.models, key=distance), _grid_in(tensors)
        return {
            "model.name": name,
            "model.position_grid": None if grid in (0, Architecture.named(name).grid) else grid,
            "model.with_patch_mean": np.shape(tensors.get("head.weight", ()))[1:] == (2 * width,),
        }

    def described(self, about: dict[str, Any]) -> dict[str, Any]:
        if about.get("hidden_size", 0) != _HEAD_WIDTH * about.get("num_attention_heads", 0):
            raise NotImplementedError(f"a ViT whose heads are not {_HEAD_WIDTH} wide")
        return {
            "model.norm_epsilon": about.get("layer_norm_eps", 1e-12),
            "model.antialias_positions": about["model_type"] == "dinov2_with_registers",
        }

    def of_path(self, model: str, path: tuple[str, ...]) -> str:
        _, layer, *inner = path
        if layer == "stem":
            return dict(self._IN_THE_STEM)[inner[0]]
        names = dict(self._IN_A_BLOCK, kernel="weight", scale="weight")
        layer = re.sub(r"block(\d+)", lambda found: f"blocks.{int(found[1]) - 1}", layer)
        return ".".join([layer, *(names.get(name, name) for name in inner)])

    def exported(self, spec: ModelSpec, variables: Tree) -> tuple[Tree, dict[str, Any]]:
        """Since timm always antialiases, other positions go as they are at `data.eval_size`."""
        if spec.architecture.antialias_positions:
            return variables, {}
        own, params = _architecture_of(spec.architecture), variables["params"]
        grid = spec.preprocessing.eval_size // own.patch
        positions = resized(params["stem"]["positions"], own, (grid, grid), antialias=False)
        params = params | {"stem": params["stem"] | {"positions": np.asarray(positions)}}
        return variables | {"params": params}, {"model.position_grid": grid}

    def constructor(self, spec: ModelSpec) -> str:
        model, own = spec.architecture, _architecture_of(spec.architecture)
        size = own.grid * own.patch if model.antialias_positions else spec.preprocessing.eval_size
        norm = f"functools.partial(torch.nn.LayerNorm, eps={model.norm_epsilon})"
        arguments = (
            f"{model.name.replace('plain', '224')!r}, num_classes={len(spec.classes)}",
            f"img_size={size}, dynamic_img_size=True",
            *["class_token=False, global_pool='avg', fc_norm=False"] * own.is_plain,
            *[f"norm_layer={norm}"] * (model.norm_epsilon != ModelConfig().norm_epsilon),
        )
        return f"timm.create_model({', '.join(arguments)})"

    def pretrained(self, model: str) -> str | None:
        if "plain" in model:
            return None
        tag = "lvd142m" if "dinov2" in model else "augreg_in21k_ft_in1k"
        return f"hf:timm/{model}.{'fb_in1k' if 'deit3' in model else tag}"


def _grid_in(tensors: Tensors) -> int:
    positions = tensors.get("pos_embed")
    return math.isqrt(positions.shape[1]) if positions is not None and positions.ndim == 3 else 0


TORCH = _TorchNames()
