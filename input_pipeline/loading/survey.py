"""Looks through a split's pixels: for its bad images, and for the range of its deep ones.

As a program, it decodes the suspects of `crashes.find_culprit`, and names each beforehand.
"""

import contextlib
import json
import pickle
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from input_pipeline.errors import BadImageError, DataError
from input_pipeline.images import colors, decoding, pictures
from input_pipeline.loading import reading
from input_pipeline.manifest import WHOLE_FILE, Split, Storage
from input_pipeline.options import flag
from input_pipeline.parallel import Progress, in_parallel
from rn50 import crashes

_SAMPLED_IMAGES = 256
_MAYBE_DEEP = re.compile(rb"\.(png|tif|p[gp]m)", re.IGNORECASE)  # In the names of files.


def bad_images(split: Split, cores: int, progress: Progress) -> Iterator[tuple[str, str]]:
    """Decodes every image whole, with the decoder that training uses. Yields names and reasons."""

    def check(examples: NDArray[np.int64]) -> list[tuple[str, str]]:
        with reading.to_decode(split, examples) as contents:
            decoded = decoding.whole(contents, upright=True)
            bad = {number: error for number, error in decoded if isinstance(error, BadImageError)}
        return [(split.name(examples[number]), str(bad[number])) for number in sorted(bad)]

    chunks = reading.chunks(np.arange(len(split)))
    for bad in in_parallel(check, chunks, "Decoding every image", progress, cores):
        yield from bad


class _Extent(NamedTuple):
    """The values that one deep image spans."""

    low: float
    high: float
    median: float  # Of the values above `low`, which may be a background.
    is_float: bool
    example: int

    def is_lost_in(self, low: float, high: float) -> bool:
        """Whether it is on another scale than that range. A dark frame or a slice of air is not."""
        own, width = self.high - self.low, high - low
        is_outside = (self.low >= high or self.high <= low) and 4 * own > width
        is_fractions = self.is_float and 0 <= self.low < self.high <= 1 and width > 255
        return is_outside or is_fractions or self.median > high + 16 * width


def pixel_range(split: Split) -> tuple[float, float] | None:
    """The values that span a split's 16-bit and float images, if an even sample has any.

    A few images that reach far beyond the rest are passed over, since they would flatten those.
    """
    if not (extents := _extents(split)):
        return None
    lows, highs = np.array(extents).T[:2]
    low = float(np.percentile(lows, 2, method="higher"))
    high = float(np.percentile(highs, 98, method="lower"))
    reach = (high - low) or np.inf
    low, high = float(lows[lows >= low - reach].min()), float(highs[highs <= high + reach].max())
    if low >= high:
        return None
    _require_within(extents, low, high, split, most_lost=0.1)
    return low, high


def require_visible(split: Split, pixel_range: str | Sequence[float]) -> None:
    """Raises `DataError` if that range would turn nearly all of a split's deep images blank."""
    if not isinstance(pixel_range, str):
        _require_within(_extents(split), pixel_range[0], pixel_range[1], split, most_lost=0.9)


def _require_within(
    extents: Sequence[_Extent], low: float, high: float, split: Split, most_lost: float
) -> None:
    lost = [extent for extent in extents if extent.is_lost_in(low, high)]
    if len(lost) > most_lost * len(extents):
        raise DataError(
            f"Deep images are scaled from {low:g} to {high:g}, so such as "
            f"{split.name(lost[0].example)}, whose values are {lost[0].low:g} to {lost[0].high:g}, "
            "would be blank. Save all the images on one scale, or say which values are black and "
            f"white with {flag('pixel_range', 'LOW,HIGH')}."
        )


def _extents(split: Split) -> list[_Extent]:
    if split.storage in (Storage.BGR_PLANES, Storage.BGR_ROWS):
        return []
    suffixes = [found.start() for found in _MAYBE_DEEP.finditer(split.names.tobytes())]
    files = np.searchsorted(split.name_bounds, suffixes, side="right") - 1
    maybe = np.flatnonzero((split.lengths != WHOLE_FILE) | np.isin(split.file_ids, files))

    def extent_of(example: NDArray[np.int64]) -> _Extent | None:
        with reading.to_decode(split, example) as (content,), contextlib.suppress(BadImageError):
            values = None if isinstance(content, BadImageError) else pictures.deep_values(content)
            if values is not None:
                low, high = colors.extent(values)
                median = float(np.median(values[values > low])) if low < high else low
                return _Extent(low, high, median, values.dtype.kind == "f", example.item())
        return None

    sample = list(maybe[:: 1 + len(maybe) // _SAMPLED_IMAGES, None])
    return list(filter(None, in_parallel(extent_of, sample, threads=4)))


def _decode_in_turn(split: Split) -> None:
    for example, content in enumerate(reading.read(split, np.arange(len(split)))):
        if isinstance(content, bytes):
            about = {"image": split.name(example), "file_name": crashes.file_name(content)}
            print(json.dumps(about), flush=True)
            list(decoding.whole([content], upright=True, with_tensorflow=False))
            with contextlib.suppress(ModuleNotFoundError):  # A resident run has no TensorFlow.
                list(decoding.whole([content], upright=True))
            print(json.dumps(None), flush=True)


if __name__ == "__main__":
    crashes.known_folder = Path(sys.argv[1])
    with contextlib.suppress(EOFError):
        while True:
            _decode_in_turn(pickle.load(sys.stdin.buffer))
