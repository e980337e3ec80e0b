"""Finds where each split lies at or below a path, and in which format, from a quick look.

Names only say which split something is. Its format is told by its content.
"""

import collections
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.formats import (
    archives,
    arrow,
    caffe,
    compressed,
    folders,
    hickle,
    in_place,
    recordio,
    tfds,
)
from input_pipeline.listing import FileFormat, Format
from input_pipeline.names import TRAIN, VALIDATION
from input_pipeline.options import LayoutOptions
from rn50.buckets.paths import as_path, scandir

TO_PREPARE: tuple[FileFormat, ...] = (arrow, compressed, hickle, recordio)  # Not read in place.
UNFINISHED = "unfinished"  # The folder that marks an output of `prepare` as half-written,
PLAN = "plan.json"  # while it holds this.
CLASS_DEPTH = 3
WHAT_TO_GIVE = (
    "Give a folder of class folders, or one that holds train/ and val/, tar archives, shards, "
    "LMDB databases or a TFDS dataset, or a table of images. docs/data.md lists them."
)

_SEARCH_DEPTH = 4
# What else ImageNet's download page offers, and what Hugging Face keeps beside a dataset.
_NOT_THE_DATA = re.compile(r"bbox|devkit|_t3\b|^cache-\w+\.arrow$")
_PART = re.compile(r"(.*?)(?<!\d)(\d{1,3})")
_NO_PART = re.compile(r"(fold|seed|run|(?<![a-z])v(er|ersion)?)[ _.-]?$", re.IGNORECASE)
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_TFDS_SHARD = re.compile(r"\w+-\w+\.(tfrecord|array_record)-\d+-of-\d+")


class Place(NamedTuple):
    """Where one split lies: a folder or its files, or those of several numbered folders."""

    format: Format
    paths: tuple[Path, ...]
    is_certain: bool = True  # If not, only a scan can tell whether this split is there.
    rivals: tuple[
        Path, ...
    ] = ()  # What lies beside it, could be taken for a split, and is not used.


Places = dict[str | None, Place]  # By split. None is a lone one, whose name does not say.


def find(path: Path, options: LayoutOptions) -> Places:
    """Where each split of the dataset at `path` lies. Raises `DataError` if there is none."""
    if path.is_dir():
        found = _dataset_at(path, options)
        if not found and not _has_class_folders(path):
            found = _dataset_below(path, options)
        if found:
            return found
    place = _split_at(path)
    if place is None:
        raise DataError(_nothing_usable(path))
    unnamed = not names.role_of(path.name) and not names.role_of(place.paths[0].name)
    if place.format in (archives, compressed) and len(place.paths) == 1 and unnamed:
        return {TRAIN: place, VALIDATION: place._replace(is_certain=False)}
    return {None: place}


def _dataset_at(folder: Path, options: LayoutOptions) -> Places:
    if (folder / UNFINISHED / PLAN).exists():
        raise DataError(
            f"{folder} is half-written. Run the same rn50 prepare command to finish it."
        )
    if tfds.is_prepared(folder):
        return {TRAIN: Place(tfds, (folder,)), VALIDATION: Place(tfds, (folder,), is_certain=False)}
    if names.holds_images(folder) and not any(names.subfolders(folder)):
        return {}
    found_here = [e for e in names.entries(folder) if not _NOT_THE_DATA.search(e.name)]
    entries = [as_path(e.path) for e in found_here]
    if "incomplete" in folder.name or _lacks_tfds_info(folder, entries):
        return {}
    if _are_classes(below := [as_path(e.path) for e in found_here if e.is_dir()]):
        return {}
    named = {r: [p for p in entries if options.role_of(p.name) == r] for r in (TRAIN, VALIDATION)}
    found: Places = {}
    for role, paths in named.items():
        places = [_split_at(path) for path in paths if path in below]
        places += _sets_of_files([path for path in paths if path not in below])
        if place := _choose(folder, list(filter(None, places)), options):
            found[role] = place
    # A split that is there and unusable must not pass for one that is absent.
    for path in (p for role, paths in named.items() if found and role not in found for p in paths):
        if _promises_images(path):
            raise DataError(_nothing_usable(path))
    if list(found) == [TRAIN]:
        tests = [p for p in entries if names.is_split(p.name) and not options.role_of(p.name)]
        found[TRAIN] = found[TRAIN]._replace(rivals=(*found[TRAIN].rivals, *tests[:1]))
    return found


