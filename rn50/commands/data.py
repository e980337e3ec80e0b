"""`rn50 data`: what a dataset holds, which of its images are bad, and what training sees of it."""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from input_pipeline.labels import multi_label
from input_pipeline.loading import survey
from input_pipeline.manifest import Manifest, Split
from input_pipeline.options import flag
from rn50 import files
from rn50.cli.options import Options
from rn50.cluster import host
from rn50.config import Config, settings
from rn50.data import locating, manifests
from rn50.data.dataset import color_settings
from rn50.errors import InputError
from rn50.outputs import Output
from rn50.reporting import console
from rn50.reporting.console import show_table
from rn50.text import count_of

_log = logging.getLogger(__name__)
_LISTED_CLASSES = 5


def run(options: Options, config: Config) -> None:
    """Inspects the config's data, and prints the report."""
    values, outputs = options.values, options.outputs
    report = inspect(config, values.check, outputs.get("picture"), outputs.get("list"))
    if values.json:
        print(json.dumps(report))
        return
    _show(report)
    written = [f"Wrote {file}." for file in (values.list, values.picture) if file]
    for note in (*report["notes"], *written):
        _log.info(note)


def inspect(config: Config, check: bool, output: Output | None, table: Output | None) -> files.Json:
    """The report of `rn50 data --json` on the config's data.

    With `check` it decodes every image. It draws a training batch in any `output`, and lists the
    images with their labels and splits in any `table`.
    """
    source = locating.locate_files(config.data)
    manifest = locating.scan(source)
    if table:
        table.require_apart_from(manifest.tables, "the data's labels")
    if len(manifest.classes) < 2 and not (manifest.tables or config.data.class_level):
        raise InputError(
            f"{manifests.only_one_class(manifest, source)} If it is the class, add "
            f"{flag('class_level', -1)}."
        )
    if len(manifest.train) and not source.is_only_validation:
        manifest = manifests.divided(manifests.with_digests(manifest), config.data)
    splits = {"train": manifest.train, "validation": manifest.validation}
    if source.is_only_validation:
        splits = {"train": manifest.validation, "validation": manifest.train}

    report: files.Json = {
        "format": manifest.format,
        "classes": manifest.classes,
        "splits": {name: len(split) for name, split in splits.items()},
        "class_counts": {n: manifest.class_counts(s) for n, s in splits.items()},
        "notes": manifest.notes,
    }
    if table:
        table.write_table(["image", "label", "split"], _rows(manifest, splits, source.root))
    if check:
        with console.showing_progress("checking images") as progress:
            report["bad"] = [
                {"split": name, "name": image, "reason": reason}
                for name, split in splits.items()
                for image, reason in survey.bad_images(split, host.usable_cores(), progress)
            ]
    if output and not len(manifest.train):
        raise InputError("There are no training images to draw. Leave out --picture.")
    if output:
        from rn50.data import picture  # noqa: PLC0415 - It imports JAX, which only a picture needs.

        colors = color_settings(config.data, source, manifest)
        picture.draw(settings.copied(config, colors), manifest, output)
    return report


def _show(report: files.Json) -> None:

    classes = report["classes"]
    listed = ", ".join(classes[:_LISTED_CLASSES]) + ", ..." * (len(classes) > _LISTED_CLASSES)
    rows = {"Format": report["format"], "Classes": f"{len(classes):,}: {listed}"}
    for name, counts in report["class_counts"].items():
        least, most = (pick(range(len(counts)), key=counts.__getitem__) for pick in (min, max))
        spread = (
            f"from {counts[least]:,} of {classes[least]} to {counts[most]:,} of {classes[most]}"
        )
        if counts[least] == counts[most]:
            spread = f"{counts[most]:,} of each class"
        elif counts[least]:
            spread += f", an imbalance of {counts[most] / counts[least]:.1f} to 1"
        else:
            spread += f". Classes with none: {counts.count(0):,}"
        rows[name.capitalize()] = f"{count_of(report['splits'][name], 'image')}, {spread}"
    if "bad" in report:
        rows["Bad images"] = f"{len(report['bad']):,}"
    show_table(rows)
    for bad in report.get("bad", ()):
        _log.info(f"  {bad['name']}: {bad['reason']}")


def _rows(manifest: Manifest, splits: Mapping[str, Split], root: Path) -> Iterator[list[str]]:
    rows = [
        (image, label, role)
        for role, split in splits.items()
        for image, label in zip(split.names_from(root), split.labels.tolist(), strict=True)
    ]
    # Where a table's numbers gave the class folders an order of its own, only numbers keep it.
    by_number = (
        not manifest.label_sets
        and list(manifest.classes) != sorted(manifest.classes)
        and not any(map(str.isdecimal, manifest.classes))
        and all(Path(image).parent.name == manifest.classes[label] for image, label, _ in rows)
    )
    for image, label, role in rows:
        own = [str(n) if by_number else manifest.classes[n] for n in manifest.classes_of(label)]
        yield [image, multi_label.as_cell(own) if manifest.label_sets else own[0], role]
