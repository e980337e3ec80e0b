"""A config's data as a run takes it: its manifest, and any decoded squares."""

import dataclasses
import logging
from typing import Any

from input_pipeline.errors import DataError, naming_unreadable_files
from input_pipeline.formats import tfds
from input_pipeline.images.colors import Colors
from input_pipeline.indexing.sources import Source
from input_pipeline.loading import square_store, survey
from input_pipeline.loading.preloading import WholeImages
from input_pipeline.loading.square_store import Squares
from input_pipeline.manifest import Manifest, Split
from input_pipeline.options import flag
from rn50 import files
from rn50.config import DataConfig
from rn50.errors import InputError
from rn50.run_folder.manifest import RunManifest
from rn50.store import with_retries

SYNTHETIC = "synthetic"  # As `data.path`: one batch of noise, repeated.
_IMAGENET_CLASSES, _IMAGENET_IMAGES = 1000, 1_281_167  # So that an epoch of noise is as long.
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Data that has been indexed and split. With no manifest, it is synthetic."""

    manifest: Manifest | None = None
    squares: Squares | None = None  # Of the training split, if the config trains on them.
    whole_images: WholeImages | None = None  # What the devices are to hold, with `data.resident`.
    kept: RunManifest | None = None  # What the run stores of it.

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of its classes, in label order."""
        return self.manifest.classes if self.manifest else tuple(map(str, range(_IMAGENET_CLASSES)))

    @property
    def train_count(self) -> int:
        """How many training images it has."""
        return len(self.manifest.train) if self.manifest else _IMAGENET_IMAGES

    @property
    def class_counts(self) -> list[int]:
        """How many training images each class has. Synthetic data gives none."""
        return self.manifest.class_counts(self.manifest.train) if self.manifest else []

    @property
    def label_sets(self) -> tuple[tuple[int, ...], ...]:
        """Each label's classes, if the data is multi-label."""
        return self.manifest.label_sets if self.manifest else ()

    def describe(self, batch_size: int) -> files.Json:
        """The counts, classes and fingerprint that a run records in its `config.json`."""
        manifest = self.manifest
        return {
            "format": manifest.format if manifest else SYNTHETIC,
            "train": self.train_count,
            "validation": len(manifest.validation) if manifest else batch_size,
            "fingerprint": manifest.fingerprint() if manifest else SYNTHETIC,
            "validation_fingerprint": manifest.validation_fingerprint() if manifest else SYNTHETIC,
            "classes": list(self.classes),
            "notes": list(manifest.notes if manifest else ()),
            "decoded_side": self.squares.side if self.squares else None,
        }


def squares_in(source: Source, listed: Split, train: Split) -> Squares | None:
    """The decoded squares of `train`, which is some of the `listed` images, if the data has any."""
    folder = source.train.paths[0] / square_store.FOLDER
    with naming_unreadable_files():
        if source.train.format is tfds and with_retries(folder.exists):
            return with_retries(Squares.open, folder, listed).of_subset(listed, train)
    return None


def color_settings(
    data: DataConfig, source: Source, manifest: Manifest, has_squares: bool = False
) -> dict[str, Any]:
    """The pixel range of the training images, or the settings that they were prepared by."""
    with naming_unreadable_files():
        is_prepared = source.train.format is tfds
        prepared = is_prepared and with_retries(tfds.prepared_colors, source.train.paths[0])
        if prepared and has_squares:
            return {f"data.{key}": value for key, value in prepared._asdict().items()}
        if data.pixel_range != "auto":
            return {}
        if prepared and isinstance(prepared.pixel_range, tuple):
            found: tuple[float, float] | None = prepared.pixel_range
        else:
            found = None if manifest.is_imagenet else survey.pixel_range(manifest.train)
        survey.require_visible(manifest.validation, found or "auto")
    if found:
        _log.info(f"16-bit and float pixels are scaled by data.pixel_range={found}.")
    return {"data.pixel_range": found or "auto"}


def whole_images(
    data: DataConfig, source: Source, train: Split, squares: Squares | None
) -> WholeImages:
    """What the devices are to hold. Raises `InputError` if the images differ in size."""
    colors = Colors.of(data.transparency, data.pixel_range)
    with naming_unreadable_files():
        try:
            return WholeImages.of(train, data.exif_orientation, squares, colors)
        except DataError as error:
            if not (source.train.paths[0] / square_store.FOLDER).exists():
                raise
            raise InputError(
                f"data.resident would keep the decoded squares of {data.path}, and "
                f"data.decoded_max_size={data.decoded_max_size} trains on none of them. Add "
                f"{flag('decoded_max_size', data.train_size)}."
            ) from error