def _are_classes(folders_found: list[Path]) -> bool:
    """Beside bus/ and car/, with images at the same depth, train/ is the one that runs on rails."""
    named = [path for path in folders_found if names.role_of(path.name)]
    if not named or {TRAIN, VALIDATION} <= {names.role_of(p.name, exactly=True) for p in named}:
        return False
    if all(map(names.holds_images, folders_found)) and names.are_classes(
        [p.name for p in folders_found]
    ):
        return True
    own = {names.holds_images(p) for p in named if names.holds_images(p, CLASS_DEPTH)}
    others = (path for path in folders_found if not names.is_split(path.name))
    alike = (p for p in others if {names.holds_images(p)} == own)
    return any(names.holds_images(path, CLASS_DEPTH) for path in alike)


def _promises_images(path: Path) -> bool:
    if path.is_dir():
        return bool(names.role_of(path.name, exactly=True)) or not names.peek(path)
    return path.suffix in ("", ".tfrecord") and any(map(str.isdigit, path.name))


def _choose(folder: Path, places: list[Place], options: LayoutOptions) -> Place | None:
    """The one to use of several for one split. Plain names and formats come first."""

    def rank(place: Place) -> tuple[bool, bool]:
        own = place.paths[0].relative_to(folder).parts[0]
        return place.format in TO_PREPARE, not options.role_of(own, exactly=True)

    distinct = sorted({place.paths[0].resolve(): place for place in places}.values(), key=rank)
    equals = [place for place in distinct if rank(place) == rank(distinct[0])]
    if not equals:
        return None
    rivals = tuple(place.paths[0] for place in distinct[len(equals) :][:1])
    if len(equals) == 1:
        return equals[0]._replace(rivals=rivals)
    if parts := _as_parts(folder, equals):
        return Place(parts[0].format, sum((part.paths for part in parts), ()), rivals=rivals)
    if all(place.format is hickle for place in equals):  # Its script writes two sizes of batch.
        return equals[-1]._replace(rivals=(equals[0].paths[0].parent,))
    one, other = (place.paths[0].relative_to(folder) for place in equals[:2])
    raise DataError(
        f"{folder} holds both {one} and {other}. Move one away, or give the splits as "
        "data.path and data.validation_path."
    )


def _as_parts(folder: Path, places: list[Place]) -> list[Place]:
    """The places in order, if they are numbered parts of one split, as train.X1 to train.X4 are."""
    tops = [place.paths[0].relative_to(folder).parts[0] for place in places]
    found = [match for top in tops if (folder / top).is_dir() and (match := _PART.fullmatch(top))]
    formats, numbers = {place.format for place in places}, [int(match[2]) for match in found]
    if len(found) < len(places) or len({match[1] for match in found}) > 1 or len(formats) > 1:
        return []
    first = min(numbers)
    is_whole = first < 2 and sorted(numbers) == list(range(first, first + len(numbers)))
    if not is_whole or _NO_PART.search(found[0][1]) or formats & {caffe, hickle}:
        return []
    return [places[numbers.index(number)] for number in sorted(numbers)]


def _split_at(path: Path) -> Place | None:
    if path.is_file():
        return next(_sets_of_files([path]), None)
    if not path.is_dir():
        return None
    if (path / "data.mdb").is_file():
        return Place(caffe, (path / "data.mdb",))
    if names.holds_images(path, CLASS_DEPTH):
        return Place(folders, (path,))
    entries = [as_path(entry.path) for entry in names.entries(path) if not entry.is_dir()]
    if _lacks_tfds_info(path, entries):
        return None
    files = [file for file in entries if not _NOT_THE_DATA.search(file.name)]
    return _choose(path, list(_sets_of_files(files)), LayoutOptions())


