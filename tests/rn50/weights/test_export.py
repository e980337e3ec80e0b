import dataclasses
import functools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax
from safetensors.numpy import load_file, save_file

import rn50
from rn50.config import Config, settings
from rn50.errors import InputError
from rn50.inference import onnx_graph
from rn50.models.classifier import Classifier
from rn50.models.spec import KEYS, ModelSpec
from rn50.weights.trained import Weights
from tests.support import jobs
from tests.support.data import ROOT

CLASSES = ("ant", "=bee", "é")


def random_weights(config, size):
    """Every norm has statistics of its own, and scales that keep the logits near 1."""
    config.data.train_size = config.data.eval_size = size
    rng, classifier = np.random.default_rng(0), Classifier(ModelSpec.of(config, CLASSES))

    def draw(path, leaf):
        if path[-1].key in ("var", "scale", "scale1", "scale2"):
            return rng.uniform(0.6, 1, leaf.shape).astype("f4")
        return rng.standard_normal(leaf.shape, "f4") / np.float32(
            max(leaf.size / leaf.shape[-1], 25) ** 0.5
        )

    variables = jax.tree.map_with_path(draw, classifier.variable_shapes())
    own = {key: value for key, value in settings.to_dict(config).items() if key in KEYS}
    return Weights("random", {"batch_stats": {}} | variables, CLASSES, own, _config=config)


def assert_exports_whole(weights, size, folder):
    stored = rn50.load_weights(rn50.export(weights, folder / "w.safetensors"), weights._config)
    jax.tree.map(np.testing.assert_array_equal, stored.variables, weights.variables)
    assert (stored.classes, stored.settings) == (CLASSES, json.loads(json.dumps(weights.settings)))

    onnx.checker.check_model(path := rn50.export(stored, folder / "w.onnx"))
    session = onnxruntime.InferenceSession(path)
    images = np.random.default_rng(1).standard_normal((3, size, size, 3), "f4")
    expected = jax.jit(functools.partial(weights.model.apply, train=False))(
        weights.variables, images
    )
    assert np.ptp(expected, axis=0).max() > 2e-4  # The images matter, by far more than the error.
    for count in (1, 3):
        (logits,) = session.run(None, {"images": images[:count].transpose(0, 3, 1, 2)})
        np.testing.assert_allclose(logits, expected[:count], atol=2e-5, rtol=0)
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (about["classes"], about["preprocessing"]["crop"]) == (list(CLASSES), size)


@pytest.mark.parametrize(
    ("name", "size", "blur"),
    [
        ("resnet8", 16, False),
        ("resnet18d", 35, True),
        pytest.param("vit_small_patch14_reg4_dinov2", 28, False, marks=pytest.mark.slow),
        pytest.param("convnext_tiny", 35, False, marks=pytest.mark.slow),
        pytest.param("resnet50", 64, False, marks=pytest.mark.slow),
        pytest.param("inception_resnet_v2", 75, False, marks=pytest.mark.recipes),
    ],
)
def test_a_bundled_network_survives_safetensors_and_onnx_gives_its_logits(
    name, size, blur, tmp_path
):
    config = Config()
    config.model.name, config.model.blur_pool, config.model.blur_max_pool = name, blur, blur
    assert_exports_whole(random_weights(config, size), size, tmp_path)


@pytest.mark.parametrize("example", ["own_network", pytest.param("vit", marks=pytest.mark.recipes)])
def test_so_does_a_users_own(example, tmp_path):
    config = rn50.load_config(ROOT / f"examples/{example}.py")
    assert_exports_whole(random_weights(config, 32), 32, tmp_path)


class InHalfPrecision(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.classes)(nn.Conv(4, (3, 3), dtype=jnp.bfloat16)(x).mean((1, 2)))


def test_one_in_half_precision_becomes_float32(tmp_path):
    config = Config()
    config.model.module = InHalfPrecision
    weights, images = random_weights(config, 8), np.ones((1, 8, 8, 3), "f4")
    session = onnxruntime.InferenceSession(rn50.export(weights, tmp_path / "w.onnx"))
    (logits,) = session.run(None, {"images": images.transpose(0, 3, 1, 2)})
    expected = weights.model.apply(weights.variables, images, train=False)
    np.testing.assert_allclose(logits, expected, atol=0.01)


