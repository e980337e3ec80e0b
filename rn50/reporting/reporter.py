"""Turns each record into a line for people and a row for programs."""

import logging

from rn50.reporting.console import Bar, count_of, duration
from rn50.reporting.metrics import MetricsWriter
from rn50.reporting.records import EvalRecord, TrainRecord

_log = logging.getLogger(__name__)


class Reporter:
    """Only the leader has a `writer`. Every process keeps its own log."""

    def __init__(
        self,
        writer: MetricsWriter | None,
        bar: Bar,
        *,
        total_steps: int,
        steps_per_epoch: int,
        batch_size: int,
        devices: int,
    ) -> None:
        self._writer = writer
        self._bar = bar
        self._total_steps = total_steps
        self._steps_per_epoch = steps_per_epoch
        self._batch_size = batch_size
        self._devices = devices

    def advance(self, step: int) -> None:
        self._bar.update("Training", step, self._total_steps)

    def record(self, record: TrainRecord) -> None:
        speed = record.images_per_second
        left = (self._total_steps - record.step) * self._batch_size / speed
        self._write(
            record,
            f"epoch {record.step / self._steps_per_epoch:.1f}  loss {record.loss:.4f}  "
            f"rate {record.learning_rate:.3g}  {_speed(speed)} images/s "
            f"({_speed(speed / self._devices)} a device)  data wait {record.data_wait:.0%}  "
            f"{duration(left)} left",
        )

    def record_eval(self, record: EvalRecord) -> None:
        self._write(
            record,
            f"evaluation  loss {record.loss:.4f}  top-1 {record.top1:.2%}  "
            f"top-5 {record.top5:.2%}  on {count_of(record.count, 'image')}",
        )

    def _write(self, record: TrainRecord | EvalRecord, text: str) -> None:
        if self._writer:
            self._writer.write(record)
        _log.info(f"step {record.step:>{len(str(self._total_steps))}}/{self._total_steps}  {text}")


def _speed(images_per_second: float) -> str:
    return f"{images_per_second:,.{0 if images_per_second >= 100 else 1}f}"