def _sets_of_files(files: Sequence[Path]) -> Iterator[Place]:
    """Shards belong together by their names, so a damaged one is named, and not left out."""
    sets = collections.defaultdict(list)
    for path in files:
        word = names.ROLE_WORD.search(path.name)
        start = word.end() if word else 0
        prefix, *numbered = re.split(r"\d", path.name[start:], maxsplit=1)
        # Archives with neither a split nor a number in their names are one for each class.
        is_class = path.suffix and not word and not numbered
        sets["" if is_class else path.name[:start] + prefix, re.sub(r"\d", "", path.suffix)].append(
            path
        )
    for paths in sets.values():
        found = (
            in_place.recognise(p, in_place.FORMATS + TO_PREPARE) for p in paths[:3] + paths[-1:]
        )
        if format := next(filter(None, found), None):
            if _is_of_images(format, paths[0].suffix.lower()):
                yield Place(format, tuple(paths))
        elif paths[0].suffix == ".tar":
            yield Place(archives, tuple(paths))


def _is_of_images(format: FileFormat, suffix: str) -> bool:
    """Workbooks and weights are zip files too, and much else is HDF5."""
    if format is hickle:
        return suffix == ".hkl"
    return format is not compressed or suffix not in (".xlsx", ".npz", ".pt")


def _has_class_folders(folder: Path) -> bool:
    holding = (below for below in names.subfolders(folder) if names.holds_images(below))
    return bool(next(holding, None) and next(holding, None))


def _dataset_below(top: Path, options: LayoutOptions) -> Places:
    """Looks through wrappers, such as Kaggle's ILSVRC/Data/CLS-LOC or a TFDS name and version."""
    level = [top]
    for _ in range(_SEARCH_DEPTH):
        level = [
            below
            for folder in level
            if not names.holds_images(folder) or folder == top
            for below in sorted(names.subfolders(folder))
            if not names.role_of(below.name, exactly=True)
        ]
        found = {f: places for f in level if (places := _usable_dataset_at(f, options))}
        versions = [folder for folder in found if _VERSION.fullmatch(folder.name)]
        if len(versions) == len(found) and len({folder.parent for folder in versions}) == 1:
            return found[max(versions, key=lambda v: tuple(map(int, v.name.split("."))))]
        if len(found) > 1:
            choices = ", ".join(map(str, list(found)[:8]))
            raise DataError(f"{top} holds several datasets. Give one of them: {choices}.")
        if found:
            return found.popitem()[1]
    return {}


def _usable_dataset_at(folder: Path, options: LayoutOptions) -> Places:
    try:
        return _dataset_at(folder, options)
    except PermissionError:
        return {}


def _lacks_tfds_info(folder: Path, entries: Sequence[Path]) -> bool:
    return any(_TFDS_SHARD.fullmatch(path.name) for path in entries) and (
        _VERSION.search(folder.name) is not None or (folder / "features.json").exists()
    )


def _nothing_usable(path: Path) -> str:
    if not path.is_dir():
        return f"{path} is not in a format that rn50 reads. {WHAT_TO_GIVE}"
    inside = [as_path(e.path) for f in (path, *names.subfolders(path)) for e in names.peek(f)]
    inside += [as_path(e.path) for f in inside[:20] if f.is_dir() for e in names.peek(f)]
    if any("incomplete" in p.name or _TFDS_SHARD.fullmatch(p.name) for p in (path, *inside)):
        return (
            f"{path} holds a half-prepared TFDS dataset, with no {tfds.INFO_FILE} in its place. "
            "Run its download_and_prepare() again, or give rn50 the original archives."
        )
    if odd := next((p for p in inside if p.suffix in (".pkl", ".beton")), None):
        return (
            f"{path} holds {odd.suffix} files, such as {odd.name}, which rn50 does not read. "
            "Give it the folders or the archives that they were made from."
        )
    if odd := next((p for p in (path, *inside) if p.suffix in (".hkl", ".rec")), None):
        return (
            f"{odd} is no HDF5 file from hickle and no RecordIO file from MXNet, or its folder "
            "is named as no split. Give the folder that holds the splits, or copy it again."
        )
    listed = sorted(entry.name for entry in scandir(path))
    found = ", ".join(listed[:5]) + (", ..." if len(listed) > 5 else "")
    return f"No dataset in {path}, which holds {found or 'nothing'}. {WHAT_TO_GIVE}"
