"""Theano-MPI's `.hkl` batches, with their labels in `labels/train_labels.npy` and its like.

A batch is one uint8 array of (channels, height, width, images). It is read as plain HDF5, so
nothing is unpickled.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline import names
from input_pipeline.errors import DataError
from input_pipeline.listing import Listing, Scan, Table, Tag
from input_pipeline.manifest import Storage

_NAME = re.compile(r"(\d+)(?:_([01]+))?")


def recognises(head: bytes) -> bool:
    """Whether a file that begins with these bytes is HDF5."""
    return head.startswith(b"\x89HDF\r\n\x1a\n")


def scan(paths: Sequence[Path], scan: Scan) -> Listing:
    """Copies the pixels of those batches into `scan.scratch`, and lists them with their labels."""
    scan.require_scratch(paths[0], "a batch of Theano-MPI's")
    paths, parts = _in_order(paths)
    origin, labels = _labels(paths[0].parent, scan)
    shapes = scan.each(_shape, paths)
    # The script drops the last images if they fill no batch, and keeps their labels.
    count, batch = sum(shape[3] for shape in shapes), parts * shapes[0][3]
    if not 0 <= len(labels) - count < batch:
        raise DataError(
            f"{origin} has {len(labels):,} labels, and {paths[0].parent} has {count:,} images. "
            "Copy the batches that are missing, or the labels that go with these."
        )
    copies = scan.each(lambda path: scan.copy_images(path, lambda: _images(path)), paths)
    tables, remaining = [Table() for _ in paths], iter(labels.tolist())
    for table, (_, spans), (channels, height, width, _) in zip(tables, copies, shapes, strict=True):
        for span in spans:
            tag = Tag(number=int(next(remaining)))
            table.add(span.start, span.length, tag, height, width, channels)
    files = [copy for copy, _ in copies]
    return Listing.of_tables("hkl", Storage.BGR_PLANES, files, tables)._replace(origin=origin)


def _in_order(paths: Sequence[Path]) -> tuple[list[Path], int]:
    """The files in their labels' order, and how many make a batch.

    A batch's parts are numbered in binary, backwards: _00, _10, _01 and _11.
    """
    by_number = {}
    for path in paths:
        if not (found := _NAME.fullmatch(path.stem)):
            raise DataError(f"{path} is not numbered as 0000.hkl or 0000_1.hkl. Move it away.")
        parts = 2 ** len(found[2] or "")
        by_number[int(found[1]) * parts + int((found[2] or "0")[::-1], 2)] = path
    if missing := set(range(len(paths))) - set(by_number):
        raise DataError(
            f"{paths[0].parent} lacks batch {min(missing) // parts}, or a part of it, so the "
            "labels would not match. Copy the rest."
        )
    return [by_number[number] for number in range(len(paths))], parts


def _labels(folder: Path, scan: Scan) -> tuple[Path, np.ndarray]:
    role = scan.options.role_of(folder.name) or scan.role
    places = [p for p in (folder, folder.parent, folder.parent / "labels") if p.is_dir()]
    arrays = [path for place in places for path in sorted(place.glob("*label*.npy"))]
    if len(found := [path for path in arrays if scan.options.role_of(path.name) == role]) != 1:
        usual = folder.parent / f"labels/{'train' if role == names.TRAIN else 'val'}_labels.npy"
        raise DataError(f"{folder} needs one array of labels, and has {len(found)}. Keep {usual}.")
    with contextlib.suppress(ValueError, EOFError):
        labels = np.load(scan.stamp(found[0]), allow_pickle=False)
        if labels.ndim == 1 and labels.dtype.kind in "iuf" and (labels % 1 == 0).all():
            return found[0], labels
    raise DataError(f"{found[0]} is no plain array of whole numbers. Save it so with numpy.save.")


@contextlib.contextmanager
def _batch(path: Path) -> Iterator[Any]:
    import h5py  # noqa: PLC0415

    def if_batch(_: str, item: Any) -> Any:
        is_array = isinstance(item, h5py.Dataset) and item.ndim == 4 and item.dtype == np.uint8
        is_own = is_array and not item.external and not item.is_virtual  # Not in other files.
        return item if is_own and item.shape[0] in (1, 3) else None

    try:
        with h5py.File(path, locking=False) as file:
            if (array := file.visititems(if_batch)) is None:
                raise DataError(
                    f"{path} holds no uint8 array of (channels, height, width, images). "
                    "Give the images that it was made from."
                )
            yield array
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None):
            raise
        raise DataError(f"{path} is damaged: {error}. Copy it again.") from error


def _shape(path: Path) -> tuple[int, ...]:
    with _batch(path) as array:
        return tuple(array.shape)


def _images(path: Path) -> Iterator[bytes]:
    with _batch(path) as array:
        pixels = array[()]
    return (image.tobytes() for image in np.ascontiguousarray(np.moveaxis(pixels[::-1], 3, 0)))
