"""A table of labels: a row for each image, with its name, its class and perhaps its split."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels import (
    columns,
    corrections,
    multi_label,
    records,
    splits,
    subjects,
    table_checks,
    text,
)
from input_pipeline.labels.columns import Grid
from input_pipeline.labels.lookup import Lookup
from input_pipeline.listing import Listing, Scan, Tag
from input_pipeline.manifest import Ambiguity
from input_pipeline.names import UNUSED, VALIDATION
from input_pipeline.options import LayoutOptions, flag

_PREDICTIONS = ["file", "class", "name", "probability"]  # How rn50's own tables begin.
_SCORES = ["image", "label", "predicted", "probability"]
_IMAGE = re.compile(rb"\.(jpe?g|png|tif|bmp|webp)", re.IGNORECASE)
_UNANNOTATED = {Tag(names.NO_LABEL), multi_label.tag_of([names.NO_LABEL])}
_NO_NUMBER = {"?", "-", ".", "none", "na", "missing"}
_ROWS_A_REPORT = 50_000


class Entry(NamedTuple):
    """What a table says of one image."""

    line: int
    tag: Tag  # It is empty where the table has no classes, or the image is unused.
    cell: str = ""  # The class as it was written.
    role: str | None = None
    subject: int = 0


class Labels(NamedTuple):
    """A table that has been read. `entries` are by example."""

    path: Path
    entries: dict[int, Entry]
    remarks: Sequence[str] = ()  # On how it was read.
    ambiguities: Sequence[Ambiguity] = ()
    missing: Sequence[str] = ()  # Images that it names, and that are not there.
    heading: str = ""  # Of its one column of classes.

    @classmethod
    def of_tags(cls, path: Path, tags: Iterable[Tag]) -> Self:
        """The labels that give each example in turn its tag."""
        return cls(path, {n: Entry(n + 1, tag, tag.name or "") for n, tag in enumerate(tags)})

    @property
    def has_splits(self) -> bool:
        """Whether it says which split its images are in."""
        return next(iter(self.entries.values())).role is not None

    @property
    def has_classes(self) -> bool:
        """Whether it gives classes. If not, it only lists images."""
        return any(entry.tag != Tag() for entry in self.entries.values())

    def announce(self, whose: str, scan: Scan, is_complete: bool = True) -> None:
        """Records it as the source of `whose` labels, with what a person should know of it.

        Unless `is_complete`, it may have the rows of other splits too, whose images lie elsewhere.
        """
        scan.tables.append(self.path)
        count = [f"Rows that name no image here: {len(self.missing):,}."] * bool(self.missing)
        scan.notes.append(" ".join([f"The {whose} are from {self.path}.", *self.remarks, *count]))
        for ambiguity in self.ambiguities:
            scan.report_ambiguity(*ambiguity)
        missing = self.missing
        if not is_complete:  # Then an image is lost once the other split lacks it too.
            elsewhere = scan.unmatched.setdefault(self.path, own := set(missing))
            has_test_split = any(names.is_test(e.name) for f in scan.near for e in names.peek(f))
            missing = [
                name
                for name in missing
                if elsewhere is not own and name in elsewhere
                if not any(map(names.is_test, names.folders(name)))
                and ("/" in name or not has_test_split)
            ]
        if missing:
            scan.report_ambiguity(
                "missing_images",
                f"{self.path} names images that are not there ({len(missing):,}, such as "
                f"{missing[0]}), so those rows would not be used. Put the images back, or "
                "remove the rows.",
            )


def applied(entries: Sequence[Entry], listing: Listing, origin: Path) -> Listing:
    """The listing with each example's class and subject from its entry."""
    return listing.tagged((e.tag for e in entries), origin, [e.subject for e in entries])


