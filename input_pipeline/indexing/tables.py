"""A table as a dataset: its rows choose among the images, and give their classes and splits."""

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.formats import folders
from input_pipeline.indexing import discovery
from input_pipeline.indexing.classes import note_unlabelled
from input_pipeline.indexing.discovery import Place, Places
from input_pipeline.labels import by_path, cells, devkit, grid, search, table, text
from input_pipeline.labels.lookup import Anywhere
from input_pipeline.labels.table import Entry, Labels
from input_pipeline.listing import Document, Listing, Scan, Tag
from input_pipeline.manifest import Split
from input_pipeline.names import TRAIN, UNUSED, VALIDATION
from input_pipeline.options import NO_COLUMN, LayoutOptions, flag
from rn50.buckets.paths import absolute, as_path

SUFFIXES = (*search.SUFFIXES, ".xls", ".ods")  # Of a table that is given as the data's path.

Splits = tuple[Listing | None, Listing | None]  # For training and validation. One may be absent.
Known = Mapping[str, int]  # A dataset's own classes in order, each with its number of images.

_TEST_FOLDER = re.compile(r"test(ing)?[ _-]?(set|images?|imgs?|data|\d*)")
_PATH_OF_IMAGE = re.compile(
    rf"[^,;|\t\"'\n]+(?:{'|'.join(map(re.escape, names.IMAGE_SUFFIXES))})\b", re.I
)


class _Nowhere:
    """The `Format` of a folder that need not be searched."""

    @staticmethod
    def scan(paths: Sequence[Path], scan: Scan) -> Listing:
        return Listing("folders", Split.of_files(paths[0], [], 0), [], paths[0])


def places_beside(path: Path, options: LayoutOptions) -> Places:
    """Where to look for the images of a table that is given alone: in and below its folder.

    That may be a whole home folder, so it is left alone if the table's paths all lead out of it.
    """
    start = "\n".join(line for _, line in text.lines_of(Document(path).head(2**16)))
    files = [absolute(path.parent / name.strip()) for name in _PATH_OF_IMAGE.findall(start)]
    if not any(f.is_relative_to(path.parent) for f in files) and any(map(os.path.exists, files)):
        return {None: Place(_Nowhere, (path.parent,))}
    with contextlib.suppress(DataError):
        places = discovery.find(path.parent, options)
        if TRAIN in places and all(place.format is folders for place in places.values()):
            return places
    return {None: Place(folders, (path.parent,))}


