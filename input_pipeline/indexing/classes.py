"""The classes of a dataset: mends the names that any source gives, and numbers them.

`NA` is no class, and `Cat` beside `cat` is one. The numbers come from the training split alone, so
nothing in the other can shift them.
"""

import collections
import dataclasses
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.formats import tfrecord
from input_pipeline.labels import cells, multi_label, text
from input_pipeline.listing import Listing, Scan, Tag
from input_pipeline.manifest import Split

_MAX_CLASSES = 100_000
NAME_FILES = ("synsets.txt", "synset_words.txt", "LOC_synset_mapping.txt", "classes.txt")
_MASK = re.compile(r"[_-](?:[Mm]ask|seg|segmentation|gt)(?:_?\d+)?\.\w+$", re.MULTILINE)
_NUMBER = r"(?:^\d{1,6}\b|\b\d{1,6}$)"  # Before or after a name.
_LONGEST_SYMBOL = 2  # Letters. In names as short as `A` and `a`, or `Co` and `CO`, case may matter.


class ClassMap:
    """The names of the classes in label order, from the training split's tags.

    Synsets are sorted. Other names keep the order of their numbers, or else are sorted too.
    """

    def __init__(self, train: Listing, held: Listing | None, scan: Scan) -> None:
        self._train, self._scan = train, scan
        _require_tags(train)
        self._is_named = all(tag.name for tag in train.tags)
        self._by_number = self._stored_names() if self._is_named else self._names_for_numbers(held)
        found = [self._by_number[number] for number in sorted(self._by_number)]
        if not found or all(map(names.SYNSET.fullmatch, found)):
            found = sorted(set(found) or {str(tag.name) for tag in train.tags})
        self.names = tuple(found)
        self.label_sets: tuple[tuple[int, ...], ...] = ()
        self._labels = {name: label for label, name in enumerate(found)}

    def label(self, listing: Listing) -> Split:
        """The listing's split with final labels. An unknown class raises `DataError`."""
        _require_tags(listing)
        used = np.unique(listing.split.labels).tolist()
        name_of = self._naming(listing, [listing.tags[position] for position in used])
        labels = np.zeros(len(listing.tags), np.int32)
        for position in used:
            tag = listing.tags[position]
            if (name := name_of(tag)) not in self._labels:
                raise _unknown_class(tag.name or tag.number, self._train.origin, listing, position)
            labels[position] = self._labels[name]
        return dataclasses.replace(listing.split, labels=labels[listing.split.labels])

    def _naming(self, listing: Listing, tags: list[Tag]) -> Callable[[Tag], str | None]:
        if self._is_named and all(tag.name for tag in tags):
            return lambda tag: tag.name
        if any(tag.number is None for tag in tags):
            if self._is_named or any(tag.name in self._labels for tag in tags):
                return lambda tag: tag.name or str(tag.number)
            raise DataError(
                f"{self._train.origin} numbers its classes, and {listing.origin} names them. Put "
                f"classes.txt in {self._scan.near[0]}, with a name a line in the numbers' order."
            )
        by_number = {n: name for name in self.names if (n := cells.number_in(name)) is not None}
        are_names = len(by_number) == len(self.names) or all(t.number in by_number for t in tags)
        is_from_a_table = by_number and self._train.origin in self._scan.tables
        if (are_names or is_from_a_table) and not self._by_number:
            return lambda tag: by_number.get(tag.number or 0)
        if self._by_number and (listing.format == self._train.format or not self._is_named):
            by_number = self._by_number
        else:
            first, listed = self._first_number(listing, tags), self._listed_names(len(self.names))
            order = listed if listed and set(listed) == set(self.names) else self.names
            by_number = dict(enumerate(order, first))
            self._scan.numbering.update({name: number for number, name in by_number.items()})
            self._check_order(order, listing)
            self._scan.notes.append(
                f"{listing.origin} numbers the classes. {first} is taken for {order[0]}, and so on."
            )
        return lambda tag: by_number.get(tag.number or 0)

    def _check_order(self, order: Sequence[str], listing: Listing) -> None:
        """A list that could not be used as it is, such as one of `0 Dog`, may have another."""
        assumed = list(map(names.plain, order))
        for path, lines in self._lists(*NAME_FILES, "labels.txt"):
            numbered = sorted(lines, key=lambda line: int((re.findall(_NUMBER, line) or "0")[0]))
            own = [names.plain(re.sub(rf"\W*{_NUMBER}\W*", "", line)) for line in numbered]
            if own != assumed and sorted(own) == sorted(assumed):
                self._scan.report_ambiguity(
                    "class_numbers",
                    f"{listing.origin} numbers the classes, and they would begin with {order[0]}, "
                    f"but {path} has another order. To go by that, write classes.txt with only a "
                    "folder's name on each line.",
                )

    def _first_number(self, listing: Listing, tags: list[Tag]) -> int:
        """For bare numbers that are to go with the training split's names."""
        numbers, count = {tag.number for tag in tags}, len(self.names)
        if 0 in numbers:
            return 0
        # ImageNet's devkit counts from 1 too, in an order of its own.
        if count in numbers and not all(map(names.SYNSET.fullmatch, self.names)):
            return 1
        raise DataError(
            f"{listing.origin} has labels from {min(filter(None, numbers))} to "
            f"{max(filter(None, numbers))} for {count} classes, which does not tell how they are "
            "numbered. Use class names, or count from 0 in the names' sorted order. For the "
            "devkit's numbers, give the whole devkit."
        )

    def _stored_names(self) -> dict[int, str]:
        by_number = {t.number: t.name for t in self._train.tags if t.number is not None and t.name}
        counts = {len(by_number), len(set(by_number.values())), len(self._train.tags)}
        if by_number and len(counts) > 1:
            raise DataError(
                f"The class names and numbers in {self._train.origin} and its fellow shards "
                "contradict each other. Keep only the shards of one dataset there."
            )
        return by_number

    def _names_for_numbers(self, held: Listing | None) -> dict[int, str]:
        train = self._train
        numbers = {tag.number for tag in train.tags if tag.number is not None}
        if train.origin in self._scan.tables and self._are_ids(numbers):
            others = {tag.number for tag in (held or train).tags if tag.number is not None}
            return {number: str(number) for number in numbers | others}
        for position, tag in enumerate(train.tags):
            if tag.number is None or not 0 <= tag.number < _MAX_CLASSES:
                raise DataError(
                    f"{train.first_with(position)} has the label {tag.name or tag.number}, and "
                    f"the others a number from 0 to {_MAX_CLASSES - 1:,}. "
                    f"Correct it in {train.origin}."
                )
        first = int(numbers == set(range(1, len(numbers) + 1)))
        if first:
            self._scan.notes.append(f"The labels in {train.origin} count from 1.")
        elif min(numbers) and train.format == tfrecord.FORMAT:
            raise DataError(
                f"{train.origin} has labels from {min(numbers)} to {max(numbers)} with gaps, and "
                "no synsets, so they may count from 0 or from 1. Write image/class/synset too."
            )
        count = max(numbers) + 1 - first
        return dict(
            enumerate(self._listed_names(count) or map(str, range(first, first + count)), first)
        )

    def _are_ids(self, numbers: set[int]) -> bool:
        """Whether a table's numbers are no positions, as 1001 and 1007 or -1 and 1 are not."""
        if not numbers or min(numbers) < 0 or max(numbers) <= 2 * len(numbers):
            return numbers == {-1, 1}
        return all(len(lines) != max(numbers) + 1 for _, lines in self._lists(*NAME_FILES))

    def _listed_names(self, count: int) -> list[str] | None:
        for path, lines in self._lists(*NAME_FILES):
            found = [synset[0] if (synset := names.SYNSET.match(x)) else x for x in lines]
            if len(set(found)) == len(found) == count:
                self._scan.notes.append(f"The class names are from {path}.")
                return found
            self._scan.notes.append(f"{path} is not used: it does not list {count} classes.")
        return None

    def _lists(self, *files: str) -> Iterator[tuple[Path, list[str]]]:
        for folder in map(self._scan.stamp, self._scan.near):
            for path in (folder / name for name in files if (folder / name).is_file()):
                text.require_readable(content := self._scan.stamp(path).read_bytes(), path)
                yield path, [line.strip() for _, line in text.lines_of(content)]


