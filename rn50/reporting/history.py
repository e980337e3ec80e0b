"""The histories of runs, and the table that compares their best scores and their settings."""

import csv
import io
import itertools
from collections.abc import Mapping, Sequence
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
_IMAGES = "images"


class History(NamedTuple):
    """A run's stored config, data, status, metrics, starts and times."""

    folder: Path
    config: files.Json
    data: files.Json
    status: files.Json
    rows: list[files.Json]
    starts: list[files.Json]
    seconds: dict[str, float]
    results: Mapping[str, Any] = {}

    @property
    def test(self) -> files.Json:
        """The scores of its test split. Those of a run that has been extended since are stale."""
        return self.results.get("test", {}) if self.status.get("state") == "finished" else {}

    def compares_with(self, other: "History") -> bool:
        """Whether the two were scored on the same images."""
        keys = "validation_fingerprint", "fingerprint"  # Older runs have only that of the names.
        key = next((key for key in keys if key in self.data and key in other.data), None)
        is_same = key is not None and self.data[key] == other.data[key]
        tests = {run.test["fingerprint"] for run in (self, other) if run.test}
        return is_same and len(tests) < 2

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
        parts = run.status(), run.rows(), run.starts(), read_seconds(run.store), run.results()
    return History(run.store.shown, run.settings, run.data, *parts)


def named(histories: Sequence[History]) -> dict[str, History]:
    """The runs, each by the part of its path that tells it apart."""
    levels = zip(*(history.folder.parent.parts for history in histories), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return {"/".join(h.folder.parts[shared:]) if shared else str(h.folder): h for h in histories}


def comparable(runs: dict[str, History]) -> list[dict[str, History]]:
    """The runs in groups, each of which was scored on the same images."""
    groups: list[dict[str, History]] = []
    for name, run in runs.items():
        own = next((g for g in groups if all(map(run.compares_with, g.values()))), None)
        if own is None:
            groups.append(own := {})
        own[name] = run
    return groups


def differing(runs: dict[str, History]) -> list[str]:
    """The keys whose values are not the same in all of the runs."""
    first, *others = every = [run.config for run in runs.values()]
    keys = dict.fromkeys(key for config in every for key in config)
    return [key for key in keys if any(other.get(key) != first.get(key) for other in others)]


def table(runs: dict[str, History]) -> list[list[Any]]:
    """A header, and then each run's row. The scores are those of its best evaluation.

    Where the runs were scored on different images, the column `images` numbers each set of them.
    """
    keys, rows, groups = differing(runs), [], comparable(runs)
    for number, name, run in (
        (n, *item) for n, own in enumerate(groups, 1) for item in own.items()
    ):
        step, evaluations = run.status.get("step", 0), Evaluations(run.rows, run.config, run.since)
        best = evaluations.best(ema=evaluations.only_ema_reached_target())
        scores = evaluations.by_step[best[0]] if best else {}
        own = [name for name in scores if not row_keys.is_taken(name)]
        row = {"run": name, "state": run.status.get("state"), "step": step}
        row |= {
            "minutes": round(sum(run.seconds.values()) / 60, 1),
            "best_step": scores.get("step"),
        }
        row |= {_IMAGES: f"set {number}"} if len(groups) > 1 else {}
        shown = "count", *row_keys.SCORES, "ema_top1", *own
        row |= {key: scores[key] for key in shown if key in scores}
        row |= {f"test_{key}": run.test[key] for key in ("count", "top1") if run.test}
        rows.append((row, [run.config.get(key) for key in keys]))
    columns = list(dict.fromkeys(key for row, _ in rows for key in row))
    return [[*columns, *keys], *([*map(row.get, columns), *values] for row, values in rows)]


def as_text(rows: list[list[Any]], runs: Sequence[History]) -> str:
    """The table of those runs in aligned columns. Each set of images has a block of its own."""
    shown = [n for n, column in enumerate(rows[0]) if any(run.shows(column) for run in runs)]
    cells = [[_shown(rows[0][n], row[n]) for n in shown] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    header, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    sets = [dict(zip(rows[0], row, strict=True)).get(_IMAGES) for row in rows[1:]]
    blocks = itertools.groupby(zip(sets, lines, strict=True), lambda pair: pair[0])
    between = "\n\nThese were scored on other images, so they do not compare with those above.\n"
    return between.join("\n".join([header, *(line for _, line in own)]) for _, own in blocks)


def as_csv(rows: list[list[Any]]) -> str:
    """The table as CSV, in which no text is a formula."""
    csv.writer(file := io.StringIO()).writerows(
        [v if isinstance(v, int | float | None) else text.cell(str(v)) for v in row] for row in rows
    )
    return file.getvalue()


def _shown(column: str, value: object) -> str:
    if not isinstance(value, float):
        return "-" if value is None else text.inline(str(value))
    score = column.removeprefix(row_keys.EMA).removeprefix("test_")
    return score_text(score, value) if score in row_keys.SCORES else f"{value:.6g}"