class Pool:
    """Every image that a table may name: those of the dataset's splits, and any others in `root`.

    `homes` are the splits' listings by role, and `listed` the folders and files that they cover.
    """

    def __init__(
        self, root: Path, homes: Mapping[str, Listing], listed: Collection[Path], scan: Scan
    ) -> None:
        self._root, self._scan = root, scan
        self._homes = dict(sorted(homes.items()))
        are_files = all(listing.format == "folders" for listing in homes.values())
        has_more = are_files and root not in listed
        more = folders.images_below(root, scan, but=listed) if has_more else []
        self._more = list(itertools.filterfalse(scan.options.skips, more))
        self._used: set[str | None] = set()

    def has_used(self, home: str) -> bool:
        """Whether the tables that were read name any image in that split's place."""
        return home in self._used

    def divided(self, second: Path | None, known: Known) -> Splits:
        """The splits that `data.labels` makes, with any `second` table for the validation."""
        first, scan = self._scan.options.labels, self._scan
        assert first is not None
        lookup = self._lookup()
        labels = self._read(first, lookup, TRAIN if second else scan.options.role_of(first.name))
        if labels is None:
            raise self._no_images(first, lookup)
        is_table = second and not devkit.is_devkit(second)
        other = self._read(second, lookup, VALIDATION) if second and is_table else None
        if second and not other and VALIDATION not in self._homes:
            raise self._no_images(second, lookup)
        if other:
            entries = search.merged({TRAIN: labels, VALIDATION: other}, lookup.images, scan)
        else:
            entries = labels.entries if labels.has_splits else _in_their_homes(labels, lookup, scan)
            labels.announce("labels" if labels.has_classes else "images", scan)
        self._used = {lookup.homes[example] for example in entries}
        entries = _by_folder_where_silent(_without_unlabelled(entries, scan), lookup.images, scan)
        if not (other or labels.has_splits or scan.options.role_of(first.name) == TRAIN):
            trained = ((lookup.images[n], e.cell) for n, e in entries.items() if e.role == TRAIN)
            by_path.check_split_folders(((os.path.dirname(i), name) for i, name in trained), scan)
        tags, classes = _tags(entries, lookup.images, known, scan)

        homes, start, parts = self._homes.values(), 0, []
        more = lookup.images[sum(len(listing.split) for listing in homes) :]
        rest = Listing("folders", Split.of_files(self._root, more, 0), [], first)
        for home, listing in [*self._homes.items(), (None, rest)]:
            own = range(start, start := start + len(listing.split))
            roles = [entries[n].role or TRAIN if n in entries else UNUSED for n in own]
            has_own_labels = home == VALIDATION and not self.has_used(home)
            if not has_own_labels or any(e.role == VALIDATION for e in entries.values()):
                subjects = [entries[n].subject if n in entries else 0 for n in own]
                tagged = listing.tagged((tags.get(n, Tag()) for n in own), first, subjects)
                parts.append(tagged._replace(roles=roles))
        train, held = divided(parts, scan)
        if classes:
            train, held = (listing and listing.named(classes) for listing in (train, held))
        return train, held and held._replace(origin=other.path if other else first)

    def _lookup(self) -> Anywhere:
        images: list[str] = []
        homes: list[str | None] = []
        aliases: dict[str, int] = {}
        for home, listing in self._homes.items():
            where = listing.split.names_from(self._root)
            if listing.images and listing.format != "folders":  # In an archive they have both.
                aliases |= dict(zip(where, itertools.count(len(images))))
                where = list(listing.images)
            images += where
            homes += [home if len(self._homes) > 1 or home == VALIDATION else None] * len(where)
        homes += [None] * len(self._more)
        return Anywhere(images + self._more, homes, aliases, self._root, self._scan.options)

    def _read(self, path: Path, lookup: Anywhere, role: str | None) -> Labels | None:
        content = Document(self._scan.stamp(path)).content()
        lookup.table_folder = path.parent
        return table.read(content, path, lookup, self._scan, role)

    def _no_images(self, path: Path, lookup: Anywhere) -> DataError:
        lines = search.first_rows(Document(path))
        column = self._scan.options.image_column
        is_there = re.search(rf"\b{re.escape(column or '')}\b", " ".join(lines), re.IGNORECASE)
        if column and not column.isdecimal() and not is_there:
            return grid.no_column(path, "image_column", column, "".join(lines[:1]))
        example = f", such as {lookup.images[0]}" if lookup.images else ", which has none"
        return DataError(
            f"{path} names none of the images in {self._root}{example}. It begins: "
            f"{' / '.join(lines)}\n"
            f"Give the folder that holds them as data.path, and add {flag('labels', path)}."
        )


def divided(parts: Sequence[Listing], scan: Scan) -> Splits:
    """The splits that the examples' `roles` make. A lone listing with none is for training."""
    if not any(part.roles for part in parts):
        return parts[0], None
    by_role, unused = collections.defaultdict(list), []
    for part in parts:
        used = [n for n, role in enumerate(part.roles) if role != UNUSED]
        unused += [(part.split, n) for n, role in enumerate(part.roles) if role == UNUSED]
        kept = part.only(used)
        if part.format == "folders":  # So that the fingerprint ignores what else lies there.
            kept = kept._replace(split=part.split.only(np.array(used, np.int64)))
        for role in set(kept.roles):
            by_role[role].append(kept.only([n for n, own in enumerate(kept.roles) if own == role]))
    if not by_role:
        raise DataError(
            f"{parts[0].origin} has only test images. To use them, add "
            f"{flag('split_column', NO_COLUMN)}."
        )
    if unused:
        scan.notes.append(
            "Images that are left out, or are for testing, are not used "
            f"({len(unused):,}, such as {Split.name(*unused[0])})."
        )
    return _joined(by_role.get(TRAIN, [])), _joined(by_role.get(VALIDATION, []))


def _joined(parts: Sequence[Listing]) -> Listing | None:
    if not parts:
        return None
    if len({(part.split.storage, part.split.details.shape[1]) for part in parts}) > 1:
        raise DataError(
            f"{parts[0].origin} puts images of two formats in one split, from {parts[0].format} "
            f"and {parts[1].format}. Keep each split in one, or convert both with rn50 prepare."
        )
    tags = (part.tags[label] for part in parts for label in part.split.labels.tolist())
    whole = Split.joined([part.split for part in parts])
    return Listing(parts[0].format, whole, [], parts[0].origin).tagged(tags, parts[0].origin)


