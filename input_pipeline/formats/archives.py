"""Tar archives, read in place: ImageNet's official ones, tars of class folders, and WebDataset."""

import functools
import json
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from input_pipeline import names
from input_pipeline.containers import records, tar
from input_pipeline.containers.window import Span, Window, opened
from input_pipeline.errors import DataError
from input_pipeline.labels import search
from input_pipeline.listing import Document, Listing, Scan, Table, Tag
from input_pipeline.manifest import Storage
from input_pipeline.options import LayoutOptions

_LABEL_SUFFIXES = ("cls", "cls2", "class", "index", "json")  # WebDataset's.
_JSON_KEYS = ("label", "cls", "class")
_MAY_LIST_SPLITS = re.compile(r"\D*(train|val|test|split|label|annot)\D*(\d\D*)?", re.IGNORECASE)
_REPORT_EVERY = 5000
_UNTAGGED = Tag()


class _Contents(NamedTuple):
    """What one archive holds of the split that is being scanned."""

    table: Table  # With WebDataset's labels.
    images: list[str]  # Their paths, from the split's folder if there is one.
    label_files: list[Document]


def recognises(head: bytes) -> bool:
    """Whether a file that begins with these bytes is a tar archive."""
    return tar.is_header(head)


def scan(paths: Sequence[Path], scan: Scan) -> Listing:
    """Lists the images in those archives, tagged by WebDataset's files if it has them."""

    # Archives with names such as ant.tar or n01440764.tar are classes. Numbered ones are shards.
    def is_class(path: Path) -> bool:
        named = len(paths) > 1 and not any(map(str.isdigit, path.stem))
        return named or bool(names.SYNSET.fullmatch(path.stem))

    scan.notes.extend(records.check_shards(paths))
    scanned = scan.each(
        lambda path: _scan_archive(path, path.stem if is_class(path) else "", scan), paths
    )
    tables = [contents.table for contents in scanned]
    listing = Listing.of_tables("tar", Storage.FILE, paths, tables)
    images = [image for contents in scanned for image in contents.images]
    if any(tag != _UNTAGGED for tag in listing.tags):
        if _UNTAGGED in listing.tags:
            raise DataError(
                f"The image in {listing.first_with(listing.tags.index(_UNTAGGED))} has no .cls "
                "file beside it, as the others have. Write that shard again."
            )
        return listing._replace(format="webdataset")
    inside = [document for contents in scanned for document in contents.label_files]
    return listing._replace(images=images, documents=inside)


def _scan_archive(path: Path, prefix: str, scan: Scan) -> _Contents:
    images: list[tuple[str, Span]] = []
    labels: dict[str, Tag] = {}
    label_files = []

    def document(name: str, content: Span) -> Document:
        return Document(path / name.lstrip("/"), path, content.start, content.length)

    def passed_over(name: str, content: Span) -> None:
        if _MAY_LIST_SPLITS.fullmatch(name.rpartition("/")[2]):
            scan.unread.append(document(name, content))

    def walk(window: Window, archive: Span, prefix: str, is_outer: bool) -> None:
        is_synset = names.SYNSET.fullmatch(prefix.rpartition("/")[2])
        for name, content in tar.members(window, archive):
            folder, _, file = name.removeprefix("./").lstrip("/").rpartition("/")
            if names.is_litter(file) or _is_litter_folder(folder):
                continue
            # An archive's own name is the class of what lies in no folder.
            name = f"{prefix if is_synset or not folder else folder}/{file}"
            if content is None:
                if names.is_image(file):
                    raise DataError(
                        f"{name.lstrip('/')} in {path} is a link. Make the archive again, with "
                        "tar --dereference --hard-dereference."
                    )
            elif names.is_image(file):
                images.append((name, content))
                if len(images) % _REPORT_EVERY == 0:
                    scan.progress(f"Indexing {path.name}", content.end, window.size)
            elif file.endswith(".tar") and is_outer:
                walk(window, content, name.removesuffix(".tar").lstrip("/"), is_outer=False)
            elif file.rpartition(".")[2] in _LABEL_SUFFIXES and content.length < 2**16:
                if tag := _webdataset_tag(file, window.text(content)):
                    labels[_sample(name)] = tag
                else:
                    passed_over(name, content)
            elif search.may_hold_labels(file, content.length) and (
                scan.options.role_of(file)
                or "label" in file.lower()
                or not file.endswith((".txt", ".json"))
            ):
                label_files.append(document(name, content))
            elif file.lower().endswith((".txt", ".json")):
                passed_over(name, content)
            elif scan.is_certain:
                scan.others.add(f"{path}/{name.lstrip('/')}")

    contents = _Contents(Table(), [], label_files)
    with opened(path) as window:
        walk(window, Span(0, window.size), prefix, is_outer=True)
        splits = _splits_of({name.rpartition("/")[0] for name, _ in images}, scan.options)
        for name, content in images if splits or scan.is_certain else ():
            folder, _, file = name.rpartition("/")
            role, folder = splits.get(folder, (scan.role, folder))
            if role == scan.role:
                window.place = content.start
                tag = labels.get(_sample(name), _UNTAGGED) if labels else _UNTAGGED
                contents.table.add(content.start, content.length, tag)
                contents.images.append(f"{folder}/{file}".lstrip("/"))
    return contents


def _sample(name: str) -> str:
    """WebDataset's files belong together up to the first dot of their own names."""
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"


def _webdataset_tag(file: str, content: bytes) -> Tag | None:
    if not file.endswith(".json"):
        return Tag.of(os.fsdecode(content).strip())
    try:
        record = json.loads(content)
    except (ValueError, RecursionError):
        return None
    values = [record[key] for key in _JSON_KEYS if isinstance(record, dict) and key in record]
    return Tag.of(str(values[0])) if values else None


@functools.lru_cache(4096)
def _is_litter_folder(folder: str) -> bool:
    return any(map(names.is_litter, folder.split("/")))


def _splits_of(folders: set[str], options: LayoutOptions) -> dict[str, tuple[str | None, str]]:
    """If the paths first part into splits: each folder's split, and its path from there."""
    shared = len(posixpath.commonpath(list(folders))) if len(folders) > 1 else 0
    parts = {folder: folder[shared:].lstrip("/").partition("/") for folder in folders}
    tops = {top for top, _, _ in parts.values()}
    exact = {options.role_of(top, exactly=True) for top in tops}
    nested = {
        options.role_of(top) for top, _, rest in parts.values() if rest and names.is_split(top)
    }
    has_both = {names.TRAIN, names.VALIDATION} <= exact or (
        names.TRAIN in nested and len(nested) > 1
    )
    are_splits = all(map(names.is_split, tops)) and (nested or not names.are_classes(tops))
    if len(tops) < 2 or not (has_both or are_splits):
        return {}
    # As among folders, train/ wins over train_masks/.
    roles = {top: options.role_of(top, exactly=options.role_of(top) in exact) for top in tops}
    return {folder: (roles[top], rest) for folder, (top, _, rest) in parts.items()}
