"""Run by PyTorch's Python. It stores small random models as their libraries do, with their logits.

With `exports`, it loads rn50's exports strictly, each by the line that rn50 gave for it.
"""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import load_file, save_file

torch.set_grad_enabled(False)
torch.manual_seed(0)


def randomised(model):
    """Otherwise the layer scales would hide the blocks, and the biases would all be 0."""
    for name, tensor in model.named_parameters():
        is_scale = tensor.ndim == 1 and not name.endswith("bias")
        fan_in = tensor[0].numel() if tensor.ndim in (2, 4) else 4
        tensor.uniform_(0.5, 1) if is_scale else tensor.normal_(0, fan_in**-0.5)
    return model.eval()


def store_outputs(folder, forward, sizes):
    images = {size: torch.randn(2, 3, size, size) for size in sizes}
    np.savez(
        folder / "outputs.npz",
        **{f"images{size}": own.permute(0, 2, 3, 1) for size, own in images.items()},
        **{f"outputs{size}": forward(own) for size, own in images.items()},
    )


def of_timm(folder, name, sizes, **options):
    model = randomised(timm.create_model(name, num_classes=3, **options))
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    view = {key: model.pretrained_cfg[key] for key in ("mean", "std")}
    about = {
        "architecture": name,
        "pretrained_cfg": {"input_size": [3, sizes[0], sizes[0]], **view},
    }
    (folder / "config.json").write_text(json.dumps(about))
    store_outputs(folder, model, sizes)


def of_transformers(folder, kind, sizes, options=None, **config):
    import transformers

    about = transformers.AutoConfig.for_model(kind, num_labels=3, **config)
    model = randomised(transformers.AutoModelForImageClassification.from_config(about))
    model.save_pretrained(folder)
    view = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(view))
    store_outputs(folder, lambda images: model(images, **options or {}).logits, sizes)


def pretrained(folder, name, photo):
    """Also what its own image processor makes of a photo."""
    import transformers
    from PIL import Image

    is_backbone = "dinov2" in name
    kind = transformers.AutoModel if is_backbone else transformers.AutoModelForImageClassification
    model = kind.from_pretrained(name).eval()
    options = {"interpolate_pos_encoding": True} if "vit" in name else {}
    key = "pooler_output" if is_backbone else "logits"
    folder.mkdir()
    store_outputs(folder, lambda x: model(x, **options)[key], (224, 112))
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    np.save(folder / "photo.npy", processor(Image.open(photo), return_tensors="np").pixel_values)


SMALL = {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 14, "image_size": 70}
TINY = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
ANY_SIZE = {"dynamic_img_size": True}
PLAIN = {"class_token": False, "global_pool": "avg", "fc_norm": False}


def make(root):
    of_timm(root / "timm-deit", "deit_tiny_patch16_224", (64, 96), img_size=64, **ANY_SIZE)
    of_timm(root / "timm-deit3", "deit3_small_patch16_224", (64, 32), **ANY_SIZE)
    of_timm(root / "timm-plain", "vit_small_patch16_224", (64, 32), **ANY_SIZE, **PLAIN)
    of_timm(root / "timm-registers", "vit_small_patch14_reg4_dinov2", (56, 28), **ANY_SIZE)
    of_timm(root / "timm-convnext", "convnext_tiny", (64, 45))
    of_transformers(root / "hf-vit", "vit", (224, 64), {"interpolate_pos_encoding": True}, **TINY)
    of_transformers(root / "hf-registers", "dinov2_with_registers", (56, 84), **SMALL)
    of_transformers(root / "hf-convnext", "convnext", (64, 32))


def exports(root):
    for file in root.glob("*.txt"):
        model = eval(file.read_text(), {"timm": timm, "torch": torch, "functools": functools})
        model.load_state_dict(load_file(file.with_suffix(".safetensors")), strict=True)
        images = torch.from_numpy(np.load(file.with_suffix(".npy"))).permute(0, 3, 1, 2)
        np.save(file.with_suffix(".out.npy"), model.eval()(images))


if __name__ == "__main__":
    work, root, *rest = sys.argv[1:]
    if work == "pretrained":
        for name in rest[1:]:
            pretrained(Path(root, name.replace("/", "--")), name, rest[0])
    else:
        {"make": make, "exports": exports}[work](Path(root))
