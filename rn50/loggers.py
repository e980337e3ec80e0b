"""Experiment trackers for `config.loggers`. A resumed run continues its tracked run.

from rn50.loggers import MLflow, WandB
config.loggers = [WandB(project="resnets"), MLflow("resnets")]
"""

import functools
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rn50.buckets.paths import is_in_bucket
from rn50.errors import InputError

__all__ = ["MLflow", "RunInfo", "WandB"]

_ID_TAG, _STATE_TAG = "rn50.id", "rn50.state"
_WELL, _CUT_SHORT = ("finished", "paused"), ("stopped", "interrupted")


class RunInfo(NamedTuple):
    """What a logger's `start` is told, each time that a run starts or resumes."""

    id: str  # The same at every start of this run, wherever its folder is.
    folder: Path
    settings: dict[str, Any]  # By dotted key.


class WandB:
    """Logs to Weights & Biases. The `options` go to `wandb.init`, such as `project` or `mode`."""

    def __init__(self, **options: Any) -> None:
        _require("wandb")
        self._options = options

    def start(self, run: RunInfo) -> None:
        """Opens the tracked run that has this run's id, or a new one."""
        import wandb  # noqa: PLC0415

        usual: dict[str, Any] = {"id": run.id, "resume": "allow", "name": run.folder.name}
        usual |= {"dir": None if is_in_bucket(run.folder) else run.folder}
        usual |= {"config": run.settings, "allow_val_change": True}
        usual |= {"settings": {"console": "off"}, "reinit": "create_new"}
        self._run = wandb.init(**usual | self._options)
        # Its own step may never go back, and a resumed run repeats those since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def __call__(self, row: dict[str, Any]) -> None:
        """Logs a row's numbers as `train/NAME` or `eval/NAME`."""
        self._run.log({"step": row["step"], **_numbers(row)})

    def end(self, state: str) -> None:
        """Sends what is left. W&B marks a run as crashed if its process dies before this."""
        self._run.summary[_STATE_TAG] = state
        if state in _CUT_SHORT:
            self._run.mark_preempting()
        self._run.finish(exit_code=int(state not in _WELL))


class MLflow:
    """Logs to MLflow: in that `experiment`, at `tracking_uri` or else where MLflow is set to."""

    def __init__(self, experiment: str = "rn50", tracking_uri: str | None = None) -> None:
        _require("mlflow")
        self._experiment, self._tracking_uri = experiment, tracking_uri

    def start(self, run: RunInfo) -> None:
        """Opens the tracked run that is tagged with this run's id, or a new one."""
        from mlflow import MlflowClient  # noqa: PLC0415
        from mlflow.entities import Param  # noqa: PLC0415

        self._client = client = MlflowClient(self._tracking_uri)
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        earlier = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'")
        tracked = next(iter(earlier), None) or client.create_run(
            experiment, tags={_ID_TAG: run.id}, run_name=run.folder.name
        )
        self._id = tracked.info.run_id
        client.update_run(self._id, "RUNNING")
        client.set_tag(self._id, _STATE_TAG, "running")
        # MLflow lets no parameter change, so each keeps its first value.
        new = run.settings.keys() - tracked.data.params.keys()
        client.log_batch(self._id, params=[Param(key, str(run.settings[key])) for key in new])

    def __call__(self, row: dict[str, Any]) -> None:
        """Logs a row's numbers as `train/NAME` or `eval/NAME`."""
        from mlflow.entities import Metric  # noqa: PLC0415

        when = round(1000 * time.time()), row["step"]
        self._client.log_batch(self._id, [Metric(*item, *when) for item in _numbers(row).items()])

    def end(self, state: str) -> None:
        """Marks the tracked run as ended. The next start opens it again."""
        self.after_death(state)

    @property
    def after_death(self) -> Callable[[str], None]:
        """As `end`, for another process to call. MLflow would show a dead run as running."""
        return functools.partial(_end_in_mlflow, self._client.tracking_uri, self._id)


def _end_in_mlflow(tracking_uri: str, run_id: str, state: str) -> None:
    from mlflow import MlflowClient  # noqa: PLC0415

    (client := MlflowClient(tracking_uri)).set_tag(run_id, _STATE_TAG, state)
    status = "FINISHED" if state in _WELL else "KILLED" if state in _CUT_SHORT else "FAILED"
    client.set_terminated(run_id, status)


def _require(library: str) -> None:
    if not importlib.util.find_spec(library):
        raise InputError(f"This logger needs {library}. Run `pip install {library}`.")


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    names = (name for name in row if name not in ("kind", "step", "format_version"))
    return {f"{row['kind']}/{name}": row[name] for name in names if row[name] is not None}
