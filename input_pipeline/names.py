"""What the names of files and folders say: which split, an image, a synset, or litter."""

import contextlib
import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

from rn50.buckets.paths import Entry, as_path, scandir

TRAIN, VALIDATION, TEST = "train", "validation", "test"
UNUSED = "unused"  # The role of an example in neither split, such as a test image.
NO_LABEL = "no_label"  # What CVAT calls the folder of the images that have none.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm"),
    *(".tif", ".tiff", ".webp", ".avif"),
)
IN_A_SHARD = re.compile(r" at (byte|record) \d+$")  # As `Split.name` has it.
SYNSET = re.compile(r"(?<![A-Za-z0-9])n\d{8}(?!\d)")
_WORD = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:(?:{})(?:set)?)(?=$|[^A-Za-z]|[A-Z][a-z])"
ROLE_WORD = re.compile(_WORD.format("(train|training)|val|valid|validation"))

_TEST_WORD = re.compile(_WORD.format("test|testing|submission"))
_HELD_OUT_WORD = re.compile(_WORD.format("h[oe]ld[ _-]?out|dev|eval"))
_SAYS_NOTHING = re.compile(  # In the name of a split's folder, beside the split's own word.
    r"images?|imgs?|photos?|pics?|data(set)?|set|files?|masks?|labels?|jpe?g|png|v?\d+|[\W_]"
)
_NO_VALUE = re.compile(  # As annotation tools, pandas, R, Excel and SQL write it.
    r"(?i:_?(no[ _-]?labels?|(un|not)[ _-]?(labell?ed|annotated))([ _-](images|data))?)"
    r"|(?i:#?n/a|n\.a\.|null)|NA|<NA>|NaN|nan|NAN|\\N|#[A-Z/0]+[!?]|\[ *\]|\{\}"
)
_LITTER = ("__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "__pycache__")
_PEEKED_ENTRIES = 200


def role_of(name: str, *, exactly: bool = False) -> str | None:
    """The split that a name is for, or None.

    It is `TRAIN` for `Train`, and unless `exactly` for `ilsvrc12_train_lmdb` too.
    """
    found = [ROLE_WORD.fullmatch(name)] if exactly else list(ROLE_WORD.finditer(name))
    roles = {TRAIN if word[1] else VALIDATION for word in found if word}
    return roles.pop() if len(roles) == 1 else None


def is_split(name: str) -> bool:
    """Whether a name is for any split, also one that rn50 does not use, such as `test`."""
    return bool(role_of(name) or _TEST_WORD.search(name))


def may_be_held_out(name: str) -> bool:
    """Whether a name suggests any split but the training's, as `public_test` and `holdout` do."""
    return role_of(name) != TRAIN and (is_split(name) or bool(_HELD_OUT_WORD.search(name)))


def is_test(name: str) -> bool:
    """Whether a name is for a split that rn50 does not use."""
    return is_split(name) and not role_of(name)


def are_classes(folders: Collection[str]) -> bool:
    """Whether folders of images, all with a split's word, are such as steam_train and toy_train.

    Splits differ in that word, and classes in the rest of their names.
    """
    rests = {
        _SAYS_NOTHING.sub("", _TEST_WORD.sub("", ROLE_WORD.sub("", name)).lower())
        for name in folders
    }
    has_both = {TRAIN, VALIDATION} <= set(map(role_of, folders))
    are_qualified = len(rests - {""}) > 1 and len(rests) == len(folders)
    return are_qualified and not has_both


def role_when_testing(name: str, *, exactly: bool = False) -> str | None:
    """As `role_of`, for a run that validates on the test split and leaves the other alone."""
    found = (_TEST_WORD.fullmatch if exactly else _TEST_WORD.search)(name)
    if is_test(name) and found and "submission" not in name.lower():
        return VALIDATION
    return TRAIN if role_of(name, exactly=exactly) == TRAIN else None


def is_no_label(name: str) -> bool:
    """Whether a cell or a folder's name says that there is no value."""
    return bool(_NO_VALUE.fullmatch(name))


def words(name: str) -> list[str]:
    """The words of a heading in lower case, as in `patient_id`, `Patient #` or `PatientID`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|#", name)]


def is_image(name: str) -> bool:
    """Whether a file's name ends as an image's does."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def folded(name: str) -> str:
    """A name without the differences that people cannot see or ignore: Unicode form and case."""
    return unicodedata.normalize("NFC", name).lower()


def plain(name: str) -> str:
    """A class's `folded` name, with one space for any spaces and underscores."""
    return " ".join(folded(name).replace("_", " ").split())


def stem(path: str) -> str:
    """A file's `folded` name, without its folders and without any image's extension."""
    file = folded(path.replace("\\", "/").rpartition("/")[2])
    return file.rpartition(".")[0] if is_image(file) else file


def folders(path: str) -> list[str]:
    """The `folded` names of the folders in a file's path, as Windows or any other writes it."""
    return folded(path).replace("\\", "/").split("/")[:-1]


def parent(path: str) -> str:
    """The `folded` name of the folder that holds a file, or nothing if its path gives none."""
    return "".join(folders(path)[-1:]).strip(".")


def is_litter(name: str) -> bool:
    """Whether a name is that of a hidden file, or of one that an operating system leaves."""
    return name.startswith(".") or name in _LITTER


def entries(folder: Path) -> list[os.DirEntry[str] | Entry]:
    """A folder's entries without system litter, in an order that no file system changes."""
    return sorted((e for e in scandir(folder) if not is_litter(e.name)), key=lambda e: e.name)


def peek(folder: Path) -> list[os.DirEntry[str] | Entry]:
    """Some of a folder's entries, which is quick however many it has. A forbidden one has none."""
    try:
        with contextlib.closing(scandir(folder)) as found:
            kept = (entry for entry in found if not is_litter(entry.name))
            return list(itertools.islice(kept, _PEEKED_ENTRIES))
    except PermissionError:
        return []


def subfolders(folder: Path) -> Iterator[Path]:
    """The folders among `peek`. An image's name is passed over, since a link costs a `stat`."""
    return (as_path(e.path) for e in peek(folder) if not is_image(e.name) and e.is_dir())


def holds_images(folder: Path, depth: int = 0) -> bool:
    """Whether a quick look finds an image in a folder, or up to `depth` folders down."""
    if any(is_image(entry.name) for entry in peek(folder)):
        return True
    return depth > 0 and any(holds_images(below, depth - 1) for below in subfolders(folder))
