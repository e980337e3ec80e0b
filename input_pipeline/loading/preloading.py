"""Reads images once, for a run that keeps them on its devices. It needs no TensorFlow.

The examples and crops are those that `batches` would stream.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from input_pipeline import sampling
from input_pipeline.errors import BadImageError, DataError
from input_pipeline.images import decoding, pictures
from input_pipeline.images.colors import DEFAULT, Colors
from input_pipeline.images.crops import CenterCrop, RandomCrop
from input_pipeline.images.pictures import Pixels
from input_pipeline.loading import reading
from input_pipeline.loading.square_store import Squares
from input_pipeline.manifest import Split
from input_pipeline.options import flag
from input_pipeline.parallel import in_parallel
from input_pipeline.sampling import PADDING, Numbers, Part, Select

Bad = dict[int, str]  # Why each of some images cannot be used.

_SAMPLED_HEADERS = 256


class Crops(NamedTuple):
    """What fills some slots. Each array starts with the axes of `labels`."""

    examples: NDArray[np.int32]
    boxes: NDArray[np.float32]  # Top, left, height and width, in the pixels of the whole image.
    flips: NDArray[np.bool_]
    labels: NDArray[np.int32]


@dataclasses.dataclass(frozen=True)
class WholeImages:
    """A split's uncropped images in one shape: its decoded squares, or else its originals."""

    split: Split
    upright: bool
    shape: tuple[int, int]
    squares: Squares | None = None
    colors: Colors = DEFAULT

    @classmethod
    def of(
        cls, split: Split, upright: bool, squares: Squares | None, colors: Colors = DEFAULT
    ) -> Self:
        """Raises `DataError` if a sample of the originals that it would take differ in size."""
        if squares:
            return cls(split, upright, (squares.side, squares.side), squares)
        examples = np.arange(0, len(split), math.ceil(len(split) / _SAMPLED_HEADERS))
        found, bad = pictures.look_at_all(reading.read(split, examples), upright)
        if not found:
            raise DataError(f"Cannot use {split.name(0)}: {bad[0]}. Restore the data.")
        first, *_ = found.values()
        images = cls(split, upright, (first.height, first.width), colors=colors)
        for number, picture in found.items():
            images._require_shape(examples[number], (picture.height, picture.width))
        return images

    def read(self, examples: Numbers, cores: int) -> tuple[Pixels, Bad]:
        """Those examples' pixels, and the bad ones by example. A bad one's pixels mean nothing."""
        pixels = np.zeros((len(examples), *self.shape, 3), np.uint8)

        def read_chunk(places: Numbers) -> Bad:
            own, out = examples[places], pixels[places[0] : places[-1] + 1]
            if not self.squares:
                return _decode(self.split, own, self.upright, self.colors, out, self._as_it_is)
            self.squares.read(own, self.upright, out)
            is_bad = self.squares.original_sizes(own, self.upright)[:, 0] == 0
            return dict.fromkeys(own[is_bad].tolist(), pictures.DAMAGED)

        return pixels, _in_chunks(read_chunk, len(examples), cores)

    def crops(self, select: Select, crop: RandomCrop, part: Part, steps: range, bad: Bad) -> Crops:
        """The part of each of those steps' batches, with substitutes for the `bad` examples."""
        chosen = [select(step, part.slots.ravel()) for step in steps]
        look_up = functools.partial(_by_place, bad)
        examples = np.concatenate([c.settled(self.split, look_up, lambda *_: None) for c in chosen])
        is_real, draws = examples != PADDING, np.concatenate([c.draws for c in chosen])
        if self.is_uncropped(crop):
            boxes, flips = np.tile((0, 0, *self.shape), (len(examples), 1)), crop.flips(draws)
        else:
            sizes = np.tile(self.shape, (len(examples), 1))
            if self.squares:
                sizes[is_real] = self.squares.original_sizes(examples[is_real], self.upright)
            windows, flips = crop.choose(sizes, draws)
            boxes = windows * np.tile(self.shape, 2) / np.hstack([sizes, sizes])
        labels = np.where(is_real, self.split.labels[examples], PADDING)
        columns: tuple[NDArray, ...] = (
            examples.astype(np.int32),
            boxes.astype(np.float32),
            flips,
            labels,
        )
        return Crops(*(c.reshape(len(steps), *part.slots.shape, *c.shape[1:]) for c in columns))

    def is_uncropped(self, crop: RandomCrop) -> bool:
        """Whether every crop is the whole image at its own size, as in CIFAR's recipes."""
        return not self.squares and crop.min_area == 1 and self.shape == (crop.size, crop.size)

    def _as_it_is(self, example: int, pixels: Pixels) -> Pixels:
        self._require_shape(example, pixels.shape[:2])
        return pixels

    def _require_shape(self, example: int, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            raise DataError(
                f"data.resident needs images of one size. {self.split.name(example)} is "
                f"{shape[1]} x {shape[0]}, and others are {self.shape[1]} x {self.shape[0]}. Store "
                "them as squares with `rn50 prepare --data=PATH --output=DIR --decoded_side=256` "
                f"and set data.decoded_max_size, or stream them with {flag('resident', False)}."
            )


def center_crops(
    split: Split, examples: Numbers, crop: CenterCrop, cores: int
) -> tuple[Pixels, Bad]:
    """Those examples as evaluation sees them, and the bad ones by example, which are black."""
    pixels = np.zeros((len(examples), crop.size, crop.size, 3), np.uint8)

    def read_chunk(places: Numbers) -> Bad:
        out = pixels[places[0] : places[-1] + 1]
        how = crop.upright, crop.colors
        return _decode(split, examples[places], *how, out, lambda _, whole: crop.of(whole))

    return pixels, _in_chunks(read_chunk, len(examples), cores)


def evaluation_batches(
    split: Split, crop: CenterCrop, part: Part, first: int = 0
) -> Iterator[tuple[NDArray, ...]]:
    """The batches of `batches.evaluation_batches`, each read only when it is asked for."""
    select, shape = sampling.for_evaluation(len(split), part.batch_size), part.slots.shape

    def fill(images: Pixels, places: Numbers, examples: Numbers) -> Bad:
        images[places], bad = center_crops(split, examples, crop, part.cores)
        return _by_place(bad, places, examples)

    for step in range(first, math.ceil(len(split) / part.batch_size)):
        images = np.zeros((part.slots.size, crop.size, crop.size, 3), np.uint8)
        chosen = select(step, part.slots.ravel())
        examples = chosen.settled(split, functools.partial(fill, images), part.on_bad_image)
        labels = np.where(examples == PADDING, PADDING, split.labels[examples])
        yield images.reshape(*shape, *images.shape[1:]), labels.reshape(shape)


def _by_place(bad: Bad, places: Numbers, examples: Numbers) -> Bad:
    """The reasons of those examples that are `bad`, under their places in a batch."""
    pairs = zip(places.tolist(), examples.tolist(), strict=True) if bad else ()
    return {place: bad[example] for place, example in pairs if example in bad}


def _in_chunks(read_chunk: Callable[[Numbers], Bad], count: int, cores: int) -> Bad:
    chunks = reading.chunks(np.arange(count)) if count else []
    return {
        e: why for bad in in_parallel(read_chunk, chunks, threads=cores) for e, why in bad.items()
    }


def _decode(
    split: Split,
    examples: Numbers,
    upright: bool,
    colors: Colors,
    out: Pixels,
    view: Callable[[int, Pixels], Pixels],
) -> Bad:
    """Writes a `view` of each example's pixels to its row of `out`."""
    bad = {}
    with reading.to_decode(split, examples) as contents:
        for number, pixels in decoding.whole(contents, upright, colors, with_tensorflow=False):
            if isinstance(pixels, BadImageError):
                bad[int(examples[number])] = str(pixels)
            else:
                out[number] = view(int(examples[number]), pixels)
    return bad
