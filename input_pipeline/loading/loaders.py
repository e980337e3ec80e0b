"""The two sources of a batch's pixels: the original images, and their decoded squares."""

import threading
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from input_pipeline.images import pictures
from input_pipeline.images.crops import CenterCrop, RandomCrop
from input_pipeline.loading import decoder_processes, originals, reading
from input_pipeline.loading.square_store import Squares
from input_pipeline.manifest import Split
from input_pipeline.sampling import Numbers

Draws = NDArray[np.float64]

_WORTH_PROCESSES = 4096  # Images. Threads decode fewer in the time that a process takes to start.


class Loader(Protocol):
    """Fills a chunk of a batch. Up to `threads` threads call `fill` at once."""

    columns: Sequence[np.dtype]  # One image's entry in each of the batch's arrays, but its label.
    blanks: Sequence[int]  # What padding holds in each.
    chunk_size: int
    threads: int

    def fill(
        self, arrays: Sequence[NDArray], draws: Draws, places: Numbers, examples: Numbers
    ) -> dict[int, str]:
        """Writes `examples` at `places` in the arrays. Returns the bad ones' places, and why."""


class Originals:
    """The `Loader` that decodes and crops on the host, in threads or in processes."""

    def __init__(
        self, split: Split, crop: RandomCrop | CenterCrop, cores: int, images: int
    ) -> None:
        is_large = cores > decoder_processes.CORES_A_PROCESS and images >= _WORTH_PROCESSES
        self._decoders = decoder_processes.shared(cores) if is_large else None
        self._split = split
        self._crop = crop
        self._core = threading.Semaphore(cores)
        self.columns: Sequence[np.dtype] = [np.dtype((np.uint8, (crop.size, crop.size, 3)))]
        self.blanks: Sequence[int] = [0]
        self.chunk_size = reading.CHUNK_SIZE
        self.threads = (
            self._decoders.channels if self._decoders else cores + reading.PARALLEL_CHUNKS
        )

    def fill(
        self, arrays: Sequence[NDArray], draws: Draws, places: Numbers, examples: Numbers
    ) -> dict[int, str]:
        """Writes the examples' crops at `places`. Returns the bad ones' places, and why."""
        chunk, (images,) = originals.Chunk(self._split, examples, self._crop, draws[places]), arrays
        if self._decoders:
            bad = self._decoders.load(chunk, images, places)
        else:
            bad = originals.load(chunk, [images[place] for place in places.tolist()], self._core)
        return {int(places[number]): reason for number, reason in bad.items()}


class DecodedSquares:
    """Copies whole squares, and leaves cropping to the device.

    A box is the original's (top, left, height, width), scaled to the square's pixels.
    """

    chunk_size = 1024  # A chunk holds the GIL for a fixed time, which its images share.

    def __init__(self, squares: Squares, crop: RandomCrop, cores: int) -> None:
        self.columns: Sequence[np.dtype] = [
            np.dtype((np.uint8, (squares.side, squares.side, 3))),
            np.dtype((np.float32, 4)),
            np.dtype(bool),
        ]
        self.blanks: Sequence[int] = [0, 1, False]  # A box may not be empty.
        self.threads = min(cores, 32)  # Enough for 8 GPUs. More would only hold more memory.
        self._squares = squares
        self._crop = crop

    def fill(
        self, arrays: Sequence[NDArray], draws: Draws, places: Numbers, examples: Numbers
    ) -> dict[int, str]:
        """Writes the examples' squares, boxes and flips. Returns the bad ones' places, and why."""
        pixels, boxes, flips = arrays
        sizes = self._squares.original_sizes(examples, self._crop.upright)
        is_good = sizes[:, 0] > 0
        bad = dict.fromkeys(places[~is_good].tolist(), pictures.DAMAGED)
        places, examples, sizes = places[is_good], examples[is_good], sizes[is_good]
        windows, flips[places] = self._crop.choose(sizes, draws[places])
        boxes[places] = windows * self._squares.side / np.hstack([sizes, sizes])
        if len(places) == len(pixels):
            self._squares.read(examples, self._crop.upright, out=pixels)
        else:
            pixels[places] = self._squares.read(examples, self._crop.upright)
        return bad
