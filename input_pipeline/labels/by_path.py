"""Tags image files, in a folder or an archive: by their class folders, or else by a label file."""

import collections
import posixpath
import re
from collections.abc import Iterable, Sequence

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels import search
from input_pipeline.listing import Listing, Scan, Tag
from input_pipeline.options import flag

_LOOSE_FOLDER = "images"  # Tiny ImageNet keeps its validation images one level down.
_SPLIT = re.compile(r"test(ing)?|val|validation", re.IGNORECASE)
_PHOTOS = re.compile(r"(images?|imgs?|photos?|jpe?g|rgb)", re.IGNORECASE)
_MASKS = re.compile(r"mask|annot|label|truth|thumb|(?<![a-z])(seg|gt)", re.IGNORECASE)
_ALL_MASKS = re.compile(r"masks|annotations|segmentations|ground[ _]?truths?", re.IGNORECASE)


def tag_images(listing: Listing, scan: Scan) -> Listing:
    """The listing with a tag for each of its `images`. One that has tags already is unchanged."""
    if not (images := listing.images):
        return listing
    if (level := scan.options.class_level) and not scan.label_file:
        found = [folder_at(level, image) for image in images]
        check_split_folders(zip(map(posixpath.dirname, images), found, strict=True), scan)
        return listing.tagged(map(Tag, found), listing.origin)
    class_of = _classes({image.rpartition("/")[0] for image in images})
    classes = set(class_of.values())
    # Numbered folders may only be there to keep folders small, and a lone one may be a wrapper.
    are_loose = len(classes) == 1 or "" in classes
    patterns = {re.sub(r"\d+", "", name) for name in classes}
    are_numbered = len(patterns) == 1 and not any(map(names.SYNSET.fullmatch, classes))
    may_have_file = are_loose or are_numbered or scan.label_file or scan.options.names_a_column
    if may_have_file and (tagged := search.by_file(listing, scan, wary=not are_loose)):
        return tagged
    if classes == {""}:
        synsets = [names.SYNSET.search(image) for image in images]
        if not all(synsets):
            raise search.no_labels(listing, scan)
        return listing.tagged((Tag(found[0]) for found in synsets if found), listing.origin)
    _require_only_classes(listing, images, class_of)
    _check_class_level(listing, class_of, scan)
    check_split_folders(class_of.items(), scan)
    masks = list(filter(_MASKS.search, classes))
    if len(masks) == 1 and _ALL_MASKS.fullmatch(masks[0]):
        message = f"{listing.origin} would have the class {masks[0]}. If those are no photos, add "
        scan.report_ambiguity("masks", f"{message}{flag('skip_folders', masks[0])}.")
    tags = {folder: Tag(name) for folder, name in class_of.items()}
    return listing.tagged((tags[image.rpartition("/")[0]] for image in images), listing.origin)


def folder_at(level: int, image: str) -> str:
    """An image's folder at that level: from 1 at the top of its path, or from -1 at the bottom."""
    folders = image.split("/")[:-1]
    if abs(level) > len(folders):
        raise DataError(
            f"{image} lies {len(folders)} folders deep, so none is at data.class_level={level}. "
            f"Correct that, or leave such images out with {flag('skip_folders', 'NAME')}."
        )
    return folders[level - (level > 0)]


def check_split_folders(homes: Iterable[tuple[str, str]], scan: Scan) -> None:
    """Stops where some training images lie in such a folder as cat/test/ or holdout/.

    `homes` has each image's folder with its class, which may well be called test_tube.
    """
    are_stated = scan.options.class_level or scan.options.labels
    found = [
        {
            part
            for part in filter(names.may_be_held_out, folder.split("/"))
            if names.plain(part) != names.plain(name) or (_SPLIT.fullmatch(part) and not are_stated)
        }
        for folder, name in set(homes)
    ]
    suspects = set[str]() if all(found) else set[str]().union(*found)
    if suspects and scan.role == names.TRAIN:
        scan.report_ambiguity(
            "split_folders",
            f"The images in {min(suspects)}/ would be trained on, and it may be another split. To "
            f"leave them out, add {flag('skip_folders', ','.join(sorted(suspects)[:10]))}. To "
            "validate on them, give a table with the column split.",
        )


