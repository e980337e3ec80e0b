import dataclasses
import logging
import shutil

import jax
import numpy as np
import pytest
from PIL import Image, ImageSequence

import rn50
from rn50.errors import InputError
from rn50.inference import predict
from tests.support import data, jobs


def test_the_features_are_what_the_head_is_given(reference, folders, tmp_path):
    weights = rn50.load_weights(reference)
    features, head = rn50.embed(weights, folders / "train"), weights.variables["params"]["head"]
    found = rn50.predict(weights, folders / "train", top=1)
    chances = jax.nn.softmax(features @ head["kernel"] + head["bias"]).max(1)
    np.testing.assert_allclose(chances, [one.guesses[0].probability for one in found], atol=1e-5)

    shutil.copytree(folders / "train/ant", tmp_path / "ant")
    for name in ("bad.jpg", "phone.heic"):
        (tmp_path / "ant" / name).write_bytes(b"x")
    task = jobs.rn50(
        "embed", f"--weights={reference}", "ant", "--output=f.npz", cwd=tmp_path
    ).expect()
    assert "not named as images: ant/phone.heic." in task.err
    assert "Skipping ant/bad.jpg" in task.err
    with np.load(tmp_path / "f.npz") as stored:
        assert stored["paths"].tolist() == [f"ant/{n:04}.jpg" for n in range(0, 70, 3)]
        np.testing.assert_allclose(stored["features"], features[:24], atol=1e-5)
    with pytest.raises(InputError, match=r"bad\.jpg: it is not an image"):
        rn50.embed(weights, tmp_path / "ant")


def test_files_pil_images_and_arrays_are_alike(reference, tmp_path):
    (image := data.picture(0)).save(path := tmp_path / "a.png")
    pixels, expected = np.asarray(image), rn50.embed(reference, path)
    for given in (image, pixels, pixels[None], [image.convert("RGBA")], np.array([str(path)])):
        np.testing.assert_array_equal(rn50.embed(reference, given), expected)
    grey = rn50.embed(reference, [image.convert("L"), np.asarray(image.convert("L"))])
    np.testing.assert_array_equal(*grey)
    assert [one.path for one in rn50.predict(reference, [path, pixels])] == [str(path), "<image 1>"]
    for wrong in (pixels / 255, pixels.transpose(2, 0, 1), 7):
        with pytest.raises(InputError, match=r"uint8 pixels from 0 to 255 of shape \(height"):
            rn50.predict(reference, wrong)


def test_frames_differ_and_a_closed_pil_image_is_named(reference, tmp_path):
    frames = [data.picture(n, size=(20, 20)) for n in (0, 1)]
    frames[0].save(path := tmp_path / "a.tiff", save_all=True, append_images=frames[1:])
    with Image.open(path) as film:
        found = rn50.embed(reference, ImageSequence.Iterator(film))
    np.testing.assert_array_equal(found, rn50.embed(reference, frames))
    with Image.open(path) as closed:
        pass
    with pytest.raises(InputError, match=r"<image 0>.* cannot be read"):
        rn50.embed(reference, closed)


def test_a_network_compiles_once_and_still_follows_its_weights(reference, monkeypatch, caplog):
    monkeypatch.setattr(predict, "_kept", {})
    weights, image = rn50.load_weights(reference), Image.new("RGB", (20, 30), "red")
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        before = rn50.predict(weights, image)
        assert "Compiling" in caplog.text
        caplog.clear()
        assert rn50.predict(reference, [image] * 3)[0] == before[0]
        rn50.embed(weights, image)
        variables = jax.tree.map(np.array, weights.variables)
        for favourite in (0, 2):
            variables["params"]["head"]["bias"][:] = 50 * np.eye(3)[favourite]
            (found,) = rn50.predict(dataclasses.replace(weights, variables=variables), image)
            assert found.guesses[0].label == weights.classes[favourite]
        assert "Compiling" not in caplog.text
