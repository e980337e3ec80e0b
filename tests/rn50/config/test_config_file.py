import dataclasses
import sys

import pytest

from rn50 import config_file, files, paths
from rn50.config import Config, local_imports, settings
from rn50.errors import InputError
from rn50.store import Store


def test_overrides_reach_every_kind_of_field():
    overrides = {
        "allow_changes": "epochs,seed",
        "class_weights": "(1, 2.5)",
        "steps": "7",
        "devices": "None",
        "epochs": "1.5",
        "data.mean": "(0, 0.5, 1)",
        "data.path": "/my data/a=b",
        "network.interface": "ib0",
        "optimizer.learning_rate": "1e-3",
    }
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    config = config_file.load("demo", [*flags, "--noconfig.data.flip", "--config.allow_changes"])
    found = settings.to_dict(config_file.load("demo", flags))
    assert [found[key] for key in overrides] == [
        "epochs,seed",
        [1, 2.5],
        7,
        None,
        1.5,
        [0, 0.5, 1],
        "/my data/a=b",
        "ib0",
        1e-3,
    ]
    for text in ("(16,)", "16", "[16]", "16,"):
        sizes = config_file.load("demo", [f"--config.data.early_sizes={text}"]).data.early_sizes
        assert sizes == (16,)
    assert config_file.load("demo", ["--config.class_weights=balanced"]).class_weights == "balanced"
    assert (config.data.flip, config.allow_changes, config.model.name) == (False, True, "resnet8")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batchsize=64", "Did you mean batch_size?"),
        ("learning_rate=1", "Did you mean optimizer.learning_rate?"),
        ("lr=1", "Did you mean optimizer.learning_rate?"),
        ("data.pth=x", "Did you mean data.path?"),
        ("data=x", "data.path"),
        ("batch_size=many", "batch_size must be a whole number"),
        ("batch_size=1000", "not a multiple of group_size=32. Use 992 or 1024."),
        ("group_size=0", "group_size=0 must be a whole number, above 0"),
        ("device_batch_limit=8", "a group is never split"),
        ("epochs=nan", "epochs=nan must be a number"),
        ("data.path", "data.path must be a path"),
        ("steps", "steps must be a whole number"),
        ("data.flip=maybe", "must be True or False"),
        ("data.std=(1, 0, 1)", "each above 0"),
        ("data.mean=(1, 2", "three numbers"),
        ("precision=fp8", "one of auto, bfloat16"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(override, message):
    with pytest.raises(InputError) as caught:
        config_file.load("rn50_4gpu", [f"--config.{override}"])
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("c = Config()\n    c.batchsize = 8", "line 4: Unknown config key batchsize. Did you"),
        ("return Config(batchsize=8)", "line 3: TypeError"),
        ("return Config(", "line 3: SyntaxError"),
        ("return {}", "must define get_config()"),
        ("return Config(data='x')", "data is a section"),
    ],
)
def test_a_mistake_in_a_config_file_is_named_with_its_line(tmp_path, body, message):
    path = tmp_path / "mine.py"
    path.write_text(f"from rn50.config import Config\ndef get_config():\n    {body}\n")
    with pytest.raises(InputError) as caught:
        config_file.load(str(path))
    assert message in str(caught.value)


@pytest.mark.parametrize("devices", [1, 4, 8])
def test_the_gpu_configs_are_one_run_of_nvidias_recipe(devices):
    config = config_file.load(str(paths.bundled_configs()[f"rn50_{devices}gpu"]))
    assert (config.platform, config.devices) == ("gpu", devices)
    hardware = {"platform": "auto", "devices": None, "device_batch_limit": 256}
    expected = Config()
    expected.data.as_published()
    assert dataclasses.replace(config, **hardware) == expected
    sgd = config.optimizer
    assert (config.batch_size, config.group_size, config.epochs) == (1024, 32, 90)
    assert (sgd.learning_rate, sgd.momentum, sgd.weight_decay) == (0.256, 0.875, 1 / 32768)
    assert (sgd.warmup_epochs, config.label_smoothing, config.data.path) == (5, 0.1, "imagenet2012")


