import contextlib
import json
import os
import pty
import subprocess
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rn50.reporting.reporter import MetricsWriter
from rn50.run_folder.metrics import EvalRecord, TrainRecord
from rn50.store import Store
from tests.support import data, jobs


def scalars(workdir, tag):
    events = EventAccumulator(str(workdir / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def test_off_a_terminal_a_summary_then_plain_lines_and_no_noise(folders, tmp_path):
    task = jobs.train(folders, tmp_path, devices=4, log_every=5).expect()
    assert task.err == ""
    lines = task.out.splitlines()
    assert lines[:2] == [
        "Devices     1 host x 4 devices (CPU), precision float32",
        "Batch       16 global, 4 per device, in groups of 4, no padding",
    ]
    assert "70 training and 37 validation images, 3 classes" in lines[3]
    assert "peak learning rate 0.005 (0.08 x 16/256) after" in lines[4]
    assert lines[5] == f"Run folder  {tmp_path}"
    assert [line.split()[1] for line in lines[6:-1]] == ["5/12", "8/12", "10/12", "12/12", "12/12"]
    log = (tmp_path / "logs/process-0.log").read_text()
    assert all(line in log for line in lines)
    assert "\x1b" not in task.out + log


def test_on_a_terminal_a_bar_with_the_time_left(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "train.py", f"--config={jobs.ONE_LAYER}", f"--workdir={tmp_path}"]
    command += ["--config.data.path=synthetic", "--config.stop_at_step=4"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=data.ROOT, env=env) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # It is how a terminal says that it was closed.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("Training", "━", "4/12", "left"))


def test_the_run_folder_holds_what_is_promised_with_format_versions(reference):
    for name in ("config.json", "status.json"):
        assert json.loads((reference / name).read_text())["format_version"] == 1
    assert (
        jobs.status(reference).items() >= {"state": "finished", "step": 12, "cause": None}.items()
    )
    train, evaluations = jobs.rows(reference, "train"), jobs.rows(reference, "eval")
    assert [row["step"] for row in train] == list(range(1, 13))
    assert all(row["images_per_second"] > 0 and 0 <= row["data_wait"] <= 1 for row in train)
    assert [(row["step"], row["count"], row["top5"]) for row in evaluations] == [
        (8, 37, 1),
        (12, 37, 1),
    ]
    assert scalars(reference, "train/loss") == jobs.losses(reference)
    (settings,) = (
        EventAccumulator(str(reference / "tensorboard")).Reload().Tensors("settings/text_summary")
    )
    assert json.loads(settings.tensor_proto.string_val[0])["batch_size"] == 16
    assert jobs.saved_steps(reference) == [3, 6, 8, 9, 12]


def test_a_resume_leaves_each_row_once_even_after_a_line_was_cut_short(tmp_path):
    first = MetricsWriter(Store(tmp_path), 0)
    for step in (1, 2, 3):
        first.write(TrainRecord(step, step / 2, 0.1, 10, 0, 0))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "train", "st')
    second = MetricsWriter(Store(tmp_path), 1)
    second.write(TrainRecord(2, 8.0, 0.1, 10, 0, 0))
    second.write(EvalRecord(2, float("nan"), 0, 0, 5))
    assert jobs.losses(tmp_path) == [(1, 0.5), (2, 8.0)]
    assert scalars(tmp_path, "train/loss") == [(1, 0.5), (2, 8.0)]
    assert jobs.rows(tmp_path, "eval")[0]["loss"] is None
