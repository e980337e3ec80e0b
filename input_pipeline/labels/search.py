"""Finds the labels of images that lie loose, in no class folder."""

import collections
import contextlib
import re
from collections.abc import Iterator, Sequence

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels import columns, devkit, records, table, text
from input_pipeline.labels.grid import LABEL_HEADERS
from input_pipeline.labels.lookup import Lookup
from input_pipeline.labels.table import Entry, Labels
from input_pipeline.listing import MAX_TABLE_BYTES, Document, Listing, Scan, Tag
from input_pipeline.names import TRAIN, UNUSED, VALIDATION
from input_pipeline.options import flag
from rn50.buckets.paths import as_path

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".xlsx")
MAX_UNNAMED = 20  # More text files of a kind in one folder are captions or notes.

_PROMISING = re.compile(r".*(label|class|solution|devkit).*|metadata|train|val\w*", re.IGNORECASE)
_PROSE = re.compile(r"readme|licen[cs]e", re.IGNORECASE)


def may_hold_labels(name: str, size: int) -> bool:
    """Whether a file of that name and size could be a label file."""
    return name.lower().endswith(SUFFIXES) and size <= MAX_TABLE_BYTES


def by_file(listing: Listing, scan: Scan, wary: bool) -> Listing | None:
    """The listing as a label file tags it, if one speaks of these images.

    If `wary`, there is another reading, so a file's name must promise labels.
    """
    given = scan.label_file and [Document(scan.stamp(scan.label_file))]
    documents = given or _near(scan, listing.documents)
    if wary := wary and not given and not scan.options.names_a_column:
        documents = [d for d in documents if _PROMISING.fullmatch(d.path.stem)]
    if not (documents := sorted(documents, key=_is_second_choice)):
        return None
    homes = [None if scan.is_alone else scan.role] * len(listing.images)
    if any(names.stem(image).startswith("0") for image in listing.images):
        with contextlib.suppress(DataError):  # Many other numbers would match without the zeros.
            exact = Lookup(listing.images, homes, scan.options, needs_zeros=True)
            if tagged := _by_any(documents, exact, listing, scan, wary):
                return tagged
    return _by_any(documents, Lookup(listing.images, homes, scan.options), listing, scan, wary)


def _by_any(
    documents: Sequence[Document], lookup: Lookup, listing: Listing, scan: Scan, wary: bool
) -> Listing | None:
    whole: list[Labels] = []
    partial, problems = [], []
    for document in documents:
        if _is_second_choice(document) and (whole or (wary and document.path.stem == "metadata")):
            continue  # Hugging Face's holds captions as often as classes.
        try:
            if (labels := _read(document, lookup, scan)) and labels.has_classes:
                partial.append(labels)
                whole.append(_complete(labels, listing.images))
        except DataError as error:
            is_other_json = document.path.suffix.lower() == ".json" and not scan.label_file
            if not is_other_json or _PROMISING.fullmatch(document.path.stem):
                problems.append(error)
    # Names leave no doubt about the numbering. And Kaggle's val.txt numbers images, not classes.
    named = [labels for labels in whole if any(e.tag.name for e in labels.entries.values())]
    if found := named or ([] if problems else whole):
        if wary and found[0].path.stem.lower() == "metadata":
            _check_against_folders(found[0], listing.images, scan)
        return _by_one(listing, found, scan)
    if scan.is_alone and (divided := _by_one_for_each_split(listing, partial, scan)):
        return divided
    if problems:
        raise problems[0]
    if scan.label_file:
        raise no_labels(listing, scan)
    return None


