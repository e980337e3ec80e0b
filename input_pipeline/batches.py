"""The tf.data pipeline: from a split and a step to this host's part of that step's batch.

Labels come back in the shape of `Part.slots`, and images in that shape followed by
(size, size, 3). Padding is black, and has the label `PADDING`.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from input_pipeline import decoding, headers, sampling
from input_pipeline.crops import CenterCrop, RandomCrop
from input_pipeline.errors import DataError
from input_pipeline.index import Split
from input_pipeline.sampling import PADDING

tf.config.set_visible_devices([], "GPU")

Batch = tuple[NDArray[np.uint8], NDArray[np.int32]]

_CHUNK_SIZE = 64  # Examples that one call of the reader fetches.
_PARALLEL_READS = 8
_PREFETCHED_BATCHES = 2


class Part(NamedTuple):
    """A host's part of each batch."""

    slots: NDArray[np.int64]  # Of any shape. Each is a position in the global batch, or `PADDING`.
    batch_size: int  # Of the global batch.
    cores: int = 1  # To decode on.


class _Selection(NamedTuple):
    """The examples that fill some slots, and for training the random numbers of each."""

    examples: NDArray[np.int64]
    draws: NDArray[np.float64] | None = None


def training_batches(
    split: Split, crop: RandomCrop, part: Part, seed: int, steps: range
) -> Iterator[Batch]:
    """The batch of each of `steps`, which count from 0. It depends on nothing but the arguments."""
    order_of = functools.lru_cache(2)(lambda epoch: sampling.epoch_order(seed, epoch, len(split)))
    lock = threading.Lock()  # One reader sorts a new epoch, and the others wait for it.

    def select(step: int, chunk: NDArray[np.int64]) -> _Selection:
        epoch, batch = divmod(step, len(split) // part.batch_size)
        positions = batch * part.batch_size + chunk
        with lock:
            order = order_of(epoch)
        return _Selection(
            np.where(chunk == PADDING, PADDING, order[positions]),
            sampling.uniform(seed, epoch, positions, crop.DRAWS),
        )

    return _Pipeline(split, crop, part, select).batches(steps)


def evaluation_batches(split: Split, crop: CenterCrop, part: Part) -> Iterator[Batch]:
    """Every example once, in order. Each host gets as many batches, and the last is padded."""

    def select(step: int, chunk: NDArray[np.int64]) -> _Selection:
        examples = step * part.batch_size + chunk
        return _Selection(
            np.where((chunk == PADDING) | (examples >= len(split)), PADDING, examples)
        )

    return _Pipeline(split, crop, part, select).batches(
        range(math.ceil(len(split) / part.batch_size))
    )


class _Pipeline:
    """Reads in Python, a chunk of a batch at a time, and decodes in TensorFlow's threads."""

    def __init__(
        self,
        split: Split,
        crop: RandomCrop | CenterCrop,
        part: Part,
        select: Callable[[int, NDArray[np.int64]], _Selection],
    ) -> None:
        self._split = split
        self._crop = crop
        self._slots = slots = part.slots
        self._cores = part.cores
        self._select = select
        self._chunks = np.array_split(slots.ravel(), math.ceil(slots.size / _CHUNK_SIZE))

    def batches(self, steps: range) -> Iterator[Batch]:
        shape = self._slots.shape
        iterator = self._dataset(steps).as_numpy_iterator()
        for step in steps:
            try:
                images, labels = next(iterator)
            except tf.errors.OpError:
                self._raise_for_bad_image(step)
                raise
            yield images.reshape(shape + images.shape[1:]), labels.reshape(shape)

    def _dataset(self, steps: range) -> tf.data.Dataset:
        chunks = len(self._chunks)

        def load(number: np.int64) -> list[NDArray[Any]]:
            step, chunk = divmod(int(number), chunks)
            return list(self._load(self._select(step, self._chunks[chunk])))

        def read(number: tf.Tensor) -> decoding.Example:
            specs = decoding.EXAMPLES_SPEC
            columns = tf.numpy_function(load, [number], [spec.dtype for spec in specs])
            return decoding.Example(
                *(tf.ensure_shape(c, spec.shape) for c, spec in zip(columns, specs, strict=True))
            )

        cores = self._cores
        options = tf.data.Options()
        options.deterministic = True
        options.autotune.enabled = False  # Its buffers grow with time; these stay as they are.
        options.threading.private_threadpool_size = cores + _PARALLEL_READS
        options.threading.max_intra_op_parallelism = 1
        return (
            tf.data.Dataset.range(steps.start * chunks, steps.stop * chunks)
            .map(tf.autograph.experimental.do_not_convert(read), _PARALLEL_READS)
            .unbatch()
            .map(tf.autograph.experimental.do_not_convert(lambda e: self._decode(e)), cores)
            .batch(self._slots.size, drop_remainder=True)
            .prefetch(_PREFETCHED_BATCHES)
            .with_options(options)
        )

    def _load(self, selection: _Selection) -> decoding.Example:
        """Reads a chunk, and chooses its crops. The result holds one array for each field."""
        (filled,) = np.nonzero(selection.examples != PADDING)
        examples = selection.examples[filled]
        pictures = [headers.BLANK] * len(selection.examples)
        for slot, example, content in zip(
            filled, examples, self._split.read(examples), strict=True
        ):
            try:
                pictures[slot] = headers.open_picture(content)
            except ValueError as error:
                raise self._undecodable(example, str(error)) from error
        labels = np.full(len(pictures), PADDING, np.int32)
        labels[filled] = self._split.labels[examples]

        sizes = np.array([(picture.height, picture.width) for picture in pictures])
        if isinstance(self._crop, RandomCrop):
            assert selection.draws is not None
            windows, flips = self._crop.choose(sizes, selection.draws)
        else:
            windows, flips = np.hstack([np.zeros_like(sizes), sizes]), np.zeros(len(sizes), bool)
        return decoding.Example(
            content=np.array([picture.content for picture in pictures], object),
            is_jpeg=np.array([picture.is_jpeg for picture in pictures]),
            size=sizes.astype(np.int32),
            window=windows.astype(np.int32),
            flip=flips,
            label=labels,
        )

    def _decode(self, example: decoding.Example) -> tuple[tf.Tensor, tf.Tensor]:
        if isinstance(self._crop, RandomCrop):
            return decoding.training_image(example, self._crop), example.label
        return decoding.evaluation_image(example, self._crop), example.label

    def _raise_for_bad_image(self, step: int) -> None:
        """Redoes a failed batch one image at a time, since tf.data does not say which failed."""
        selection = self._select(step, self._slots.ravel())
        for example, *fields in zip(selection.examples, *self._load(selection), strict=True):
            try:
                self._decode(decoding.Example(*map(tf.constant, fields)))
            except tf.errors.InvalidArgumentError as error:
                raise self._undecodable(example, "it is cut short or damaged") from error

    def _undecodable(self, example: int, reason: str) -> DataError:
        return DataError(
            f"Cannot decode {self._split.name(example)}: {reason}. "
            "Replace it with an intact copy, then run the same command."
        )
