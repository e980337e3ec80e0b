"""The tf.data pipeline: from a split and a step to this host's part of that step's batch.

Labels come back in the shape of `Part.slots`, and images in that shape followed by
(size, size, 3). Padding is black, and has the label `PADDING`.

A bad image is reported. In training another takes its place, chosen by its position alone, so the
batch is still the same on any hardware. In evaluation it becomes padding.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from input_pipeline import decoding, pictures, reading, sampling
from input_pipeline.crops import CenterCrop, RandomCrop
from input_pipeline.errors import BadImageError, DataError
from input_pipeline.index import Split
from input_pipeline.pictures import Picture
from input_pipeline.sampling import PADDING

Batch = tuple[NDArray[np.uint8], NDArray[np.int32]]

_PREFETCHED_BATCHES = 2
_IMAGES_A_TASK = 8  # A task for each image would spend a twentieth of its time waking threads.
_SUBSTITUTIONS = 50


def _refuse(name: str, reason: str) -> None:
    raise DataError(f"Cannot use {name}: {reason}. Replace it with an intact copy.")


class Part(NamedTuple):
    """A host's part of each batch."""

    slots: NDArray[np.int64]  # Of any shape. Each is a position in the global batch, or `PADDING`.
    batch_size: int  # Of the global batch.
    cores: int = 1  # To decode on.
    on_bad_image: Callable[[str, str], None] = _refuse  # Told its name and why, from any thread.


class _Selection(NamedTuple):
    """The examples that fill some slots. For training, their random numbers and substitutes."""

    examples: NDArray[np.int64]
    draws: NDArray[np.float64]
    substitutes: Callable[[int], NDArray[np.int64]]  # By the number of the attempt.


