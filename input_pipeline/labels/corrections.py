"""A table that changes the labels of a few images, such as an edited one of `rn50 audit`."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels import multi_label, records, text
from input_pipeline.labels.text import cell
from input_pipeline.listing import Document
from input_pipeline.manifest import Ambiguity, Manifest, Split

FINDINGS = ("image", "finding", "score", "label", "suggested", "other")  # An audit's columns.

_Classes = tuple[int, ...] | None  # None leaves the image out.
_HEADER_ROWS = 20  # Titles may come first.


def are_findings(content: bytes, path: Path) -> bool:
    """Whether a file is an audit's table, which names only a few of the images."""
    start = content if content.startswith(text.BINARY) else content[: 2**14]
    header = next(_from_the_header(start, path), (0, []))[1]
    return {"finding", "suggested"} <= set(map(str.lower, header))


def applied(manifest: Manifest, path: Path, root: Path) -> Manifest:
    """The manifest with the table's labels. Its images are named from `root`, as an audit has it.

    A row that repeats an image's label changes nothing, and `no_label` leaves the image out.
    """
    places = {
        text.as_written(name): (number, example)
        for number, split in enumerate(manifest.splits)
        for example, name in enumerate(split.names_from(root))
    }
    changes: list[dict[int, _Classes]] = [{}, {}]
    missing, classes_in = [], _reader(manifest)
    for where, image, label in rows_of(path):
        plain = image.replace("\\", "/").removeprefix(f"{root}/").removeprefix("./")
        name = image if image in places else plain
        if name not in places:  # One that is there is of a split that is not in use.
            missing += [image] * (not (root / names.IN_A_SHARD.sub("", name)).exists())
            continue
        (number, example), wanted = places[name], classes_in(label, where)
        own = tuple(sorted(manifest.classes_of(manifest.splits[number].labels[example])))
        if wanted != own and changes[number].setdefault(example, wanted) != wanted:
            raise DataError(f"{where}: {image} has another new label further up. Keep one.")
    label_sets = list(manifest.label_sets)
    train, validation = map(_changed, manifest.splits, changes, [label_sets] * 2)
    dropped = sum(map(len, manifest.splits)) - len(train) - len(validation)
    note = (
        f"{path} changes {sum(map(len, changes)) - dropped:,} of the labels, and leaves out "
        f"{dropped:,} of the images."
    )
    lost = [
        Ambiguity(
            "missing_images",
            f"{path} names images that are not in {root} ({len(missing):,}, such as {first}). "
            "Give the data's path as the audit had it, or remove the rows.",
        )
        for first in missing[:1]
    ]
    return dataclasses.replace(
        manifest.noting(note),
        train=train,
        validation=validation,
        label_sets=tuple(label_sets),
        tables=(*manifest.tables, path),
        ambiguities=(*manifest.ambiguities, *lost),
    )


def rows_of(path: Path) -> Iterator[tuple[str, str, str]]:
    """Each row's place for a message, its image and its label."""
    text.require_readable(content := Document(path).content(), path)
    rows, listed = _from_the_header(content, path), set[str]()
    if not (header := [heading.lower() for heading in next(rows, (0, []))[1]]):
        raise DataError(f"{path} has no header with the columns image and label. Add one.")
    for line, cells in rows:
        image, label = (text.unguarded(cell(cells, header.index(n))) for n in ("image", "label"))
        if not cells or (any(cells) and not image) or any(cells[len(header) :]):
            raise DataError(
                f"{path}, line {line} does not fit the header. Give it an image, and put a cell "
                "that holds the separator in quotes."
            )
        if image and (label or image not in listed):  # An audit leaves a repeated label blank.
            listed.add(image)
            yield f"{path}, line {line}", image, label


def _from_the_header(content: bytes, path: Path) -> Iterator[text.Row]:
    readings: Iterable[list[text.Row]] = records.sheets(content, path).values()
    if not readings:
        lines = text.lines_of(content)
        readings = (text.separated_by(separator)(lines) for separator in ",;\t|")
    for rows in readings:
        for number, (_, cells) in enumerate(rows[:_HEADER_ROWS]):
            if {"image", "label"} <= set(map(str.lower, cells)):
                return itertools.islice(rows, number, None)
    return iter(())


def _reader(manifest: Manifest) -> Callable[[str, str], _Classes]:
    """Gives the classes in a cell, whose letter case need not be theirs."""
    exact = {text.as_written(name): number for number, name in enumerate(manifest.classes)}
    spellings = collections.Counter(map(names.folded, exact))
    folded = {
        names.folded(n): number for n, number in exact.items() if spellings[names.folded(n)] == 1
    }

    def number_of(name: str, where: str) -> int:
        if (number := exact.get(name, folded.get(names.folded(name)))) is None:
            raise DataError(
                f"{where}: {name or 'an empty cell'} is none of the data's classes, which are "
                f"{', '.join(manifest.classes[:5])} and so on. Give one of them, or "
                f"{names.NO_LABEL} to leave the image out."
            )
        return number

    def classes_in(label: str, where: str) -> _Classes:
        if label.lower() == names.NO_LABEL and label not in exact:
            return None
        parts = multi_label.reader([label], False)(label) if manifest.label_sets else [label]
        return tuple(sorted({number_of(name, where) for name in parts}))

    return classes_in


def _changed(
    split: Split, changes: dict[int, _Classes], label_sets: list[tuple[int, ...]]
) -> Split:
    """It adds any new combination of classes to `label_sets`."""
    labels, is_kept = split.labels.copy(), np.ones(len(split), bool)
    for example, classes in changes.items():
        if classes is None:
            is_kept[example] = False
        elif label_sets:
            label_sets += [classes] * (classes not in label_sets)
            labels[example] = label_sets.index(classes)
        else:
            (labels[example],) = classes
    return dataclasses.replace(split, labels=labels).take(np.flatnonzero(is_kept))
