"""`rn50 audit`: lists a dataset's likely wrong labels and its near-duplicates."""

import collections
import functools
import itertools
import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from input_pipeline.images.colors import Colors
from input_pipeline.labels import corrections, multi_label
from rn50 import files
from rn50.cli.options import Options
from rn50.commands.predict import started_on
from rn50.config import Config
from rn50.data.batches import center_crop
from rn50.finetuning import audit
from rn50.finetuning.audit import NEAR_DUPLICATE, WRONG_LABEL, Finding
from rn50.inference import features, mistakes
from rn50.inference.features import Embedded
from rn50.reporting import html
from rn50.supervision import job
from rn50.text import count_of

_log = logging.getLogger(__name__)
_PICTURED = 100  # Of each kind of finding.


def run(options: Options, config: Config) -> None:
    """Writes the findings as a table, and any page of them. It changes no data."""
    forward, weights, source, splits = started_on(options, config, as_listed=True)
    sketches: list[np.ndarray] = []
    data = features.of_dataset(
        forward, weights, splits, source.root, lambda pixels: sketches.append(audit.sketch(pixels))
    )
    is_multi_label, working = source.options.multi_label, functools.partial(job.phase, "auditing")
    found = audit.findings(data, np.array(sketches), is_multi_label, working)
    as_cell = multi_label.as_cell if is_multi_label else "".join
    rows = [_row(one, data, as_cell) for one in found]
    if source.corrections:  # A run takes one table, so this one must not undo the last.
        rows = list(_carried_over(rows, source.corrections))
    options.outputs["output"].write_table(corrections.FINDINGS, rows)
    counts = collections.Counter(finding.kind for finding in found)
    summary = (
        f"Among {count_of(len(data.names), 'image')}, {counts[WRONG_LABEL]:,} may have a wrong "
        f"label, and {count_of(counts[NEAR_DUPLICATE], 'pair')} may be one picture."
    )
    _log.info(summary)
    if page := options.outputs.get("report"):
        colors = center_crop(forward.spec.preprocessing).colors
        page.write(_page(found, data, colors, root=source.root, summary=summary))
    for output in options.outputs.values():
        _log.info(f"Wrote {output.path}.")
    if found:
        _log.info(
            "To correct a label, edit its cell in the column label. no_label leaves the image out. "
            f"Then train with --config.data.corrections={shlex.quote(options.values.output)}."
        )


def _row(one: Finding, data: Embedded, as_cell: Callable[[Sequence[str]], str]) -> list[str]:
    label, other = (
        as_cell(data.classes[one.image]),
        "" if one.other is None else data.names[one.other],
    )
    suggested = "" if one.suggested is None else as_cell(one.suggested)
    return [data.names[one.image], one.kind, f"{one.score:.4f}", label, suggested, other]


def _carried_over(rows: list[list[str]], table: Path) -> Iterator[list[str]]:
    """Each image of the earlier `table` gets its label once, so that one edit can undo that."""
    earlier, listed = {image: label for _, image, label in corrections.rows_of(table)}, set[str]()
    for image, kind, score, label, *rest in rows:
        yield [image, kind, score, "" if image in listed and image in earlier else label, *rest]
        listed.add(image)
    for image in itertools.filterfalse(listed.__contains__, earlier):
        yield [image, "earlier", "", earlier[image], "", ""]


def _page(found: list[Finding], data: Embedded, colors: Colors, **values: object) -> str:
    def picture(row: int) -> str:
        job.phase("drawing the page")
        split, example = data.places[row]
        return mistakes.thumbnails(split.take(np.array([example])), colors)[0]

    return html.render(
        "audit.html",
        format_version=files.FORMAT_VERSIONS[files.AUDIT],
        wrong=[one for one in found if one.kind == WRONG_LABEL],
        pairs=[one for one in found if one.kind == NEAR_DUPLICATE],
        most=_PICTURED,
        data=data,
        picture=picture,
        **values,
    )
