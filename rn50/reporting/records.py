"""The rows of `metrics.jsonl`."""

import math
from typing import Any, NamedTuple


class TrainRecord(NamedTuple):
    """The loss and rate are this step's. The rest cover the steps since the last record."""

    step: int
    loss: float
    learning_rate: float
    images_per_second: float
    data_wait: float  # The share of the time in which the slowest host's devices had no batch.
    host_memory_bytes: int


class EvalRecord(NamedTuple):
    step: int
    loss: float
    top1: float
    top5: float
    count: int  # type: ignore[assignment]  # It hides `tuple.count`.


def to_row(record: TrainRecord | EvalRecord) -> dict[str, Any]:
    """Strict JSON has no NaN or infinity, so those become null."""
    values = {k: v if math.isfinite(v) else None for k, v in record._asdict().items()}
    return {"kind": "train" if isinstance(record, TrainRecord) else "eval", **values}