def _in_their_homes(labels: Labels, lookup: Anywhere, scan: Scan) -> dict[int, Entry]:
    """For a table that says nothing of splits, an image's folder does: train/, val/ or test/."""
    present = {folder for image in lookup.images for folder in names.folders(image)}
    twins = {name.replace("train", "test") for name in present if "train" in name}  # seg_test
    tests = {name for name in present if name in twins or _TEST_FOLDER.fullmatch(name)}
    paths = {
        n: tests.intersection(names.folders(lookup.images[n])) - {names.folded(entry.cell)}
        for n, entry in labels.entries.items()
    }
    shared = set.intersection(*paths.values())  # Such as the folder that they all lie in.
    unused = {n for n, own in paths.items() if own - shared}
    if len(unused) == len(paths):
        unused.clear()

    def role(example: int) -> str:
        home = lookup.homes[example]
        if not scan.options.validates_on_test:
            return UNUSED if example in unused else home or TRAIN
        own = {names.role_of(f, exactly=True) for f in names.folders(lookup.images[example])}
        return VALIDATION if example in unused else home or (UNUSED if VALIDATION in own else TRAIN)

    return {n: entry._replace(role=role(n)) for n, entry in labels.entries.items()}


def _without_unlabelled(entries: Mapping[int, Entry], scan: Scan) -> dict[int, Entry]:
    """They go before the classes are numbered, so that `NA` among numbers changes nothing."""
    kept = {
        n: entry for n, entry in entries.items() if not cells.is_unlabelled(entry.tag, scan.options)
    }
    note_unlabelled(len(entries) - len(kept), len(entries), as_path(str(scan.options.labels)), scan)
    return kept


def _by_folder_where_silent(
    entries: dict[int, Entry], images: Sequence[str], scan: Scan
) -> dict[int, Entry]:
    """A table may only list images, in their class folders."""
    level, outer = scan.options.class_level, set()
    for n, entry in entries.items():
        if entry.role != UNUSED and entry.tag == Tag():
            if not level and "/" not in images[n]:
                raise DataError(
                    f"{scan.options.labels} has no column of labels, and {images[n]} lies in no "
                    f"class folder. Add one called label, or give {flag('label_column', 'NAME')}."
                )
            folder = by_path.folder_at(level or -1, images[n])
            entries[n] = entry._replace(tag=Tag(folder), cell=folder)
            outer.update(images[n].split("/")[-3:-2])
    if not level and len(rivals := sorted(itertools.filterfalse(names.is_split, outer))) > 1:
        scan.report_ambiguity(
            "inner_folders",
            f"{scan.options.labels} has no labels, so each image's own folder would be its class. "
            f"If such as {rivals[0]} and {rivals[1]} are, add {flag('class_level', -2)}.",
        )
    return entries


def _tags(
    entries: Mapping[int, Entry], images: Sequence[str], known: Known, scan: Scan
) -> tuple[dict[int, Tag], list[str]]:
    """Each used example's tag. With a list of classes, a tag's number is a position in that."""
    used = {n: entry for n, entry in entries.items() if entry.role != UNUSED}
    tags = {n: entry.tag for n, entry in used.items()}
    if scan.options.multi_label or not used:
        return tags, []

    # The very classes that the data has anyway keep their order, as the list of `rn50 data` needs.
    written = {n: text.as_written(entry.cell) for n, entry in used.items()}
    if set(written.values()) == {text.as_written(name) for name, count in known.items() if count}:
        places = {text.as_written(name): place for place, name in enumerate(known)}
        return {n: Tag(number=places[cell]) for n, cell in written.items()}, list(known)

    # Numbers take the names of their folders, where each has its own.
    folder_of = {n: os.path.basename(os.path.dirname(images[n])) for n in tags}
    pairs = {(-1 if tag.number is None else tag.number, folder_of[n]) for n, tag in tags.items()}
    numbers, classes = zip(*sorted(pairs), strict=True)
    is_named = len(pairs) == len(set(numbers)) == len(set(classes)) > 1 and numbers[0] >= 0
    if not is_named or any(re.fullmatch(r"\d*", folder) for folder in classes):
        return tags, []
    places = {folder: place for place, folder in enumerate(classes)}
    return {n: Tag(number=places[folder]) for n, folder in folder_of.items()}, list(classes)
