"""Tar archives, read in place: ImageNet's official ones, tars of class folders, and WebDataset."""

import functools
import json
import os
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from input_pipeline import names
from input_pipeline.containers import tar
from input_pipeline.containers.window import Span, Window, opened
from input_pipeline.errors import DataError
from input_pipeline.index import Storage
from input_pipeline.labels import search
from input_pipeline.listing import Listing, Scan, Table, Tag

_LABEL_SUFFIXES = ("cls", "cls2", "class", "index", "json")  # WebDataset's.
_JSON_KEYS = ("label", "cls", "class")
_REPORT_EVERY = 5000
_UNTAGGED = Tag()


class _Contents(NamedTuple):
    """Of one archive. Images of the other split, in an archive that holds both, are left out."""

    table: Table  # With WebDataset's labels.
    images: list[str]  # Their paths, from the split's folder if there is one.
    label_files: list[search.Candidate]


def recognises(head: bytes) -> bool:
    return tar.is_header(head)


def scan(paths: Sequence[Path], scan: Scan) -> Listing:
    # Archives with names such as ant.tar or n01440764.tar are classes. Numbered ones are shards.
    def is_class(path: Path) -> bool:
        named = len(paths) > 1 and not any(map(str.isdigit, path.stem))
        return named or bool(names.SYNSET.fullmatch(path.stem))

    scanned = scan.each(
        lambda path: _scan_archive(path, f"{path.stem}/" if is_class(path) else "", scan), paths
    )
    tables = [contents.table for contents in scanned]
    listing = Listing.of_tables("tar", Storage.FILE, paths, tables)
    images = [image for contents in scanned for image in contents.images]
    if any(tag != _UNTAGGED for tag in listing.tags):
        if _UNTAGGED in listing.tags:
            example = int((listing.split.labels == listing.tags.index(_UNTAGGED)).argmax())
            raise DataError(
                f"{images[example]} in {listing.split.name(example)} has no .cls file beside it, "
                "as the others have. Write that shard again."
            )
        return listing._replace(format="webdataset")
    if not scan.label_file and (classes := _classes_of_folders(images)):
        return listing.tagged(classes, listing.origin)
    inside = [candidate for contents in scanned for candidate in contents.label_files]
    return search.tag_loose_images(listing, images, scan, inside)


def _scan_archive(path: Path, prefix: str, scan: Scan) -> _Contents:
    images: list[tuple[str, Span]] = []
    labels: dict[str, Tag] = {}
    label_files = []

    def walk(window: Window, archive: Span, prefix: str, is_outer: bool) -> None:
        for name, content in tar.members(window, archive):
            folder, _, file = (prefix + name.removeprefix("./")).rpartition("/")
            if names.is_litter(file) or _is_litter_folder(folder):
                continue
            name = f"{folder}/{file}"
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
                walk(window, content, f"{name.removesuffix('.tar')}/", is_outer=False)
            elif file.rpartition(".")[2] in _LABEL_SUFFIXES and content.length < 2**16:
                if tag := _webdataset_tag(file, window.text(content)):
                    labels[_sample(name)] = tag
            elif search.may_hold_labels(file, content.length) and names.role_of(file):
                label_files.append(search.Candidate(path / name.lstrip("/"), path, content))

    contents = _Contents(Table(), [], label_files)
    with opened(path) as window:
        walk(window, Span(0, window.size), prefix, is_outer=True)
        divided = any(_below_split(name.rpartition("/")[0])[0] for name, _ in images)
        if not divided and not scan.is_certain:
            return contents
        for name, content in images:
            folder, _, file = name.rpartition("/")
            role, folder = _below_split(folder)
            if role == scan.role or not divided:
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


@functools.lru_cache(4096)
def _below_split(folder: str) -> tuple[str | None, str]:
    """The split that a folder lies in, and its path from there."""
    parts = folder.strip("/").split("/")
    for depth, part in enumerate(parts):
        role = names.role_of(part, exactly=True)
        # With images straight in it, `train` is more likely a class: the one that runs on rails.
        if role == names.VALIDATION or (role and depth + 1 < len(parts)):
            return role, "/".join(parts[depth + 1 :])
    return None, "/".join(parts)


def _classes_of_folders(images: list[str]) -> list[Tag] | None:
    """The class is the first folder at which the paths part."""
    folders = {image.rpartition("/")[0] for image in images}
    if len(folders) < 2:
        return None
    shared = len(posixpath.commonpath(list(folders)))
    tags = {folder: Tag(folder[shared:].lstrip("/").partition("/")[0]) for folder in folders}
    if Tag("") in tags.values():
        return None
    return [tags[image.rpartition("/")[0]] for image in images]
