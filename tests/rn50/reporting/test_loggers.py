import contextlib
import json
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

from rn50 import loggers, store
from rn50.errors import InputError, RunError, StoppedError
from rn50.reporting.logger_threads import Loggers
from tests.support import jobs

RUN = loggers.RunInfo("0123", Path("run"), {})


def test_a_logger_that_raises_exits_or_hangs_costs_one_warning_each(monkeypatch, caplog):
    monkeypatch.setattr(store, "retry_seconds", 0.5)
    rows, never = [], threading.Event()
    own = [
        lambda row: 1 / 0,
        lambda row: sys.exit(1),
        lambda row: never.wait(),
        dict.clear,
        rows.append,
    ]
    with Loggers(own, RUN) as running:
        running.send({"step": 1})
        time.sleep(1)
        running.send({"step": 2})
    never.set()
    assert rows == [{"step": 1}, {"step": 2}]
    assert sorted(message.partition(". ")[0] for message in caplog.messages) == [
        "loggers[0] raised ZeroDivisionError: division by zero",
        "loggers[1] raised SystemExit: 1",
        "loggers[2] has not finished, so it may lack the last rows",
        "loggers[2] seems to hang",
    ]


@pytest.mark.parametrize(
    ("kind", "library"), [(loggers.WandB, "wandb"), (loggers.MLflow, "mlflow")]
)
def test_a_missing_tracker_gives_its_pip_line(kind, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=f"pip install {library}"):
        kind()


@pytest.mark.slow
def test_a_resumed_run_continues_its_run_in_wandb_and_in_mlflow(folders, tmp_path, monkeypatch):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    offline |= {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/db",
    }
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    run, config = tmp_path / "run", tmp_path / "tracked.py"
    trackers = "from rn50.loggers import *; config.loggers = [WandB(), MLflow()]; return"
    config.write_text(
        jobs.TINY.read_text().replace("return", trackers.replace("*", "MLflow, WandB"))
    )
    for stop in (3, 5):
        task = jobs.train(folders, run, config=config, steps=40, stop_at_step=stop)
        assert "Warning: loggers" not in task.expect().err

    from mlflow import MlflowClient

    client = MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("rn50").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "train/loss")
    assert sorted((metric.step, metric.value) for metric in history) == jobs.losses(run)
    assert (tracked.info.status, tracked.data.params["batch_size"]) == ("FINISHED", "16")

    parts = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert (len(parts), len({part.name for part in parts})) == (2, 1)  # `wandb sync` joins them.
    logged = b"".join(part.read_bytes() for part in parts)
    assert [json.dumps(loss).encode() in logged for _, loss in jobs.losses(run)] == [True] * 5

    for fault, code, shown in (
        ("once_tracked(crash)", 1, ("FAILED", "crashed")),
        ("once_tracked(send, 'SIGTERM')", 75, ("KILLED", "stopped")),
    ):
        jobs.train(folders, run, config=config, steps=40, fault=fault).expect(code)
        tracked = client.get_run(tracked.info.run_id)
        assert (tracked.info.status, tracked.data.tags["rn50.state"]) == shown


@pytest.mark.parametrize(
    ("error", "state", "code", "is_preempted"),
    [
        (None, "finished", 0, False),
        (RunError, "failed", 1, False),
        (StoppedError, "stopped", 1, True),
    ],
)
def test_wandb_is_told_how_a_run_has_ended(error, state, code, is_preempted, monkeypatch):
    run = mock.Mock(summary={})
    monkeypatch.setattr(loggers, "_require", lambda _: None)
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock(init=lambda **_: run))
    with contextlib.suppress(RunError), Loggers([loggers.WandB()], RUN):
        if error:
            raise error("It has ended.")
    run.finish.assert_called_once_with(exit_code=code)
    assert (run.summary, run.mark_preempting.called) == ({"rn50.state": state}, is_preempted)