def no_labels(listing: Listing, scan: Scan) -> DataError:
    """The error for loose images that nothing labels. It says which files would."""
    example, origin = listing.images[0].rpartition("/")[2], listing.origin
    given = [Document(scan.label_file)] if scan.label_file else []
    for document in given or _near(scan, listing.documents):
        if document.path.suffix.lower() in SUFFIXES and (
            given or "label" in document.path.stem.lower()
        ):
            first_rows(document)  # An empty table is the likeliest cause.
    if scan.label_file and scan.label_file.name != devkit.TRUTH:
        return DataError(
            f"{scan.label_file} names none of the images in {origin}. "
            f"Each line should be a name and a class, such as: {example},n01440764"
        )
    if scan.options.names_a_column:
        return DataError(
            f"A column is named, and no table with it is in or beside {origin}. "
            f"Add {flag('labels', 'FILE')}."
        )
    key = flag("validation_labels" if scan.role == VALIDATION else "labels", "FILE")
    return DataError(
        f"{origin} holds {len(listing.images):,} images in no class folder, and no label file for "
        f"them is beside it. Put one there, or name it with {key}: a table with lines such as "
        f"`{example},<class>`. For ImageNet's validation images, that is Kaggle's "
        "LOC_val_solution.csv or ILSVRC2012_devkit_t12.tar.gz. (The devkit's ground truth needs "
        "its meta.mat.)"
    )


def first_rows(document: Document) -> list[str]:
    """The first two rows of a table, for a message. Raises `DataError` if it has no row of data."""
    content, path = document.content(), document.path
    rows = (",".join(cells) for own in records.sheets(content, path).values() for _, cells in own)
    lines = () if content.startswith(text.BINARY) else text.lines_of(content[: 2**12])
    found = [row[:200] for row in (*rows, *(line for _, line in lines)) if row.strip("[]{} ")][:2]
    if not found:
        raise DataError(f"{path} is empty. Give a table with a row for each image.")
    if len(found) == 1 and not re.search(r'\b\d|{|":|\w\.\w', found[0]):
        raise DataError(f"{path} has only a header, {found[0]}. Add a row for each image.")
    return found


def _is_second_choice(document: Document) -> bool:
    return document.path.suffix.lower() in (".jsonl", ".json", ".xlsx")


def _read(document: Document, lookup: Lookup, scan: Scan) -> Labels | None:
    if not document.archive and devkit.is_devkit(document.path):
        tags = devkit.tags_for(lookup.images, document.path)
        return Labels.of_tags(document.path, tags) if tags else None
    return table.read(document.content(), document.path, lookup, scan)


def _complete(labels: Labels, images: Sequence[str]) -> Labels:
    if missing := [image for example, image in enumerate(images) if example not in labels.entries]:
        raise DataError(
            f"{labels.path} has no label for {len(missing):,} of the images, such as {missing[0]}. "
            f"Add them to it, or to use only those it names, add {flag('labels', labels.path)}."
        )
    return labels


def _check_against_folders(labels: Labels, images: Sequence[str], scan: Scan) -> None:
    """Beside folders such as 0/ and 1/, a column such as `source` need not be the classes."""
    tags = [labels.entries[example].tag for example in range(len(images))]
    agrees = columns.go_together(tags, [image.rpartition("/")[0] for image in images])
    if labels.heading and not (agrees or labels.heading.lower().startswith(LABEL_HEADERS)):
        scan.report_ambiguity(
            "label_column",
            f"The classes would be the column {labels.heading} of {labels.path}. If they are the "
            f"folders, add {flag('class_level', -1)}.",
        )


def _by_one(listing: Listing, found: list[Labels], scan: Scan) -> Listing:
    """Tags by one of the tables that name every image, if they agree.

    One that has no split column comes first, so that a list which is saved here changes nothing.
    """
    labels, *others = sorted(found, key=lambda labels: labels.has_splits)
    entries = [labels.entries[example] for example in range(len(listing.images))]
    for other in others:
        pairs = ((entry.tag, other.entries[n].tag) for n, entry in enumerate(entries))
        if any(ours != theirs and Tag() not in (ours, theirs) for ours, theirs in pairs):
            raise DataError(
                f"{labels.path} and {other.path} give {listing.origin} different labels. Choose "
                f"one with data.{'labels' if scan.role == TRAIN else 'validation_labels'}, or move "
                "the other away."
            )
    divides = labels.has_splits and scan.is_alone
    lost = labels._replace(missing=_lost_images(labels, listing, scan))
    lost.announce("labels" if divides else f"{scan.role} labels", scan)
    if labels.has_splits and not divides and any(e.role != scan.role for e in entries):
        raise DataError(
            f"{labels.path} puts some images of {listing.origin} in another split. To obey it, add "
            f"{flag('labels', labels.path)}. To obey the folders, {flag('split_column', 'none')}."
        )
    roles = [entry.role or TRAIN for entry in entries] if labels.has_splits else ()
    return table.applied(entries, listing, labels.path)._replace(roles=roles)


