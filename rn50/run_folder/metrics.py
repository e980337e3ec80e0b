"""The rows of `metrics.jsonl`, which evaluation was the best, and where a run's time has gone."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from rn50 import files
from rn50.config import Config, row_keys, settings
from rn50.config.row_keys import EMA, MEAN_AP
from rn50.store import Store
from rn50.text import count_of

TIME_KINDS = ("step", "input", "evaluating", "saving", "compiling", "starting")


class TrainRecord(NamedTuple):
    """A training row of `metrics.jsonl`.

    The speed and the wait cover the steps since the last row. The rest are this step's.
    """

    step: int
    loss: float
    learning_rate: float
    images_per_second: float
    data_wait: float  # The fraction of the time in which the slowest host's devices had no batch.
    host_memory_bytes: int
    others: Mapping[str, float] = {}


class EvalRecord(NamedTuple):
    """An evaluation over `count` images. `others` has any moving average's scores too."""

    step: int
    loss: float
    top1: float
    top5: float
    count: int  # type: ignore[assignment]  # It hides `tuple.count`.
    others: Mapping[str, float] = {}

    @classmethod
    def of(cls, step: int, scores: Mapping[str, float]) -> Self:
        """The record of those scores by name."""
        others = dict(scores)
        loss, top1, top5, count = map(others.pop, ("loss", "top1", "top5", "count"))
        return cls(step, loss, top1, top5, int(count), others)


def values_of(record: TrainRecord | EvalRecord) -> dict[str, float]:
    """All of a record's numbers by name."""
    values = record._asdict()
    others = values.pop("others")
    return {**values, **others}


def to_row(record: TrainRecord | EvalRecord) -> dict[str, Any]:
    """A record as a row of `metrics.jsonl`. NaN and infinity become null, as JSON has neither."""
    values = {k: v if math.isfinite(v) else None for k, v in values_of(record).items()}
    return {"kind": "train" if isinstance(record, TrainRecord) else "eval", **values}


def has_top5(classes: int) -> bool:
    """Whether top-5 says anything of so many classes, and so is shown to people."""
    return classes > 5


def score_text(metric: str, value: float) -> str:
    """A score for people, such as "76.10%" for an accuracy."""
    return f"{value:.2%}" if metric in ("top1", "top5", "balanced_accuracy") else f"{value:.4f}"


def interval_text(interval: Iterable[float]) -> str:
    """An accuracy's interval for people, such as "92.7% to 96.6%"."""
    return " to ".join(f"{end:.1%}" for end in interval)


def describe_test(test: files.Json) -> str:
    """The `test` record of a run's `results.json`, for people."""
    mean_ap = f", and the mAP is {test[MEAN_AP]:.4f}" if MEAN_AP in test else ""
    corrected = (
        f" Corrections changed or left out {count_of(count, 'test image')}, which flatters the "
        "score if they followed a model's suggestions."
        if (count := test.get("corrected"))
        else ""
    )
    return (
        f"On {count_of(test['count'], 'test image')}, top-1 is {test['top1']:.2%} "
        f"(95% interval {interval_text(test['top1_interval'])}){mean_ap}.{corrected}"
    )