def _classes(folders: set[str]) -> dict[str, str]:
    """The class is the first folder at which the paths part, but never one below a synset."""
    shared = posixpath.commonpath(list(folders))
    wrappers = shared.split("/") if shared else []
    named = [name for name in wrappers if name != _LOOSE_FOLDER and not names.role_of(name)]
    if synset := next(filter(names.SYNSET.fullmatch, wrappers), None):
        return dict.fromkeys(folders, synset)
    if len(folders) == 1:
        return dict.fromkeys(folders, named[-1] if named else "")
    return {folder: folder[len(shared) :].lstrip("/").partition("/")[0] for folder in folders}


def _require_only_classes(
    listing: Listing, images: Sequence[str], class_of: dict[str, str]
) -> None:
    if "" in class_of.values():
        loose = [image for image in images if not class_of[image.rpartition("/")[0]]]
        raise DataError(
            f"{listing.origin} holds images outside any class folder ({len(loose)}, such as "
            f"{loose[0]}). Each image takes its label from its folder: put it in its class's. "
            f"Or give a table of the images to use: {flag('labels', 'FILE')}."
        )
    below = {n: inner - {"", _LOOSE_FOLDER} for n, inner in _inner_folders(class_of).items()}
    for name, inner in below.items():
        mirrored = len(inner) > 1 and names.is_split(name) and list(below.values()).count(inner) > 1
        if len(below) > 1 and (
            mirrored or name == _LOOSE_FOLDER or (inner and names.role_of(name, exactly=True))
        ):
            raise DataError(
                f"{listing.origin} holds {name} beside {min(below.keys() - {name})}, which could "
                "be splits or classes. Give the path of one split, or a table "
                f"({flag('labels', 'FILE')}). If they are classes, add {flag('class_level', 1)}."
            )


def _inner_folders(class_of: dict[str, str]) -> dict[str, set[str]]:
    """The folders below each class that hold its images. Its own is the empty string."""
    below = collections.defaultdict(set)
    for folder, name in class_of.items():
        below[name].add(f"/{folder}/".partition(f"/{name}/")[2].strip("/"))
    return dict(sorted(below.items()))


def _check_class_level(listing: Listing, class_of: dict[str, str], scan: Scan) -> None:
    """Stops where other folders than those taken may be the classes, or may not be photos."""
    below = _inner_folders(class_of)
    inner = {name: found - {"", name} for name, found in below.items() if found - {"", name}}
    kinds = {folder.partition("/")[0] for found in inner.values() for folder in found}
    masks = sorted(filter(_MASKS.search, kinds))
    is_one_wrapper = len(kinds) == 1 and all(len(found) == 1 for found in below.values())
    if not inner or is_one_wrapper:
        return
    name = max(inner, key=lambda name: len(below[name]))
    shown = " and ".join(f"{name}/{folder}".rstrip("/") for folder in sorted(below[name])[:2])
    has_own_images = all("" in found for found in below.values())  # So they are the classes.
    if names.SYNSET.fullmatch(name) or (has_own_images and not masks):
        return scan.notes.append(f"The class {name} has the images in {shown}.")
    level = next(f for f, own in class_of.items() if own == name).split("/").index(name) + 1
    others = masks or sorted(kind for kind in kinds if not _PHOTOS.fullmatch(kind))
    remedy = (
        f"To leave out what is no photo, add {flag('skip_folders', ','.join(others))}."
        if masks or 0 < len(others) < len(kinds)
        else f"If the inner folders are the classes, add {flag('class_level', level + 1)}."
    )
    scan.report_ambiguity(
        "inner_folders",
        f"In {listing.origin}, the class {name} would have the images in {shown}. {remedy}",
    )
