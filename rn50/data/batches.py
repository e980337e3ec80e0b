"""A process's part of each batch, streamed from storage and sent to its devices ahead of need."""

import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np

from input_pipeline import sampling
from input_pipeline.images.colors import Colors
from input_pipeline.images.crops import CenterCrop, RandomCrop
from input_pipeline.loading import preloading
from input_pipeline.loading.square_store import Squares
from input_pipeline.names import TRAIN, VALIDATION
from input_pipeline.sampling import PADDING, Part
from rn50.config import Config
from rn50.data.dataset import Dataset
from rn50.errors import InputError, RunError, StorageError
from rn50.models.spec import Preprocessing
from rn50.parallel.cropping import Uncropped
from rn50.parallel.layout import Layout
from rn50.parallel.replicas import HostBatch, Replicas
from rn50.parallel.state import DeviceBatch
from rn50.supervision import job

BATCHES_IN_FLIGHT = 2
_Arrays = tuple[np.ndarray, ...]
_log = logging.getLogger(__name__)


class BadImage(NamedTuple):
    """An image that could not be read or decoded, and why."""

    split: str
    name: str
    reason: str


class StreamedBatches:
    """This process's part of a layout's batches, read with `cores` threads.

    It keeps the first `cache_bytes` of the validation batches, so that they are decoded only once.
    """

    def __init__(
        self, config: Config, dataset: Dataset, layout: Layout, cores: int, cache_bytes: float = 0
    ) -> None:
        self._config, self._dataset, self._layout = config, dataset, layout
        self._preprocessing = Preprocessing.of(config.data)
        self._slots = layout.slots(job.launch.process)
        self._cores = cores
        self._bad: collections.deque[BadImage] = collections.deque()
        self._cache_bytes = cache_bytes
        self._cached: list[_Arrays] = []

    def load(self, sizes: Sequence[int], devices_on_host: int) -> None:
        """Loads what the devices are to hold for training at those sizes, which here is nothing."""

    def streams_at(self, size: int) -> bool:
        """Whether the batches of that image size come from the host, which all of these do."""
        return True

    def training(self, steps: range, size: int) -> Iterator[HostBatch]:
        """The batches of those steps, at that image size."""
        config, manifest, squares = self._config, self._dataset.manifest, self._squares_at(size)
        if manifest is None:
            ids = (self._slots.astype(np.int32),) * config.augment.needs_examples
            return itertools.repeat(self._noise(self._slots, size) + ids, len(steps))
        crop, part = self._random_crop(size), self._part(TRAIN)
        which = crop, part, config.seed, steps, config.data.repeats
        if not squares:
            return pipeline().training_batches(manifest.train, *which)
        uncropped = functools.partial(self._uncropped, size)
        return itertools.starmap(
            uncropped, pipeline().square_batches(manifest.train, squares, *which)
        )

    def evaluation(self) -> Iterator[HostBatch]:
        """The batches that hold every validation image once."""
        if self._dataset.manifest is None:
            yield self._noise(self._slots, self._preprocessing.eval_size)
            return
        read = (preloading if self._config.data.resident else pipeline()).evaluation_batches
        split, crop = self._dataset.manifest.validation, center_crop(self._preprocessing)
        yield from self._cached
        for batch in read(split, crop, self._part(VALIDATION), first=len(self._cached)):
            if (len(self._cached) + 1) * batch[0].nbytes <= self._cache_bytes:
                self._cached.append(batch)
            yield batch
        _log.debug(f"{len(self._cached)} validation batches are kept decoded.")

    def sample(self, count: int) -> _Arrays:
        """The first images of the first epoch, with their labels, cut as evaluation would cut them.

        They have the training size. There are fewer if some are bad, or the split is smaller.
        """
        size = self._preprocessing.train_size
        if self._dataset.manifest is None:
            return self._noise(np.arange(count), size)
        split = self._dataset.manifest.train
        examples = sampling.epoch_order(self._config.seed, 0, len(split))[:count]
        crop = center_crop(dataclasses.replace(self._preprocessing, eval_size=size))
        images, bad = preloading.center_crops(split, examples, crop, self._cores)
        is_good = ~np.isin(examples, list(bad))
        return images[is_good], split.labels[examples[is_good]]

    def blank(self, size: int, training: bool) -> HostBatch:
        """Zeros in the form of a batch of that image size."""
        shape = self._slots.shape
        numbers = [np.zeros(shape, np.int32)] * (1 + (training and self._part(TRAIN).with_ids))
        if training and (squares := self._squares_at(size)):
            pixels = np.zeros((*shape, squares.side, squares.side, 3), np.uint8)
            boxes, flips = np.ones((*shape, 4), np.float32), np.zeros(shape, bool)
            return self._uncropped(size, pixels, boxes, flips, *numbers)
        return np.zeros((*shape, size, size, 3), np.uint8), *numbers

    def bad_images(self) -> list[BadImage]:
        """The bad images that were met since the last call."""
        return sorted({self._bad.popleft() for _ in range(len(self._bad))})

    def _part(self, split: str) -> Part:
        def note(name: str, reason: str) -> None:
            self._bad.append(BadImage(split, name, reason))

        with_ids = split == TRAIN and self._config.augment.needs_examples
        return Part(self._slots, self._layout.batch_size, self._cores, note, with_ids)

    def _random_crop(self, size: int) -> RandomCrop:
        data, view = self._config.data, center_crop(self._preprocessing)
        shape = data.crop_min_area, data.crop_max_aspect, data.flip, data.antialias
        return RandomCrop(size, *shape, view.upright, view.colors, view.whole_above_aspect)

    def _squares_at(self, size: int) -> Squares | None:
        return self._dataset.squares if self._config.data.source_at(size) == "squares" else None

    def _uncropped(self, size: int, *arrays: np.ndarray) -> Uncropped:
        squares, boxes, flips, labels, *ids = arrays
        return Uncropped(squares, boxes, flips, labels, size, self._config.data.antialias, *ids)

    def _noise(self, slots: np.ndarray, size: int) -> _Arrays:
        images = np.zeros((slots.size, size, size, 3), np.uint8)
        labels = np.full(slots.size, PADDING, np.int32)
        for slot in np.flatnonzero(slots != PADDING):
            draws = sampling.uniform(self._config.seed, 0, slots.ravel()[[slot]], 1 + 3 * size**2)[
                0
            ]
            labels[slot] = draws[0] * len(self._dataset.classes)
            images[slot] = (draws[1:] * 256).reshape(size, size, 3)
        return images.reshape(*slots.shape, size, size, 3), labels.reshape(slots.shape)


