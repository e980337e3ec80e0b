"""Reads, decodes and crops a chunk of original images. Any process can do it for another."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from input_pipeline.errors import BadImageError
from input_pipeline.images import decoding, pictures
from input_pipeline.images.crops import CenterCrop, RandomCrop
from input_pipeline.images.pictures import Pixels
from input_pipeline.images.resizing import Filter, resize
from input_pipeline.loading import reading
from input_pipeline.manifest import Split

_Contents = Sequence[bytes | BadImageError]


class Chunk(NamedTuple):
    """Some examples of a split, with the random numbers that choose their crops."""

    split: Split
    examples: NDArray[np.int64]
    crop: RandomCrop | CenterCrop
    draws: NDArray[np.float64]


def load(chunk: Chunk, outs: Sequence[Pixels], core: threading.Semaphore) -> dict[int, str]:
    """Writes each crop to its `outs`, and returns the numbers of the bad images, with the reasons.

    Only decoding takes a `core`, so that a read that waits holds up nobody.
    """
    with reading.to_decode(chunk.split, chunk.examples) as contents, core:
        if isinstance(chunk.crop, RandomCrop):
            bad = _training_crops(contents, chunk.crop, chunk.draws, outs)
        else:
            bad = _evaluation_crops(contents, chunk.crop, outs)
    return {number: str(bad[number]) for number in sorted(bad)}


def _training_crops(
    contents: _Contents, crop: RandomCrop, draws: NDArray[np.float64], outs: Sequence[Pixels]
) -> dict[int, BadImageError]:
    found, bad = pictures.look_at_all(contents, crop.upright)
    numbers, good = list(found), list(found.values())
    sizes = np.array([(picture.height, picture.width) for picture in good], int).reshape(-1, 2)
    windows, flips = crop.choose(sizes, draws[numbers])
    filter = Filter.ANTIALIASED if crop.antialias else Filter.PLAIN
    for n, pixels in decoding.decode(good, crop.upright, windows.astype(np.int32), crop.colors):
        if isinstance(pixels, BadImageError):
            bad[numbers[n]] = pixels
        else:
            resize(pixels, outs[numbers[n]], filter, bool(flips[n]))
    return bad


def _evaluation_crops(
    contents: _Contents, crop: CenterCrop, outs: Sequence[Pixels]
) -> dict[int, BadImageError]:
    bad = {}
    for number, pixels in decoding.whole(contents, crop.upright, crop.colors):
        if isinstance(pixels, BadImageError):
            bad[number] = pixels
        else:
            outs[number][:] = crop.of(pixels)
    return bad
