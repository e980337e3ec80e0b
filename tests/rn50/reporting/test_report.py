import csv
import itertools
import json
import logging
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

import rn50
from rn50 import files
from rn50.reporting.console import Bar
from rn50.reporting.history import History
from rn50.reporting.page import Line, svg
from rn50.reporting.reporter import MetricsWriter, Reporter
from rn50.run_folder import metrics
from rn50.run_folder.metrics import EvalRecord, TrainRecord
from rn50.store import Store
from tests.support import jobs


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += [data] * bool(data.strip())

    def lines(self):
        """The points of each curve, in the units of its SVG."""
        pairs = itertools.pairwise(found for _, found in self.tags)
        paths = (path["d"] for group, path in pairs if group.get("id", "").startswith("line-"))
        return [np.array(re.findall(r"-?[\d.]+", path), float).reshape(-1, 2) for path in paths]


def test_a_run_ends_with_a_page_of_its_own_numbers_that_needs_no_other_file(reference):
    page = Page((reference / "report.html").read_text())
    assert "script" not in dict(page.tags)
    links = [v for _, found in page.tags for k, v in found.items() if k.endswith(("src", "href"))]
    assert all(link.startswith("#") for link in links)
    best = max(jobs.rows(reference, "eval"), key=lambda row: (row["top1"], -row["loss"]))
    assert {
        "finished at step 12",
        f"{best['top1']:.2%} at step {best['step']}, on 37 images",
    } <= set(page.texts)
    losses, heights = [loss for _, loss in jobs.losses(reference)], [y for _, y in page.lines()[0]]
    scale = (heights[-1] - heights[0]) / (losses[-1] - losses[0])
    assert scale < 0
    assert heights == pytest.approx([heights[0] + scale * (x - losses[0]) for x in losses], abs=1)
    assert any("jax 0." in text for text in page.texts)
    assert all(
        seconds > 0
        for kind, seconds in metrics.read_seconds(Store(reference)).items()
        if kind != "input"
    )


def test_several_runs_are_overlaid_with_what_differs_and_names_stay_text(reference, tmp_path):
    nasty = '<script>alert("x")</script>'
    one, other = (shutil.copytree(reference, tmp_path / name) for name in ("one", "<i>other"))
    stored = json.loads((other / "config.json").read_text())
    stored["config"]["seed"], stored["data"]["classes"][0] = 41, nasty
    (other / "config.json").write_text(json.dumps(stored))
    start = json.loads((other / "starts.jsonl").read_text())
    again = start | {"step": 6, "previous_status": {"state": "stopped", "cause": nasty}}
    (other / "starts.jsonl").write_text(f"{json.dumps(start)}\n{json.dumps(again)}\n")

    jobs.rn50("report", one, other).expect()
    page = Page((one / "report.html").read_text())
    assert "script" not in dict(page.tags)
    header = page.texts.index("Best top-1")
    assert page.texts[header + 1 : header + 3] == ["seed", "one"]
    assert {"41", "<i>other", f"stopped: {nasty}", f"{nasty}, bee, cat"} <= set(page.texts)
    assert sum(len(line) == 12 for line in page.lines()) == 2 * 4


def test_a_table_of_runs_is_printed_and_written_and_near_scores_lie_apart(reference, tmp_path):
    for name, top1, batch in (("a", 0.761, 16), ("=b", 0.766, 32)):
        run = shutil.copytree(reference, tmp_path / name)
        rows = [
            row | {"top1": top1 if row["step"] == 12 else 0.05} for row in rn50.read_metrics(run)
        ]
        files.write_lines(Store(run), files.METRICS, rows)
        stored = files.read_json(Store(run), files.CONFIG)
        stored["config"]["batch_size"] = batch
        files.write_json(Store(run), files.CONFIG, stored)
    task = jobs.rn50("report", "a", "=b", "--csv=t.csv", "--over=epoch", cwd=tmp_path).expect()
    header, *shown = (line.split() for line in task.out.splitlines()[:3])
    assert [(row[0], row[header.index("top1")]) for row in shown] == [
        ("a", "76.10%"),
        ("=b", "76.60%"),
    ]
    with (tmp_path / "t.csv").open() as file:
        found = [(row["run"], row["top1"], row["batch_size"]) for row in csv.DictReader(file)]
    assert found == [("a", "0.761", "16"), ("'=b", "0.766", "32")]

    text = (tmp_path / "a/report.html").read_text()
    one, other = Page(text.partition("Top-1, close up")[2]).lines()[:2]
    assert one[-1][1] - other[-1][1] > 20  # Points, of a chart that is 210 high.
    assert "epoch" in Page(text).texts


def test_a_chart_can_run_over_epochs_or_the_time_of_the_steps(tmp_path):
    speeds = {60: 10, 120: 5}
    rows = [{"kind": "train", "step": s, "images_per_second": speeds[s]} for s in speeds]
    run = History(tmp_path, {"batch_size": 10}, {"train": 305}, {}, rows, [], {})
    assert run.places([30, 120], "epoch") == [1, 4]
    assert run.places([30, 90, 120], "time") == [0.5, 2, 3]


def test_a_long_or_flat_series_is_drawn_small_and_inside_its_chart():
    for values in ([0.0], [3.0] * 100_000, [-1e-9, 5e6]):
        page = Page(svg([Line("", list(enumerate(values, 1)), "red")], "g"))
        (line,), (*_, width, height) = page.lines(), map(float, page.tags[0][1]["viewbox"].split())
        assert 0 < len(line) <= 500
        assert all(0 <= x <= width and 0 <= y <= height for x, y in line)


@pytest.mark.parametrize(
    ("loss", "trained", "top1", "warnings"),
    [(3.0, 0.4, 0.002, 1), (6.8, 0.4, 0.002, 0), (3.0, 0.4, 0.2, 0), (0.1, 0, 0.002, 0)],
)
def test_validation_at_chance_while_training_learns_points_at_the_labels(
    loss, trained, top1, warnings, tmp_path, caplog
):
    sizes = {"total_steps": 4, "steps_per_epoch": 1, "batch_size": 1, "devices": 1, "classes": 1000}
    with Bar.shown() as bar, caplog.at_level(logging.WARNING):
        reporter = Reporter(MetricsWriter(Store(tmp_path), 0), bar, metrics.Times(), **sizes)
        for step in range(1, 5):
            reporter.record(TrainRecord(step, loss, 0.1, 1, 0, 0, {"top1": trained}))
            reporter.record_eval(EvalRecord(step, 7.0, top1, top1, 50_000))
    assert caplog.text.count("validation labels may be wrong") == warnings