class Evaluations:
    """A run's evaluations, from its rows. `config` is its settings by key, or some of them.

    Those up to the step `since` were on other data, so they are never the best.
    """

    def __init__(
        self, rows: Iterable[dict[str, Any]] = (), config: Mapping[str, Any] = {}, since: int = 0
    ) -> None:
        self.since = since
        self.by_step = {row["step"]: row for row in rows if row["kind"] == "eval" and "top1" in row}
        self._config = {**settings.to_dict(Config()), **config}
        self.metric: str = self._config["best_metric"]
        if self.metric == "top1" and self._config["data.multi_label"]:
            self.metric = MEAN_AP
        self._target = self._config["target_top1"]

    def add(self, record: EvalRecord) -> None:
        """Adds an evaluation, in place of any at the same step."""
        self.by_step[record.step] = to_row(record)

    def among(self, steps: Iterable[int]) -> "Evaluations":
        """Only those of these steps."""
        return Evaluations(
            (self.by_step[s] for s in steps if s in self.by_step), self._config, self.since
        )

    def best(self, ema: bool = False) -> tuple[int, float] | None:
        """The step with the best `best_metric`, and its value. A tie goes to the lower loss."""
        metric, loss = EMA * ema + self.metric, EMA * ema + "loss"
        best = max(
            (row for row in self._comparable() if metric in row),
            key=lambda row: (_merit(row, metric), _merit(row, loss), row["step"]),
            default=None,
        )
        return (best["step"], _or_nan(best[metric])) if best else None

    def early_end_at(self, step: int) -> str | None:
        """Why the run ends with that step's evaluation, if it does, as the end of a sentence."""
        if step <= self.since or (row := self.by_step.get(step)) is None:
            return None
        if self._target is not None and max(row["top1"], row.get("ema_top1", 0)) >= self._target:
            return "which reached target_top1"
        if not (patience := self._config["early_stopping_patience"]):
            return None
        so_far = (earlier for earlier in self._comparable() if earlier["step"] <= step)
        merits = [max(_merit(row, self.metric), _merit(row, EMA + self.metric)) for row in so_far]
        if len(merits) - 1 - merits.index(max(merits)) >= patience:
            return f"as {self.metric} had stopped improving (early_stopping_patience={patience})"
        return None

    def only_ema_reached_target(self) -> bool:
        """Whether the moving average has reached `target_top1`, and the weights themselves not."""
        own, ema = (
            max((row.get(key, 0) for row in self._comparable()), default=0)
            for key in ("top1", "ema_top1")
        )
        return self._target is not None and own < self._target <= ema

    def summary(self) -> str:
        """The best score in words. It is the moving average's where that did better."""
        if not (raw := self.best()):
            return ""
        name = {"top1": "top-1", "top5": "top-5"}.get(self.metric, self.metric)
        ema, is_given = self.best(ema=True) or raw, self.only_ema_reached_target()
        of_raw, of_ema = (f"{score_text(self.metric, v)}, at step {at}" for at, v in (raw, ema))
        merits = [_merit({self.metric: value}, self.metric) for _, value in (raw, ema)]
        if not is_given and not merits[1] > merits[0]:
            return f"The best {name} was {of_raw}."
        return f"The best {name} was {of_ema}. That is the moving average's, which " + (
            "this run folder now gives as its weights." if is_given else "RUN:ema gives."
        )

    def _comparable(self) -> list[dict[str, Any]]:
        return [self.by_step[step] for step in sorted(self.by_step) if step > self.since]


def read_seconds(run: Store) -> dict[str, float]:
    """The seconds that a run has spent on each of `TIME_KINDS`."""
    stored = (files.read_json(run, files.TIMES) or {}).get("seconds", {})
    return {kind: float(stored.get(kind, 0)) for kind in TIME_KINDS}


class Times:
    """Adds up a run's seconds by kind, in its `times.json`. Without a folder it stores nothing."""

    def __init__(self, folder: Store | None = None) -> None:
        self._folder = folder
        self._seconds = read_seconds(folder) if folder else dict.fromkeys(TIME_KINDS, 0.0)
        self._depth = 0

    def add(self, kind: str, seconds: float) -> None:
        """Counts those seconds as spent on one of `TIME_KINDS`."""
        self._seconds[kind] += seconds

    @contextlib.contextmanager
    def spent(self, kind: str) -> Iterator[None]:
        """Counts the time of a block, less that which is counted inside it."""
        start, before = time.perf_counter(), sum(self._seconds.values())
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        self.add(kind, time.perf_counter() - start - (sum(self._seconds.values()) - before))
        if self._folder and not self._depth:
            files.write_json(self._folder, files.TIMES, {"seconds": self._seconds})


def describe(record: EvalRecord, classes: int) -> str:
    """An evaluation among so many classes, as one line for people."""
    top5 = f"  top-5 {record.top5:.2%}" * has_top5(classes)
    ema = f"  EMA top-1 {record.others['ema_top1']:.2%}" if "ema_top1" in record.others else ""
    mean_ap = record.others.get(row_keys.MEAN_AP)
    return (
        f"loss {record.loss:.4f}  {'' if mean_ap is None else f'mAP {mean_ap:.4f}  '}"
        f"top-1 {record.top1:.2%}{top5}{ema}"
        f"{own_values(record)}  on {count_of(record.count, 'image')}"
    )


def own_values(record: TrainRecord | EvalRecord) -> str:
    """The user's own values in a record, to go in a line for people."""
    own = (name for name in record.others if not row_keys.is_taken(name))
    return "".join(f"  {name} {record.others[name]:.4g}" for name in own)


def _merit(row: dict[str, Any], key: str) -> float:
    """A score such that higher is better. One that is absent or was not finite is the worst."""
    if row.get(key) is None:
        return -math.inf
    return -row[key] if key.endswith("loss") else row[key]


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
