"""A folder of images: in class folders, or loose with a label file."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.index import Split
from input_pipeline.labels import search
from input_pipeline.listing import Listing, Scan, Tag

_FORMAT = "folders"
_LOOSE_FOLDER = "images"  # Tiny ImageNet keeps its validation images one level down.


def scan(paths: Sequence[Path], scan: Scan) -> Listing:
    (folder,) = paths
    entries = names.entries(scan.stamp(folder))
    loose = [entry.name for entry in entries if _is_image(entry)]
    classes = [entry.name for entry in entries if not _is_image(entry) and entry.is_dir()]
    if scan.label_file or not classes or classes == [_LOOSE_FOLDER]:
        files = list_images(folder, scan.stamp)
        listing = Listing(_FORMAT, Split.of_files(folder, files, 0), [], folder)
        return search.tag_loose_images(listing, files, scan)

    if loose:
        raise DataError(
            f"{folder} holds images outside any class folder ({len(loose)}, such as {loose[0]}). "
            f"Each image takes its label from its folder: put it in {folder}/<class>/."
        )
    stems = [entry.name.removesuffix(".tar") for entry in entries if entry.name.endswith(".tar")]
    if packed := [stem for stem in stems if names.SYNSET.fullmatch(stem) and stem not in classes]:
        raise DataError(
            f"{folder} is half extracted: {len(packed)} classes, such as {packed[0]}, are still "
            "tar files. Extract those too, or give rn50 the whole archive."
        )
    listed = scan.each(
        lambda below: list_images(below, scan.stamp, f"{below.name}/"),
        [folder / c for c in classes],
    )
    files = [file for images in listed for file in images]
    labels = np.repeat(np.arange(len(classes)), [len(images) for images in listed])
    return Listing(_FORMAT, Split.of_files(folder, files, labels), list(map(Tag, classes)), folder)


def _is_image(entry: os.DirEntry[str]) -> bool:
    return names.is_image(entry.name) and not entry.is_dir(follow_symlinks=False)


def list_images(
    folder: Path,
    entering: Callable[[Path], Path] = Path,
    prefix: str = "",
    ancestors: tuple[Path, ...] = (),
) -> list[str]:
    """The images at any depth below `folder`, by their paths from it, after `prefix`."""
    target = folder.resolve()
    if target in ancestors:  # A link that leads back up.
        return []
    images = []
    for entry in names.entries(folder):
        if _is_image(entry):
            images.append(prefix + entry.name)
        elif entry.is_dir():
            below = entering(folder / entry.name)
            images += list_images(below, entering, f"{prefix}{entry.name}/", (*ancestors, target))
    return images
