import json

import jax
import numpy as np
import pytest
from flax import traverse_util
from safetensors.numpy import save_file

import rn50
from benchmarks.steps import update_of
from rn50.config import Config, tuning
from rn50.errors import InputError
from rn50.models import vit
from rn50.models.kernels.convolution import depthwise
from rn50.training import optimizers
from tests.support import jobs


def update_for(name, size=224):
    config = Config()
    config.model.name, config.data.train_size = name, size
    return update_of(config, 1000, 10_000, "float32")


@pytest.mark.parametrize(
    ("name", "timms_count"), [("vit_small_patch16_224", 22_050_664), ("convnext_tiny", 28_589_128)]
)
def test_they_have_timms_size_and_decay_only_their_kernels(name, timms_count):
    update = update_for(name)
    assert update.parameter_count == timms_count
    mask = optimizers._not_exempted(update.config.optimizer, update.state_shapes.params, 2)
    assert all(
        own == (path[-1] == "kernel") for path, own in traverse_util.flatten_dict(mask).items()
    )


def test_a_users_own_biases_and_tokens_are_not_decayed_unless_their_run_began_so():
    names = "bias", "pos_embedding", "cls", "class_token", "kernel", "transposed_weight"
    params, config = {"token_mixer": dict.fromkeys(names, np.ones((2, 2)))}, Config().optimizer
    config.weight_decay, config.momentum = 1, 0
    for config.decay_embeddings, decayed in ((False, names[4:]), (True, names)):
        optimizer, still = optimizers.build(config, 1.0), jax.tree.map(np.zeros_like, params)
        updates = optimizer.update(still, optimizer.init(params), params)[0]["token_mixer"]
        assert {name for name in names if updates[name].any()} == set(decayed)


def test_a_size_that_the_patches_do_not_fill_is_refused():
    with pytest.raises(InputError, match=r"data.train_size is 100, .* 14 px. Use 98 or 112"):
        update_for("vit_small_patch14_dinov2", 100)


def test_fine_tuning_gives_them_their_own_learning_rates():
    rates = {}
    for name in ("resnet18", "convnext_tiny"):
        update = update_of(rn50.load_config("finetune", model__name=name), 2, 1000, "float32")
        optimizer = update.optimizer(update.schedule.peak_learning_rate)
        ones = {layer: {"bias": np.ones(1)} for layer in ("stem", "head")}
        updates = optimizer.update(ones, optimizer.init(ones), ones)[0]
        rates[name] = [-float(updates[layer]["bias"][0]) for layer in ones]
    assert rates["resnet18"] == pytest.approx([5e-4, 0.02], rel=1e-3)
    assert rates["convnext_tiny"] == pytest.approx([2e-6, 4e-4], rel=1e-3)


def test_the_token_that_is_added_for_cudnn_changes_nothing(monkeypatch):
    """XLA's attention stands in for cuDNN's, and takes the same lengths."""
    qkv = np.random.default_rng(0).standard_normal((2, 5, 3 * 128), "f4")
    expected, attend = vit.attention(qkv), jax.nn.dot_product_attention
    monkeypatch.setattr(vit, "_has_fused_attention", lambda _: True)
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *x, implementation, **lengths: attend(*x, **lengths)
    )
    np.testing.assert_allclose(vit.attention(qkv), expected, atol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [196, 197])
def test_attention_over_groups_becomes_cudnns_kernels(tokens, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(vit, "_has_fused_attention", lambda _: True)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda *_: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)
    gradient = jax.jit(jax.grad(lambda x: jax.vmap(vit.attention)(x).astype("f4").sum()))
    traced = gradient.trace(jax.ShapeDtypeStruct((2, 4, tokens, 3 * 384), "bfloat16"))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "cudnn$fmhaSoftmaxBackward" in program


def test_the_cpus_depthwise_convolution_and_its_gradients_are_xlas():
    rng = np.random.default_rng(0)
    x, weights, grad = (
        rng.standard_normal(s, "f4") for s in ((2, 5, 9, 3), (7, 7, 1, 3), (2, 5, 9, 3))
    )

    def results(chosen):
        y, backward = jax.vjp(lambda *both: depthwise(*both, chosen), x, weights)
        return y, *backward(grad)

    for ours, theirs in zip(results(tuning.CPU), results(tuning.PLAIN), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("about", "message"),
    [
        ({"model_type": "swin"}, "has the architecture swin"),
        ({"architecture": "convnextv2_tiny"}, "has the architecture convnextv2_tiny"),
        ({"model_type": "vit", "hidden_size": 384, "num_attention_heads": 12}, "heads are not 64"),
        ({}, "is of another architecture, with features.0.weight"),
    ],
)
def test_another_architecture_is_refused_by_its_name(about, message, tmp_path):
    save_file({"features.0.weight": np.zeros(1, "f4")}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(about))
    with pytest.raises(InputError, match=f"{message}.* families ResNet, ViT .*, ConvNeXt"):
        rn50.load_weights(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("vit_tiny_patch16_224", marks=pytest.mark.slow),
        pytest.param("convnext_tiny", marks=pytest.mark.recipes),
    ],
)
def test_a_run_is_the_same_when_it_resumes_on_other_devices(name, folders, tmp_path):
    """It has stochastic depth, layer decay and a frozen stem."""
    own = {"model__name": name, "data__train_size": 32, "data__eval_size": 32, "steps": 4}
    own |= {"model__stochastic_depth": 0.5, "model__freeze": "stem", "optimizer__layer_decay": 0.9}
    own |= {"batch_size": 8, "checkpoint__every_steps": 2}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    jobs.train(folders, whole, **own).expect(seconds=800)
    jobs.train(folders, parts, stop_at_step=2, **own).expect(seconds=800)
    jobs.train(folders, parts, devices=2, **own).expect(seconds=800)
    np.testing.assert_allclose(jobs.losses(parts), jobs.losses(whole), rtol=1e-4)
    before, after = jobs.weights(whole, 2), jobs.weights(whole, 4)
    for name in (name for name in before if name.startswith("params") and name.endswith("kernel")):
        is_frozen = name.startswith("params/stem")
        assert np.array_equal(before[name], after[name]) or not is_frozen
    assert not np.array_equal(before["params/head/kernel"], after["params/head/kernel"])
