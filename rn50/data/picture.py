"""Draws a training batch as the model sees it, and below it some validation images."""

import dataclasses
from collections.abc import Iterable

import jax
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from input_pipeline.images import pictures
from input_pipeline.manifest import Manifest
from rn50 import text
from rn50.cluster import host
from rn50.config import Config
from rn50.data.batches import StreamedBatches
from rn50.data.dataset import Dataset
from rn50.models.classifier import Classifier
from rn50.models.spec import ModelSpec
from rn50.outputs import Output
from rn50.parallel.layout import Layout
from rn50.parallel.replicas import HostBatch
from rn50.parallel.state import DeviceBatch
from rn50.startup import runtime
from rn50.supervision import job
from rn50.training import augmentation
from rn50.weights import classes

_COLUMNS, _TRAINING_ROWS = 8, 3
_TILE, _LINE, _GAP = 160, 18, 6
_LEAST_FRACTION = 0.05

_Tile = tuple[np.ndarray, str]


def draw(config: Config, manifest: Manifest, output: Output) -> None:
    """Writes a PNG of one augmented training batch and some validation images, with labels."""
    job.phase("drawing", compiling=True)
    runtime.keep_off_gpus()
    count = min(_COLUMNS * _TRAINING_ROWS, len(manifest.train))
    spread = np.unique(np.linspace(0, len(manifest.validation) - 1, _COLUMNS).astype(int))
    shown = dataclasses.replace(
        manifest, validation=manifest.validation.take(spread[: len(manifest.validation)])
    )
    batches = StreamedBatches(config, Dataset(shown), Layout(count, count), host.usable_cores())

    def only_group(batch: HostBatch) -> DeviceBatch:
        return DeviceBatch(*jax.tree.map(lambda array: array[0, 0, 0], batch))

    classifier = Classifier(ModelSpec.of(config, manifest.classes), label_sets=manifest.label_sets)
    group = jax.device_put(only_group(next(batches.training(range(1), config.data.train_size))))
    images, targets = jax.device_get(
        augmentation.inputs(config, classifier, group, jax.random.key(config.seed))
    )
    pixels = np.rint(255 * (images * config.data.std + config.data.mean)).clip(0, 255)
    words = [classes.readable(name) for name in manifest.classes]
    training = [(image, _caption(row, words)) for image, row in zip(pixels, targets, strict=True)]
    validation = [
        (image, ", ".join(words[number] for number in manifest.classes_of(label)))
        for batch_images, labels, _ in map(only_group, batches.evaluation())
        for image, label in zip(batch_images, labels, strict=True)
        if label >= 0
    ]
    sheet = _sheet({"Training, augmented": training, "Validation": validation}.items())
    output.write(pictures.encode(sheet, "PNG"))


def _caption(fractions: np.ndarray, words: list[str]) -> str:
    labels = [label for label in np.argsort(-fractions) if fractions[label] > _LEAST_FRACTION]
    if len(labels) == 1 or all(fractions[labels] == 1):
        return ", ".join(words[label] for label in labels)
    return ", ".join(f"{fractions[label]:.0%} {words[label]}" for label in labels)


def _sheet(sections: Iterable[tuple[str, list[_Tile]]]) -> Image.Image:
    across, down = _TILE + _GAP, _TILE + _LINE + _GAP
    size = _GAP + _COLUMNS * across, (_TRAINING_ROWS + 1) * down + 2 * (_LINE + _GAP) + _GAP
    sheet, top = Image.new("RGB", size, "white"), _GAP
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for title, tiles in sections:
        if tiles:
            pen.text((_GAP, top), title, "black", ImageFont.load_default(16))
            top += _LINE + _GAP
        for number, (pixels, caption) in enumerate(tiles):
            x, y = _GAP + number % _COLUMNS * across, top + number // _COLUMNS * down
            tile = Image.new("RGB", (_TILE, _TILE + _LINE), "white")  # It cuts a long caption off.
            tile.paste(Image.fromarray(pixels.astype(np.uint8)).resize((_TILE, _TILE)))
            ImageDraw.Draw(tile).text((0, _TILE + 1), text.inline(caption), "black", font)
            sheet.paste(tile, (x, y))
        top += -(-len(tiles) // _COLUMNS) * down
    return sheet.crop((0, 0, sheet.width, top))
