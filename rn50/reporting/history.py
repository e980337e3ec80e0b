"""The histories of runs, and the table that compares their best scores and their settings."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rn50 import files, store, text
from rn50.config import row_keys
from rn50.errors import InputError
from rn50.run_folder.metrics import Evaluations, has_top5, read_seconds, score_text
from rn50.run_folder.saved import SavedRun

# What a chart can run over, and its label. Time is that of the steps, with the waits for data.
AXES = {"step": "step", "epoch": "epoch", "time": "minutes of training"}


class History(NamedTuple):
    """A run's stored config, data, status, metrics, starts and times."""

    folder: Path
    config: files.Json
    data: files.Json
    status: files.Json
    rows: list[files.Json]
    starts: list[files.Json]
    seconds: dict[str, float]

    @property
    def since(self) -> int:
        """The step after which the run has had its present data."""
        return int(self.data.get("since", 0))

    def shows(self, key: str) -> bool:
        """Whether that key of its rows is worth showing."""
        return key != "top5" or has_top5(len(self.data.get("classes", ())))

    def series(self, kind: str, key: str, over: str = "step") -> list[tuple[float, float]]:
        """One key's values in the `train` or the `eval` rows, each after its place on an axis."""
        rows = [row for row in self.rows if row["kind"] == kind and row.get(key) is not None]
        places = self.places([row["step"] for row in rows], over)
        return list(zip(places, (row[key] for row in rows), strict=True))

    def places(self, steps: list[int], axis: str) -> list[float]:
        """Where those steps lie on one of the `AXES`."""
        batch = self.config["batch_size"]
        if axis == "epoch":
            images = self.config.get("epoch_images") or self.data["train"]
            return [step / (images // batch) for step in steps]
        if axis == "step":
            return list(steps)
        logged, speeds = np.array([(0, np.inf), *self.series("train", "images_per_second")]).T
        minutes = np.cumsum(np.diff(logged, prepend=0) * batch / speeds) / 60
        return np.interp(steps, logged, minutes).tolist()


def read_history(folder: Path) -> History:
    """The history in a run folder. Raises `InputError` for any other folder."""
    run = SavedRun.at(folder)
    with store.naming_errors(InputError, folder):
        parts = run.status(), run.rows(), run.starts(), read_seconds(run.store)
    return History(folder.resolve(), run.settings, run.data, *parts)


def named(histories: Sequence[History]) -> dict[str, History]:
    """The runs, each by the part of its path that tells it apart."""
    shared = os.path.commonpath([history.folder.parent for history in histories])
    return {str(history.folder.relative_to(shared)): history for history in histories}


def differing(runs: dict[str, History]) -> list[str]:
    """The keys whose values are not the same in all of the runs."""
    first, *others = every = [run.config for run in runs.values()]
    keys = dict.fromkeys(key for config in every for key in config)
    return [key for key in keys if any(other.get(key) != first.get(key) for other in others)]


def table(runs: dict[str, History]) -> list[list[Any]]:
    """A header, and then each run's row. The scores are those of its best evaluation."""
    keys, rows = differing(runs), []
    for name, run in runs.items():
        step, evaluations = run.status.get("step", 0), Evaluations(run.rows, run.config, run.since)
        scores = evaluations.by_step[best[0]] if (best := evaluations.best()) else {}
        own = [name for name in scores if not row_keys.is_taken(name)]
        row = {"run": name, "state": run.status.get("state"), "step": step}
        row |= {
            "minutes": round(sum(run.seconds.values()) / 60, 1),
            "best_step": scores.get("step"),
        }
        row |= {key: scores[key] for key in (*row_keys.SCORES, "ema_top1", *own) if key in scores}
        rows.append((row, [run.config.get(key) for key in keys]))
    columns = list(dict.fromkeys(key for row, _ in rows for key in row))
    return [[*columns, *keys], *([*map(row.get, columns), *values] for row, values in rows)]


def as_text(rows: list[list[Any]], runs: Sequence[History]) -> str:
    """The table of those runs in aligned columns."""
    shown = [n for n, column in enumerate(rows[0]) if any(run.shows(column) for run in runs)]
    cells = [[_shown(rows[0][n], row[n]) for n in shown] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_csv(rows: list[list[Any]]) -> str:
    """The table as CSV, in which no text is a formula."""
    csv.writer(file := io.StringIO()).writerows(
        [v if isinstance(v, int | float | None) else text.cell(str(v)) for v in row] for row in rows
    )
    return file.getvalue()


def _shown(column: str, value: object) -> str:
    if not isinstance(value, float):
        return "-" if value is None else text.inline(str(value))
    score = column.removeprefix(row_keys.EMA)
    return score_text(score, value) if score in row_keys.SCORES else f"{value:.6g}"