def read(
    content: bytes, path: Path, lookup: Lookup, scan: Scan, role: str | None = None
) -> Labels | None:
    """What a file says of the images, or None if it names none. `role` is the whole file's split.

    Anything ambiguous raises `DataError`, with the line and the key that settles it.
    """
    options = scan.options
    if not (
        grid := grid_of(content, path, lookup, options, bool(options.labels or scan.label_file))
    ):
        return _bare_synsets(lookup.images, content, path)
    split = columns.split_column(grid, options)
    chosen = columns.label_columns(grid, options, split, _ids(grid, lookup))
    if options.multi_label and len(chosen) == 1:  # Commas part the classes, and quotes are missing.
        for _, cells in grid.overflowing(chosen[0], split):
            cells[chosen[0] :] = [",".join(filter(None, cells[chosen[0] :]))]
    classes_in = _reader(grid, chosen, options)
    roles = (
        {} if split is None else splits.roles({*grid.values(split)}, grid.heading(split), options)
    )
    ambiguities = list(table_checks.on_columns(grid, chosen, split, options))
    ids = subjects.columns_of(grid, options, chosen)
    subject_of, is_label_studios = subjects.of_rows(grid, ids), grid.is_label_studios
    is_for_scoring = VALIDATION in (role, scan.role) or (scan.is_alone and not options.labels)
    if is_for_scoring and {*roles.values()} == {UNUSED}:  # A test set, given by itself.
        split, roles = None, {}
    needs_class = bool(chosen) or is_label_studios or not (options.labels or split is not None)

    entries: dict[int, Entry] = {}
    missing = table_checks.missing_images(grid, split, options)
    for done, (line, cells) in enumerate(grid.rows, 1):
        if done % _ROWS_A_REPORT == 0:
            scan.progress(f"Reading {path.name}", done, len(grid.rows))
        name, where = cells[grid.image], f"{path}, line {line}"
        value = "" if split is None else columns.cell(cells, split)
        if split is not None and not roles[value]:
            raise splits.unknown(where, value)
        own_role = roles.get(value)
        if not (found := lookup.find(name, own_role or role)):
            missing.append(name)
            continue
        if len(found) > 1:
            one, other = (lookup.images[example] for example in found[:2])
            raise DataError(
                f"{where}: {name} could be {one} or {other}. Give its whole name, "
                f"or leave a folder out with {flag('skip_folders', 'NAME')}."
            )
        entry = Entry(line, Tag(), role=own_role, subject=subject_of[done - 1])
        classes = classes_in(cells)
        if not any(classes) and (is_label_studios or "empty_labels" in options.accepted):
            classes = [names.NO_LABEL] * needs_class
        if own_role != UNUSED and needs_class:
            entry = _labelled(entry, classes, options, f"{where}: {name}")
        earlier = entries.setdefault(found[0], entry)
        if earlier.role != entry.role:
            raise DataError(
                f"{where}: {name} is in another split on line {earlier.line}. Keep one."
            )
        if is_label_studios and _UNANNOTATED.intersection((earlier.tag, entry.tag)):
            entries[found[0]] = entry if earlier.tag in _UNANNOTATED else earlier
            continue
        if earlier.tag != entry.tag and not options.multi_label:
            raise DataError(
                f"{where}: {name} has another label on line {earlier.line}. "
                f"Keep one, or to train on both, {multi_label.REMEDY}."
            )
        if earlier.tag != entry.tag:
            both = [*multi_label.classes_of(earlier.tag), *classes]
            entries[found[0]] = earlier._replace(tag=multi_label.tag_of(both))
    named = {entry.tag.name for entry in entries.values() if entry.cell and entry.tag.name}
    taken = {entry.line: lookup.images[example] for example, entry in entries.items()}
    ambiguities += table_checks.on_images(grid, taken, options)
    ambiguities += table_checks.on_classes(grid, named, options)
    remarks = list(_remarks(grid, chosen, split, ids))
    heading = grid.heading(chosen[0]) if len(chosen) == 1 else ""
    return Labels(path, entries, remarks, ambiguities, missing, heading) if entries else None