class PrefetchBuffer:
    """Starts each batch's transfer to the devices a step early, so that it overlaps the work.

    With `spare`, a failed read has the job save and stop. Other processes may have launched steps
    that this one has not, so it reads that many batches further ahead, and can still take those.
    """

    def __init__(
        self, batches: Iterable[HostBatch], replicas: Replicas, spare: int | None = None
    ) -> None:
        self.failure: RunError | None = None
        self._source: Iterator[HostBatch] | None = iter(batches)
        self._place = replicas.place
        self._spare = spare
        self._start = job.step
        self._on_host: collections.deque[HostBatch] = collections.deque()
        self._on_devices: collections.deque[DeviceBatch] = collections.deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DeviceBatch:
        while len(self._on_devices) < BATCHES_IN_FLIGHT and (self._source or self._on_host):
            self._read_ahead()
            if self._on_host:
                self._on_devices.append(self._place(self._on_host.popleft()))
        if not self._on_devices:
            raise StopIteration
        return self._on_devices.popleft()

    def _read_ahead(self) -> None:
        job.phase("reading data")
        try:
            while self._source and len(self._on_host) <= (self._spare or 0):
                self._on_host.append(next(self._source))
        except StopIteration:
            self._source = None
        except (InputError, StorageError) as error:
            if self._spare is None or job.step == self._start:  # There is nothing to save.
                raise
            self._source, self.failure = None, error
            job.request(f"{job.launch.name}: {error}")


def center_crop(own: Preprocessing) -> CenterCrop:
    """How evaluation cuts an image."""
    colors, bicubic = (
        Colors.of(own.transparency, own.pixel_range),
        own.eval_interpolation == "bicubic",
    )
    return CenterCrop(
        own.eval_size,
        own.eval_resize,
        own.exif_orientation,
        bicubic,
        colors,
        own.whole_above_aspect,
    )


def pipeline() -> ModuleType:
    """The tf.data pipeline. It is imported when it is needed, since a resident run may lack it."""
    from input_pipeline.loading import batches  # noqa: PLC0415

    return batches
