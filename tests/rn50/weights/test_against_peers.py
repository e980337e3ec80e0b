"""ViTs and ConvNeXts give what timm and Transformers give, from their files and in ours."""

import dataclasses
import os
from pathlib import Path

import jax
import numpy as np
import pytest

import rn50
from rn50.config import tuning
from rn50.data.batches import center_crop
from rn50.models.classifier import Classifier
from rn50.weights import tensor_files, trained
from tests.support import data, jobs

pytestmark = pytest.mark.slow

MODELS = {
    "timm-deit": "vit_tiny_patch16_224",
    "timm-deit3": "deit3_small_patch16_224",
    "timm-plain": "vit_small_patch16_plain",
    "timm-registers": "vit_small_patch14_reg4_dinov2",
    "timm-convnext": "convnext_tiny",
    "hf-vit": "vit_tiny_patch16_224",
    "hf-registers": "vit_small_patch14_reg4_dinov2",
    "hf-convnext": "convnext_tiny",
}


def in_pytorch(*arguments):
    if not (python := os.environ.get("TORCH_PYTHON")):
        pytest.skip("needs TORCH_PYTHON, a Python that has timm and transformers")
    jobs.Task([python, Path(__file__).with_name("peers.py"), *arguments]).expect(seconds=600)


def outputs_of(weights, images):
    """A backbone's are its features."""
    spec, variables = trained.spec_of(weights), weights.variables
    if not weights.classes:
        width = len(variables["params"]["norm"]["bias"])
        head = {"kernel": np.eye(width, dtype="f4"), "bias": np.zeros(width, "f4")}
        variables = {"params": variables["params"] | {"head": head}}
        spec = dataclasses.replace(spec, classes=("",) * width)
    forward = Classifier(spec, tuning=tuning.CPU).forward
    return jax.jit(forward)(variables, images)


def assert_gives(weights, folder):
    stored = np.load(folder / "outputs.npz")
    assert len(stored) == 4  # Two sizes.
    for key in (key for key in stored if key.startswith("images")):
        expected = stored[key.replace("images", "outputs")]
        assert np.ptp(expected, axis=0).max() > 0.01
        np.testing.assert_allclose(outputs_of(weights, stored[key]), expected, atol=1e-3, rtol=0)


def test_their_random_weights_give_their_logits_and_our_exports_load_strictly(tmp_path):
    in_pytorch("make", tmp_path)
    expected = {}
    for kind, name in MODELS.items():
        weights = rn50.load_weights(tmp_path / kind)
        assert weights.settings["model.name"] == name
        assert_gives(weights, tmp_path / kind)
        if kind in ("hf-registers", "hf-convnext"):  # timm has no such head, and a like ConvNeXt.
            continue
        stored = np.load(tmp_path / kind / "outputs.npz")
        size = 64 if "images64" in stored else 56
        weights = dataclasses.replace(weights, settings=weights.settings | {"data.eval_size": size})
        rn50.export(weights, tmp_path / f"{kind}.safetensors")
        line = tensor_files.torch_names(weights).constructor(trained.spec_of(weights))
        (tmp_path / f"{kind}.txt").write_text(line)
        np.save(tmp_path / f"{kind}.npy", stored[f"images{size}"])
        expected[kind] = stored[f"outputs{size}"]
    in_pytorch("exports", tmp_path)
    for kind, logits in expected.items():
        np.testing.assert_allclose(np.load(tmp_path / f"{kind}.out.npy"), logits, atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "facebook/dinov2-small",
        pytest.param("google/vit-base-patch16-224", marks=pytest.mark.recipes),
        pytest.param("microsoft/resnet-50", marks=pytest.mark.recipes),
    ],
)
def test_pretrained_weights_give_their_outputs_and_bring_their_preprocessing(name, tmp_path):
    (photo := data.picture(0, size=(300, 400))).save(tmp_path / "photo.png")
    in_pytorch("pretrained", tmp_path, tmp_path / "photo.png", name)
    weights, folder = rn50.load_weights(f"hf:{name}"), tmp_path / name.replace("/", "--")
    assert_gives(weights, folder)
    own = trained.spec_of(weights).preprocessing
    pixels = (center_crop(own).of(np.asarray(photo)) / 255 - own.mean) / own.std
    theirs = np.load(folder / "photo.npy")[0].transpose(1, 2, 0)
    np.testing.assert_allclose(pixels, theirs, atol=0.05)