def grid_of(
    content: bytes, path: Path, lookup: Lookup, options: LayoutOptions, is_given: bool = False
) -> Grid | None:
    """The table in a file of any kind. None if it names no image, or is rn50's own output."""
    if corrections.are_findings(content, path):
        return None
    if content.startswith(b"PAR1"):
        grid = columns.grid_of_rows(records.parquet_rows(content, path), path, lookup, options)
    elif content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        grid = _only_sheet(content, path, lookup, options)
    else:
        lines = text.lines_of(content, path if is_given or _IMAGE.search(content) else None)
        is_named_json = options.labels and lines and path.suffix.lower() in (".json", ".jsonl")
        start = " ".join(line[:100] for _, line in lines[:3])
        if is_named_json or re.match(r'\s*(\[\s*)?\{\s*"', start):
            grid = columns.grid_of_rows(records.json_rows(lines, path), path, lookup, options)
        else:
            grid = columns.grid_of_lines(lines, path, lookup, options)
        if grid and not is_given:  # Any other file may be as garbled as it likes.
            text.lines_of(content, path)
    header = grid.above[-1][:4] if grid and grid.above else []
    if header == _PREDICTIONS and is_given and not options.label_column:
        raise DataError(
            f"{path} holds rn50's own predictions, and no labels. To train on them all the same, "
            f"add {flag('label_column', 'class')}."
        )
    is_own = header in (_PREDICTIONS, _SCORES) and not is_given
    return grid.without(options.skips) if grid and not is_own else None


def _remarks(grid: Grid, chosen: list[int], split: int | None, ids: list[int]) -> Iterator[str]:
    if len(chosen) > 1:
        yield "It has a column for each class."
    elif chosen and grid.others(split, *chosen):
        yield f"The classes are its column {grid.name(chosen[0])}."
    if split is not None:
        yield f"The splits are its column {grid.name(split)}."
    if ids:
        yield f"Rows with the same {grid.name(ids[0])} stay in one split."


def _only_sheet(content: bytes, path: Path, lookup: Lookup, options: LayoutOptions) -> Grid | None:
    sheets = records.sheets(content, path).items()
    grids = {t: g for t, rows in sheets if (g := columns.grid_of_rows(rows, path, lookup, options))}
    most = max((len(grid.rows) for grid in grids.values()), default=0)
    grids = {  # A legend's few numbers may be those of images too.
        title: grid
        for title, grid in grids.items()
        if not grid.rows[0][1][grid.image].isdecimal()
        or 4 * len(grid.rows) > most
        or names.is_split(title)
    }
    if len(grids) > 1:
        raise DataError(
            f"{path} names images on several sheets: {', '.join(grids)}. Keep one, with a column "
            "for the split, or save each as a table of its own."
        )
    return next(iter(grids.values()), None)


def _ids(grid: Grid, lookup: Lookup) -> list[int]:
    """Columns of patients, folds or row numbers. A lone one has the classes, unless folders can."""
    headings = {column: grid.heading(column) for column in grid.others()}
    found = [
        column
        for column, own in headings.items()
        if subjects.is_id(own) or "fold" in names.words(own) or _is_index(grid, column)
    ]
    if (
        len(found) == len(headings)
        and len({image.rpartition("/")[0] for image in lookup.images}) < 2
    ):
        return []
    return found


def _is_index(grid: Grid, column: int) -> bool:
    is_named_so = grid.headers and grid.heading(column).lower() in ("", "id", "index", "unnamed: 0")
    return bool(is_named_so) and len({*grid.values(column)}) == len(grid.rows)


