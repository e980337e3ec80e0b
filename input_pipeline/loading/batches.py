"""The tf.data pipeline: from a split and a step to this host's part of that step's batch.

Labels come back in the shape of `Part.slots`, and images in that shape followed by
(size, size, 3). Padding is black, and has the label `PADDING`.
"""

import collections
import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from input_pipeline import sampling
from input_pipeline.images.crops import CenterCrop, RandomCrop
from input_pipeline.loading import loaders
from input_pipeline.loading.square_store import Squares
from input_pipeline.manifest import Split
from input_pipeline.sampling import PADDING, Part, Select

Arrays = tuple[NDArray, ...]
_PREFETCHED_BATCHES = 2


tf.config.set_visible_devices([], "GPU")


def training_batches(
    split: Split, crop: RandomCrop, part: Part, seed: int, steps: range, repeats: int = 1
) -> Iterator[Arrays]:
    """The images and labels of each of `steps`. They depend on nothing but the arguments."""
    select = sampling.for_training(len(split), part.batch_size, seed, repeats)
    loader = loaders.Originals(split, crop, part.cores, len(steps) * part.slots.size)
    return _batches(split, part, select, steps, loader)


def square_batches(
    split: Split,
    squares: Squares,
    crop: RandomCrop,
    part: Part,
    seed: int,
    steps: range,
    repeats: int = 1,
) -> Iterator[Arrays]:
    """The same examples, uncropped: their decoded squares, crop boxes, flips and labels."""
    select = sampling.for_training(len(split), part.batch_size, seed, repeats)
    return _batches(split, part, select, steps, loaders.DecodedSquares(squares, crop, part.cores))


def evaluation_batches(
    split: Split, crop: CenterCrop, part: Part, first: int = 0
) -> Iterator[Arrays]:
    """Every example once, from the batch `first` on. Each host gets as many batches."""
    select = sampling.for_evaluation(len(split), part.batch_size)
    steps = range(first, math.ceil(len(split) / part.batch_size))
    loader = loaders.Originals(split, crop, part.cores, len(steps) * part.slots.size)
    return _batches(split, part, select, steps, loader)


class Recycler:
    """Makes arrays of one shape, in the memory of earlier ones that nothing refers to any more.

    JAX refers to an array for as long as it reads it, so a batch in use is never written over.
    """

    def __init__(self, count: int, entry: np.dtype) -> None:
        self._count = count
        self._entry = entry
        self._free: collections.deque[NDArray[np.uint8]] = collections.deque()

    def empty(self) -> NDArray:
        """An array of `count` entries, with any content. One thread at a time may call it."""
        size = self._count * self._entry.itemsize
        memory = self._free.pop() if self._free else np.empty(size, np.uint8)
        owner = np.frombuffer(memory.data, self._entry.base)  # Every view keeps this one alive.
        weakref.finalize(owner, self._free.append, memory)
        return owner.reshape(self._count, *self._entry.shape)


def _batches(
    split: Split, part: Part, select: Select, steps: range, loader: loaders.Loader
) -> Iterator[Arrays]:
    """tf.data loads chunks of the coming batches in parallel, in order, a bounded way ahead.

    Each chunk is written straight into its batch's arrays, which never become tensors: batching
    those would copy every pixel once more.
    """
    slots = part.slots.ravel()
    chunks = [slice(n, n + loader.chunk_size) for n in range(0, len(slots), loader.chunk_size)]
    numbers = [np.dtype(np.int32)] * 2  # The labels, and the examples.
    columns = [Recycler(len(slots), entry) for entry in (*loader.columns, *numbers)]
    under_way: dict[int, Arrays] = {}
    failures: dict[int, Exception] = {}
    lock = threading.Lock()

    def load(step: int, chunk: slice) -> None:
        with lock:
            if step not in under_way:
                under_way[step] = tuple(column.empty() for column in columns)
        *arrays, labels, ids = (array[chunk] for array in under_way[step])
        chosen = select(step, slots[chunk])
        fill = functools.partial(loader.fill, arrays, chosen.draws)
        examples = chosen.settled(split, fill, part.on_bad_image)
        labels[:], ids[:] = split.labels[examples], examples
        if (padding := examples == PADDING).any():
            for array, blank in zip((*arrays, labels), (*loader.blanks, PADDING), strict=True):
                array[padding] = blank

    def task(number: np.int64) -> np.int64:
        step, chunk = divmod(int(number), len(chunks))
        try:
            if step < min(failures, default=math.inf):  # Nobody will wait for any later one.
                load(step, chunks[chunk])
        except Exception as error:  # tf.data would keep only its text.
            failures.setdefault(step, error)
        return number

    @tf.autograph.experimental.do_not_convert
    def in_python(number: tf.Tensor) -> tf.Tensor:
        return tf.numpy_function(task, [number], tf.int64)

    options = tf.data.Options()
    options.autotune.enabled = False  # Its buffers grow with time; these stay as they are.
    finished = (
        tf.data.Dataset.range(steps.start * len(chunks), steps.stop * len(chunks))
        .map(in_python, loader.threads, deterministic=True, use_unbounded_threadpool=True)
        .batch(len(chunks))
        .prefetch(_PREFETCHED_BATCHES)
        .with_options(options)
    )
    with _running(finished) as await_batch:
        for step in steps:
            await_batch()
            if step in failures:
                raise failures[step]
            arrays = under_way.pop(step)[: None if part.with_ids else -1]
            yield tuple(array.reshape(part.slots.shape + array.shape[1:]) for array in arrays)


@contextlib.contextmanager
def _running(dataset: tf.data.Dataset) -> Iterator[Callable[[], object]]:
    """Gives the dataset's `next`. Its iterator ends with the block, or else before Python does.

    One that outlived the interpreter would wait for ever for its threads, which need it.
    """
    held = [iter(dataset)]
    end = weakref.finalize(dataset, held.clear)  # Which also runs at exit.
    try:
        yield lambda: next(held[0])
    finally:
        end()
