"""Tables that lie with the images and were not read. One that would change the dataset stops it."""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.indexing.classes import NAME_FILES
from input_pipeline.labels import columns, search, splits, subjects, table, text
from input_pipeline.labels.grid import LABEL_HEADERS, Grid
from input_pipeline.labels.lookup import Lookup
from input_pipeline.listing import Document, Listing, Scan
from input_pipeline.manifest import Manifest
from input_pipeline.names import TRAIN, VALIDATION
from input_pipeline.options import LayoutOptions, flag
from rn50.buckets.paths import as_path
from rn50.store import with_retries

_TABLES = (*search.SUFFIXES, ".parquet", ".lst", ".list", ".xml")
_UNREADABLE = (".xls", ".ods", ".mat")
_OF_TABLES = re.compile(r"meta|label|split|annot|list|truth|setid", re.IGNORECASE)  # In a name.
_OF_SPLITS = re.compile(r".*(split|list)s?", re.IGNORECASE)  # Such as train_test_split.
_OF_OTHER_THINGS = re.compile(  # As a heading.
    r"folder|dir|path|licen[cs]e|author|photographer|credit|source|url|date|width|height", re.I
)
_LIST_OF_A_SPLIT = re.compile(rb'"(train|val|test)\w*"\s*:\s*\[', re.IGNORECASE)  # In JSON.
# The later ones leave the spaces in a name.
_BETWEEN_NAMES = r"""[\s,;|"':\[\]{}<>=]+""", r"""[\n\t,;|"<>]+""", r"(?m)\n| \S+$"
_MOST_DOCUMENTS, _NAMED_DOCUMENTS = 100, 8


def check(
    manifest: Manifest, root: Path, near: Sequence[Path], listings: Sequence[Listing], scan: Scan
) -> None:
    """Reports an ambiguity if a table that was not read says otherwise. `near` may hold tables."""
    options = scan.options
    has_published_splits = len(manifest.validation) and all(
        map(names.SYNSET.fullmatch, manifest.classes)
    )
    # A table that the user has named settles the labels, but not always the splits.
    is_whole = options.labels and (len(manifest.validation) or options.ignores_splits)
    is_settled = is_whole or options.class_level or has_published_splits or manifest.is_imagenet
    if is_settled or not any(listing.images for listing in listings):
        return
    inside = [*scan.unread, *(document for each in listings for document in each.documents)]
    unused = {
        document.path: document
        for document in (*_documents(root, near, scan), *inside)
        if document.path not in scan.tables and document.path.name not in NAME_FILES
        if document.archive
        or (document.path.is_file() and not scan.is_output(scan.stamp(document.path)))
    }
    if not unused:
        return
    reading = _Reading(manifest, listings, scan)
    nearest = sorted(unused.values(), key=lambda d: (len(d.path.parts), d.path))[:_MOST_DOCUMENTS]
    if found := [d.path for d in nearest if reading.is_contradicted_by(d, root)]:
        more = f" and {len(found) - _NAMED_DOCUMENTS} more" * (len(found) > _NAMED_DOCUMENTS)
        scan.report_ambiguity(
            "unused_tables",
            f"{', '.join(map(str, found[:_NAMED_DOCUMENTS]))}{more} may give the images other "
            f"labels or splits, and would not be used. To go by a table, add such keys as "
            f"{_keys_for(found)}",
        )


