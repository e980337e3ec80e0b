import json
import os
import pickle
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load, save_file

import rn50
from benchmarks.steps import update_of
from rn50.config import Config
from rn50.errors import InputError
from rn50.models import resnet
from rn50.models.classifier import Classifier
from rn50.models.spec import COLLECTIONS, ModelSpec
from rn50.run_folder.checkpoints import Checkpoints
from rn50.store import Store
from rn50.weights import classes, loading, pytorch, tensor_files, trained
from tests.support import jobs


@pytest.fixture(scope="module")
def tensors():
    """A ResNet-18 for 3 classes, as torchvision documents its state dict."""
    rng, found = np.random.default_rng(0), {}

    def layer(conv, norm, shape):
        found[f"{conv}.weight"] = rng.standard_normal(shape, np.float32)
        for name in ("weight", "bias", "running_mean", "running_var"):
            found[f"{norm}.{name}"] = rng.random(shape[0], np.float32)
        found[f"{norm}.num_batches_tracked"] = np.array(77, np.int64)

    layer("conv1", "bn1", (64, 3, 7, 7))
    for stage, (before, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        for block, conv in np.ndindex(2, 2):
            at, inputs = f"layer{stage}.{block}", width if block or conv else before
            layer(f"{at}.conv{conv + 1}", f"{at}.bn{conv + 1}", (width, inputs, 3, 3))
        if stage > 1:
            at = f"layer{stage}.0.downsample"
            layer(f"{at}.0", f"{at}.1", (width, before, 1, 1))
    return found | {"fc.weight": rng.random((3, 512), np.float32), "fc.bias": np.float32([1, 2, 3])}


def loaded(tensors, folder, name="w.safetensors"):
    save_file(tensors, folder / name)
    return loading.load(str(folder / name))


def test_import_then_export_returns_the_same_tensors(tensors, tmp_path):
    weights = loaded({f"module.{name}": array for name, array in tensors.items()}, tmp_path)
    assert (weights.settings["model.name"], weights.classes) == ("resnet18", ("0", "1", "2"))
    found = load(tensor_files.serialized(weights))
    assert found.keys() == tensors.keys()
    for name, array in tensors.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
        np.testing.assert_array_equal(found[name], array)


def test_class_names_and_preprocessing_come_with_the_weights_and_survive_export(tensors, tmp_path):
    view = {
        "input_size": [3, 96, 96],
        "crop_pct": 0.95,
        "interpolation": "bicubic",
        "mean": [0.5] * 3,
    }
    about = {"architecture": "resnet18", "label_names": ["a", "b", "c"], "pretrained_cfg": view}
    (tmp_path / "config.json").write_text(json.dumps(about))
    weights = loaded(tensors, tmp_path, "model.safetensors")
    (tmp_path / "out.safetensors").write_bytes(tensor_files.serialized(weights))
    for found in (
        weights,
        loading.load(str(tmp_path)),
        loading.load(f"{tmp_path}/out.safetensors"),
    ):
        assert found.classes == ("a", "b", "c")
        expected = {
            "eval_size": 96,
            "eval_crop_fraction": 96 / 101,
            "eval_interpolation": "bicubic",
            "mean": [0.5] * 3,
        }
        assert {key: found.settings[f"data.{key}"] for key in expected} == expected


def test_bfloat16_weights_become_float32(tensors, tmp_path):
    half = {name: a.astype(ml_dtypes.bfloat16) if a.ndim else a for name, a in tensors.items()}
    bias = loaded(half, tmp_path).variables["params"]["head"]["bias"]
    assert (bias.dtype, bias.tolist()) == (np.float32, [1, 2, 3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer2.1.bn1.bias": None}, "it lacks layer2.1.bn1.bias"),
        (
            {"conv1.weight": np.zeros((64, 1, 7, 7))},
            r"conv1.weight is \(64, 1, 7, 7\), and should be \(64, 3",
        ),
        ({"layer1.0.se.fc1.weight": np.zeros(1)}, "it also has layer1.0.se.fc1.weight"),
        ({"fc.bias": np.float32([1, np.nan, 3])}, "fc.bias in .* is not finite"),
    ],
)
def test_a_mismatch_names_the_tensor(tensors, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        loaded({name: a for name, a in (tensors | change).items() if a is not None}, tmp_path)


def test_a_pickle_is_refused_unopened_with_the_line_that_converts_it(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    (tmp_path / "w.pth").write_bytes(pickle.dumps(Trap()))
    for path in (tmp_path / "w.pth", tmp_path):
        with pytest.raises(
            InputError, match=r"(?s)is a pickle.*convert_pth.py .*w\.pth .*w\.safetensors"
        ):
            loading.load(str(path))
    assert not (tmp_path / "opened").exists()


def test_a_run_gives_its_best_its_latest_or_a_step(reference):
    best = max(jobs.rows(reference, "eval"), key=lambda row: (row["top1"], -row["loss"]))["step"]
    for typed, step in (
        ("", best),
        (":best", best),
        (":latest", 12),
        (":3", 3),
        ("/checkpoints/6", 6),
    ):
        weights = loading.load(f"{reference}{typed}")
        assert (weights.step, weights.classes) == (step, ("ant", "bee", "cat"))
        stored = jobs.weights(reference, step)["params/stem/kernel"]
        np.testing.assert_array_equal(weights.variables["params"]["stem"]["kernel"], stored)
    for typed, message in (
        (":5", "It has 3, 6, 8, 9, 12"),
        (":ema", "without ema"),
        ("x", "no weights"),
    ):
        with pytest.raises(InputError, match=message):
            loading.load(f"{reference}{typed}")


@pytest.mark.parametrize(
    ("target", "expected"), [(0.7, "12:ema"), (0.5, "8"), (0.9, "8"), (None, "8")]
)
def test_a_run_gives_the_weights_that_reached_its_target(target, expected, reference, tmp_path):
    run = shutil.copytree(reference, tmp_path / "run")
    stored = json.loads((run / "config.json").read_text())
    stored["config"]["target_top1"] = target
    (run / "config.json").write_text(json.dumps(stored))
    checkpoints = Checkpoints(Store(run))
    state, about = checkpoints.load(12)
    state["ema"] = jax.tree.map(np.zeros_like, {key: state[key] for key in COLLECTIONS})
    checkpoints.delete(12)
    checkpoints.save(12, state, about)
    for step, top1, ema in ((8, 0.6, 0.1), (12, 0.5, 0.8)):
        checkpoints.save_evaluation({"kind": "eval", "step": step, "top1": top1, "ema_top1": ema})
    weights = loading.load(str(run))
    assert weights.origin == f"{run}:{expected}"
    assert weights.variables["params"]["stem"]["kernel"].any() == (expected == "8")
    assert loading.load(f"{run}:raw").origin == f"{run}:8"
    assert repr(weights) == f"<Weights of resnet8 for 3 classes, from {run}:{expected}>"


def test_classes_match_by_synset_or_by_words_and_never_by_chance():
    synsets, words = list(classes.imagenet()), list(classes.imagenet().values())
    assert (len(synsets), synsets == sorted(synsets), classes.readable(synsets[0])) == (
        1000,
        True,
        "tench",
    )
    assert classes.match(["n01514668", "tench, Tinca tinca", "crane", "7"], synsets) == [
        7,
        0,
        None,
        None,
    ]
    assert classes.match(words, synsets) == list(range(1000))
    assert classes.match(["cat", "dog"], ["0", "1"]) == [None, None]
    assert classes.match(["b", "a"], ["a", "b"]) == [1, 0]


def test_init_from_keeps_the_head_only_for_classes_that_it_knows(reference):
    weights, config = loading.load(str(reference)), Config()
    config.model.name = "resnet8"
    update = update_of(config, 2, 1024, "float32")
    kept = first_variables(weights, config, ["cat", "ant"])["params"]["head"]
    np.testing.assert_array_equal(
        kept["kernel"], weights.variables["params"]["head"]["kernel"][:, [2, 0]]
    )
    grown = first_variables(weights, config, ["ant", "cat", "dog"])["params"]["head"]["kernel"]
    np.testing.assert_array_equal(grown[:, [1, 0]], kept["kernel"])
    np.testing.assert_allclose(grown[:, 2], kept["kernel"].mean(1))
    state = jax.device_get(update.initial_state(first_variables(weights, config, ["cat", "dog"])))
    assert not state.params["head"]["bias"].any()
    jax.tree.map(np.testing.assert_array_equal, state.batch_stats, weights.variables["batch_stats"])
    config.model.name = "resnet18"
    with pytest.raises(
        InputError, match=r"does not fit resnet18: \w+/stage1_block1/conv1/\w+ is \(16,\)"
    ):
        first_variables(weights, config, ["a", "b"])


def first_variables(weights, config, classes):
    spec = ModelSpec.of(config, classes)
    return trained.first_variables(weights, spec, Classifier(spec).variable_shapes())


def test_transformers_names_become_torchvisions():
    names = {
        "resnet.embedder.embedder.normalization.running_var": "bn1.running_var",
        "resnet.encoder.stages.2.layers.5.layer.0.convolution.weight": "layer3.5.conv1.weight",
        "resnet.encoder.stages.0.layers.0.shortcut.normalization.x": "layer1.0.downsample.1.x",
        "classifier.1.weight": "fc.weight",
    }
    assert list(resnet.TORCH.standard(names)) == list(names.values())


def under(prefix, tensors, **head):
    backbone = {name: array for name, array in tensors.items() if not name.startswith("fc.")}
    return {prefix + name: array for name, array in (backbone | head).items()}


def sequential(tensors):
    places = {"conv1": 0, "bn1": 1, **{f"layer{n}": 3 + n for n in range(1, 5)}}
    parts = ((*name.partition("."), array) for name, array in under("", tensors).items())
    return {f"0.{places[first]}.{rest}": array for first, _, rest, array in parts}


MLP = {f"fc.{n}.{leaf}": np.zeros(2, "f4") for n in (0, 2) for leaf in ("weight", "bias")}
BACKBONES = {
    "no head": lambda t, _: under("", t),
    "MoCo": lambda t, other: (
        under("module.encoder_q.", t, **MLP)
        | under("module.encoder_k.", other)
        | {"queue": t["fc.bias"]}
    ),
    "DINO": lambda t, other: (
        under("teacher.backbone.", t) | under("student.module.backbone.", other)
    ),
    "timm's, with a moving average": lambda t, other: (
        under("state_dict.", t) | under("state_dict_ema.module.", other) | {"x": t["fc.bias"]}
    ),
    "no prefix, with a moving average": lambda t, other: under("", t) | under("ema.", other),
    "a head on its head": lambda t, _: (
        {f"model.{name}": array for name, array in t.items()}
        | {"fc.weight": np.zeros((2, 3), "f4"), "fc.bias": np.zeros(2, "f4")}
    ),
    "a head of another width": lambda t, _: t | {"fc.weight": np.zeros((3, 1024), "f4")},
    "a Sequential": lambda t, _: sequential(t),
}


@pytest.mark.parametrize("kind", BACKBONES)
def test_a_backbone_is_found_under_any_prefix_and_starts_a_run(kind, tensors, tmp_path):
    whole = loaded(tensors, tmp_path).variables
    weights = loaded(
        BACKBONES[kind](tensors, {n: 2 * a for n, a in tensors.items() if a.ndim}), tmp_path
    )
    del whole["params"]["head"]
    config = Config()
    config.model.name = "resnet18"
    first = first_variables(weights, config, ["a", "b"])
    jax.tree.map(np.testing.assert_array_equal, first, whole)
    with pytest.raises(InputError, match="is a backbone with no linear head"):
        rn50.export(weights, tmp_path / "out.safetensors")


@pytest.mark.parametrize("layer", ["net.fc.1", "net.linear", "fc", "classifier.1"])
def test_a_lone_linear_head_is_kept_in_the_network_or_beside_it(layer, tensors, tmp_path):
    head = {f"{layer}.{leaf}": tensors[f"fc.{leaf}"] for leaf in ("weight", "bias")}
    weights = loaded(under("net.", tensors) | head, tmp_path)
    assert weights.variables["params"]["head"]["bias"].tolist() == [1, 2, 3]


def test_two_networks_are_refused(tensors, tmp_path):
    with pytest.raises(InputError, match="several models, under left and right"):
        loaded(under("left.", tensors) | under("right.", tensors), tmp_path)


def test_another_model_name_is_told_the_weights_that_fit(reference, folders, tmp_path):
    task = jobs.train(folders, tmp_path, init_from=reference, model__name="resnet50").expect(2)
    assert "--config.init_from=hf:timm/resnet50.a1_in1k" in task.err


@pytest.mark.parametrize(
    ("wanted", "known", "has_names", "places", "said"),
    [
        (["b", "a"], ["a", "b"], True, [1, 0], None),
        (["0", "1"], ["0", "1"], False, [0, 1], "no class names, so theirs are taken for numbers"),
        (["x", "y"], ["0", "1"], False, [0, 1], "taken in order: x is output 0"),
        (["1", "2"], ["a", "b"], True, [0, 1], "1 is output 0 (a)"),
        (["n01443537"], None, False, [1], "taken for ImageNet's"),
        (["0", "10", "2"], None, True, [0, 10, 2], "10 is output 10 (brambling)"),
        (
            sorted(map(str, range(1000))),
            None,
            True,
            sorted(range(1000), key=str),
            "0 is output 0 (tench)",
        ),
        (["0", "1", "2"], None, True, [None] * 3, None),
        (["1", "2", "4"], ["1", "2", "3", "5", "7"], True, [0, 1, None], None),
    ],
)
def test_scoring_says_how_classes_were_matched_unless_by_name(
    wanted, known, has_names, places, said
):
    found, sentence = classes.match_for_scoring(
        wanted, known or list(classes.imagenet()), has_names
    )
    assert found == places
    assert said in sentence if said else sentence is None


@pytest.mark.slow
def test_pytorchs_checkpoints_load_for_their_weights_only(tensors, tmp_path, monkeypatch):
    if not (python := os.environ.get("TORCH_PYTHON")):
        pytest.skip("needs TORCH_PYTHON, a Python that has torchvision, timm and safetensors")
    expected = loaded(tensors, tmp_path).variables
    jobs.Task([python, "-c", SAVE_CHECKPOINTS], cwd=tmp_path).expect()
    monkeypatch.setattr(pytorch.importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(pytorch.sys, "executable", python)
    for name in ("timm.pth.tar", "torchvision.pth"):
        found = loading.load(str(tmp_path / name)).variables
        jax.tree.map(np.testing.assert_array_equal, found, expected)
    with pytest.raises(InputError, match=r"holds more than weights \(\S*open\)"):
        loading.load(str(tmp_path / "trap.pth"))
    assert not (tmp_path / "opened").exists()


SAVE_CHECKPOINTS = """
import argparse, safetensors.torch, torch

own = safetensors.torch.load_file("w.safetensors")
average = {f"module.{name}": 2 * tensor for name, tensor in own.items()}
rest = {"optimizer": {"state": {0: {"momentum_buffer": torch.ones(2)}}}, "epoch": 3}
rest["args"] = argparse.Namespace(model="resnet18", lr=0.1)
torch.save({"state_dict": own, "state_dict_ema": average, **rest}, "timm.pth.tar")
torch.save({"model": own, "model_ema": average, **rest}, "torchvision.pth",
           _use_new_zipfile_serialization=False)

class Trap:
    def __reduce__(self):
        return open, ("opened", "w")

torch.save({"model": own, "trap": Trap()}, "trap.pth")
"""
