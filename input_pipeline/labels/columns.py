"""Which of a table's columns are the images, the classes and the split."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels import splits, text
from input_pipeline.labels.lookup import Lookup, paths_in
from input_pipeline.labels.records import ANNOTATION_ID
from input_pipeline.labels.text import Line, Row
from input_pipeline.options import LayoutOptions, flag

_SAMPLE_ROWS = 200
LABEL_HEADERS = (
    *("synset", "wnid", "predictionstring", "label", "class", "category", "target", "choice"),
)
_OF_LABEL_STUDIO = (ANNOTATION_ID, "annotator", "created_at", "updated_at", "id", "lead_time")
IMAGE_HEADER = re.compile(
    r"(image|img|file|photo|path)s?[ _]?(id|(file_?)?name|path|file)?|id", re.I
)

_FILE = re.compile(r"\w\.[A-Za-z]\w{2,3}$|\.(jpe?g|png)\b", re.IGNORECASE)


class Grid(NamedTuple):
    """A table whose column of images is known."""

    path: Path
    above: list[list[str]]  # The rows before the first that names an image: titles and a header.
    rows: list[Row]  # Those that name an image.
    spare: list[Row]  # Those that name one which is not there.
    image: int

    @property
    def headers(self) -> list[list[str]]:
        """The rows `above` that could be the header, going by their width."""
        return [cells for cells in self.above if len(cells) == len(self.rows[0][1])] or [
            cells for cells in self.above[-1:] if len(cells) > len(self.rows[0][1])
        ]

    @property
    def is_label_studios(self) -> bool:
        """Whether Label Studio exported it."""
        return any(ANNOTATION_ID in cells for cells in self.above)

    def heading(self, column: int) -> str:
        """What the header calls a column, or nothing."""
        return cell(self.headers[-1], column) if self.headers else ""

    def name(self, column: int) -> str:
        """What a user would call a column: its heading, or its number from 1."""
        return self.heading(column) or str(column + 1)

    def values(self, column: int) -> list[str]:
        """A column's cells."""
        return [cell(cells, column) for _, cells in self.rows]

    def others(self, *taken: int | None) -> list[int]:
        """The columns that hold anything, but the images' and those `taken`."""
        width = max(len(cells) for _, cells in self.rows)
        found = [c for c in range(width) if c not in (self.image, *taken) and any(self.values(c))]
        return [
            c for c in found if not self.is_label_studios or self.heading(c) not in _OF_LABEL_STUDIO
        ]

    def without(self, is_skipped: Callable[[str], bool]) -> "Grid | None":
        """The table less the rows of those images. None if it then names none."""
        rows, spare = (
            [row for row in own if not is_skipped(row[1][self.image])]
            for own in (self.rows, self.spare)
        )
        return self._replace(rows=rows, spare=spare) if rows else None

    def overflowing(self, column: int, split: int | None) -> list[Row]:
        """The rows that go on past that column, if the header ends with it."""
        header = next((cells for cells in reversed(self.above) if cell(cells, column)), None)
        if not header or any(header[column + 1 :]) or max(self.image, split or 0) > column:
            return []
        return [row for row in self.rows if any(row[1][column + 1 :])]

    def named(self, key: str, name: str) -> int:
        """The column that the setting `key` names. Raises `DataError` if there is none."""
        if (column := _place_of(name, reversed(self.above))) is None:
            raise no_column(self.path, key, name, ", ".join(map(self.name, self.others())))
        return column


def cell(cells: Sequence[str], column: int) -> str:
    """A row's cell, which is empty where the row is short."""
    return cells[column] if column < len(cells) else ""


def go_together(one: Sequence[object], other: Sequence[object]) -> bool:
    """Whether two columns say the same, if in other words: each value has one partner."""
    return len(set(zip(one, other, strict=True))) == len(set(one)) == len(set(other))


def names_an_image(value: str) -> bool:
    """Whether a cell is the path or the URL of an image, wherever that may be."""
    return names.is_image(value) or any(map(names.is_image, paths_in(value)))


def names_a_file(value: str) -> bool:
    """As `names_an_image`, for any extension, and for a line that was not cut into its cells."""
    return bool(_FILE.search(value)) or names_an_image(value)


def no_column(path: Path, key: str, name: str, choices: str) -> DataError:
    """The error for a setting that names a column which the table lacks."""
    return DataError(
        f"{path} has no column {name}, which data.{key} names. "
        f"Give a heading, or a number from 1. It has: {choices[:300]}."
    )