class LabelSets:
    """`ClassMap` for a multi-label dataset. Each combination of classes gets a label."""

    def __init__(self, train: Listing) -> None:
        _require_tags(train)
        found = {name for tag in train.tags for name in multi_label.classes_of(tag)}
        if not found:
            raise DataError(f"{train.origin} gives no image a class. Check data.label_column.")
        self.names = tuple(sorted(found, key=lambda n: (n.isdecimal() and int(n[:18]), n)))
        self._origin = train.origin
        self._classes = {name: number for number, name in enumerate(self.names)}
        self._labels: dict[tuple[int, ...], int] = {}

    @property
    def label_sets(self) -> tuple[tuple[int, ...], ...]:
        """The classes of each label that has been given out."""
        return tuple(self._labels)

    def label(self, listing: Listing) -> Split:
        """The listing's split with final labels. An unknown class raises `DataError`."""
        _require_tags(listing)
        labels = []
        for position, tag in enumerate(listing.tags):
            found = multi_label.classes_of(tag)
            if unknown := [name for name in found if name not in self._classes]:
                raise _unknown_class(unknown[0], self._origin, listing, position)
            key = tuple(sorted(self._classes[name] for name in found))
            labels.append(self._labels.setdefault(key, len(self._labels)))
        return dataclasses.replace(
            listing.split, labels=np.array(labels, np.int32)[listing.split.labels]
        )


