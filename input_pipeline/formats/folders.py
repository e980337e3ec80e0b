"""A folder of images: in class folders, or loose with a label file."""

import os
from collections.abc import Container, Sequence
from pathlib import Path

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.listing import Listing, Scan
from input_pipeline.manifest import Split
from rn50.buckets.paths import as_path

MAX_DEPTH = 100


def scan(paths: Sequence[Path], scan: Scan) -> Listing:
    """Lists the images below a folder, or below each of the folders that a split is cut into."""
    parts = [images_below(folder, scan) for folder in paths]
    if scan.role == names.TRAIN and not scan.options.labels:
        for folder, part in zip(paths, parts, strict=True):
            filled = {image.partition("/")[0] for image in part if "/" in image}
            _account_for_the_rest(folder, filled, scan)
    images = [image for part in parts for image in part]
    if len(paths) > 1 and (repeated := len(images) - len(set(images))) > len(images) / 4:
        scan.report_ambiguity(
            "numbered_folders",
            f"{repeated:,} names recur in the folders from {paths[0]} to {paths[-1].name}, which "
            "would be parts of one split. If they are versions of it, give only one as data.path.",
        )
    splits = [Split.of_files(folder, part, 0) for folder, part in zip(paths, parts, strict=True)]
    return Listing("folders", Split.joined(splits), [], paths[0], images)


def images_below(folder: Path, scan: Scan, but: Container[Path] = ()) -> list[str]:
    """The images at any depth below a folder, by their paths from it, `but` in those folders."""

    def walk(path: Path, prefix: str, ancestors: tuple[Path, ...]) -> list[str]:
        if len(ancestors) > MAX_DEPTH:
            raise DataError(
                f"{ancestors[1]} has folders over {MAX_DEPTH} levels deep, which is "
                "the limit. Move the images up, or remove those folders."
            )
        target = path.resolve()
        if path in but:
            return []
        if any(a.is_relative_to(target) for a in ancestors):
            scan.notes.append(f"{path} is a link that leads back up, and is not followed.")
            return []
        images, below = _look_in(path, prefix, scan)
        for inner in map(scan.stamp, below):
            images += walk(inner, f"{prefix}{inner.name}/", (*ancestors, target))
        return images

    images, below = _look_in(scan.stamp(folder), "", scan)
    top = (folder.resolve(),)
    listed = scan.each(lambda path: walk(path, f"{path.name}/", top), below)
    return images + [image for part in listed for image in part]


def _look_in(folder: Path, prefix: str, scan: Scan) -> tuple[list[str], list[Path]]:
    """A folder's own images, after `prefix`, and its own folders."""
    images, below = [], []
    for entry in names.entries(folder):
        if names.is_image(entry.name) and not entry.is_dir(follow_symlinks=False):
            images.append(prefix + entry.name)
        elif entry.is_dir():
            below.append(as_path(entry.path))
        elif entry.is_symlink() and not os.path.exists(entry.path):
            raise DataError(f"{entry.path} is a link that leads nowhere. Fix it, or remove it.")
        else:
            scan.others.add(entry.path)
    return images, below


def _account_for_the_rest(folder: Path, filled: set[str], scan: Scan) -> None:
    """A folder without images is no class. An ImageNet class without any has been lost."""
    rest = [
        entry for entry in names.entries(folder) if entry.name.removesuffix(".tar") not in filled
    ]
    if lost := [e.name for e in rest if names.SYNSET.fullmatch(e.name.removesuffix(".tar"))]:
        raise DataError(
            f"{folder} is half extracted or half copied: {lost[0]} has no images in a folder. "
            "Finish that, or give rn50 the whole archive."
        )
    if empty := [entry.path for entry in rest if not names.is_image(entry.name) and entry.is_dir()]:
        scan.notes.append(
            f"Folders with no images are not classes ({len(empty)}, such as {empty[0]})."
        )
