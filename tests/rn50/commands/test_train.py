import sys
from pathlib import Path

import pytest

import rn50
from rn50 import paths
from rn50.cli.commands import options_of
from rn50.config import DataConfig
from rn50.data import locating
from rn50.errors import InputError
from tests.support import data, jobs


def train_py(*arguments, cwd):
    return jobs.Task([sys.executable, data.ROOT / "train.py", *arguments], cwd=cwd)


def test_help_shows_rn50s_own_flags_and_imports_nothing_slow():
    task = jobs.Task([sys.executable, "-X", "importtime", "train.py", "--help"]).expect()
    assert all(f"--{flag}" in task.out for flag in ("config", "workdir", "dry_run", "process_id"))
    imported = {line.rpartition("|")[2].strip() for line in task.err.splitlines()}
    assert "absl.flags" in imported
    assert not imported & {"jax", "tensorflow", "numpy", "orbax"}
    assert "--config.data.path=" in jobs.rn50("train", "--helpfull").expect().out


def test_on_a_laptop_the_gpu_config_says_what_it_wants_and_what_to_try(tmp_path):
    task = train_py(f"--config={data.ROOT}/configs/rn50_4gpu.py", cwd=tmp_path).expect(2)
    for part in ("wants 4 GPUs", "wants ImageNet", "TFDS_DATA_DIR", "image-net.org", "make demo"):
        assert part in task.err
    assert (task.out, list(tmp_path.iterdir())) == ("", [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a config"),
        (["--config=nowhere.py"], "bundled names: a2, a3, airbench94"),
        (["configs/demo.py"], "Did you mean --config=configs/demo.py?"),
        (["--config=demo", "--workdri=x"], "Did you mean --workdir?"),
        (["--config=demo", "--batch_size=8"], "Did you mean --config.batch_size?"),
        (["--config.stepz", "3", "--config=demo"], "Did you mean steps?"),
        (["--config=demo", "--config.data.path=/no/such/data"], "/no/such/data does not exist"),
        (["--config=demo", "--config.platform=gpu"], "wants 2 GPUs"),
        (["--config=demo", "--config.devices=8"], "too few for 8 devices"),
        (["--config=demo", "--process_id=1"], "go together"),
        (
            ["--config=demo", "--config.data.path=synthetic", "--workdir=/dev/null/x"],
            "not a folder",
        ),
    ],
)
def test_bad_input_gives_exit_2_and_one_message_and_writes_nothing(arguments, message, tmp_path):
    task = train_py(*arguments, cwd=tmp_path).expect(2)
    assert task.err.count(message) == 1
    assert "Traceback" not in task.err
    assert (task.out, list(tmp_path.iterdir())) == ("", [])


def test_a_dry_run_needs_no_gpu_and_writes_nothing(folders, tmp_path):
    flags = "--config=rn50_4gpu", f"--config.data.path={folders}", "--dry_run"
    small = "--config.batch_size=16", "--config.group_size=4"
    task = jobs.rn50("train", *flags, *small, cwd=tmp_path).expect(0)
    assert "1 host x 4 devices" in task.out
    assert "are fine" in task.out
    assert list(tmp_path.iterdir()) == []
    assert "68 global, 17 per device" in jobs.rn50("train", *flags).expect().out


def test_synthetic_data_trains_saves_by_minutes_and_profiles(tmp_path):
    settings = {"checkpoint__every_steps": 0, "checkpoint__every_minutes": 0.001, "steps": 30}
    settings |= {"profile__after_step": 2, "profile__steps": 2, "checkpoint__keep": 30}
    settings |= {"config": jobs.ONE_LAYER}
    jobs.train("synthetic", tmp_path, fault="slow_reader(0.02)", **settings).expect()
    assert len(jobs.saved_steps(tmp_path)) > 2
    assert jobs.losses(tmp_path)[-1][1] < jobs.losses(tmp_path)[0][1]
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_a_changed_recipe_is_refused_and_nothing_stored_is_touched(folders, reference):
    before = jobs.snapshot(reference)
    task = jobs.train(folders, reference, batch_size=8).expect(2)
    assert "batch_size was 16 and is 8" in task.err
    assert jobs.snapshot(reference) == before


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "--config=demo", "--workdir=az://bucket/run"],
        ["train", "--config=https://example.invalid/config.py"],
        ["train", "--config=demo", "--config.data.path=https://example.invalid/images"],
        ["train", "--config=demo", "--config.init_from=az://bucket/run"],
        ["eval", "--weights=x", "--data=.", "--validation_labels=az://bucket/val.csv"],
        ["export", "--weights=x", "--output=gs://bucket/w.safetensors"],
        ["prepare", "--data=.", "--output=az://bucket/out"],
        ["report", "az://bucket/run"],
    ],
    ids=lambda arguments: arguments[-1],
)
def test_a_url_that_cannot_be_used_is_refused_wherever_a_path_is_taken(arguments, tmp_path):
    said = jobs.rn50(*arguments, cwd=tmp_path).expect(2).err
    assert (" is a URL" in said, "Give a path" in said, list(tmp_path.iterdir())) == (
        True,
        True,
        [],
    )


def test_a_url_is_refused_in_python_and_in_the_environment(monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", "az://bucket/tfds")
    monkeypatch.setenv("RN50_CACHE", "gs://bucket/cache")
    for use in (
        lambda: rn50.load_weights(Path("az://bucket/run")),
        lambda: locating.locate(DataConfig()),
        lambda: paths.cache_dir("indexes"),
    ):
        with pytest.raises(InputError, match=r"://?bucket/\w+ is a URL"):
            use()


def test_with_its_streams_closed_and_a_namesake_of_its_package_beside_it(tmp_path):
    (tmp_path / "input_pipeline.py").write_text("raise SystemExit('This is Flax example code.')")
    closed = "sh", "-c", '"$@" <&- >&- 2>&-', "sh", sys.executable, "-m", "rn50"
    flags = f"--config={jobs.ONE_LAYER}", "--config.data.path=synthetic", "--config.stop_at_step=1"
    jobs.Task([*closed, "train", *flags], {"PYTHONPATH": data.ROOT}, tmp_path).expect()
    assert "Paused at step 1" in (tmp_path / "runs/one_layer/logs/process-0.log").read_text()


def test_a_runs_record_repeats_it_and_an_idle_setting_is_named(reference, tmp_path):
    flags = f"--config={reference}/config.json", "--config.optimizer.power=3"
    task = jobs.rn50("train", *flags, f"--workdir={tmp_path}").expect()
    assert "optimizer.power=3.0 has no effect" in task.err
    assert jobs.losses(tmp_path) == jobs.losses(reference)
    (options := options_of("train")).parse(flags)
    assert str(options.run_folder()) == "runs/reference-again"


def test_a_boolean_setting_takes_a_truth_value_and_never_a_path():
    options = options_of("data")
    options.parse(["--config.data.flip", "a.jpg", "--config.allow_changes", "False", "b.jpg"])
    assert options.overrides == ["--config.data.flip", "--config.allow_changes=False"]
    assert options.paths == ["a.jpg", "b.jpg"]
