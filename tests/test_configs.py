"""The shipped configs, and the commands in `docs/migrating.md`."""

import json
import re
import shlex

import numpy as np
import pytest

from benchmarks import patterns
from benchmarks.steps import update_of
from rn50 import config_file, paths
from rn50.models.spec import Preprocessing
from rn50.parallel.layout import Layout
from rn50.training.schedule import Schedule
from tests.support import data, jobs, layouts

CONFIGS = list(paths.bundled_configs())
EXAMPLES = sorted(data.ROOT.glob("examples/*.py"))
IMAGENET = 1_281_167
MIGRATING = (data.ROOT / "docs/migrating.md").read_text().replace("\\\n", "")
TRANSLATED = [
    shlex.split(line) for line in re.findall(r"^rn50 (train .*)", MIGRATING, re.MULTILINE)
]


def rate_at(name, *epochs):
    schedule = Schedule.from_config(config_file.load(name), IMAGENET)
    steps = np.minimum(np.multiply(epochs, schedule.steps_per_epoch), schedule.total_steps - 1)
    return schedule.learning_rate(steps).tolist()


def test_goyals_warm_up_starts_at_the_same_learning_rate_for_any_batch():
    config = config_file.load("goyal", ["--config.batch_size=8192"])
    assert Schedule.from_config(config, IMAGENET).learning_rate(0) == pytest.approx(0.1)


def test_the_recipes_learning_rates_are_the_published_absolute_ones():
    assert rate_at("goyal", 0, 5, 30, 60, 80) == pytest.approx([0.1, 0.4, 0.04, 0.004, 0.0004])
    assert rate_at("nvidia", 5, 47.5) == pytest.approx([2.048, 1.024], rel=1e-4)
    assert rate_at("mlperf", 2, 19.5, 37) == pytest.approx([11, 2.75, 1e-4], rel=1e-3)
    assert rate_at("ffcv", 2, 17, 32) == pytest.approx([1.7, 0.85, 0], abs=2e-4)
    assert rate_at("a3", 5, 52.5) + rate_at("a2", 5) == pytest.approx([8e-3, 4e-3, 5e-3], rel=1e-3)
    assert rate_at("torchvision_v2", 0, 5, 302.5) == pytest.approx([0.005, 0.5, 0.25], rel=1e-4)


def test_resnet20_is_the_papers():
    config = config_file.load("cifar_resnet20")
    update = update_of(config, 10, 50_000, "float32")
    assert (update.parameter_count, update.schedule.total_steps) == (269_722, 64_000)
    rates = update.schedule.learning_rate(np.array([0, 31_999, 32_000, 47_999, 48_000]))
    assert rates.tolist() == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001])


def test_the_crops_are_their_sources():
    assert config_file.load("mlperf").data.crop_min_area == 0.05
    assert [Preprocessing.of(config_file.load(name).data).eval_resize for name in ("a2", "a3")] == [
        235,
        235,
    ]


@pytest.mark.parametrize("name", CONFIGS)
def test_each_config_fills_its_devices_and_only_imagenets_ignore_exif(name):
    config = config_file.load(name)
    assert Layout.of(config, 1 + (name == "rn50_2node"), config.devices).padding == 0
    assert config.data.exif_orientation == (config.data.path != "imagenet2012")


@pytest.mark.recipes
@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "probe"])  # It has no steps.
def test_each_config_runs_with_only_sizes_changed_and_resumes_bit_for_bit(name, folders, tmp_path):
    size = 75 if "inception" in name else 32
    sizes = {"platform": "cpu", "devices": 1, "batch_size": 8, "group_size": 8, "steps": 4}
    sizes |= {"data__train_size": size, "data__eval_size": size, "log_every": 1}
    if config_file.load(name).data.early_sizes:
        sizes["data__early_sizes"] = "(24,)"
    sizes["target_top1"] = None  # A guess could reach it, on three classes.
    if config_file.load(name).data.resident:
        folders = patterns.write(tmp_path / "data", train=32, test=8, side=32, classes=4)
    jobs.train(folders, tmp_path / "whole", config=name, **sizes).expect(seconds=800)
    for stop in (2, None):
        jobs.train(folders, tmp_path / "parts", config=name, stop_at_step=stop, **sizes).expect()
    jobs.assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.recipes
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_trains_on_photos_and_resumes_bit_for_bit(path, tmp_path):
    assert_trains_on_photos_and_resumes(path, tmp_path)


@pytest.mark.recipes
def test_a3_trains_on_photos_and_resumes_bit_for_bit(tmp_path):
    assert_trains_on_photos_and_resumes("a3", tmp_path)


def assert_trains_on_photos_and_resumes(config, tmp_path):
    photos = data.link_shared_photos(tmp_path / "photos")
    sizes = {"platform": "cpu", "devices": 1, "batch_size": 8, "group_size": 8, "steps": 4}
    sizes |= {"data__train_size": 32, "data__eval_size": 32, "log_every": 1, "config": config}
    assert jobs.train(photos, tmp_path / "whole", **sizes).expect(seconds=800).err == ""
    for stop in (2, None):
        jobs.train(photos, tmp_path / "parts", stop_at_step=stop, **sizes).expect()
    jobs.assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_trains_with_no_warning(path, tmp_path):
    """One that takes a bundled model gets the smallest, which compiles in seconds."""
    photos = data.link_shared_photos(tmp_path / "photos")
    sizes = {"platform": "cpu", "devices": 1, "batch_size": 16, "group_size": 8, "steps": 2}
    sizes |= {"data__train_size": 32, "data__eval_size": 32, "model__name": "resnet8"}
    task = jobs.train(photos, tmp_path / "run", config=path, log_every=1, **sizes)
    assert task.expect().err == ""
    assert [step for step, loss in jobs.losses(tmp_path / "run") if loss > 0] == [1, 2]
    assert len(jobs.rows(tmp_path / "run", "eval")) == 1


@pytest.mark.recipes
@pytest.mark.cuda
@pytest.mark.parametrize("name", CONFIGS)
def test_each_config_compiles_for_its_gpus_and_fits(name):
    flags = f"--config={name}", "--gpu=h100", f"--hosts={1 + (name == 'rn50_2node')}", "--json"
    assert json.loads(jobs.rn50("plan", *flags).expect(seconds=800).out)["fits"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "layout", "rate_for_256"),
    [
        (0, "folders", 0.1),
        (1, "folders", 0.1),
        (2, "Caffe2, raw", 0.1),
        (3, "OFRecord", 0.256),
        (4, "folders", 0.1),
    ],
    ids=["timm", "torchvision", "Caffe2", "OneFlow", "Theano-MPI"],
)
def test_the_translated_commands_run(number, layout, rate_for_256, tmp_path):
    root = layouts.write(layout, tmp_path / "data")
    command = [argument.replace("/data/imagenet", str(root)) for argument in TRANSLATED[number]]
    sizes = {"platform": "cpu", "devices": 2, "batch_size": 8, "group_size": 4, "steps": 2}
    sizes |= {"model__name": "resnet8", "data__train_size": 8, "data__eval_size": 8}
    jobs.rn50(*command, *jobs.overrides(sizes), f"--workdir={tmp_path}/run").expect()
    assert jobs.rows(tmp_path / "run", "eval")[-1]["count"] == 6
    stored = json.loads((tmp_path / "run/config.json").read_text())["config"]
    assert (len(TRANSLATED), stored["optimizer.learning_rate"]) == (5, rate_for_256)