class _Reading:
    """The class and the split that each image has been given."""

    def __init__(self, manifest: Manifest, listings: Sequence[Listing], scan: Scan) -> None:
        given = {
            split.name(example): (manifest.classes_of(label), role)
            for role, split in zip((TRAIN, VALIDATION), manifest.splits, strict=True)
            for example, label in enumerate(split.labels.tolist())
        }
        images = [
            (f"{listing.origin.name}/{image}", name)
            for listing in listings
            for example, image in enumerate(listing.images)
            if (name := listing.split.name(example)) in given
        ]
        self._lookup = Lookup([image for image, _ in images], [None] * len(images), LayoutOptions())
        self._files = [name for _, name in images]
        self._given = [given[name] for name in self._files]
        self._classes = list(map(_plain, manifest.classes))
        self._numbers = [str(scan.numbering[n]) for n in manifest.classes if n in scan.numbering]
        self._has_labels = bool(scan.options.labels)
        self._has_splits = bool(len(manifest.validation))

    def is_contradicted_by(self, document: Document, root: Path) -> bool:
        path, suffix = document.path, document.path.suffix.lower()
        is_ours, is_promising = path.is_relative_to(root), bool(_OF_TABLES.search(path.stem))
        if self._has_labels and (suffix in _UNREADABLE or not is_ours):
            return False
        if suffix in _UNREADABLE:
            return is_ours and (is_promising or suffix != ".mat")
        is_of_a_split = names.is_split(path.name) or names.may_be_held_out(path.name)
        is_a_table = is_of_a_split or suffix in (".csv", ".tsv", ".xlsx")
        numbers_count = is_promising or (is_ours and is_a_table)
        try:
            is_text = suffix not in (".xlsx", ".parquet")
            if is_ours and not numbers_count:  # Any file has a few numbers, but a table has many.
                numbers_count = 2 * self._count_named(document, True) > min(len(self._given), 200)
            named = self._count_named(document, numbers_count) if is_text else 0
            if "submission" in path.name.lower() or (is_text and named < 2 - is_ours):
                return False
            grid = table.grid_of(document.content(), path, self._lookup, LayoutOptions())
        except PermissionError:
            return False
        except DataError:  # It names images, or is a workbook, and cannot be read.
            return is_ours and not self._has_labels
        grid = grid.without(_is_in_a_test_folder) if grid and self._has_splits else grid
        is_list_of_a_split = is_of_a_split and not self._has_splits
        if not grid:  # Such as a bare list, or COCO's JSON.
            has_lists = not self._has_splits and _LIST_OF_A_SPLIT.search(document.head(2**22))
            is_about_labels = is_promising and suffix in (".json", ".xml") and not self._has_labels
            return named > 1 and bool(is_list_of_a_split or has_lists or is_about_labels)
        name = grid.rows[0][1][grid.image]
        is_a_legend = len(grid.rows) == len(self._classes)  # Its numbers are the classes'.
        if all(map(str.isdecimal, grid.values(grid.image))) and (is_a_legend or not numbers_count):
            return False
        if not is_ours and all(
            table.is_another_file(name, path, self._files[n]) for n in self._lookup.find(name)
        ):
            return False
        is_partial = len(grid.rows) < len(self._given) or names.role_of(path.name) != TRAIN
        return (is_list_of_a_split and is_partial) or self._differs_from(grid)

    def _count_named(self, document: Document, numbers_count: bool) -> int:
        """How many images the start of a file names, in any syntax."""
        start = "\n".join(line for _, line in text.lines_of(document.head(2**16)))
        words = {word.strip() for between in _BETWEEN_NAMES for word in re.split(between, start)}
        found = (self._lookup.find(w) for w in words if w and (numbers_count or not w.isdecimal()))
        return len({examples[0] for examples in found if examples})

    def _differs_from(self, grid: Grid) -> bool:
        found = [self._lookup.find(name) for name in grid.values(grid.image)]
        rows = [n for n, examples in enumerate(found) if len(examples) == 1] or range(len(found))
        classes, roles = zip(*(self._given[found[n][0]] for n in rows), strict=True)
        ids, candidates = subjects.columns_of(grid, LayoutOptions()), {}
        for column in grid.others():
            every, heading = grid.values(column), grid.heading(column)
            values = [_plain(every[n]) for n in rows]
            hints = splits.may_be_splits(values, heading) and not columns.go_together(
                values, classes
            )
            if hints or splits.are_splits(values) or splits.HEADING.fullmatch(heading):
                if not self._has_splits or not columns.go_together(values, roles):
                    return True
            elif self._has_labels:
                continue
            elif column in ids and not columns.go_together(values, classes):
                uses = set(zip(values, roles, strict=True)) if self._has_splits else values
                if len(set(values)) < len(uses):
                    return True
            elif not _OF_OTHER_THINGS.search(heading):
                candidates[heading or str(column)] = values
        marks = [own for own in candidates.values() if set(map(text.truth, own)) == {True, False}]
        if len(marks) > 1:
            candidates["each class"] = list(map(str, zip(*marks, strict=True)))
        named = [own for name, own in candidates.items() if name.lower().startswith(LABEL_HEADERS)]
        is_alone = len(candidates) == 1
        if is_alone and not grid.headers and "label" in grid.path.stem.lower():
            named = list(candidates.values())
        likely = named or [
            own for own in candidates.values() if self._may_be_classes(own, is_alone)
        ]
        return bool(likely) and not any(self._agrees(own, classes) for own in likely)

    def _may_be_classes(self, values: Sequence[str], is_alone: bool) -> bool:
        """Captions do not recur. Among other columns, large numbers are mostly sizes or ages."""
        are_numbers = all(re.fullmatch(r"[-\d.]*", value) for value in values)
        are_large = are_numbers and max(map(len, values)) > 1 and not is_alone
        recur = 1 < len(set(values)) <= len(values) / 2
        return not are_large and (recur or not set(self._classes).isdisjoint(values))

    def _agrees(self, values: Sequence[str], classes: Sequence[tuple[int, ...]]) -> bool:
        pairs = [(v, own) for v, own in zip(values, classes, strict=True) if v]
        said, own = [v for v, _ in pairs], [own for _, own in pairs]
        if self._numbers and set(said) <= set(self._numbers):  # As the validation labels are read.
            return all([v] == [self._numbers[n] for n in own] for v, own in pairs)
        if set(said) <= set(self._classes) or len(set(own)) < min(2, len(self._classes)):
            return all([v] == [self._classes[n] for n in own] for v, own in pairs)
        return columns.go_together(said, own)


