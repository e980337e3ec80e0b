"""From a file to a table of cells. The way to cut it is the one that names the most images."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels import records, splits, text
from input_pipeline.labels.lookup import Lookup, paths_in
from input_pipeline.labels.text import Line, Row, cell
from input_pipeline.options import LayoutOptions, flag

LABEL_HEADERS = (
    *("synset", "wnid", "predictionstring", "label", "class", "category", "target", "choice"),
)
IMAGE_HEADER = re.compile(
    r"(image|img|file|photo|path)s?[ _]?(id|(file_?)?name|path|file)?|id", re.I
)
OPEN_QUOTE = "open_quote"  # In `data.accept`, it lets an unclosed quote swallow later rows.

_OF_LABEL_STUDIO = ("annotator", "created_at", "updated_at", "id", "lead_time")
_SAMPLE_ROWS = 200


@dataclasses.dataclass(frozen=True)
class Grid:
    """A table whose column of images is known."""

    path: Path
    above: list[list[str]]  # The rows before the first that names an image: titles and a header.
    rows: list[Row]  # Those that name an image.
    spare: list[Row]  # Those that name one which is not there.
    image: int

    @functools.cached_property
    def headers(self) -> list[list[str]]:
        """The rows `above` that could be the header, going by their width."""
        return [cells for cells in self.above if len(cells) == len(self.rows[0][1])] or [
            cells for cells in self.above[-1:] if len(cells) > len(self.rows[0][1])
        ]

    @functools.cached_property
    def is_label_studios(self) -> bool:
        """Whether Label Studio exported it."""
        return any(records.ANNOTATION_ID in cells for cells in self.above)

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
        return [column for column in self._filled if column not in (self.image, *taken)]

    def without(self, is_skipped: Callable[[str], bool]) -> "Grid | None":
        """The table less the rows of those images. None if it then names none."""
        rows, spare = (
            [row for row in own if not is_skipped(cell(row[1], self.image))]
            for own in (self.rows, self.spare)
        )
        return dataclasses.replace(self, rows=rows, spare=spare) if rows else None

    def named(self, key: str, name: str) -> int:
        """The column that the setting `key` names. Raises `DataError` if there is none."""
        if (column := place_of(name, reversed(self.above))) is None:
            raise no_column(self.path, key, name, ", ".join(map(self.name, self.others())))
        return column

    @functools.cached_property
    def _filled(self) -> list[int]:
        ignored = (records.ANNOTATION_ID, *_OF_LABEL_STUDIO) if self.is_label_studios else ()
        columns = range(max(len(cells) for _, cells in self.rows))
        return [c for c in columns if self.heading(c) not in ignored and any(self.values(c))]


def of_file(content: bytes, path: Path, lookup: Lookup, options: LayoutOptions) -> Grid | None:
    """The table in a file of any kind, or None if it names no image."""
    finder = _Finder(path, lookup, options)
    if sheets := records.sheets(content, path):
        return finder.in_sheets(sheets)
    lines = text.lines_of(content)
    is_named_json = options.labels and lines and path.suffix.lower() in (".json", ".jsonl")
    if is_named_json or re.match(r'\s*(\[\s*)?\{\s*"', " ".join(x[:100] for _, x in lines[:3])):
        return finder.in_rows(records.json_rows(lines, path))
    # A cell in quotes may span lines, but not swallow the rows after an unclosed quote.
    may_swallow = OPEN_QUOTE not in options.accepted and any(x.count('"') % 2 for _, x in lines)
    grids = (finder.in_lines(lines, spanning) for spanning in (True, False)[: 1 + may_swallow])
    return max(filter(None, grids), key=lambda grid: len({*grid.values(grid.image)}), default=None)


def names_an_image(value: str) -> bool:
    """Whether a cell is the path or the URL of an image, wherever that may be."""
    return names.is_image(value) or any(map(names.is_image, paths_in(value)))


def no_column(path: Path, key: str, name: str, choices: str) -> DataError:
    """The error for a setting that names a column which the table lacks."""
    return DataError(
        f"{path} has no column {name}, which data.{key} names. "
        f"Give a heading, or a number from 1. It has: {choices[:300]}."
    )


def place_of(name: str, headers: Iterable[list[str]]) -> int | None:
    """The column that has that heading, or that number from 1."""
    wanted = names.folded(name.strip())
    for header in headers:
        is_data = wanted.isdecimal() and any(map(names.is_image, header))
        if wanted and not is_data and wanted in (headings := list(map(names.folded, header))):
            return headings.index(wanted)
    return int(wanted) - 1 if wanted.isdecimal() and int(wanted) else None


class _Candidate(NamedTuple):
    """A column that may have the images."""

    has_suffixes: bool
    size: int  # How many images it names.
    is_headed: bool
    cut: int
    column: int
    examples: list[list[int]]

    @property
    def merit(self) -> tuple[bool, int, bool]:
        return self.has_suffixes, self.size, self.is_headed


class _Finder(NamedTuple):
    """Looks for the column of images in one file."""

    path: Path
    lookup: Lookup
    options: LayoutOptions

    def in_sheets(self, sheets: dict[str, list[Row]]) -> Grid | None:
        grids = {title: grid for title, rows in sheets.items() if (grid := self.in_rows(rows))}
        most = max((len(grid.rows) for grid in grids.values()), default=0)
        titles = [  # A legend's few numbers may be those of images too.
            title
            for title, grid in grids.items()
            if not grid.rows[0][1][grid.image].isdecimal()
            or 4 * len(grid.rows) > most
            or names.is_split(title)
        ]
        if len(titles) > 1:
            raise DataError(
                f"{self.path} names images on several sheets: {', '.join(titles)}. Keep one, with "
                "a column for the split, or save each as a table of its own."
            )
        return grids[titles[0]] if titles else None

    def in_rows(self, rows: list[Row]) -> Grid | None:
        best = self._image_column([[cells for _, cells in rows]])
        return best and self._grid(rows, best.column)

    def in_lines(self, lines: Sequence[Line], spanning: bool) -> Grid | None:
        sample = [*lines[:_SAMPLE_ROWS], *lines[_SAMPLE_ROWS :: max(1, len(lines) // _SAMPLE_ROWS)]]
        splitters = text.splitters(spanning, self._has_spaced_columns(sample))
        whole_lines = text.each_line(lambda line: [line.strip(",;\t ")])
        if self.options.labels and self._are_only_names(whole_lines(sample)):
            return self._grid(whole_lines(lines), 0)
        for some in (sample, lines)[: 1 + (len(sample) < len(lines))]:
            cuts = ([cells for _, cells in split(some) if len(cells) > 1] for split in splitters)
            if best := self._image_column(cuts):
                return self._grid(splitters[best.cut](lines), best.column)
        is_list = self.options.labels and not self.options.image_column
        return self._grid(whole_lines(lines), 0) if is_list else None

    def _image_column(self, cuts: Iterable[list[list[str]]]) -> _Candidate | None:
        """Which of those ways to cut a table, and which of its columns, names the most images.

        Where images have numbers for names, so may other columns, such as one that counts the
        rows. Then one with extensions wins, or else one whose heading says that it has the images.
        """
        best: list[_Candidate] = []
        for cut, rows in enumerate(cuts):
            name = self.options.image_column
            given = name and [place_of(name, rows[:_SAMPLE_ROWS])]
            columns = (c for c in range(max(map(len, rows), default=0)) if not given or c in given)
            found = [one for c in columns if (one := self._candidate(cut, rows, c)).size]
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
        if rivals and (self.options.labels or not first.has_suffixes):
            raise DataError(
                f"Columns {first.column + 1} and {rivals[0].column + 1} of {self.path} both name "
                f"images. Add {flag('image_column', first.column + 1)}, or the other's number or "
                "heading."
            )
        return first

    def _candidate(self, cut: int, rows: list[list[str]], column: int) -> _Candidate:
        cells = [cell(row, column) for row in rows]
        named = [(name, found) for name in cells if name and (found := self.lookup.find(name))]
        return _Candidate(
            has_suffixes=2 * sum(names_an_image(name) for name, _ in named) > len(named),
            size=len({found[0] for _, found in named}),
            is_headed=any(IMAGE_HEADER.fullmatch(c) and c.lower() != "id" for c in cells[:10]),
            cut=cut,
            column=column,
            examples=[found for _, found in named],
        )

    def _grid(self, rows: list[Row], image: int) -> Grid | None:
        if image and _lacks_first_heading(rows, image):
            rows[0][1].insert(0, "")
        above: list[list[str]] = []
        named, spare, has_header = [], [], False
        for row in rows:
            if (name := cell(row[1], image)) and self.lookup.find(name):
                named.append(row)
            elif named or names_an_image(name) or any(map(self._is_an_image, row[1])):
                spare.append(row)
            elif IMAGE_HEADER.fullmatch(name) or (image < len(row[1]) and not has_header):
                above.append(row[1])
                has_header = bool(IMAGE_HEADER.fullmatch(name))
            elif has_header:
                spare.append(row)
        if not named:
            return None
        # Where names have no extension, the first rows may be of missing images, and no header.
        grid = Grid(self.path, above, named, spare, image)
        while above and not has_header and _is_like_the_rows(above[-1], grid):
            spare.insert(0, (0, above.pop()))
        return Grid(self.path, above, named, spare, image)

    def _is_an_image(self, value: str) -> bool:
        return names_an_image(value) and bool(self.lookup.find(value))

    def _are_only_names(self, rows: list[Row]) -> bool:
        """Whether most lines are an image's path and no more, whatever separators are in them."""
        lines = (names.folded(cells[0]).replace("\\", "/") for _, cells in rows)
        paths = ((x, self.lookup.images[found[0]]) for x in lines if (found := self.lookup.find(x)))
        return 2 * sum(line in names.folded(path) for line, path in paths) > len(rows)

    def _has_spaced_columns(self, lines: Sequence[Line]) -> bool:
        """Whether spaces part three columns or more, and are not in the classes' names."""
        rows = [cells for _, cells in text.separated_by(" ", spanning=True)(lines)]
        if any(" " in own for row in rows for own in row):  # So the writer quotes such names.
            return True
        widths = collections.Counter(map(len, rows)).most_common(1)
        even = [row for row in rows if len(row) == widths[0][0] > 2]
        if 5 * len(even) <= 4 * len(rows):
            return False
        is_headed = not any(map(names_an_image, even[0])) and any(
            word.lower() in LABEL_HEADERS or IMAGE_HEADER.fullmatch(word) for word in even[0]
        )
        has_splits = any(map(splits.are_splits, zip(*even, strict=True)))
        return self.options.names_a_column or is_headed or has_splits


def _lacks_first_heading(rows: Sequence[Row], image: int) -> bool:
    """Whether the header is a cell short, as R writes none over its row numbers."""
    if len(rows) < 2:
        return False
    (_, header), (_, first) = rows[:2]
    is_shifted = len(header) == len(first) - 1 and IMAGE_HEADER.fullmatch(cell(header, image - 1))
    return bool(is_shifted) and first[0].isdecimal()


def _is_like_the_rows(cells: list[str], grid: Grid) -> bool:
    """Whether it has a name that is numbered as the images' are, or a class that they have."""
    digits = functools.partial(re.sub, r"\d+", "0")
    name, own = cells[grid.image], list(filter(None, cells))
    if len(cells) != len(grid.rows[0][1]) or own == list(map(str, range(len(own)))):  # As pandas'.
        return False
    is_numbered = "0" in digits(name) and digits(name) in map(digits, grid.values(grid.image))
    words = (c for c in grid.others() if cell(cells, c).isalpha() and text.truth(cells[c]) is None)
    return is_numbered or any(cells[column] in grid.values(column) for column in words)
