"""Tags image files, in a folder or an archive: by their class folders, or else by a label file."""

import posixpath
import re
from collections.abc import Sequence

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels import search
from input_pipeline.listing import Listing, Scan, Tag

_LOOSE_FOLDER = "images"  # Tiny ImageNet keeps its validation images one level down.


def tag_images(
    listing: Listing, images: Sequence[str], scan: Scan, inside: Sequence[search.Candidate] = ()
) -> Listing:
    """`images` are the paths of the listing's examples. `inside` are files of their archive."""
    if not images:
        return listing
    class_of = _classes({image.rpartition("/")[0] for image in images})
    classes = set(class_of.values())
    # Numbered folders may only be there to keep folders small, and a lone one may be a wrapper.
    are_loose = len(classes) == 1 or "" in classes
    patterns = {re.sub(r"\d+", "", name) for name in classes}
    are_numbered = len(patterns) == 1 and not any(map(names.SYNSET.fullmatch, classes))
    if (are_loose or are_numbered or scan.label_file) and (
        tagged := search.by_file(listing, images, scan, inside, wary=not are_loose)
    ):
        return tagged
    if classes == {""}:
        synsets = [names.SYNSET.search(image) for image in images]
        if not all(synsets):
            raise search.no_labels(listing.origin, images, scan)
        return listing.tagged((Tag(found[0]) for found in synsets if found), listing.origin)
    _require_only_classes(listing, images, class_of, scan)
    tags = {folder: Tag(name) for folder, name in class_of.items()}
    return listing.tagged((tags[image.rpartition("/")[0]] for image in images), listing.origin)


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
    listing: Listing, images: Sequence[str], class_of: dict[str, str], scan: Scan
) -> None:
    if "" in class_of.values():
        loose = [image for image in images if not class_of[image.rpartition("/")[0]]]
        raise DataError(
            f"{listing.origin} holds images outside any class folder ({len(loose)}, such as "
            f"{loose[0]}). Each image takes its label from its folder: put it in its class's."
        )
    below: dict[str, set[str]] = {name: set() for name in class_of.values()}
    for folder, name in class_of.items():
        below[name] |= {f"/{folder}/".partition(f"/{name}/")[2].strip("/")} - {"", _LOOSE_FOLDER}
    for name, inner in below.items():
        mirrored = len(inner) > 1 and names.is_split(name) and list(below.values()).count(inner) > 1
        if len(below) > 1 and (
            mirrored or name == _LOOSE_FOLDER or (inner and names.role_of(name, exactly=True))
        ):
            raise DataError(
                f"{listing.origin} holds {name} beside {min(below.keys() - {name})}, which could "
                f"be splits or classes. Give the path of one split, or rename the class {name}."
            )
    if nested := [name for name, inner in below.items() if len(inner) > 1]:
        one, other, *_ = sorted(below[name := min(nested)])
        scan.notes.append(f"{name}/{one} and {name}/{other} both count as the class {name}.")