def _lost_images(labels: Labels, listing: Listing, scan: Scan) -> Sequence[str]:
    """Where a table has the rows of both splits, an image is lost only if both lack it."""
    is_its_own = labels.path.parent == listing.origin or names.role_of(labels.path.name)
    if is_its_own or (scan.is_alone and not names.is_split(listing.origin.name)):
        return labels.missing
    elsewhere, scan.unmatched[labels.path] = scan.unmatched.get(labels.path, ()), {*labels.missing}
    has_test_split = any(names.is_test(e.name) for folder in scan.near for e in names.peek(folder))
    return [
        name
        for name in labels.missing
        if name in elsewhere and not any(map(names.is_test, names.folders(name)))
        if "/" in name or not has_test_split
    ]


def _by_one_for_each_split(listing: Listing, tables: list[Labels], scan: Scan) -> Listing | None:
    """Tags and divides one folder by such a pair as train.csv and val.csv, if there is just one."""
    train, held = (
        [t for t in tables if scan.options.role_of(t.path.name) == r] for r in (TRAIN, VALIDATION)
    )
    if len(train) != 1 or len(held) != 1:
        return None
    by_example = merged({TRAIN: train[0], VALIDATION: held[0]}, listing.images, scan)
    entries = [by_example.get(n, Entry(0, Tag())) for n in range(len(listing.images))]
    roles = [entry.role or UNUSED for entry in entries]
    return table.applied(entries, listing, train[0].path)._replace(roles=roles)


def merged(tables: dict[str, Labels], images: Sequence[str], scan: Scan) -> dict[int, Entry]:
    """The entries of a table for each split. Raises `DataError` for an image that is in both."""
    entries: dict[int, Entry] = {}
    for role, labels in tables.items():
        labels.announce(f"{role} labels", scan)
        for example, entry in labels.entries.items():
            own = entry._replace(role=entry.role or role)
            if entries.setdefault(example, own)[1:] != own[1:]:
                raise DataError(
                    f"{labels.path}, line {entry.line}: {images[example]} is also on line "
                    f"{entries[example].line} of {tables[TRAIN].path}. Keep it in one split."
                )
    return entries


def _near(scan: Scan, inside: Sequence[Document]) -> Iterator[Document]:
    for folder in scan.near:
        paths = [
            as_path(e.path) for e in names.entries(scan.stamp(folder)) if not names.is_image(e.name)
        ]
        texts = [p for p in paths if p.is_file() and may_hold_labels(p.name, p.stat().st_size)]
        kits = [path for path in paths if "devkit" in path.name and devkit.is_devkit(path)]
        kinds = collections.Counter(path.suffix for path in texts)
        for path in texts + kits:
            role = scan.options.role_of(path.name)
            unnamed = not names.is_split(path.name) and (
                kinds[path.suffix] <= MAX_UNNAMED or path in kits
            )
            # A lone folder may be either split.
            may_fit = role == scan.role or unnamed or (role and scan.is_alone)
            if may_fit and not _PROSE.match(path.name) and not scan.is_output(scan.stamp(path)):
                yield Document(path)
    for document in inside:
        role = scan.options.role_of(document.path.name)
        if role in (scan.role, None) or (role == VALIDATION and scan.is_alone):
            yield document
