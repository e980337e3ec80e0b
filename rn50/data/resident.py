"""`data.resident`: batches from images that were decoded once and stay on the devices."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import NamedSharding

from input_pipeline import sampling
from input_pipeline.loading import preloading
from input_pipeline.names import TRAIN
from input_pipeline.options import flag
from rn50.cluster import host
from rn50.config import Config, DataConfig
from rn50.data.batches import StreamedBatches, pipeline
from rn50.data.dataset import Dataset
from rn50.errors import InputError
from rn50.parallel.cropping import CROP_MEMORY_PER_PIXEL, Resize
from rn50.parallel.layout import Layout
from rn50.parallel.reduction import AXIS
from rn50.parallel.replicas import HostBatch
from rn50.parallel.resident import ResidentImages, split_over
from rn50.parallel.state import DeviceBatch
from rn50.reporting import console
from rn50.startup.devices import Devices
from rn50.supervision import job
from rn50.text import in_units

_log = logging.getLogger(__name__)
_HEADROOM_BYTES = 2**29  # On a GPU, for compiling and for gaps between buffers.
_HOST_FRACTION = 0.8  # Of the free memory, which virtual devices share.
_MOST_STEPS_AT_ONCE, _CUT_BYTES = 32, 2**27
_COPIES_OF_A_CUT = 6  # That in use, the next, and the buffers of its exchange.
_CACHE_FRACTION = 0.25  # Of the free memory: the most that decoded validation images may take.


class ResidentBatches(StreamedBatches):
    """The same batches, already on this process's devices where those hold their images.

    All processes must make the same calls, since sharded images are exchanged between them.
    """

    def __init__(self, config: Config, dataset: Dataset, layout: Layout, cores: int) -> None:
        super().__init__(config, dataset, layout, cores)
        self._validation: list[HostBatch] = []
        self._unusable: preloading.Bad = {}

    @functools.cached_property
    def _split(self) -> NamedSharding:
        return split_over(jax.local_devices())

    def load(self, sizes: Sequence[int], devices_on_host: int) -> None:
        """Loads what training at those sizes needs, or raises `InputError` if that cannot fit.

        Call it once the largest step has run, so that the devices know how much that takes.
        """
        if streamed := [size for size in sizes if self.streams_at(size)]:
            _require_tensorflow(max(streamed))
        whole, manifest = self._dataset.whole_images, self._dataset.manifest
        batches = 1
        if whole and manifest:
            count = len(manifest.train) if len(streamed) < len(sizes) else 0
            footprint = Footprint(
                self._config.data,
                self._layout,
                ResidentImages(count, whole.shape),
                len(manifest.validation),
            )
            room = min(job.gather("room", free_bytes(jax.local_devices(), devices_on_host)))
            footprint.require_fit(room)
            self._kept = footprint.store_in(room)
            how = f"sharded over {n} devices" if (n := self._kept.shards) > 1 else "whole"
            held = in_units(self._kept.device_bytes + footprint.validation_bytes)
            _log.info(f"Loading the images into device memory, {how}: {held} on each.")
            if count:
                self._load_training(whole)
            batches = math.ceil(len(manifest.validation) / self._layout.batch_size)
        with console.showing_progress("loading the images") as progress:
            for batch in super().evaluation():
                self._validation.append(DeviceBatch(*jax.device_put(batch, self._split)))
                progress("Loading the validation images", len(self._validation), batches)

    def streams_at(self, size: int) -> bool:
        """Whether the batches of that image size still come from the host."""
        return bool(self._dataset.manifest) and self._config.data.source_at(size) != "devices"

    def training(self, steps: range, size: int) -> Iterator[HostBatch]:
        """The batches of those steps, at that image size."""
        if self._dataset.manifest is None:  # Synthetic data is one batch.
            batch = jax.device_put(next(super().training(steps, size)), self._split)
            return itertools.repeat(DeviceBatch(*batch), len(steps))
        if self.streams_at(size):
            return super().training(steps, size)
        return itertools.islice(self._cut_from(steps.start, size), len(steps))

    def evaluation(self) -> Iterator[HostBatch]:
        """The batches that hold every validation image once."""
        return iter(self._validation) if self._validation else super().evaluation()

    def _load_training(self, whole: preloading.WholeImages) -> None:
        own: preloading.Bad = {}

        def read(examples: np.ndarray) -> np.ndarray:
            pixels, bad = whole.read(examples, self._cores)
            own.update(bad)
            return pixels

        with console.showing_progress("loading the images") as progress:
            advance = functools.partial(progress, "Loading the training images")
            self._images = self._kept.load(jax.local_devices(), read, advance)
        for example, reason in own.items():
            self._part(TRAIN).on_bad_image(whole.split.name(example), reason)
        self._unusable = dict(itertools.chain(*job.gather("loaded", list(own.items()))))

    def _cut_from(self, start: int, size: int) -> Iterator[DeviceBatch]:
        """One call cuts several steps' batches, while a thread chooses the next call's crops."""
        config, whole = self._config, self._dataset.whole_images
        assert whole is not None
        crop, part = self._random_crop(size), self._part(TRAIN)
        which = len(whole.split), config.batch_size, config.seed, config.data.repeats
        select, count = sampling.for_training(*which), steps_at_once(self._layout, size)
        resize = (
            None if whole.is_uncropped(crop) else Resize(size, crop.antialias, not whole.squares)
        )
        cut = jax.pmap(
            functools.partial(self._kept.batches, resize, config.augment.needs_examples), AXIS
        )

        def crops_from(first: int) -> preloading.Crops:
            crops = whole.crops(select, crop, part, range(first, first + count), self._unusable)
            return jax.device_put(jax.tree.map(lambda a: a.swapaxes(0, 1), crops), self._split)

        with ThreadPoolExecutor(1, "crops") as thread:
            coming = thread.submit(crops_from, start)
            for following in itertools.count(start + count, count):
                crops, coming = coming.result(), thread.submit(crops_from, following)
                yield from cut(self._images, crops)


def free_bytes(devices: Sequence[jax.Device], devices_on_host: int) -> int:
    """The memory that each of those devices has left, beside the most that it has yet used."""
    if all(stats := [device.memory_stats() for device in devices]):
        return min(s["bytes_limit"] - s["peak_bytes_in_use"] for s in stats) - _HEADROOM_BYTES
    return int(_HOST_FRACTION * host.read_memory().free / devices_on_host)


def steps_at_once(layout: Layout, size: int) -> int:
    """How many steps' batches one call cuts. They share the host's work for it."""
    fitting = _CUT_BYTES // (layout.device_batch_size * 3 * size**2)
    return max(1, min(_MOST_STEPS_AT_ONCE, fitting))


@dataclasses.dataclass(frozen=True)
class Footprint:
    """A dataset's bytes on each device, when it is kept there."""

    data: DataConfig
    layout: Layout
    train: ResidentImages  # Unsharded.
    validation_count: int

    @property
    def validation_bytes(self) -> int:
        """Of the validation images, which are kept as each device's part of their batches."""
        batches = math.ceil(self.validation_count / self.layout.batch_size)
        return batches * self.layout.device_batch_size * 3 * self.data.eval_size**2

    @property
    def working_bytes(self) -> int:
        """Of the batches that have been cut ahead, and of cutting them."""
        layout, sizes = self.layout, (*self.data.early_sizes, self.data.train_size)
        cut = max(steps_at_once(layout, s) * layout.device_batch_size * 3 * s**2 for s in sizes)
        pixels = layout.device_batch_size // layout.microbatches * math.prod(self.train.shape)
        return _COPIES_OF_A_CUT * cut + CROP_MEMORY_PER_PIXEL * pixels

    def store_in(self, room: int) -> ResidentImages:
        """The training images whole on each device if they take half the room, or else sharded."""
        is_small = 2 * self.total_bytes(self.train) <= room
        return (
            self.train if is_small else dataclasses.replace(self.train, shards=self.layout.devices)
        )

    def total_bytes(self, store: ResidentImages) -> int:
        """All that a device holds with that store."""
        return store.device_bytes + self.validation_bytes + self.working_bytes

    def exchanged_bytes(self, store: ResidentImages, size: int) -> int:
        """The crops that a device sends to the others for one step at that size."""
        return self.layout.device_batch_size * 3 * size**2 * (store.shards - 1) // store.shards

    def require_fit(self, room: int) -> None:
        """Raises `InputError`, with the sizes and the remedies, unless it fits in that room."""
        if (needed := self.total_bytes(self.store_in(room))) <= room:
            return
        (height, width), devices = self.train.shape, self.layout.devices
        shared = self.train.device_bytes + devices * self.validation_bytes
        remedies = [f"Stream them with {flag('resident', False)}"]
        if (spare := room - self.working_bytes) > 0:
            remedies.append(f"use {max(devices + 1, math.ceil(shared / spare))} devices or more")
        if (spare := spare - self.validation_bytes) > 0:
            side = math.isqrt(spare // (3 * math.ceil(self.train.count / devices))) // 8 * 8
            remedies += [f"prepare squares with --decoded_side={side}"] * bool(side)
        raise InputError(
            f"The images do not fit in device memory. {self.train.count:,} training images of "
            f"{width} x {height} and {self.validation_count:,} validation images take "
            f"{in_units(shared)}. With its batches, each of {devices} would hold "
            f"{in_units(needed)}, and has {in_units(max(room, 0))} left beside the training step. "
            f"{', or '.join(remedies)}."
        )


def batches_for(
    config: Config, dataset: Dataset, layout: Layout, devices: Devices
) -> StreamedBatches:
    """A run's batches, from the source that its config chooses."""
    if config.data.resident:
        return ResidentBatches(config, dataset, layout, devices.cores)
    cache_bytes = min(1e9 * config.data.eval_cache_gb, _CACHE_FRACTION * host.read_memory().free)
    return StreamedBatches(
        config, dataset, layout, devices.cores, cache_bytes / devices.tasks_on_host
    )


def _require_tensorflow(size: int) -> None:
    """Asks now, and not when the run gets to that size."""
    try:
        pipeline()
    except ModuleNotFoundError as error:
        raise InputError(
            f"Training at {size} px streams from the originals, which needs {error.name}. Install "
            f"it, or take that size from the squares too with {flag('decoded_max_size', size)}."
        ) from error