def grid_of_lines(
    lines: Sequence[Line], path: Path, lookup: Lookup, options: LayoutOptions
) -> Grid | None:
    """The table in those lines, cut so that a column names the most images. None if none does."""
    sample = [*lines[:_SAMPLE_ROWS], *lines[_SAMPLE_ROWS :: max(1, len(lines) // _SAMPLE_ROWS)]]
    splitters = list(text.splitters(spanning=bool(options.labels)))
    if _has_spaced_columns(sample, options):
        splitters.insert(0, text.each_line(str.split))
    whole_lines = text.each_line(lambda line: [line.strip(",;\t ")])
    if options.labels and _are_only_names(whole_lines(sample), lookup):
        return _grid(whole_lines(lines), path, lookup, 0)
    for some in (sample, lines)[: 1 + (len(sample) < len(lines))]:
        cuts = ([cells for _, cells in split(some) if len(cells) > 1] for split in splitters)
        if best := _image_column(cuts, path, lookup, options):
            return _grid(splitters[best[0]](lines), path, lookup, best[1])
    is_list = options.labels and not options.image_column
    return _grid(whole_lines(lines), path, lookup, 0) if is_list else None


def grid_of_rows(
    rows: list[Row], path: Path, lookup: Lookup, options: LayoutOptions
) -> Grid | None:
    """The table in rows that are already cut into cells. None if no column names an image."""
    best = _image_column([[cells for _, cells in rows]], path, lookup, options)
    return _grid(rows, path, lookup, best[1]) if best else None


def label_columns(
    grid: Grid, options: LayoutOptions, split: int | None, ids: Sequence[int] = ()
) -> list[int]:
    """The column of classes, or a column for each class, or none if the table only lists images.

    The columns of `ids` are none of those.
    """
    if name := options.label_column:
        several = "," in name and _place_of(name, grid.above) is None
        return [grid.named("label_column", n) for n in (name.split(",") if several else [name])]
    columns = grid.others(split, *ids)
    if len(columns) > 2 and grid.headers and all(_is_one_hot(row, columns) for _, row in grid.rows):
        return columns
    # Beside the annotators' choices, Label Studio exports whatever its tasks came with.
    words = ("choice",) if grid.is_label_studios else LABEL_HEADERS
    for form, word, header in itertools.product(
        ("{}", r"{}[ _]?(id|name|s|es)"), words, grid.headers
    ):
        for column, heading in enumerate(header):
            if column != grid.image and re.fullmatch(form.format(word), heading, re.IGNORECASE):
                return [column]
    if len(columns) > 1 and grid.headers:  # Such as the index of pandas.
        columns = [column for column in columns if grid.heading(column)] or columns
    if len(columns) < 2:
        return columns
    for column in columns:
        if all(map(names.SYNSET.match, filter(None, grid.values(column)))):
            return [column]
    marks = [c for c in columns if _are_marks(grid.values(c))]
    if marks == columns and grid.headers:
        return columns
    number, cells = max(grid.rows, key=lambda row: len(row[1]))
    each = flag("label_column", ",".join(map(grid.name, marks)))
    raise DataError(
        f"{grid.path}, line {number}: it has {len(cells)} columns, and nothing says which is the "
        f"class. Add {flag('label_column', 'NAME')}, with one of "
        f"{', '.join(map(grid.name, columns[:30]))}."
        + f" Or, for a column for each class, {each}"
        * (len(marks) > 1 and bool(grid.headers))
    )


def split_column(grid: Grid, options: LayoutOptions) -> int | None:
    """The column that says which split each image is in, by its heading or by its words."""
    if options.ignores_splits:
        return None
    if options.split_column:
        return grid.named("split_column", options.split_column)
    columns = grid.others(_place_of(options.label_column or "", grid.above))
    headed = [column for column in columns if splits.HEADING.fullmatch(grid.heading(column))]
    worded = (
        column
        for column in columns
        if grid.heading(column).lower() not in LABEL_HEADERS
        and splits.are_splits(grid.values(column))
    )
    if len(found := headed or list(worded)) > 1:
        raise DataError(
            f"{grid.path} has several columns that could be the split: "
            f"{', '.join(map(grid.name, found))}. Add {flag('split_column', grid.name(found[0]))}, "
            "or name another."
        )
    if options.split_values and not found:
        raise DataError(
            f"data.split_values is given, and nothing says which column of {grid.path} it is for. "
            f"Add {flag('split_column', 'NAME')}, with one of {', '.join(map(grid.name, columns))}."
        )
    return found[0] if found else None


def _grid(rows: list[Row], path: Path, lookup: Lookup, image: int) -> Grid | None:
    grid = Grid(path, [], [], [], image)
    for row in (row for row in rows if image < len(row[1])):
        name = row[1][image]
        if lookup.find(name):
            grid.rows.append(row)
        elif grid.rows or names_an_image(name):
            grid.spare.append(row)
        else:
            grid.above.append(row[1])
    # Where names have no extension, the first rows may be of missing images, and no header.
    headers = [n for n, cells in enumerate(grid.above) if IMAGE_HEADER.fullmatch(cells[image])]
    first = headers[-1] + 1 if headers else len(grid.above)
    while not headers and first and grid.rows and _is_like_the_rows(grid.above[first - 1], grid):
        first -= 1
    grid.spare[:0] = [(0, cells) for cells in grid.above[first:]]
    del grid.above[first:]
    return grid if grid.rows else None


def _is_like_the_rows(cells: list[str], grid: Grid) -> bool:
    """Whether it has a name that is numbered as the images' are, or a class that they have."""
    digits = functools.partial(re.sub, r"\d+", "0")
    name, own = cells[grid.image], list(filter(None, cells))
    if len(cells) != len(grid.rows[0][1]) or own == list(map(str, range(len(own)))):  # As pandas'.
        return False
    is_numbered = "0" in digits(name) and digits(name) in map(digits, grid.values(grid.image))
    words = (c for c in grid.others() if cell(cells, c).isalpha() and text.truth(cells[c]) is None)
    return is_numbered or any(cells[column] in grid.values(column) for column in words)


def _image_column(
    cuts: Iterable[list[list[str]]], path: Path, lookup: Lookup, options: LayoutOptions
) -> tuple[int, int] | None:
    """Which of those ways to cut a table, and which of its columns, names the most images.

    Where images have numbers for names, so may other columns, such as one that counts the rows.
    Then one with extensions wins, or else one whose heading says that it has the images.
    """
    best: list[_Candidate] = []
    for cut, rows in enumerate(cuts):
        given = options.image_column and [_place_of(options.image_column, rows[:_SAMPLE_ROWS])]
        columns = (c for c in range(max(map(len, rows), default=0)) if not given or c in given)
        found = [one for c in columns if (one := _Candidate.of(cut, rows, c, lookup)).size]
        most = max((one.size for one in found), default=0)
        found = [one for one in found if one.has_suffixes and 2 * one.size >= most] or found
        found = [one for one in found if rows[0][one.column : one.column + 1] != [""]] or found
        found.sort(key=lambda one: -one.size)
        if found and (not best or found[0].merit > best[0].merit):
            best = [one for one in found if one.size >= 0.9 * found[0].size]
    if not best:
        return None
    first, *rest = [one for one in best if one.is_headed] or best
    rest = [one for one in rest if one.has_suffixes or one.size > 2]  # Or it may be 0s and 1s.
    rivals = [one for one in rest if one.examples != first.examples]
    if rivals and (options.labels or not first.has_suffixes):
        raise DataError(
            f"Columns {first.column + 1} and {rivals[0].column + 1} of {path} both name images. "
            f"Add {flag('image_column', first.column + 1)}, or the other's number or heading."
        )
    return first.cut, first.column


class _Candidate(NamedTuple):
    """A column that may have the images."""

    cut: int
    column: int
    examples: list[list[int]]  # Those that its cells name.
    has_suffixes: bool
    is_headed: bool

    @classmethod
    def of(cls, cut: int, rows: list[list[str]], column: int, lookup: Lookup) -> "_Candidate":
        cells = [cell(row, column) for row in rows]
        named = [(name, found) for name in cells if name and (found := lookup.find(name))]
        has_suffixes = 2 * sum(names_an_image(name) for name, _ in named) > len(named)
        is_headed = any(
            IMAGE_HEADER.fullmatch(name) and name.lower() != "id" for name in cells[:10]
        )
        return cls(cut, column, [found for _, found in named], has_suffixes, is_headed)

    @property
    def size(self) -> int:
        return len({found[0] for found in self.examples})

    @property
    def merit(self) -> tuple[bool, int, bool]:
        return self.has_suffixes, self.size, self.is_headed


def _place_of(name: str, headers: Iterable[list[str]]) -> int | None:
    wanted = names.folded(name.strip())
    for header in headers:
        if wanted and wanted in (headings := list(map(names.folded, header))):
            is_data = wanted.isdecimal() and any(map(names.is_image, header))
            if not is_data:
                return headings.index(wanted)
    return int(wanted) - 1 if wanted.isdecimal() and int(wanted) else None


def _is_one_hot(cells: Sequence[str], columns: Sequence[int]) -> bool:
    marks = [text.truth(cell(cells, column)) for column in columns]
    return None not in marks and marks.count(True) == 1


def _are_marks(values: Sequence[str]) -> bool:
    """Whether a column says yes or no, but for a few cells such as `#N/A`, which will be named."""
    odd = [value for value in values if value and text.truth(value) is None]
    return 5 * len(odd) < len(values) and not any(map(str.isdecimal, odd))


def _are_only_names(rows: list[Row], lookup: Lookup) -> bool:
    """Whether most lines are an image's path and no more, whatever separators are in them."""
    lines = (names.folded(cells[0]).replace("\\", "/") for _, cells in rows)
    paths = ((line, lookup.images[found[0]]) for line in lines if (found := lookup.find(line)))
    return 2 * sum(line in names.folded(path) for line, path in paths) > len(rows)


def _has_spaced_columns(lines: Sequence[Line], options: LayoutOptions) -> bool:
    """Whether spaces part three columns or more, and are not in the classes' names."""
    rows = [line.split() for _, line in lines]
    widths = collections.Counter(map(len, rows)).most_common(1)
    even = [row for row in rows if len(row) == widths[0][0] > 2]
    if 5 * len(even) <= 4 * len(rows) or any(re.search('[,;|\t"]', line) for _, line in lines[-5:]):
        return False
    is_headed = any(word.lower() in LABEL_HEADERS for word in even[0])
    return (
        options.names_a_column or is_headed or any(map(splits.are_splits, zip(*even, strict=True)))
    )
