"""`rn50 eval`: evaluates weights on a dataset, and shows their scores and their mistakes."""

import json
import logging

from rn50 import files, text
from rn50.cli.options import Options
from rn50.config import Config
from rn50.inference import evaluate, mistakes
from rn50.resolve import resolve_weights
from rn50.run_folder import metrics
from rn50.supervision import job

_log = logging.getLogger(__name__)
_COLUMNS = {"top1": "top-1", "top5": "top-5", "precision": "precision", "f1": "F1"}
_MULTI_LABEL_COLUMNS = {"average_precision": "AP", "recall": "recall"}


def run(options: Options, config: Config) -> None:
    """Evaluates `--weights`. The leader prints the result, and writes any files."""
    values, table, page = (
        options.values,
        options.outputs.get("output"),
        options.outputs.get("report"),
    )
    kept = {*options.overridden_keys, *["data.multi_label"] * config.data.multi_label}
    spec, weights = resolve_weights(config, values.weights, kept)
    how = values.split, values.limit_classes, bool(table or page), table
    result = evaluate.evaluate(config, spec, weights, *how)
    if not job.is_leader():
        return
    if values.json:
        by_class = {"per_class": result.by_class, **result.macro_means} if values.per_class else {}
        more = {"class_matching": result.matching, "left_out": result.left_out}
        print(
            json.dumps(
                metrics.to_row(result.record) | by_class | {k: v for k, v in more.items() if v}
            )
        )
    else:
        classes = len(result.data.classes)
        if values.per_class:
            _show_classes(result.by_class, result.macro_means, metrics.has_top5(classes))
        print(metrics.describe(result.record, classes))
    for file, write in ((table, mistakes.write_table), (page, mistakes.write_page)):
        if file:
            job.phase(f"writing {file.path.name}")
            write(file, result)
            _log.info(f"Wrote {file.path}.")


def _show_classes(rows: list[files.Json], means: dict[str, float], has_top5: bool) -> None:
    columns = {key: heading for key, heading in _COLUMNS.items() if has_top5 or key != "top5"}
    if "average_precision" in rows[0]:
        columns = _MULTI_LABEL_COLUMNS | {key: _COLUMNS[key] for key in ("precision", "f1")}
    print(*(f"{heading:>9}" for heading in columns.values()), " images  class")
    for row in rows:
        name = text.inline(" ".join(dict.fromkeys([row["class"], row["name"]])))
        print(*(f"{row[key]:>9.1%}" for key in columns), f"{row['count']:>7,}  {name}")
    print(
        "macro means: precision {macro_precision:.2%}  recall {macro_recall:.2%}  "
        "F1 {macro_f1:.2%}".format_map(means)
    )
