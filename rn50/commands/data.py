"""Says what a dataset holds: its format, splits and classes. It writes nothing in it.

  rn50 data PATH [--check] [--picture=batch.png] [--json]

PATH is what data.path takes. With --config, the config's path and augmentation are used.
"""

import functools
import json
import logging
from collections.abc import Sequence

from rn50 import files
from rn50.cluster.launch import Launch
from rn50.cluster.outcome import Outcome
from rn50.cluster.peers import Peers
from rn50.cluster.supervisor import supervise
from rn50.commands import outputs
from rn50.commands.options import Options
from rn50.errors import InputError

_log = logging.getLogger(__name__)

_LISTED_CLASSES = 5


def main(arguments: Sequence[str]) -> None:
    options = Options(__doc__, config_is_optional=True, takes_paths=True)
    options.add_validation_flags()
    options.switch("check", "Decodes every image, and lists the bad ones.")
    options.text("picture", "FILE.png", "Draws a batch as training sees it, with its labels.")
    options.switch("json", "Prints the report as JSON, and nothing else.")
    options.parse(arguments)
    if len(options.paths) > 1 or not (options.paths or options.values.config):
        raise InputError("Give one path: rn50 data PATH. Quote it if it has spaces.")
    supervise(functools.partial(_data, options), Launch())


def _data(options: Options, peers: Peers) -> Outcome:
    from input_pipeline import survey  # The supervisor needs none of these.
    from rn50.cluster import host
    from rn50.commands import datasets, job

    values = options.values
    config = job.begin(options, peers, values.json)
    options.choose_data(config.data, *options.paths)
    source = datasets.locate_files(config.data)
    output = values.picture and outputs.checked(values.picture, ".png")
    if output and source.holds(output):
        raise InputError(f"{output} is inside the data, where rn50 never writes. Choose another.")
    stored = datasets.scan(source, peers)
    index = stored if source.is_only_validation else datasets.holding_out(stored, config.data)
    splits = {"train": index.train, "validation": index.validation}
    if source.is_only_validation:
        splits = {"train": index.validation, "validation": index.train}

    report: files.Json = {
        "format": index.format,
        "classes": index.classes,
        "splits": {name: len(split) for name, split in splits.items()},
        "class_counts": {n: survey.class_counts(s, index.classes) for n, s in splits.items()},
        "notes": index.notes,
    }
    if values.check:
        with datasets.showing_progress("checking images", peers) as progress:
            report["bad"] = [
                {"split": name, "name": image, "reason": reason}
                for name, split in splits.items()
                for image, reason in survey.bad_images(split, host.usable_cores(), progress)
            ]
    if output:
        from rn50.commands import picture

        picture.draw(datasets.Dataset(config, index), output, peers)
    if values.json:
        print(json.dumps(report))
    else:
        _show(report, values.picture)
    return Outcome("finished")


def _show(report: files.Json, picture: str | None) -> None:
    from rn50.reporting.console import count_of, show_table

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
        rows[name.capitalize()] = f"{count_of(sum(counts), 'image')}, {spread}"
    if "bad" in report:
        rows["Bad images"] = f"{len(report['bad']):,}"
    show_table(rows)
    for bad in report.get("bad", ()):
        _log.info(f"  {bad['name']}: {bad['reason']}")
    for note in [*report["notes"], *[f"Wrote {picture}."] * bool(picture)]:
        _log.info(note)
