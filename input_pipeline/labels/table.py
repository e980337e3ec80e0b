"""A table of labels: a row for each image, with its name, its class and perhaps its split."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels import cells, corrections, devkit, multi_label, splits, subjects, text
from input_pipeline.labels.columns import Columns
from input_pipeline.labels.grid import Grid, names_an_image, of_file
from input_pipeline.labels.lookup import Lookup, paths_in
from input_pipeline.listing import Listing, Scan, Tag
from input_pipeline.manifest import Ambiguity
from input_pipeline.names import UNUSED, VALIDATION
from input_pipeline.options import LayoutOptions, flag

_PREDICTIONS = ["file", "class", "name", "probability"]  # How rn50's own tables begin.
_SCORES = ["image", "label", "predicted", "probability"]
_IMAGE = re.compile(rb"\.(jpe?g|png|tif|bmp|webp)", re.IGNORECASE)
_FILE = re.compile(r"\w\.[A-Za-z]\w{2,3}$|\.(jpe?g|png)\b", re.IGNORECASE)
_UNANNOTATED = {Tag(names.NO_LABEL), multi_label.tag_of([names.NO_LABEL])}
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

    def announce(self, whose: str, scan: Scan) -> None:
        """Records it as the source of `whose` labels, with what a person should know of it."""
        scan.tables.append(self.path)
        count = [f"Rows that name no image here: {len(self.missing):,}."] * bool(self.missing)
        scan.notes.append(" ".join([f"The {whose} are from {self.path}.", *self.remarks, *count]))
        for ambiguity in self.ambiguities:
            scan.report_ambiguity(*ambiguity)
        if self.missing:
            scan.report_ambiguity(
                "missing_images",
                f"{self.path} names images that are not there ({len(self.missing):,}, such as "
                f"{self.missing[0]}), so those rows would not be used. Put the images back, or "
                "correct or remove the rows.",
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
    is_given = bool(scan.options.labels or scan.label_file)
    if grid := grid_of(content, path, lookup, scan.options, is_given):
        return _Reader(grid, lookup, scan, role).labels()
    tags = names.role_of(path.name) == VALIDATION and devkit.bare_synsets(lookup.images, content)
    return Labels.of_tags(path, tags) if tags else None


def grid_of(
    content: bytes, path: Path, lookup: Lookup, options: LayoutOptions, is_given: bool = False
) -> Grid | None:
    """The table in a file. None if it names no image, or is rn50's own output."""
    if corrections.are_findings(content, path):
        return None
    if is_surely_a_table := is_given or _IMAGE.search(content):
        text.require_readable(content, path)
    if not (grid := of_file(content, path, lookup, options)):
        return None  # It is some other file, and may be as garbled as it likes.
    if not is_surely_a_table:
        text.require_readable(content, path)
    header = grid.above[-1][:4] if grid.above else []
    if header == _PREDICTIONS and is_given and not options.label_column:
        raise DataError(
            f"{path} holds rn50's own predictions, and no labels. To train on them all the same, "
            f"add {flag('label_column', 'class')}."
        )
    is_own = header in (_PREDICTIONS, _SCORES) and not is_given
    return None if is_own else grid.without(options.skips)


def is_another_file(name: str, table: Path, image: str) -> bool:
    """Whether a row's path leads to a file that is there, and is only a namesake of `image`."""
    own = os.path.join(table.parent, name)
    return os.path.isfile(own) and os.path.isfile(image) and not os.path.samefile(own, image)