def test_a_config_imports_its_neighbours_which_hide_nothing_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    (tmp_path / "colorsys.py").write_text("raise ValueError")
    (tmp_path / "beside_the_config.py").write_text("STEPS = 7")
    (tmp_path / "mine.py").write_text(
        "import beside_the_config, colorsys, rn50.config\n"
        "get_config = lambda: rn50.config.Config(steps=beside_the_config.STEPS)"
    )
    assert config_file.load(str(tmp_path / "mine.py")).steps == 7


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [("config.json", {"loss": "focal"}, "name of loss, focal"), ("other.json", {}, "not a run's")],
)
def test_a_record_that_cannot_repeat_its_run_says_why(name, values, message, tmp_path):
    files.write_json(Store(tmp_path), "config.json", {"config": values})
    path = (tmp_path / "config.json").rename(tmp_path / name)
    with pytest.raises(InputError, match=message):
        config_file.load(str(path))


SUBCLASS = """
from __future__ import annotations
from dataclasses import dataclass
from rn50.config import Config
{decorator}
class Mine(Config):
    steps: int = 7
    {own}
def get_config():
    config = Mine(extra={{"sizes": (1, 2), "name": None}})
    config.loss = lambda *_: config.warmth
    return config
"""


def test_a_subclass_and_extra_add_settings_and_its_functions_see_the_flags(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(SUBCLASS.format(decorator="@dataclass", own="warmth: float | None = None"))
    flags = ["--config.warmth=2", "--config.extra.sizes=(3, 4.5)", "--config.extra.name=False"]
    config = config_file.load(str(path), flags)
    assert (config.steps, config.loss(), config.extra) == (7, 2, {"sizes": (3, 4.5), "name": False})
    with pytest.raises(InputError, match="steps=0 must be a whole number, above 0"):
        config_file.load(str(path), ["--config.steps=0"])
    with pytest.raises(InputError, match=r"Did you mean extra\.sizes"):
        config_file.load(str(path), ["--config.extra.size=1"])


@pytest.mark.parametrize(
    ("decorator", "own", "message"),
    [
        ("", "", r"Mine\.steps would have no effect"),
        ("@dataclass", "epochs = 3", r"Mine\.epochs would have no effect"),
        ("@dataclass", "warmth: bytes = b''", "which a run cannot record"),
    ],
)
def test_a_subclass_that_cannot_work_says_why(decorator, own, message, tmp_path):
    (tmp_path / "mine.py").write_text(SUBCLASS.format(decorator=decorator, own=own))
    with pytest.raises(InputError, match=message):
        config_file.load(str(tmp_path / "mine.py"))


def test_two_configs_each_get_their_own_neighbour_of_one_name(tmp_path):
    for steps in (3, 44):
        (folder := tmp_path / str(steps)).mkdir()
        (folder / "length.py").write_text(f"STEPS = {steps}")
        (folder / "mine.py").write_text(
            "import length, rn50\nget_config = lambda: rn50.config.Config(steps=length.STEPS)"
        )
        assert config_file.load(str(folder / "mine.py")).steps == steps


def test_a_config_that_is_built_on_another_file_knows_all_that_it_came_from(tmp_path):
    (tmp_path / "base").mkdir()
    (base := tmp_path / "base/mine.py").write_text("from rn50.config import Config as get_config")
    for name in ("early", "late"):
        (tmp_path / f"{name}.py").touch()
    (tmp_path / "mine.py").write_text(
        f"import early, rn50\nbase = rn50.load_config({str(base)!r})\n"
        "import late\nget_config = lambda: base"
    )
    config_file.load(str(tmp_path / "mine.py"))
    names = "mine.py", "base/mine.py", "early.py", "late.py"
    assert local_imports.used() == {name: tmp_path / name for name in names}


@pytest.mark.parametrize(
    "error", ["RuntimeError('Connection refused')", "OSError(111, 'Connection refused')"]
)
def test_a_config_that_fails_is_run_once(error, tmp_path):
    (path := tmp_path / "mine.py").write_text(
        f"with open({str(tmp_path / 'runs')!r}, 'a') as runs: runs.write('x')\nraise {error}"
    )
    with pytest.raises(InputError, match=r"line 2: .*Connection refused"):
        config_file.load(str(path))
    assert (tmp_path / "runs").read_text() == "x"
