"""Joins `input_pipeline` to the trainer: opens the data that a config names, and batches it."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from input_pipeline import sources, synthetic
from input_pipeline.crops import CenterCrop, RandomCrop
from input_pipeline.errors import DataError
from input_pipeline.index import Index
from input_pipeline.names import TRAIN, VALIDATION
from input_pipeline.parallel import Progress
from rn50 import files, paths
from rn50.cluster.peers import Peers
from rn50.config import Config, DataConfig
from rn50.errors import InputError
from rn50.reporting.console import Bar
from rn50.training.bad_images import BadImage

if TYPE_CHECKING:
    from input_pipeline.batches import Part

_log = logging.getLogger(__name__)

_PROGRESS_LINE_SECONDS = 10

HostBatch = tuple[NDArray[np.uint8], NDArray[np.int32]]


def locate(data: DataConfig) -> sources.Source | None:
    """None stands for synthetic data. This is quick, so that a wrong path is reported early."""
    if data.path == synthetic.NAME:
        return None
    with as_input_errors():
        return sources.locate(data.path, data.validation_path, data.validation_labels)


def locate_files(data: DataConfig) -> sources.Source:
    if source := locate(data):
        return source
    raise InputError(f"{data.path} is noise that training makes as it goes. Give a dataset's path.")


def scan(source: sources.Source, peers: Peers) -> Index:
    with showing_progress("indexing", peers) as progress:
        return source.index(paths.cache_dir("indexes"), progress)


def holding_out(index: Index, data: DataConfig) -> Index:
    """The index, with a validation split if it has none."""
    if len(index.validation):
        return index
    return sources.with_holdout(index, data.holdout_fraction, data.holdout_seed)


@dataclasses.dataclass(frozen=True)
class Dataset:
    config: Config
    index: Index | None

    @classmethod
    def for_training(cls, config: Config, source: sources.Source | None, peers: Peers) -> Self:
        if source is None:
            return cls(config, None)
        if source.is_only_validation:
            raise InputError(
                f"{config.data.path} holds only a validation split, {source.train.paths[0].name}. "
                "Give the training images as data.path, and these as data.validation_path."
            )
        index = scan(source, peers)
        if len(index.classes) < 2:
            raise InputError(
                f"{source.train.paths[0]} has only the class {index.classes[0]}. "
                "Give a folder that holds a folder for each class."
            )
        return cls(config, holding_out(index, config.data))

    @classmethod
    def open(cls, config: Config, source: sources.Source | None, peers: Peers) -> Self:
        """The leader scans first, and the others then find its index in the cache."""
        if not peers.is_leader:
            peers.barrier("indexed")
        dataset = cls.for_training(config, source, peers)
        if peers.is_leader:
            peers.barrier("indexed")
        return dataset

    def describe(self) -> files.Json:
        index = self.index
        return {
            "format": index.format if index else synthetic.NAME,
            "train": len(index.train) if index else synthetic.TRAIN_COUNT,
            "validation": len(index.validation) if index else self.config.batch_size,
            "fingerprint": index.fingerprint() if index else synthetic.NAME,
            "classes": list(index.classes if index else map(str, range(synthetic.CLASSES))),
            "notes": list(index.notes if index else ()),
        }


class HostBatches:
    """The part of each batch that fills `slots`, read with `cores` threads."""

    def __init__(self, dataset: Dataset, slots: NDArray[np.int64], cores: int) -> None:
        self._config, self._index = dataset.config, dataset.index
        self._slots = slots
        self._cores = cores
        self._bad: collections.deque[BadImage] = collections.deque()

    def training(self, steps: range, size: int) -> Iterator[HostBatch]:
        config, data = self._config, self._config.data
        if self._index is None:
            batch = synthetic.batch(self._slots, size, config.seed)
            yield from itertools.repeat(batch, len(steps))
            return
        from input_pipeline import batches  # It imports TensorFlow, which is slow.

        shape = data.crop_min_area, data.crop_max_aspect
        crop = RandomCrop(size, *shape, data.flip, data.antialias, data.exif_orientation)
        with as_input_errors():
            yield from batches.training_batches(
                self._index.train, crop, self._part(TRAIN), config.seed, steps, data.repeats
            )

    def evaluation(self) -> Iterator[HostBatch]:
        data = self._config.data
        if self._index is None:
            yield synthetic.batch(self._slots, data.eval_size, self._config.seed)
            return
        from input_pipeline import batches

        resize = round(data.eval_size / data.eval_crop_fraction)
        bicubic = data.eval_interpolation == "bicubic"
        crop = CenterCrop(data.eval_size, resize, data.exif_orientation, bicubic)
        with as_input_errors():
            yield from batches.evaluation_batches(
                self._index.validation, crop, self._part(VALIDATION)
            )

    def bad_images(self) -> list[BadImage]:
        """Those met since the last call."""
        return sorted({self._bad.popleft() for _ in range(len(self._bad))})

    def _part(self, split: str) -> "Part":
        from input_pipeline.batches import Part

        def note(name: str, reason: str) -> None:
            self._bad.append(BadImage(split, name, reason))

        return Part(self._slots, self._config.batch_size, self._cores, note)


@contextlib.contextmanager
def showing_progress(phase: str | None, peers: Peers) -> Iterator[Progress]:
    """A bar on a terminal, and now and then a line elsewhere. Work that advances is no stall."""
    next_line, lock = time.monotonic() + 2, threading.Lock()

    def advance() -> None:
        if phase:  # Or else the work keeps its own deadlines.
            peers.phase(phase)

    def progress(title: str, done: int, total: int) -> None:
        nonlocal next_line
        with lock:
            advance()
            bar.update(title, done, total)
            if not bar.wanted and time.monotonic() > next_line:
                next_line = time.monotonic() + _PROGRESS_LINE_SECONDS
                _log.info(f"{title}: {done / total:.0%}")

    advance()
    with as_input_errors(), Bar.shown() as bar:
        yield progress


@contextlib.contextmanager
def as_input_errors() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise InputError(str(error)) from error