def _reader(
    grid: Grid, chosen: list[int], options: LayoutOptions
) -> Callable[[list[str]], list[str]]:
    """Gives the classes that a row has."""
    if len(chosen) != 1:
        _require_marks(grid, chosen)
        headings = {column: grid.name(column) for column in chosen}
        return lambda row: [n for c, n in headings.items() if text.truth(columns.cell(row, c))]
    cells = set(grid.values(chosen[0]))
    if options.multi_label:  # A table with a row for each of an image's classes has whole names.
        is_long = len(set(grid.values(grid.image))) < 0.9 * len(grid.rows)
        has_lists = grid.is_label_studios or any(map(multi_label.listed, cells))
        parts = multi_label.reader(cells, by_spaces=not (is_long or has_lists))
        by_cell = {cell: parts(text.unguarded(cell)) for cell in cells}
        for cell, found in by_cell.items() if "no_label" not in options.accepted else ():
            if found and names.is_no_label(cell):
                by_cell[cell] = [cell]
            elif len(found) > 1:
                by_cell[cell] = [name for name in found if not names.is_no_label(name)]
        if marks := [cell for cell, found in by_cell.items() if multi_label.are_marks(found)]:
            raise DataError(
                f'{grid.path} has cells such as "{min(marks)[:60]}", which mark classes and do not '
                "name them. Name them, or give each class a column, with a heading over every one."
            )
    else:
        by_cell = {cell: multi_label.listed(cell) or [text.unguarded(cell)] for cell in cells}
        words = {
            c for c in cells if c and not re.fullmatch(r"\d[\d.]*", c) and not names.is_no_label(c)
        }
        are_gaps = len(cells - words) > 1 and {word.lower() for word in words} <= _NO_NUMBER
        if are_gaps and "no_label" not in options.accepted:  # Among numbers, they are no classes.
            by_cell |= {word: [names.NO_LABEL] for word in words}
    return lambda row: by_cell[columns.cell(row, chosen[0])]


def _require_marks(grid: Grid, chosen: list[int]) -> None:
    """-1 is no where the others are all 1. Beside 0 it may mean unknown."""
    has_zeros = any(v != "-1" and text.truth(v) is False for c in chosen for v in {*grid.values(c)})
    for column in chosen:
        for (line, _), value in zip(grid.rows, grid.values(column), strict=True):
            if value and (text.truth(value) is None or (has_zeros and value == "-1")):
                raise DataError(
                    f"{grid.path}, line {line}: {grid.name(column)} is {value}. "
                    "In a column for each class, write 1 or 0."
                )


def _labelled(entry: Entry, classes: list[str], options: LayoutOptions, subject: str) -> Entry:
    if options.multi_label:
        return entry._replace(tag=multi_label.tag_of(classes))
    if len(classes) > 1:
        raise DataError(
            f"{subject} has the classes {' and '.join(classes[:2])}. "
            f"Keep one, or to train on several, {multi_label.REMEDY}."
        )
    if not any(classes):
        raise DataError(
            f"{subject} has no label. Give it one, or to leave such images out, add "
            f"{options.accepting('empty_labels')}."
        )
    if re.fullmatch(r"[\d.]+(\s+[\d.]+)+", classes[0]):
        raise DataError(
            f"{subject.rpartition(': ')[0]}: any of {classes[0]} could be the class. Keep only "
            f"that, or add {flag('label_column', 2)}. If all are its classes, {multi_label.REMEDY}."
        )
    synset = names.SYNSET.fullmatch(classes[0].partition(" ")[0])  # Kaggle goes on with boxes.
    tag = Tag.of(synset[0] if synset else re.sub(r"^(\d+)(\.0+|,00?)$", r"\1", classes[0]))
    return entry._replace(tag=tag, cell=classes[0])


def _bare_synsets(images: Sequence[str], content: bytes, path: Path) -> Labels | None:
    """TensorFlow's `imagenet_2012_validation_synset_labels.txt`: a line for each, in name order."""
    if names.role_of(path.name) != VALIDATION:
        return None
    lines = [line.strip() for _, line in text.lines_of(content)]
    if not lines or len(lines) != len(images) or not all(map(names.SYNSET.fullmatch, lines)):
        return None
    by_name = dict(zip(sorted(images), lines, strict=True))
    return Labels.of_tags(path, (Tag(by_name[image]) for image in images))
