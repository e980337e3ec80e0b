"""Which classes the cells of a table's row give its image."""

import collections
import re
from collections.abc import Iterator, Sequence

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels import multi_label, text
from input_pipeline.labels.grid import Grid
from input_pipeline.listing import Tag
from input_pipeline.manifest import Ambiguity
from input_pipeline.options import LayoutOptions, flag

_GAP_MARKS = {"?", "-", "."}
_GAPS_AMONG_NUMBERS = {*_GAP_MARKS, "none", "na", "missing"}
_FEW_CLASSES, _IMAGENET_CLASSES = 8, 1000


def classes_by_row(grid: Grid, columns: Sequence[int], options: LayoutOptions) -> list[list[str]]:
    """Each row's classes, from one column of them or from a column for each."""
    if len(columns) != 1:
        return _marked(grid, columns)
    cells = grid.values(columns[0])
    drops_gaps = "no_label" not in options.accepted
    by_cell = (_several if options.multi_label else _single)(set(cells), grid, drops_gaps)
    return [by_cell[cell] for cell in cells]


def tag_of(classes: Sequence[str], options: LayoutOptions, where: str, image: str) -> Tag:
    """The tag of an image with those classes. Raises `DataError` unless their number is right."""
    if options.multi_label:
        return multi_label.tag_of(classes)
    if len(classes) > 1:
        raise DataError(
            f"{where}: {image} has the classes {' and '.join(classes[:2])}. "
            f"Keep one, or to train on several, {multi_label.REMEDY}."
        )
    if not any(classes):
        raise DataError(
            f"{where}: {image} has no label. Give it one, or to leave such images out, add "
            f"{options.accepting('empty_labels')}."
        )
    if re.fullmatch(r"[\d.]+(\s+[\d.]+)+", classes[0]):
        raise DataError(
            f"{where}: any of {classes[0]} could be the class. Keep only that, or add "
            f"{flag('label_column', 2)}. If all are its classes, {multi_label.REMEDY}."
        )
    if synset := names.SYNSET.fullmatch(classes[0].partition(" ")[0]):  # Kaggle goes on with boxes.
        return Tag(synset[0])
    number = number_in(classes[0])
    return Tag(classes[0]) if number is None else Tag(number=number)


def number_in(cell: str) -> int | None:
    """The whole number in a cell, also as a spreadsheet writes it: `2.0` or `2,0`."""
    return Tag.of(re.sub(r"^(\d+)(\.0+|,00?)$", r"\1", cell)).number


def is_unlabelled(tag: Tag, options: LayoutOptions) -> bool:
    """Whether a tag is such as `no_label` or `NA`, and the user has not said that it is a class."""
    own = multi_label.classes_of(tag) if tag.name else []
    return len(own) == 1 and names.is_no_label(own[0]) and "no_label" not in options.accepted


def ambiguities(grid: Grid, tags: Sequence[Tag], options: LayoutOptions) -> Iterator[Ambiguity]:
    """Signs that some of the images' tags, each read as one class, are something else."""
    counts = collections.Counter(tag.name for tag in tags if tag.name)
    classes, numbers = counts.keys(), [tag.number for tag in tags if tag.number is not None]
    words = [name for name in classes if name.isalpha() and not names.is_no_label(name)]
    # A sample of ImageNet may well have one image a class, but it has no such numbers as these.
    are_ids = numbers and (max(numbers) > _IMAGENET_CLASSES or numbers == sorted(numbers))
    own = {*classes, *map(str, numbers if are_ids else ())}
    if len(own) == len(grid.rows) > _FEW_CLASSES and not options.label_column:
        yield Ambiguity(
            "class_for_each_image",
            f"{grid.path} gives each image a class of its own, such as {min(own)}. "
            f"If that is a caption or an id, add {flag('label_column', 'NAME')}.",
        )
    elif "NA" in classes and len(classes) > 2 and all(re.fullmatch("[A-Z]{2}", n) for n in classes):
        yield Ambiguity(
            "no_label",
            f"{grid.path} has NA among other codes. If it means none, remove those rows.",
        )
    elif (short := {name for name in classes if len(name) < 2}) and short <= _GAP_MARKS:
        yield Ambiguity(
            "no_label",
            f"{grid.path} has {min(short)} among its classes. If it means none, write "
            f"{names.NO_LABEL} there.",
        )
    elif len(numbers) > _FEW_CLASSES and len(words) == 1 == counts[words[0]]:
        yield Ambiguity(
            "spellings",
            f"{grid.path} has numbers for its classes, and one row has {words[0]}, which would be "
            "a class too. If that is a slip, correct it.",
        )
    elif cell := multi_label.suspect(classes):
        yield Ambiguity(
            "several_classes",
            f'{grid.path} has cells such as "{cell}", and each would be one class. '
            f"If they hold several, {multi_label.REMEDY}.",
        )


def _single(cells: set[str], grid: Grid, drops_gaps: bool) -> dict[str, list[str]]:
    by_cell = {cell: multi_label.listed(cell) or [text.unguarded(cell)] for cell in cells}
    words = {
        c for c in cells if c and not re.fullmatch(r"\d[\d.]*", c) and not names.is_no_label(c)
    }
    are_gaps = len(cells - words) > 1 and {word.lower() for word in words} <= _GAPS_AMONG_NUMBERS
    return by_cell | {word: [names.NO_LABEL] for word in words if are_gaps and drops_gaps}


def _several(cells: set[str], grid: Grid, drops_gaps: bool) -> dict[str, list[str]]:
    """A table with a row for each of an image's classes has whole names, so spaces part nothing."""
    is_long = len(set(grid.values(grid.image))) < 0.9 * len(grid.rows)
    has_lists = grid.is_label_studios or any(map(multi_label.listed, cells))
    parts = multi_label.reader(cells, by_spaces=not (is_long or has_lists))
    by_cell = {cell: parts(text.unguarded(cell)) for cell in cells}
    for cell, found in by_cell.items() if drops_gaps else ():
        if found and names.is_no_label(cell):
            by_cell[cell] = [cell]
        elif len(found) > 1:
            by_cell[cell] = [name for name in found if not names.is_no_label(name)]
    if marks := [cell for cell, found in by_cell.items() if multi_label.are_marks(found)]:
        raise DataError(
            f'{grid.path} has cells such as "{min(marks)[:60]}", which mark classes and do not '
            "name them. Name them, or give each class a column, with a heading over every one."
        )
    return by_cell


def _marked(grid: Grid, columns: Sequence[int]) -> list[list[str]]:
    """-1 is no where the others are all 1. Beside 0 it may mean unknown."""
    marks = {mark for column in columns for mark in grid.values(column)}
    has_zeros = any(mark != "-1" and text.truth(mark) is False for mark in marks)
    by_row: list[list[str]] = [[] for _ in grid.rows]
    for column in columns:
        for (line, _), mark, classes in zip(grid.rows, grid.values(column), by_row, strict=True):
            if mark and (text.truth(mark) is None or (has_zeros and mark == "-1")):
                raise DataError(
                    f"{grid.path}, line {line}: {grid.name(column)} is {mark}. "
                    "In a column for each class, write 1 or 0."
                )
            if text.truth(mark):
                classes.append(grid.name(column))
    return by_row
