import shutil
import types
from pathlib import Path

import jax
import pytest

import rn50
from rn50.cluster import host
from rn50.config import Config, settings
from rn50.errors import InputError
from rn50.run_folder.folder import RunFolder, Start
from rn50.run_folder.metrics import Evaluations
from rn50.run_folder.saved import SavedRun
from rn50.store import Store

DATA = {"train": 70, "validation": 37, "classes": ["a"], "fingerprint": "f1"}


def record_start(folder, config, step):
    start = Start(step, Evaluations(), False, None, {})
    folder.record_start(start, {"config": settings.to_dict(config), "data": DATA}, None, {})


def changes(folder, config, data):
    return SavedRun.read(folder.named).require_same_run(config, data)


def state_of(size):
    return jax.ShapeDtypeStruct((size,), "uint8")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "checkpoints/3").mkdir(parents=True)
    record_start(folder := RunFolder(tmp_path), Config(), 0)
    return folder


def test_another_recipe_or_dataset_is_refused_with_the_difference(folder):
    with pytest.raises(InputError, match=r"batch_size was 1024 and is 512.*changes=batch_size"):
        changes(folder, Config(batch_size=512), DATA)
    with pytest.raises(InputError, match=r"the data was 70 \+ 37 .* and is 71 \+ 37"):
        changes(folder, Config(), DATA | {"train": 71, "fingerprint": "f2"})


def test_hardware_and_logging_may_change_and_a_flag_allows_the_rest(folder):
    moved = Config(devices=3, device_batch_limit=64, log_every=1, platform="cpu", stall_timeout=9)
    moved.data.path = "/elsewhere"
    assert changes(folder, moved, DATA) == []
    assert changes(folder, Config(seed=1, allow_changes=True), DATA) == ["seed was 0 and is 1"]


def test_allowing_some_keys_still_checks_the_rest(folder):
    longer = Config(epochs=100, allow_changes="epochs,extra.t", extra={"t": 2})
    assert changes(folder, longer, DATA) == [
        "epochs was 90.0 and is 100",
        "extra.t was None and is 2",
    ]
    with pytest.raises(InputError, match=r"allow_changes=epochs,extra\.t,data\.path,teacher\."):
        changes(folder, longer, DATA | {"fingerprint": "f2", "teacher": "ab"})
    record_start(folder, longer, 3)
    with pytest.raises(InputError, match=r"extra\.t was 2 and is None"):
        changes(folder, Config(epochs=100), DATA)


def test_a_run_that_never_saved_binds_nobody(folder):
    shutil.rmtree(folder.path / "checkpoints")
    assert changes(folder, Config(batch_size=512), DATA) == []


def test_a_run_whose_checkpoints_were_moved_away_is_not_started_over(folder):
    shutil.rmtree(folder.path / "checkpoints")
    (folder.path / "status.json").write_text('{"format_version": 1, "saved_step": 3}')
    with pytest.raises(InputError, match="saved step 3, but its checkpoints are gone"):
        changes(folder, Config(), DATA)


def test_another_programs_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="another program's"):
        changes(RunFolder(tmp_path), Config(), DATA)


def test_edited_code_is_noticed(folder, monkeypatch, caplog):
    record_start(folder, Config(), 3)
    assert caplog.text == ""
    monkeypatch.setattr(host, "source_hash", lambda: "0123456789ab")
    record_start(folder, Config(), 3)
    assert "The code has changed" in caplog.text
    assert "0123456789ab" in caplog.text


def test_too_little_room_is_refused_with_both_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=900e6))
    with pytest.raises(InputError, match=r"need 1,000.0 MB, and .* has 900.0 MB free"):
        RunFolder(tmp_path / "new").require_room(Config(), state_of(200_000_000))


def test_a_folder_that_cannot_be_written_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)  # Permissions do not bind root.
    with pytest.raises(InputError, match=f"{tmp_path} is read-only"):
        RunFolder(tmp_path / "new").require_room(Config(), state_of(1))


def test_a_finetune_run_that_began_with_label_smoothing_keeps_it():
    config = rn50.load_config("finetune")
    record = {"config": settings.to_dict(config) | {"label_smoothing": 0.1}, "asked": {}}
    saved = SavedRun(Store(Path()), [6], record)
    assert saved.kept_settings(config, ()) == {"label_smoothing": 0.1}
    assert saved.kept_settings(config, {"label_smoothing"}) == {}