def note_unlabelled(count: int, total: int, origin: Path, scan: Scan) -> None:
    """Says that so many images are left out. Raises `DataError` if that is all of them."""
    remedy = f"If that is a class, add {scan.options.accepting('no_label')}."
    if count == total > 0:
        raise DataError(f"No image of {origin} has a label but such as no_label or NA. {remedy}")
    if count:
        scan.notes.append(
            f"Images of {origin} that have no label, or such as no_label or NA, are left out "
            f"({count:,}). {remedy}"
        )


def without_masks(listing: Listing, scan: Scan) -> Listing:
    """The listing less such files as `a_mask.png` beside `a.png`, unless a table chooses them."""
    may_have = listing.images and not scan.options.labels and "masks" not in scan.options.accepted
    if not may_have or not _MASK.search("\n".join(listing.images)):
        return listing
    stems = {os.path.splitext(image)[0] for image in listing.images}
    is_mask = [
        bool(_MASK.search(image)) and _MASK.sub("", image) in stems for image in listing.images
    ]
    if not any(is_mask):
        return listing
    scan.notes.append(
        f"Masks of other images are left out ({sum(is_mask):,}, such as "
        f"{listing.images[is_mask.index(True)]}). To use them, add "
        f"{scan.options.accepting('masks')}."
    )
    return listing.only([n for n, own in enumerate(is_mask) if not own])


def mended(listings: Sequence[Listing | None], scan: Scan) -> list[Listing | None]:
    """Those splits without their unlabelled images, and with each class spelled in one way."""
    labelled = [listing and _labelled_part(listing, scan) for listing in listings]
    spelling = _spellings(list(filter(None, labelled)), scan)

    def respelled(tag: Tag) -> Tag:
        if scan.options.multi_label and tag.name:
            return multi_label.tag_of(spelling.get(n, n) for n in multi_label.classes_of(tag))
        return tag._replace(name=spelling.get(tag.name or "", tag.name))

    def with_one_spelling(own: Listing) -> Listing:
        tags = list(map(respelled, own.tags))
        return own.tagged(map(tags.__getitem__, own.split.labels.tolist()), own.origin)

    return [with_one_spelling(own) if own and spelling else own for own in labelled]


def _unknown_class(name: object, train: Path, listing: Listing, position: int) -> DataError:
    among = "the training images of " * (train == listing.origin)
    return DataError(
        f"{name} is not a class in {among}{train}, but {listing.origin} gives it to "
        f"{listing.first_with(position)}. Correct that label, or move those images away."
    )


def _require_tags(listing: Listing) -> None:
    if Tag() in listing.tags:
        example = listing.first_with(listing.tags.index(Tag()))
        raise DataError(f"{example} has no label. Give it one in {listing.origin}.")


def _labelled_part(listing: Listing, scan: Scan) -> Listing:
    """A format that numbers its named classes has them on purpose."""
    none = [
        n
        for n, tag in enumerate(listing.tags)
        if tag.number is None and cells.is_unlabelled(tag, scan.options)
    ]
    if not none:
        return listing
    kept = listing.only(np.flatnonzero(~np.isin(listing.split.labels, none)).tolist())
    note_unlabelled(len(listing.split) - len(kept.split), len(listing.split), kept.origin, scan)
    return kept.tagged((kept.tags[label] for label in kept.split.labels.tolist()), kept.origin)


def _spellings(listings: Sequence[Listing], scan: Scan) -> dict[str, str]:
    """For each name that differs from a commoner one only by case, spaces or form, that one."""
    counts = collections.Counter[str]()
    for listing in listings if "spellings" not in scan.options.accepted else ():
        sizes = np.bincount(listing.split.labels, minlength=len(listing.tags)).tolist()
        for tag, size in zip(listing.tags, sizes, strict=True):
            if tag.name and tag.number is None and size:
                counts.update(dict.fromkeys(multi_label.classes_of(tag), size))
    commonest: dict[str, str] = {}
    spelling = {}
    for name, _ in counts.most_common():
        plain = " ".join(unicodedata.normalize("NFC", name).split())
        if (usual := commonest.setdefault(plain.lower(), name)) == name:
            continue
        if len(plain) <= _LONGEST_SYMBOL and plain != unicodedata.normalize("NFC", usual).strip():
            message = (
                f"{usual!a} and {name!a} would be two classes. If they are one, spell them alike."
            )
            scan.report_ambiguity("spellings", message)
        else:
            spelling[name] = usual
    if spelling:
        name, usual = next(iter(spelling.items()))
        scan.notes.append(
            f"Classes that differ only by case, spaces or Unicode form are read as one "
            f"({len(spelling):,}, such as {name!a} as {usual!a}). To keep them apart, add "
            f"{scan.options.accepting('spellings')}."
        )
    return spelling
