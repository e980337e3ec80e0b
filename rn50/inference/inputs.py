"""What `predict` and `embed` are given: files, folders, PIL images and arrays, cut to size."""

import collections
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from input_pipeline import names
from input_pipeline.errors import naming_unreadable_files
from input_pipeline.formats import folders
from input_pipeline.images.crops import CenterCrop
from input_pipeline.images.pictures import Pixels
from input_pipeline.listing import Scan
from input_pipeline.loading import loaders, survey
from input_pipeline.manifest import Split
from rn50 import text
from rn50.cluster import host
from rn50.errors import InputError
from rn50.paths import refuse_url

_log = logging.getLogger(__name__)

Given = str | Image.Image  # An image file's path, or an image.

_CHUNK_SIZE = 16
_NAMED_FILES = 20


def listed(images: Any) -> list[Given]:
    """Each image in a path, a PIL image, an array, a batch of them or any iterable of those."""
    is_one = (
        isinstance(images, str | os.PathLike | Image.Image) or 0 < getattr(images, "ndim", 0) < 4
    )
    is_one &= getattr(images, "ndim", 0) != 1  # Such as a column of paths.
    found: list[Given] = []
    for image in [images] if is_one or not isinstance(images, Iterable) else images:
        if isinstance(image, str | os.PathLike):
            found += _files(os.path.expanduser(os.fspath(image)))
        elif not isinstance(image, Image.Image):
            found.append(_of_array(image, len(found)))
        else:  # An iterator may give one object again and again, as the frames of a GIF are.
            found.append(image.copy() if isinstance(images, Iterator) else image)
    return found


def name_of(image: Given, number: int) -> str:
    """An image's path, or for one in memory, `<image 3>`."""
    return image if isinstance(image, str) else f"<image {number}>"


def cropped(images: Sequence[Given], crop: CenterCrop) -> Iterator[Pixels | str]:
    """Each image's crop, or why it cannot be read, in order. Threads work a bounded way ahead."""

    paths = [os.path.abspath(i).lstrip("/") if isinstance(i, str) else "" for i in images]
    split = Split.of_files(Path("/"), paths, 0)
    survey.require_visible(split, crop.colors.pixel_range)
    loader = loaders.Originals(split, crop, host.usable_cores(), sum(map(bool, paths)))

    def load(start: int) -> list[Pixels | str]:
        chunk = images[start : start + _CHUNK_SIZE]
        crops = np.zeros((len(chunk), crop.size, crop.size, 3), np.uint8)
        files = np.flatnonzero([isinstance(image, str) for image in chunk])
        bad = (
            loader.fill([crops], np.zeros((len(chunk), 0)), files, start + files)
            if len(files)
            else {}
        )
        return [
            bad.get(place, crops[place]) if isinstance(image, str) else _crop_of(image, crop)
            for place, image in enumerate(chunk)
        ]

    ahead: collections.deque[Future[list[Pixels | str]]] = collections.deque()
    with ThreadPoolExecutor(loader.threads) as pool:
        for start in range(0, len(images), _CHUNK_SIZE):
            ahead.append(pool.submit(load, start))
            if len(ahead) > loader.threads:
                yield from ahead.popleft().result()
        for rest in ahead:
            yield from rest.result()


def _files(path: str) -> list[str]:
    """The file itself, or a folder's images at any depth. It names what else a folder holds."""
    refuse_url(path)
    if not os.path.isdir(path):
        return [path]
    with naming_unreadable_files():
        inside = folders.images_below(Path(path), scan := Scan(names.VALIDATION))
    if not inside:
        suffixes = " ".join(names.IMAGE_SUFFIXES)
        raise InputError(f"{path} holds no images. Their names must end in one of {suffixes}.")
    if skipped := [*scan.unused, *sorted(scan.others - set(scan.unused))]:
        more = f", and {len(skipped) - _NAMED_FILES:,} more" * (len(skipped) > _NAMED_FILES)
        shown = ", ".join(map(text.inline, skipped[:_NAMED_FILES]))
        _log.warning(f"Skipping files that are not named as images: {shown}{more}.")
    for note in scan.notes:
        _log.warning(note)
    return [os.path.join(path, image) for image in inside]


def _of_array(image: Any, number: int) -> Image.Image:
    array = np.asarray(image)
    pixels = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    is_shaped = pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,), (4,)) and pixels.size
    if array.dtype != np.uint8 or not is_shaped:
        raise InputError(
            f"Image {number} is {array.dtype} of shape {array.shape}. Give a path, a PIL image, or "
            "uint8 pixels from 0 to 255 of shape (height, width, 3), not normalised."
        )
    return Image.fromarray(pixels)


def _crop_of(image: Image.Image, crop: CenterCrop) -> Pixels | str:
    try:
        pixels = np.asarray(
            crop.colors.to_rgb(ImageOps.exif_transpose(image) if crop.upright else image)
        )
    except (OSError, ValueError, AssertionError) as error:  # Pillow reads its file only now.
        return f"it cannot be read ({str(error) or 'its file is closed'})"
    return crop.of(pixels) if pixels.size else "it is empty"
