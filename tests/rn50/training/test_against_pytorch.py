"""timm's ResNet-50 weights in the real model and step, against numbers from PyTorch in float64."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax import traverse_util

from input_pipeline import batches
from input_pipeline.crops import CenterCrop
from input_pipeline.index import Split
from rn50.config import Config
from rn50.models import tuning
from rn50.training.loss_scale import LossScale
from rn50.training.recipe import Recipe
from rn50.training.replicas import Replicas
from rn50.training.state import TrainState
from rn50.training.step import train_step
from tests.support import data

pytestmark = pytest.mark.slow

IMAGES = np.random.default_rng(0).standard_normal((8, 96, 96, 3)).astype(np.float32)
FORMS = pytest.mark.parametrize("form", [tuning.GPU, tuning.CPU], ids=["gpu", "cpu"])


@pytest.fixture(scope="module")
def variables():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    tensors = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    layers = {("stem",): ("conv1", "bn1")}
    for stage, blocks in enumerate((3, 4, 6, 3), 1):
        for block in range(blocks):
            ours, theirs = f"stage{stage}_block{block + 1}", f"layer{stage}.{block}"
            layers |= {(ours, f"conv{n}"): (f"{theirs}.conv{n}", f"{theirs}.bn{n}") for n in "123"}
            if block == 0:
                layers[ours, "shortcut"] = f"{theirs}.downsample.0", f"{theirs}.downsample.1"
    flat = {
        ("params", "head", "kernel"): tensors["fc.weight"].T,
        ("params", "head", "bias"): tensors["fc.bias"],
    }
    for path, (conv, norm) in layers.items():
        flat["params", *path, "kernel"] = tensors[f"{conv}.weight"].transpose(2, 3, 1, 0)
        flat["params", *path, "scale"] = tensors[f"{norm}.weight"]
        flat["params", *path, "bias"] = tensors[f"{norm}.bias"]
        flat["batch_stats", *path, "mean"] = tensors[f"{norm}.running_mean"]
        flat["batch_stats", *path, "var"] = tensors[f"{norm}.running_var"]
    return traverse_util.unflatten_dict(flat)


def recipe_for(form):
    config = Config(batch_size=8, group_size=8)
    config.optimizer.momentum, config.optimizer.weight_decay = 0.9, 1e-4
    return Recipe.from_config(config, 1000, 8, "float32", form)


@FORMS
def test_logits(variables, form):
    expected = np.load(data.needs_shared("resnet50_a1_logits.npy"))
    logits = jax.jit(functools.partial(recipe_for(form).model.apply, train=False))(
        variables, IMAGES
    )
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


@FORMS
def test_four_losses(variables, form):
    base = recipe_for(form)
    base.config.data.mean, base.config.data.std = (0, 0, 0), (1 / 255,) * 3  # Fed as they are.
    optimizer = base.optimizer(2e-6)
    recipe = dataclasses.replace(base, optimizer=lambda _: optimizer)
    params = variables["params"]
    replicas = Replicas(recipe.state_shapes, jax.devices()[:1])
    state = replicas.put(
        TrainState(
            np.int32(0),
            params,
            variables["batch_stats"],
            optimizer.init(params),
            LossScale.initial(),
        )
    )
    step = replicas.updating(functools.partial(train_step, recipe))
    batch = IMAGES[None, None, None], np.arange(0, 800, 100, dtype=np.int32)[None, None, None]

    losses = []
    for on_devices in replicas.prefetch([batch] * 4):
        state, metrics = step(state, on_devices)
        losses.append(float(metrics.loss))
    np.testing.assert_allclose(losses, [9.00752, 8.90167, 8.77487, 8.62790], atol=2e-3, rtol=0)


def test_the_evaluation_pipeline_gives_pytorchs_predictions_on_real_photos(variables):
    paths, rows = zip(*data.shared_photos(), strict=True)
    split = Split.of_files(paths[0].parent, [path.name for path in paths], np.zeros(len(paths)))
    recipe = recipe_for(tuning.CPU)
    apply = jax.jit(lambda v, images: recipe.model.apply(v, recipe.normalize(images), False))
    views = batches.evaluation_batches(split, CenterCrop(224, 256), batches.Part(np.arange(16), 16))
    predictions = np.concatenate([apply(variables, images).argmax(1) for images, _ in views])
    assert sum(predictions == [int(row["resnet50_a1_top1"]) for row in rows]) >= 126
