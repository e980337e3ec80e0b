"""Class folders: `train/<class>/*.jpg` beside `val/<class>/*.jpg`."""

import os
from pathlib import Path

from input_pipeline.errors import DataError
from input_pipeline.index import Index, Split, Stamp
from input_pipeline.parallel import Progress, in_parallel

_TRAIN_NAMES = ("train",)
_VALIDATION_NAMES = ("val", "valid", "validation")
_IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".gif",
    ".ppm",
    ".pgm",
    ".tif",
    ".tiff",
    ".webp",
)
_LITTER = ("__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN")


def find(folder: Path) -> Path | None:
    return folder if _split_folder(folder, _TRAIN_NAMES) else None


def scan(root: Path, progress: Progress) -> Index:
    stamps = [Stamp.of(root)]
    train = _split_folder(root, _TRAIN_NAMES)
    validation = _split_folder(root, _VALIDATION_NAMES)
    if not train or not validation:
        raise DataError(
            f"{root} has no validation folder. Put held-out images in {root}/val/<class>/."
        )
    stamps += [Stamp.of(train), Stamp.of(validation)]

    # Labels come from the training names alone, so a class that validation lacks shifts nothing.
    classes = _class_names(train)
    validation_classes = _class_names(validation)
    labels = {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in validation_classes if name not in labels]:
        raise DataError(
            f"{validation / unknown[0]} is not a class in {train} ({len(unknown)} such folders). "
            "Rename it to match its training folder, or move it away."
        )

    def scan_split(folder: Path, names: list[str]) -> Split:
        files: list[str] = []
        file_labels: list[int] = []
        listings = in_parallel(
            lambda name: _list_images(root, f"{folder.name}/{name}"),
            names,
            f"Indexing {folder}",
            progress,
        )
        for name, (images, folder_stamps) in zip(names, listings, strict=True):
            files += images
            file_labels += [labels[name]] * len(images)
            stamps.extend(folder_stamps)
        if not files:
            raise DataError(
                f"The class folders in {folder} hold no images. "
                f"Image names must end in one of {' '.join(_IMAGE_SUFFIXES)}."
            )
        return Split.of_files(root, files, file_labels)

    splits = scan_split(train, classes), scan_split(validation, validation_classes)
    return Index("folders", tuple(classes), *splits, tuple(stamps))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries without system litter, in an order that no file system changes."""
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name not in _LITTER]
    return sorted(kept, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(_IMAGE_SUFFIXES)


def _split_folder(root: Path, names: tuple[str, ...]) -> Path | None:
    found = [e.name for e in _entries(root) if e.name.lower() in names and e.is_dir()]
    if len({(root / name).resolve() for name in found}) > 1:
        raise DataError(
            f"{root} holds both {found[0]} and {found[1]}. Rename the one that should not be used."
        )
    return root / found[0] if found else None


def _class_names(folder: Path) -> list[str]:
    entries = _entries(folder)
    names = [entry.name for entry in entries if entry.is_dir()]
    loose = [entry.name for entry in entries if _is_image(entry) and not entry.is_dir()]
    if loose or not names:
        found = (
            f"images outside any class folder ({len(loose)}, such as {loose[0]})" if loose else ""
        )
        raise DataError(
            f"{folder} holds {found or 'no class folders'}. "
            f"Each image takes its label from its folder: put it in {folder}/<class>/."
        )
    return names


def _list_images(
    root: Path, folder: str, ancestors: tuple[Path, ...] = ()
) -> tuple[list[str], list[Stamp]]:
    """The images below `root / folder`, relative to `root`, and a stamp for each folder."""
    target = (root / folder).resolve()
    if target in ancestors:  # A link that leads back up.
        return [], []
    # Stamped before it is listed, so that a file which arrives meanwhile makes the index stale.
    images, stamps = [], [Stamp.of(root / folder)]
    for entry in _entries(root / folder):
        path = f"{folder}/{entry.name}"
        # Only a name that is no image's is asked for its type: on a link, that costs a `stat`.
        if _is_image(entry) and not entry.is_dir(follow_symlinks=False):
            images.append(path)
        elif entry.is_dir():
            nested_images, nested_stamps = _list_images(root, path, (*ancestors, target))
            images += nested_images
            stamps += nested_stamps
    return images, stamps