def _is_in_a_test_folder(image: str) -> bool:
    """The folders in between may be any machine's."""
    folders = names.folders(image)
    return any(map(names.is_test, folders[:1] + folders[-2:]))


def _plain(name: str) -> str:
    return "" if names.is_no_label(name) else names.plain(name)


def _keys_for(tables: Sequence[Path]) -> str:
    """The flags that most likely put those files to use. A test list can only be validated on."""
    likeliest = sorted(tables, key=lambda path: path.suffix.lower() not in search.SUFFIXES)
    by_role = {names.role_of(path.name): path for path in reversed(likeliest)}
    tests = [path for path in likeliest if names.is_test(path.name)]
    whole = [path for path in likeliest if not names.is_split(path.name)]
    first = by_role.get(TRAIN) or next(iter(whole), "FILE")
    second = by_role.get(VALIDATION) or next(iter(tests), None)
    is_pair = second and first not in whole
    return flag("labels", first) + f" {flag('validation_labels', second)}" * bool(is_pair)


def _documents(root: Path, near: Sequence[Path], scan: Scan) -> Iterator[Document]:
    """Text files among the images, beside them, and in folders such as meta/ beside them."""
    files = set(scan.others)

    def look_in(folder: Path, depth: int, is_ours: bool) -> None:
        entries = [e for e in with_retries(names.peek, folder) if not names.is_image(e.name)]
        files.update(entry.path for entry in entries if entry.is_file())
        for below in (
            as_path(e.path) for e in entries if depth and folder not in near[:1] and e.is_dir()
        ):
            is_split = names.is_split(below.name) and not _OF_SPLITS.fullmatch(below.name)
            is_wanted = not is_split and (is_ours or _OF_TABLES.search(below.name))
            if is_wanted and not any(own.is_relative_to(below) for own in near):
                look_in(below, depth - 1, is_ours)

    for folder in dict.fromkeys([root, *near]):
        is_ours = folder.is_relative_to(root)
        look_in(scan.stamp(folder) if is_ours else folder, 2, is_ours)
    by_folder = collections.defaultdict(list)
    for file in (file for file in files if file.lower().endswith(_TABLES + _UNREADABLE)):
        by_folder[os.path.dirname(file)].append(as_path(file))
    for paths in by_folder.values():
        are_captions = len(paths) > search.MAX_UNNAMED
        yield from (Document(p) for p in paths if not are_captions or _is_named_as_table(p, paths))


def _is_named_as_table(path: Path, beside: Sequence[Path]) -> bool:
    is_odd = sum(other.suffix == path.suffix for other in beside[: 2 * search.MAX_UNNAMED]) < 5
    return is_odd or (names.is_split(path.name) and not re.search(r"\d\d", path.name))
