"""`rn50 eval`: evaluates weights on a dataset, and shows their scores and their mistakes."""

import json
import logging

from rn50 import files, text
from rn50.cli.options import Options
from rn50.config import Config, settings
from rn50.inference import evaluate, mistakes
from rn50.resolve import resolve_weights
from rn50.run_folder import metrics
from rn50.supervision import job
from rn50.text import count_of

_log = logging.getLogger(__name__)
_SIGNIFICANCE = 0.05
_COLUMNS = {"top1": "top-1", "top5": "top-5", "precision": "precision", "f1": "F1"}
_MULTI_LABEL_COLUMNS = {"average_precision": "AP", "recall": "recall"}


def run(options: Options, config: Config) -> None:
    """Evaluates `--weights`. The leader prints the result, and writes any files."""
    values, table = options.values, options.outputs.get("output")
    kept = {*options.overridden_keys, *["data.multi_label"] * config.data.multi_label}
    models = []
    for name in filter(None, (values.weights, values.against)):
        own = settings.copied(config) if values.against else config  # Each brings its own model.
        models.append(evaluate.Model(own, *resolve_weights(own, name, kept)))
    result, *others = evaluate.evaluate(models, values.split, values.limit_classes, table)
    if not job.is_leader():
        return
    row = _row(result)
    for other in others:
        row["against"] = {
            "weights": other.origin,
            **_row(other),
            **evaluate.comparison(result, other),
        }
    if values.json:
        by_class = {"per_class": result.by_class, **result.macro_means} if values.per_class else {}
        more = {"class_matching": result.matching, "left_out": result.left_out}
        print(json.dumps(row | by_class | {key: value for key, value in more.items() if value}))
    else:
        if values.per_class:
            has_top5 = metrics.has_top5(len(result.data.classes))
            _show_classes(result.by_class, result.macro_means, has_top5)
        _show_scores(result, row, with_origin=bool(others))
        for other in others:
            _show_scores(other, row["against"], with_origin=True)
            print(text.inline(_verdict(result.origin, other.origin, row["against"])))
    page = options.outputs.get("report")
    for file, write in ((table, mistakes.write_table), (page, mistakes.write_page)):
        if file:
            job.phase(f"writing {file.path.name}")
            write(file, result)
            _log.info(f"Wrote {file.path}.")


def _row(result: evaluate.Result) -> files.Json:
    subjects = result.data.validation.subjects
    return metrics.to_row(result.record) | evaluate.reliability(result.each_image, subjects)


def _show_scores(result: evaluate.Result, row: files.Json, with_origin: bool) -> None:
    if with_origin:
        print(text.inline(result.origin))
    classes = len(result.data.classes)
    print(metrics.describe(result.record, classes))
    ks = (1, 5)[: 1 + metrics.has_top5(classes)]
    ends = {k: metrics.interval_text(row[f"top{k}_interval"]) for k in ks}
    intervals = "  ".join(f"top-{k} {own}" for k, own in ends.items())
    if (error := row["calibration_error"]) is not None:
        intervals += f"  calibration error {error:.4f}"
    print(f"95% interval: {intervals}")


def _verdict(one: str, other: str, found: files.Json) -> str:
    ours, theirs = found["only_weights_right"], found["only_against_right"]
    counts = (
        f"Only the first is right on {count_of(ours, 'image')}, and only the second on {theirs:,} "
        f"(p = {found['p_value']:.2g})."
    )
    if found["p_value"] >= _SIGNIFICANCE:
        return f"{counts} These images do not show that either is better."
    return f"{counts} {one if found['top1_difference'] > 0 else other} is better."


def _show_classes(rows: list[files.Json], means: dict[str, float], has_top5: bool) -> None:
    columns = {key: heading for key, heading in _COLUMNS.items() if has_top5 or key != "top5"}
    if "average_precision" in rows[0]:
        columns = _MULTI_LABEL_COLUMNS | {key: _COLUMNS[key] for key in ("precision", "f1")}
    intervals = [f"{'top-1, 95%':>17}"] * ("top1_interval" in rows[0])
    print(*(f"{heading:>9}" for heading in columns.values()), *intervals, " images  class")
    for row in rows:
        name = text.inline(" ".join(dict.fromkeys([row["class"], row["name"]])))
        ends = (f"{metrics.interval_text(row['top1_interval']):>17}" for _ in intervals)
        print(*(f"{row[key]:>9.1%}" for key in columns), *ends, f"{row['count']:>7,}  {name}")
    print(
        "macro means: precision {macro_precision:.2%}  recall {macro_recall:.2%}  "
        "F1 {macro_f1:.2%}".format_map(means)
    )
