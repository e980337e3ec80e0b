"""Which of a table's columns have the classes and the split, and any reason to doubt that."""

import itertools
import re
from collections.abc import Iterator, Sequence

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels import multi_label, splits, subjects, text
from input_pipeline.labels.grid import IMAGE_HEADER, LABEL_HEADERS, Grid, place_of
from input_pipeline.labels.text import Row, cell
from input_pipeline.manifest import Ambiguity
from input_pipeline.options import NO_COLUMN, LayoutOptions, flag

_OF_CLASSES = re.compile(r"(label|class|target)([ _]?(id|name)|e?s)?", re.IGNORECASE)
_OF_ROW_NUMBERS = ("", "id", "index", "unnamed: 0")


class Columns:
    """What a table's columns are. `has_folders` is whether folders could give the classes instead.

    `classes` is one column, or a column for each class, or none if the table only lists images.
    """

    def __init__(self, grid: Grid, options: LayoutOptions, has_folders: bool) -> None:
        self._grid, self._options = grid, options
        self.split = self._split_column()
        self.classes = self._class_columns(has_folders)
        self.subjects = subjects.columns_of(grid, options, self.classes)

    def overflowing(self) -> list[Row]:
        """The rows that go on past the one column of classes, if the header ends with it."""
        grid, column = self._grid, self.classes[0] if len(self.classes) == 1 else -1
        if max(grid.image, self.split or 0) > column:
            return []
        header = next((cells for cells in reversed(grid.above) if cell(cells, column)), None)
        is_last = header and not any(header[column + 1 :])
        return [row for row in grid.rows if any(row[1][column + 1 :])] if is_last else []

    def remarks(self) -> Iterator[str]:
        """Sentences on what was chosen."""
        grid = self._grid
        if len(self.classes) > 1:
            yield "It has a column for each class."
        elif self.classes and grid.others(self.split, *self.classes):
            yield f"The classes are its column {grid.name(self.classes[0])}."
        if self.split is not None:
            yield f"The splits are its column {grid.name(self.split)}."
        if self.subjects:
            yield f"Rows with the same {grid.name(self.subjects[0])} stay in one split."

    def ambiguities(self) -> Iterator[Ambiguity]:
        """Signs that cells which were passed over hold classes or splits."""
        yield from self._on_classes()
        if not self._options.split_column:
            yield from self._on_splits()

    def _split_column(self) -> int | None:
        grid, options = self._grid, self._options
        if options.split_column:
            is_none = options.ignores_splits
            return None if is_none else grid.named("split_column", options.split_column)
        columns = grid.others(place_of(options.label_column or "", grid.above))
        found = [c for c in columns if splits.HEADING.fullmatch(grid.heading(c))] or [
            column
            for column in columns
            if grid.heading(column).lower() not in LABEL_HEADERS
            and splits.are_splits(grid.values(column))
        ]
        if len(found) > 1:
            raise DataError(
                f"{grid.path} has several columns that could be the split: {self._names(found)}. "
                f"Add {flag('split_column', grid.name(found[0]))}, or name another."
            )
        if options.split_values and not found:
            raise DataError(
                f"data.split_values is given, and nothing says which column of {grid.path} it is "
                f"for. Add {flag('split_column', 'NAME')}, with one of {self._names(columns)}."
            )
        return found[0] if found else None

    def _class_columns(self, has_folders: bool) -> list[int]:
        grid = self._grid
        if name := self._options.label_column:
            several = "," in name and place_of(name, grid.above) is None
            return [grid.named("label_column", n) for n in (name.split(",") if several else [name])]
        ids = list(filter(self._has_ids, grid.others()))
        columns = grid.others(self.split, *ids * (has_folders or ids != grid.others()))
        if len(columns) > 2 and grid.headers and all(_is_one_hot(r, columns) for _, r in grid.rows):
            return columns
        # Beside the annotators' choices, Label Studio exports whatever its tasks came with.
        words = ("choice",) if grid.is_label_studios else LABEL_HEADERS
        forms = "{}", r"{}[ _]?(id|name|s|es)"
        for form, word, header in itertools.product(forms, words, grid.headers):
            for column, heading in enumerate(header):
                if column != grid.image and re.fullmatch(form.format(word), heading, re.IGNORECASE):
                    return [column]
        if len(columns) > 1:
            columns = list(filter(grid.heading, columns)) or columns
        if len(columns) < 2:
            return columns
        for column in columns:
            if all(map(names.SYNSET.match, filter(None, grid.values(column)))):
                return [column]
        marks = [c for c in columns if grid.headers and _are_marks(grid.values(c))]
        if marks == columns:
            return columns
        number, cells = max(grid.rows, key=lambda row: len(row[1]))
        each = flag("label_column", ",".join(map(grid.name, marks)))
        raise DataError(
            f"{grid.path}, line {number}: it has {len(cells)} columns, and nothing says which is "
            f"the class. Add {flag('label_column', 'NAME')}, with one of {self._names(columns)}."
            + (f" Or, for a column for each class, {each}" if len(marks) > 1 else "")
        )

    def _has_ids(self, column: int) -> bool:
        """Whether a column has patients, folds or row numbers."""
        grid, heading = self._grid, self._grid.heading(column)
        if grid.headers and heading.lower() in _OF_ROW_NUMBERS:
            return len({*grid.values(column)}) == len(grid.rows)
        return subjects.is_id(heading) or not {"fold", "kfold"}.isdisjoint(names.words(heading))

    def _on_classes(self) -> Iterator[Ambiguity]:
        grid, options = self._grid, self._options
        if long := self.overflowing():
            yield Ambiguity(
                "several_classes",
                f"{grid.path}, line {long[0][0]}: it goes on past the last heading, and only its "
                f"first class would be read. If an image has several, {multi_label.REMEDY}.",
            )
        header = list(filter(None, re.split(r"\s*[,;|\t]\s*", ",".join([[], *grid.above][-1]))))
        has_more = len(header) > 1 + len(grid.others()) and any(map(IMAGE_HEADER.fullmatch, header))
        takes_folders = not (self.classes or grid.is_label_studios or options.class_level)
        if has_more and takes_folders and options.labels:
            yield Ambiguity(
                "empty_labels",
                f"{grid.path} has the headings {', '.join(header)[:200]}, and no label under any, "
                "so each image's folder would be its class. Fill the labels in, or remove that "
                "column.",
            )
        if len(self.classes) != 1 or options.label_column:
            return
        # `label` beside `class` is harmless only where they say the same, by name and by number.
        (chosen,), own = self.classes, grid.heading(self.classes[0])
        may_lose = _OF_CLASSES.fullmatch(own) or own.lower() == "category"
        for other in grid.others(chosen) if may_lose else ():
            is_rival = _OF_CLASSES.fullmatch(grid.heading(other))
            if is_rival and not go_together(grid.values(chosen), grid.values(other)):
                yield Ambiguity(
                    "label_column",
                    f"{grid.path} has the columns {own} and {grid.name(other)}, which differ, and "
                    f"the first would be the class. For the second, add "
                    f"{flag('label_column', grid.name(other))}.",
                )

    def _on_splits(self) -> Iterator[Ambiguity]:
        grid, none = self._grid, flag("split_column", NO_COLUMN)
        if self.split is None:
            for column in grid.others(*self.classes):
                if splits.may_be_splits(values := grid.values(column), grid.heading(column)):
                    yield Ambiguity(
                        "split_column",
                        f"{grid.path} has the column {grid.name(column)}, with "
                        f"{', '.join(sorted({*values} - {''}))[:100]}. If those are splits, add "
                        f"{flag('split_column', grid.name(column))} and such as "
                        f"{flag('split_values', 'VALUE=validation')}. If not, add {none}.",
                    )
        elif names.role_of(grid.heading(self.split)) == names.VALIDATION and (
            2 * sum(filter(None, map(text.truth, grid.values(self.split)))) > len(grid.rows)
        ):
            yield Ambiguity(
                "split_column",
                f"The column {grid.name(self.split)} of {grid.path} would put most images in the "
                f"validation split. If it is no split, add {none}.",
            )

    def _names(self, columns: Sequence[int]) -> str:
        return ", ".join(map(self._grid.name, columns[:30]))


def go_together(one: Sequence[object], other: Sequence[object]) -> bool:
    """Whether two columns say the same, if in other words: each value has one partner."""
    return len(set(zip(one, other, strict=True))) == len(set(one)) == len(set(other))


def _is_one_hot(cells: Sequence[str], columns: Sequence[int]) -> bool:
    marks = [text.truth(cell(cells, column)) for column in columns]
    return None not in marks and marks.count(True) == 1


def _are_marks(values: Sequence[str]) -> bool:
    """Whether a column says yes or no, but for a few cells such as `#N/A`, which will be named."""
    odd = [value for value in values if value and text.truth(value) is None]
    return 5 * len(odd) < len(values) and not any(map(str.isdecimal, odd))
