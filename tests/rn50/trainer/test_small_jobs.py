"""A small job on the user's own images works as it is."""

import json
import os

import numpy as np
import pytest
from PIL import Image

import rn50
from rn50.config import Config
from rn50.training.schedule import Schedule
from tests.support import data, jobs, tables
from tests.support.layouts import put

CRASHING_PILLOW = """
import os, signal
from PIL import BmpImagePlugin

BmpImagePlugin.BmpImageFile.load = lambda _: os.kill(os.getpid(), signal.SIGSEGV)
"""


def test_a_few_deep_images_train_resume_and_predict_with_the_range_of_the_first_start(tmp_path):
    for n in range(12):
        image = Image.fromarray(np.uint16(30_000 + n * np.eye(8)))
        put(tmp_path / f"set/{'ab'[n % 2]}/{n}.png", data.encoded(image, "PNG"))
    run, short = tmp_path / "run", {"config": jobs.ONE_LAYER, "steps": 2}
    assert "top-5" not in jobs.train(tmp_path / "set", run, stop_at_step=1, **short).expect().out
    said = jobs.train(tmp_path / "set", run, **short).expect().out
    assert ("Resuming from step 1" in said, "top-5" in said) == (True, False)
    stored = json.loads((run / "config.json").read_text())["config"]
    assert (stored["batch_size"], stored["data.pixel_range"][0]) == (8, 30_000)

    weights = rn50.load_weights(
        rn50.export(run, tmp_path / "w.safetensors", jobs.ONE_LAYER), jobs.ONE_LAYER
    )
    grey = round(255 * 4 / (stored["data.pixel_range"][1] - 30_000))
    deep, plain = rn50.embed(weights, [tmp_path / "set/a/4.png", np.uint8(grey * np.eye(8))])
    np.testing.assert_array_equal(deep, plain)


@pytest.mark.parametrize("epochs", [1, 5, 6, 9])
def test_a_short_run_cools_down(epochs):
    schedule = Schedule.from_config(Config(epochs=epochs, batch_size=32), 3200)
    assert schedule.warmup_steps == 10 * epochs
    assert schedule.learning_rate(schedule.total_steps - 1) < schedule.peak_learning_rate / 100


@pytest.mark.slow
def test_each_image_that_crashes_the_decoder_is_named_and_skipped(tmp_path):
    tables.photos(tmp_path / "set", "{name}/{n}.jpg", {"ant": 9, "bee": 9})
    culprit = put(tmp_path / "set/ant/x.bmp", data.encoded(data.picture(99), "BMP"))
    put(tmp_path / "set/bee/y.bmp", data.encoded(data.picture(98), "BMP"))
    put(tmp_path / "site/sitecustomize.py", CRASHING_PILLOW)
    env = {"PYTHONPATH": tmp_path / "site", "RN50_CACHE": tmp_path / "cache"}
    task = jobs.train(tmp_path / "set", tmp_path / "run", config=jobs.ONE_LAYER, env=env).expect()
    assert f"{culprit} has crashed the decoder" in task.err
    assert f"Skipping {culprit}: it crashes the decoder" in task.err
    assert (
        jobs.status(tmp_path / "run")["state"],
        len(os.listdir(tmp_path / "cache/crashes")),
    ) == ("finished", 2)