WINDOW = (1, 2, 2, 1)
ODD_FORMS = {
    "negative padding": lambda x: nn.Conv(4, (3, 3), padding=((-1, -1), (0, 0)))(x),
    "a pool with negative padding": lambda x: nn.max_pool(x, (2, 2), padding=((-1, 0), (0, 0))),
    "a pool of mostly padding": lambda x: nn.avg_pool(x, (2, 2), padding=((2, 2), (0, 0))),
    "a pool over channels": lambda x: lax.reduce_window(
        x, 0.0, lax.add, (1, 1, 1, 2), WINDOW, "VALID"
    ),
    "a stride over channels": lambda x: lax.reduce_window(
        x, 0.0, lax.add, WINDOW, (1, 1, 1, 2), "VALID"
    ),
    "a reduction over no axes": lambda x: lax.reduce_sum(x, ()),
}


def weights_with(layer):
    class Odd(nn.Module):
        classes: int

        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(self.classes)(layer(x).mean((1, 2)))

    config = Config()
    config.model.module = Odd
    return random_weights(config, 8)


@pytest.mark.parametrize("form", ODD_FORMS)
def test_a_form_that_onnx_lacks_is_refused(form, tmp_path):
    with pytest.raises(InputError, match=r"uses a form of .*, which rn50 cannot write as ONNX"):
        rn50.export(weights_with(ODD_FORMS[form]), tmp_path / "w.onnx")
    assert not list(tmp_path.iterdir())


def test_a_graph_that_onnxs_checker_rejects_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_graph._ELEMENTWISE, "tanh", "Not")  # It takes only truth values.
    with pytest.raises(InputError, match="in a form that ONNX rejects"):
        rn50.export(weights_with(jnp.tanh), tmp_path / "w.onnx")
    assert not list(tmp_path.iterdir())


class Sorting(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.classes)(jnp.sort(x.mean((1, 2))))


def test_what_onnx_or_embed_cannot_have_of_a_users_network_is_named(tmp_path):
    config = Config()
    config.model.module = Sorting
    weights = random_weights(config, 8)
    with pytest.raises(InputError, match="uses sort, which rn50 cannot write as ONNX"):
        rn50.export(weights, tmp_path / "w.onnx")
    with pytest.raises(InputError, match="Give that file as the config"):
        rn50.export(dataclasses.replace(weights, _config=None), tmp_path / "w.onnx")
    with pytest.raises(InputError, match="has no layer called head"):
        rn50.embed(weights, np.zeros((8, 8, 3), np.uint8))
    assert not list(tmp_path.iterdir())


def test_the_command_says_the_preprocessing_and_where_the_class_names_are(reference, tmp_path):
    said = (
        jobs.rn50("export", f"--weights={reference}", f"--output={tmp_path}/w.safetensors")
        .expect()
        .out
    )
    assert "short side to 18 (bilinear, antialiased), crop the central 16 x 16" in said
    assert "The 3 class names are JSON in its metadata" in said
    flags = f"--weights={reference}", f"--output={tmp_path}/w.onnx", "--config.data.eval_size=24"
    assert "crop the central 24 x 24" in jobs.rn50("export", *flags).expect().out
    assert onnxruntime.InferenceSession(tmp_path / "w.onnx").get_inputs()[0].shape[2:] == [24, 24]


def test_a_bare_vit_predicts_only_once_its_normalisation_is_given(tmp_path):
    config, bare = Config(), tmp_path / "bare.safetensors"
    config.model.name = "vit_tiny_patch16_224"
    save_file(load_file(rn50.export(random_weights(config, 32), tmp_path / "w.safetensors")), bare)
    with pytest.raises(InputError, match="does not say how its images are normalised"):
        rn50.predict(bare, np.zeros((32, 32, 3), "u1"))
    command = "export", f"--weights={bare}", f"--output={tmp_path}/told.safetensors"
    assert "--config.data.mean" in jobs.rn50(*command).expect(2).err
    jobs.rn50(*command, *(f"--config.data.{key}=0.5,0.5,0.5" for key in ("mean", "std"))).expect()
    told = rn50.load_weights(tmp_path / "told.safetensors")
    assert (told.settings["data.std"], told._has_mean) == ([0.5] * 3, True)
