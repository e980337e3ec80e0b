"""Turns each record into a line for people, and a row for `metrics.jsonl` and the loggers."""

import contextlib
import logging
import math
from collections.abc import Iterable, Iterator

from rn50 import files
from rn50.config import settings
from rn50.errors import InputError
from rn50.loggers import RunInfo
from rn50.reporting.console import Bar
from rn50.reporting.logger_threads import Loggers
from rn50.run_folder.folder import RunFolder, Start
from rn50.run_folder.metrics import (
    EvalRecord,
    Times,
    TrainRecord,
    describe,
    own_values,
    to_row,
    values_of,
)
from rn50.run_folder.saved import SavedRun
from rn50.store import Store
from rn50.supervision import job
from rn50.text import duration
from rn50.training.schedule import Schedule

_log = logging.getLogger(__name__)
_LEARNT_LOSS = 0.75  # As a fraction of the loss of guessing.
_LEARNT_TOP1 = 0.15  # Above guessing. Another loss than cross-entropy may be low from the start.


class MetricsWriter:
    """Writes a run's metrics from `step` on. It drops later rows, whose steps will be redone.

    The `evaluations` that the checkpoints hold are put back, in case the file has lost any.
    """

    def __init__(self, run: Store, step: int, evaluations: Iterable[files.Json] = ()) -> None:
        self._run = run
        rows = (*files.read_lines(run, files.METRICS), *evaluations)
        once = {(row["step"], row["kind"] == "eval"): row for row in rows if row["step"] <= step}
        files.write_lines(run, files.METRICS, (once[key] for key in sorted(once)))
        self._events = None
        try:
            from rn50.reporting.tensorboard import Events  # noqa: PLC0415
        except ModuleNotFoundError as error:  # As in a stock JAX container.
            _log.info(f"{error.name} is not installed, so TensorBoard gets no events.")
        else:
            self._events = Events(run.path / "tensorboard", step)

    def write(self, record: TrainRecord | EvalRecord) -> None:
        """Adds the record to `metrics.jsonl` and to TensorBoard's events."""
        row = to_row(record)
        files.append_line(self._run, files.METRICS, row)
        if self._events:
            values = {f"{row['kind']}/{k}": v for k, v in values_of(record).items() if k != "step"}
            self._events.write_scalars(record.step, values)

    def write_settings(self, step: int, settings: files.Json) -> None:
        """Gives TensorBoard a start's settings."""
        if self._events:
            self._events.write_settings(step, settings)


class Reporter:
    """Shows and stores a run's progress. Every process logs, and only the leader has a `writer`."""

    def __init__(
        self,
        writer: MetricsWriter | None,
        bar: Bar,
        times: Times,
        *,
        total_steps: int,
        steps_per_epoch: int,
        batch_size: int,
        devices: int,
        classes: int,
        loggers: Loggers | None = None,
    ) -> None:
        self._loggers = loggers
        self.times = times
        self._writer = writer
        self._bar = bar
        self._total_steps = total_steps
        self._steps_per_epoch = steps_per_epoch
        self._batch_size = batch_size
        self._devices = devices
        self._classes = classes
        self._has_learnt = False
        self._evaluations_at_chance = 0

    def advance(self, step: int) -> None:
        """Moves the progress bar to that step."""
        self._bar.update("Training", step, self._total_steps)

    def record(self, record: TrainRecord) -> None:
        """Stores a training row, and prints its line."""
        is_accurate = record.others.get("top1", 1) > 1 / self._classes + _LEARNT_TOP1
        self._has_learnt = is_accurate and record.loss < _LEARNT_LOSS * math.log(self._classes)
        speed = record.images_per_second
        left = (self._total_steps - record.step) * self._batch_size / speed
        self._write(
            record,
            f"epoch {record.step / self._steps_per_epoch:.1f}  loss {record.loss:.4f}"
            f"{own_values(record)}  lr {record.learning_rate:.3g}  {_speed(speed)} images/s "
            f"({_speed(speed / self._devices)} a device)  data wait {record.data_wait:.0%}  "
            f"{duration(left)} left",
        )

    def record_eval(self, record: EvalRecord) -> None:
        """Stores and prints an evaluation. It warns if only the training loss shows learning."""
        self._write(record, f"evaluation  {describe(record, self._classes)}")
        chance = 1 / self._classes
        at_chance = self._has_learnt and record.top1 <= chance + min(0.1, 2 * chance)
        self._evaluations_at_chance = (self._evaluations_at_chance + 1) * at_chance
        # Once may be batch norm's statistics lagging behind, unless the run is over.
        last = record.step == self._total_steps and self._evaluations_at_chance == 1
        if self._writer and (last or self._evaluations_at_chance == 2):
            _log.warning(
                f"The training loss has fallen, but validation is at {record.top1:.1%}, where "
                f"guessing gives {chance:.1%}. The validation labels may be wrong, or numbered "
                "otherwise. Look at them with: rn50 data PATH --picture=batch.png"
            )

    def end_as(self, state: str) -> None:
        """Gives the state that the loggers are to be told, if no error follows."""
        if self._loggers:
            self._loggers.state = state

    def _write(self, record: TrainRecord | EvalRecord, text: str) -> None:
        if self._writer:
            self._writer.write(record)
        if self._loggers:
            self._loggers.send(files.versioned(files.METRICS, to_row(record)))
        _log.info(f"step {record.step:>{len(str(self._total_steps))}}/{self._total_steps}  {text}")


@contextlib.contextmanager
def reporting(
    folder: RunFolder, start: Start, schedule: Schedule, devices: int, classes: int
) -> Iterator[Reporter]:
    """Gives the reporter of a run that goes on from `start`, on that many devices."""
    config, writer, loggers = schedule.config, None, None
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(Bar.shown())
        if job.is_leader():
            recorded = settings.to_dict(config)
            with folder.naming_errors(InputError):
                writer = MetricsWriter(folder.held, start.step, start.evaluations.by_step.values())
                writer.write_settings(start.step + 1, recorded)
            run_id = next(row["id"] for row in SavedRun.read(folder.held).starts() if "id" in row)
            loggers = Loggers(config.loggers, RunInfo(run_id, folder.path, recorded))
            stack.enter_context(loggers)
        yield Reporter(
            writer,
            bar,
            Times(folder.held if job.is_leader() else None),
            total_steps=schedule.total_steps,
            steps_per_epoch=schedule.steps_per_epoch,
            batch_size=config.batch_size,
            devices=devices,
            classes=classes,
            loggers=loggers,
        )


def _speed(images_per_second: float) -> str:
    return f"{images_per_second:,.{0 if images_per_second >= 100 else 1}f}"