def training_batches(
    split: Split, crop: RandomCrop, part: Part, seed: int, steps: range, repeats: int = 1
) -> Iterator[Batch]:
    """The batch of each of `steps`, which count from 0. It depends on nothing but the arguments.

    With `repeats`, a batch shows fewer images, each in that many crops that lie far apart in it.
    """
    order_of = functools.lru_cache(2)(lambda epoch: sampling.epoch_order(seed, epoch, len(split)))
    lock = threading.Lock()  # One reader sorts a new epoch, and the others wait for it.
    distinct = math.ceil(part.batch_size / repeats)

    def select(step: int, chunk: NDArray[np.int64]) -> _Selection:
        epoch, batch = divmod(step, len(split) // part.batch_size)
        positions = batch * part.batch_size + chunk
        with lock:
            order = order_of(epoch)
        return _Selection(
            np.where(chunk == PADDING, PADDING, order[batch * distinct + chunk % distinct]),
            sampling.uniform(seed, epoch, positions, crop.DRAWS),
            lambda attempt: sampling.substitutes(seed, epoch, positions, attempt, len(split)),
        )

    return _Pipeline(split, crop, part, select).batches(steps)


def evaluation_batches(split: Split, crop: CenterCrop, part: Part) -> Iterator[Batch]:
    """Every example once, in order. Each host gets as many batches, and the last is padded."""

    def select(step: int, chunk: NDArray[np.int64]) -> _Selection:
        examples = step * part.batch_size + chunk
        return _Selection(
            np.where((chunk == PADDING) | (examples >= len(split)), PADDING, examples),
            np.zeros((len(chunk), 0)),
            lambda _: np.full(len(chunk), PADDING),
        )

    steps = range(math.ceil(len(split) / part.batch_size))
    return _Pipeline(split, crop, part, select).batches(steps)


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
        self._part = part
        self._select = select
        self._chunks = reading.chunks(part.slots.ravel())
        self._failure: DataError | None = None

    def batches(self, steps: range) -> Iterator[Batch]:
        shape = self._part.slots.shape
        iterator = self._dataset(steps).as_numpy_iterator()
        for step in steps:
            try:
                images, labels = self._next(iterator)
            except tf.errors.OpError:
                # Damage inside an image shows only in decoding, and tf.data does not say in which.
                again = self._dataset(range(step, step + 1), careful=True)
                images, labels = self._next(again.as_numpy_iterator())
                iterator = self._dataset(range(step + 1, steps.stop)).as_numpy_iterator()
            yield images.reshape(shape + images.shape[2:]), labels.reshape(shape)

    def _next(self, iterator: Iterator[Batch]) -> Batch:
        try:
            return next(iterator)
        except tf.errors.OpError:
            if self._failure:
                raise self._failure from None
            raise

    def _dataset(self, steps: range, careful: bool = False) -> tf.data.Dataset:
        chunks = len(self._chunks)

        def load(number: np.int64) -> list[NDArray[Any]]:
            step, chunk = divmod(int(number), chunks)
            try:
                return list(self._load(self._select(step, self._chunks[chunk]), careful))
            except DataError as error:
                self._failure = error
                raise

        def read(number: tf.Tensor) -> decoding.Example:
            specs = decoding.EXAMPLES_SPEC
            columns = tf.numpy_function(load, [number], [spec.dtype for spec in specs])
            return decoding.Example(
                *(tf.ensure_shape(c, spec.shape) for c, spec in zip(columns, specs, strict=True))
            )

        def decode(examples: decoding.Example) -> tuple[tf.Tensor, tf.Tensor]:
            types = tf.uint8, tf.int32
            return tf.map_fn(
                self._decode, examples, parallel_iterations=1, fn_output_signature=types
            )

        cores, size = self._part.cores, self._part.slots.size
        tasks = size // math.gcd(size, _IMAGES_A_TASK)
        as_written = tf.autograph.experimental.do_not_convert
        options = tf.data.Options()
        options.deterministic = True
        options.autotune.enabled = False  # Its buffers grow with time; these stay as they are.
        options.threading.private_threadpool_size = cores  # Any more would spin, looking for work.
        options.threading.max_intra_op_parallelism = 1
        return (
            tf.data.Dataset.range(steps.start * chunks, steps.stop * chunks)
            # Reading waits on threads of its own, so that slow storage never holds up decoding.
            .map(as_written(read), reading.PARALLEL_CHUNKS, use_unbounded_threadpool=True)
            .unbatch()
            .batch(size // tasks, drop_remainder=True)
            # More than a batch is under way, so that no core waits for a batch's slowest image.
            .map(as_written(decode), tasks + cores)
            .batch(tasks, drop_remainder=True)
            .prefetch(_PREFETCHED_BATCHES)
            .with_options(options)
        )

    def _load(self, selection: _Selection, careful: bool) -> decoding.Example:
        """Reads a chunk, and chooses its crops. If `careful`, it tries each crop out."""
        examples, found = selection.examples.copy(), [pictures.BLANK] * len(selection.examples)
        pending = np.flatnonzero(examples != PADDING)
        for attempt in range(_SUBSTITUTIONS):
            bad = []
            contents = reading.read(self._split, examples[pending])
            for slot, content in zip(pending.tolist(), contents, strict=True):
                try:
                    picture = pictures.look(content, self._crop.upright)
                    if careful:
                        alone = self._with_crops([picture], selection.draws[[slot]], examples[:1])
                        decoding.try_out(picture, self._crop.upright, alone.window[0])
                    found[slot] = picture
                except BadImageError as error:
                    name, reason = self._split.name(examples[slot]), str(error)
                    self._part.on_bad_image(name, reason)
                    bad.append(slot)
            if not bad:
                labels = np.where(examples == PADDING, PADDING, self._split.labels[examples])
                return self._with_crops(found, selection.draws, labels)
            examples[bad] = selection.substitutes(attempt)[bad]
            pending = np.array([slot for slot in bad if examples[slot] != PADDING], np.int64)
        raise DataError(
            f"{_SUBSTITUTIONS} images in a row are bad, such as {name}: {reason}. "
            "Restore the data or its storage, then run the same command."
        )

    def _with_crops(
        self, found: list[Picture], draws: NDArray[np.float64], labels: NDArray[Any]
    ) -> decoding.Example:
        """The result holds one array for each field."""
        sizes = np.array([(picture.height, picture.width) for picture in found])
        if isinstance(self._crop, RandomCrop):
            windows, flips = self._crop.choose(sizes, draws)
        else:
            windows, flips = np.hstack([np.zeros_like(sizes), sizes]), np.zeros(len(sizes), bool)
        return decoding.Example(
            content=np.array([picture.content for picture in found], object),
            decoder=np.array([picture.decoder for picture in found], np.int32),
            window=windows.astype(np.int32),
            flip=flips,
            label=labels.astype(np.int32),
        )

    def _decode(self, example: decoding.Example) -> tuple[tf.Tensor, tf.Tensor]:
        if isinstance(self._crop, RandomCrop):
            return decoding.training_image(example, self._crop), example.label
        return decoding.evaluation_image(example, self._crop), example.label
