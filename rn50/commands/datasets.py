"""Joins `input_pipeline` to the trainer: opens the data that a config names, and batches it."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from input_pipeline import sources, synthetic
from input_pipeline.crops import CenterCrop, RandomCrop
from input_pipeline.errors import DataError
from input_pipeline.index import Index
from rn50 import files, paths
from rn50.cluster.peers import Peers
from rn50.config import Config
from rn50.errors import InputError
from rn50.reporting.console import Bar

_log = logging.getLogger(__name__)

_PROGRESS_LINE_SECONDS = 10

HostBatch = tuple[NDArray[np.uint8], NDArray[np.int32]]


def locate(config: Config) -> sources.Source | None:
    """None stands for synthetic data. This is quick, so that a wrong path is reported early."""
    with _as_input_errors():
        return None if config.data.path == synthetic.NAME else sources.locate(config.data.path)


@dataclasses.dataclass(frozen=True)
class Dataset:
    config: Config
    index: Index | None

    @classmethod
    def open(cls, config: Config, source: sources.Source | None, peers: Peers) -> "Dataset":
        """The leader scans first, and the others then find its index in the cache."""
        if not peers.is_leader:
            peers.barrier("indexed")
        index = scan(source, peers)
        if peers.is_leader:
            peers.barrier("indexed")
        return cls(config, index)

    def describe(self) -> files.Json:
        index = self.index
        return {
            "format": index.format if index else synthetic.NAME,
            "train": len(index.train) if index else synthetic.TRAIN_COUNT,
            "validation": len(index.validation) if index else self.config.batch_size,
            "fingerprint": index.fingerprint() if index else synthetic.NAME,
            "classes": list(index.classes if index else map(str, range(synthetic.CLASSES))),
        }


@dataclasses.dataclass(frozen=True)
class HostBatches:
    """The part of each batch that fills `slots`, read with `cores` threads."""

    dataset: Dataset
    slots: NDArray[np.int64]
    cores: int

    def training(self, steps: range) -> Iterator[HostBatch]:
        config, data, index = self.dataset.config, self.dataset.config.data, self.dataset.index
        if index is None:
            batch = synthetic.batch(self.slots, data.train_size, config.seed)
            yield from itertools.repeat(batch, len(steps))
            return
        from input_pipeline import batches  # It imports TensorFlow, which is slow.

        crop = RandomCrop(
            data.train_size, data.crop_min_area, data.crop_max_aspect, data.flip, data.antialias
        )
        part = batches.Part(self.slots, config.batch_size, self.cores)
        with _as_input_errors():
            yield from batches.training_batches(index.train, crop, part, config.seed, steps)

    def evaluation(self) -> Iterator[HostBatch]:
        config, data, index = self.dataset.config, self.dataset.config.data, self.dataset.index
        if index is None:
            yield synthetic.batch(self.slots, data.eval_size, config.seed)
            return
        from input_pipeline import batches

        crop = CenterCrop(data.eval_size, round(data.eval_size / data.eval_crop_fraction))
        part = batches.Part(self.slots, config.batch_size, self.cores)
        with _as_input_errors():
            yield from batches.evaluation_batches(index.validation, crop, part)


def scan(source: sources.Source | None, peers: Peers) -> Index | None:
    if source is None:
        return None
    next_line = time.monotonic() + 2

    def progress(title: str, done: int, total: int) -> None:
        nonlocal next_line
        peers.phase("indexing")  # A scan that advances is no stall.
        bar.update(title, done, total)
        if not bar.wanted and time.monotonic() > next_line:
            next_line = time.monotonic() + _PROGRESS_LINE_SECONDS
            _log.info(f"{title}: {done / total:.0%}")

    peers.phase("indexing")
    with _as_input_errors(), Bar.shown() as bar:
        return source.index(paths.cache_dir("indexes"), progress)


@contextlib.contextmanager
def _as_input_errors() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise InputError(str(error)) from error
