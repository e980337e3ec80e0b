"""The files that label ImageNet's validation images by their order, and do not name them.

The devkit's ground truth numbers the classes from 1, in the order of `meta.mat`.
"""

import io
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.labels import text
from input_pipeline.listing import Tag
from rn50 import store

TRUTH = "ILSVRC2012_validation_ground_truth.txt"

_META = "meta.mat"
_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})")
_MAX_BYTES = 2**24


def is_devkit(path: Path) -> bool:
    """Whether it is the devkit: its archive, its folder, or its ground truth beside `meta.mat`."""
    if path.name == TRUTH:
        return path.with_name(_META).is_file()
    return "devkit_t12" in path.name or (path / "data" / TRUTH).is_file()


def tags_for(images: Sequence[str], path: Path) -> list[Tag] | None:
    """Each image's synset from the devkit, or None if they are not ImageNet's validation images."""
    numbers = [int(found[1]) for image in images if (found := _IMAGE.search(image))]
    if len(numbers) < len(images):
        return None
    import scipy.io  # noqa: PLC0415

    try:
        truth, meta = _read(path)
        table = scipy.io.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        synsets = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in table}
        tags = {n: Tag(synsets[int(line)]) for n, (_, line) in enumerate(text.lines_of(truth), 1)}
    except Exception as error:  # Neither SciPy nor tarfile keeps to a few kinds.
        if store.is_transient(error):
            raise
        raise DataError(
            f"{path} is not a whole devkit, with data/{_META} and data/{TRUTH} "
            f"({type(error).__name__}: {error}). Download ILSVRC2012_devkit_t12.tar.gz again."
        ) from error
    if unknown := [number for number in numbers if number not in tags]:
        raise DataError(
            f"{path} labels {len(tags):,} images, and there is one numbered {unknown[0]}. "
            "Download ILSVRC2012_devkit_t12.tar.gz again."
        )
    return [tags[number] for number in numbers]


def bare_synsets(images: Sequence[str], content: bytes) -> list[Tag] | None:
    """The tags in TensorFlow's list of synsets, which is in the order of the images' names."""
    lines = [line.strip() for _, line in text.lines_of(content)]
    if len(lines) != len(images) or not all(map(names.SYNSET.fullmatch, lines)):
        return None
    by_name = dict(zip(sorted(images), lines, strict=True))
    return [Tag(by_name[image]) for image in images]


def _read(path: Path) -> tuple[bytes, bytes]:
    if path.is_dir() or path.name == TRUTH:
        folder = path / "data" if path.is_dir() else path.parent
        return (folder / TRUTH).read_bytes(), (folder / _META).read_bytes()
    found = {}
    with (
        path.open("rb") as packed,
        tarfile.open(fileobj=packed) as archive,
    ):  # Nothing is extracted.
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name in (TRUTH, _META) and (file := archive.extractfile(member)):
                found[name] = file.read(_MAX_BYTES)
    return found[TRUTH], found[_META]