class _Reader:
    """Turns a grid's rows into an entry for each image."""

    def __init__(self, grid: Grid, lookup: Lookup, scan: Scan, role: str | None) -> None:
        self._grid, self._lookup, self._scan, self._role = grid, lookup, scan, role
        self._options = scan.options
        self._columns = columns = Columns(grid, scan.options, lookup.has_several_folders)
        if scan.options.multi_label:  # Commas part the classes, and quotes are missing.
            for _, row in columns.overflowing():
                row[columns.classes[0] :] = [",".join(filter(None, row[columns.classes[0] :]))]
        self._missing = self._missing_images()

    def labels(self) -> Labels | None:
        grid, columns, entries = self._grid, self._columns, dict[int, Entry]()
        for example, entry in self._entries():
            earlier = entries.get(example)
            entries[example] = self._merged(example, earlier, entry) if earlier else entry
        tags = [entry.tag for entry in entries.values() if entry.cell]
        if any(tag.name and not cells.is_unlabelled(tag, self._options) for tag in set(tags)):
            numbered = ((n, entry) for n, entry in entries.items() if entry.tag.number is not None)
            entries |= {n: e._replace(tag=Tag(e.cell)) for n, e in numbered}  # They are names too.
        ambiguities = [
            *columns.ambiguities(),
            *self._on_row_numbers(),
            *self._on_moved_images(entries),
            *cells.ambiguities(grid, tags, self._options),
        ]
        heading = grid.heading(columns.classes[0]) if len(columns.classes) == 1 else ""
        labels = Labels(
            grid.path, entries, [*columns.remarks()], ambiguities, self._missing, heading
        )
        return labels if entries else None

    def _entries(self) -> Iterator[tuple[int, Entry]]:
        grid, columns, options = self._grid, self._columns, self._options
        by_row = cells.classes_by_row(grid, columns.classes, options)
        roles, ids = self._roles(), subjects.of_rows(grid, columns.subjects)
        may_only_list = options.labels or any(roles)
        needs_class = bool(columns.classes) or grid.is_label_studios or not may_only_list
        may_be_empty = grid.is_label_studios or "empty_labels" in options.accepted
        for n, (line, row) in enumerate(grid.rows):
            if n and n % _ROWS_A_REPORT == 0:
                self._scan.progress(f"Reading {grid.path.name}", n, len(grid.rows))
            name, where = row[grid.image], f"{grid.path}, line {line}"
            found = self._lookup.find(name, roles[n] or self._role)
            if not found:
                self._missing.append(name)
            elif len(found) > 1:
                one, other = (self._lookup.images[example] for example in found[:2])
                raise DataError(
                    f"{where}: {name} could be {one} or {other}. Give its whole name, "
                    f"or leave a folder out with {flag('skip_folders', 'NAME')}."
                )
            elif roles[n] == UNUSED or not needs_class:
                yield found[0], Entry(line, Tag(), "", roles[n], ids[n])
            else:
                classes = [names.NO_LABEL] if may_be_empty and not any(by_row[n]) else by_row[n]
                tag = cells.tag_of(classes, options, where, name)
                cell = "" if options.multi_label else classes[0]
                yield found[0], Entry(line, tag, cell, roles[n], ids[n])

    def _roles(self) -> list[str | None]:
        """Each row's split, where a column says."""
        grid, scan, options = self._grid, self._scan, self._options
        if (column := self._columns.split) is None:
            return [None] * len(grid.rows)
        values = grid.values(column)
        roles = splits.roles({*values}, grid.heading(column), options)
        is_scored = VALIDATION in (self._role, scan.role) or (scan.is_alone and not options.labels)
        if is_scored and {*roles.values()} == {UNUSED}:  # A test set, given by itself.
            return [None] * len(grid.rows)
        for (line, _), value in zip(grid.rows, values, strict=True):
            if not roles[value]:
                raise splits.unknown(f"{grid.path}, line {line}", value)
        return [roles[value] for value in values]

    def _merged(self, example: int, earlier: Entry, entry: Entry) -> Entry:
        """The entry of an image that has two rows."""
        if earlier.role != entry.role:
            home = None if self._options.labels else self._lookup.homes[example]
            if home not in (earlier.role, entry.role):
                raise self._error(entry, f"is in another split on line {earlier.line}. Keep one.")
            return earlier if earlier.role == home else entry  # The other is of its namesake.
        if self._grid.is_label_studios and _UNANNOTATED & {earlier.tag, entry.tag}:
            return entry if earlier.tag in _UNANNOTATED else earlier
        if earlier.tag == entry.tag:
            return earlier
        if not self._options.multi_label:
            remedy = f"Keep one, or to train on both, {multi_label.REMEDY}."
            raise self._error(entry, f"has another label on line {earlier.line}. {remedy}")
        both = multi_label.classes_of(earlier.tag) + multi_label.classes_of(entry.tag)
        return earlier._replace(tag=multi_label.tag_of(both))

    def _error(self, entry: Entry, problem: str) -> DataError:
        name = dict(self._grid.rows)[entry.line][self._grid.image]
        return DataError(f"{self._grid.path}, line {entry.line}: {name} {problem}")

    def _missing_images(self) -> list[str]:
        """The images that rows name and that are not there, but for those of an unused split."""
        grid, split = self._grid, self._columns.split
        has_suffixes = names_an_image(grid.rows[0][1][grid.image])
        left_out = VALIDATION if self._options.validates_on_test else names.TEST
        return [
            name
            for _, row in grid.spare
            if (name := _image_in(row, grid.image)) and row not in grid.above
            if _names_a_file(name)
            or not (has_suffixes or name.lower().rstrip("s:").endswith("total"))
            if split is None or splits.usual(text.cell(row, split), grid.heading(split)) != left_out
        ]

    def _on_row_numbers(self) -> Iterator[Ambiguity]:
        grid, numbers = self._grid, self._grid.values(self._grid.image)
        if self._options.image_column or not all(map(str.isdecimal, numbers)):
            return
        for column in range(len(grid.rows[0][1])):
            pairs = zip(values := grid.values(column), numbers, strict=True)
            others = [
                v for v, n in pairs if _names_a_file(v) and not re.search(rf"(^|[/=\\])0*{n}\.", v)
            ]
            if 2 * len(others) > len(values):
                yield Ambiguity(
                    "image_column",
                    f"{grid.path} has such images as {max(values)} in its column "
                    f"{grid.name(column)}, and most are not there. Only the numbers in its column "
                    f"{grid.name(grid.image)} match files, and they may just count the rows. Give "
                    "the folder that holds those images.",
                )

    def _on_moved_images(self, entries: Mapping[int, Entry]) -> Iterator[Ambiguity]:
        """If no row's folder is its image's, the table was only written on another machine."""
        grid, placed, strays = self._grid, 0, []
        taken = {entry.line: self._lookup.images[example] for example, entry in entries.items()}
        if not self._options.labels:
            yield from self._on_another_dataset(taken)
            return
        for line, row in grid.rows:
            name, image = row[grid.image], taken.get(line, "")
            said, found = names.parent(text.unguarded(name)), names.parent(text.as_written(image))
            if said and found and not names.IN_A_SHARD.search(name):
                placed += 1
                if found not in (said, *map(names.parent, paths_in(name))):
                    strays.append((line, name, image))
        if 0 < len(strays) < placed:
            line, name, image = strays[0]
            yield Ambiguity(
                "moved_images",
                f"{grid.path}, line {line}: {name} is not there, so {image} would be taken for it. "
                f"Correct or remove such rows ({len(strays):,}).",
            )

    def _on_another_dataset(self, taken: Mapping[int, str]) -> Iterator[Ambiguity]:
        """A table that lies beside several datasets may match one by its files' numbers alone."""
        grid = self._grid
        for (line, row), folder in zip(grid.rows, self._scan.near[:1], strict=False):
            name, image = row[grid.image], os.path.join(folder, taken.get(line, ""))
            is_placed = names.parent(name) and not any(map(names.is_split, names.folders(name)))
            if is_placed and is_another_file(name, grid.path, image):
                yield Ambiguity(
                    "moved_images",
                    f"{grid.path}, line {line}: it names {name}, which is there, and would give "
                    f"its label to {image}. If the table is another dataset's, move it away.",
                )


def _image_in(row: list[str], column: int) -> str:
    """A row's image, or the whole row if its cells are out of place."""
    name = text.cell(row, column)
    return ",".join(row) if not _names_a_file(name) and any(map(names_an_image, row)) else name


def _names_a_file(value: str) -> bool:
    """As `names_an_image`, for any extension, and for a line that was not cut into its cells."""
    return bool(_FILE.search(value)) or names_an_image(value)
