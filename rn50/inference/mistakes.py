"""What an evaluation made of each image: as a table, and as a page of its mistakes."""

import base64
import collections
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
from PIL import Image

from input_pipeline.errors import BadImageError
from input_pipeline.images import decoding
from input_pipeline.images.colors import Colors
from input_pipeline.labels import multi_label
from input_pipeline.loading import reading
from input_pipeline.manifest import Split
from rn50 import files
from rn50.inference.evaluate import Result
from rn50.outputs import Output
from rn50.reporting import html
from rn50.run_folder import metrics
from rn50.run_folder.metrics import has_top5
from rn50.weights import classes

_MATRIX_CLASSES = 25  # Beyond this, the page lists the most confused pairs.
_PREDICTIONS = 10  # Under a picture.
_PAIRS, _THUMBNAILS, _THUMBNAIL_SIDE = 30, 60, 224


class Scored(NamedTuple):
    """One image's classes and the predicted ones, each with its probability."""

    example: int
    own: tuple[int, ...]
    predicted: dict[int, float]
    wrongness: float  # The probability of the most confident wrong answer, or 0 if none is wrong.


def scored(result: Result, most: int | None = None) -> Iterator[Scored]:
    """Each image in order, with at `most` so many predictions. An unreadable one has none."""
    each, labels = result.each_image, result.data.validation.labels.tolist()
    for example, own in enumerate(map(result.data.classes_of, labels)):
        if each["labels"][example] < 0:
            yield Scored(example, own, {}, 0)
        elif "logits" in each:
            chances = scipy.special.expit(each["logits"][example])
            likely = np.flatnonzero(chances > 0.5)
            error = float(np.abs(chances - each["targets"][example]).max())
            wrongness = 0 if np.array_equal(likely, sorted(own)) else error
            likely = likely[np.argsort(-chances[likely])][:most]
            yield Scored(
                example,
                own,
                dict(zip(likely.tolist(), chances[likely].tolist(), strict=True)),
                wrongness,
            )
        else:
            best, chance = int(each["predicted"][example]), float(each["probability"][example])
            yield Scored(example, own, {best: chance}, chance * (best not in own))


def write_table(output: Output, result: Result) -> None:
    """Writes a CSV row for each image. One that could not be read has no prediction."""
    manifest = result.data

    def cell(numbers: Sequence[int]) -> str:
        names = [manifest.classes[number] for number in numbers]
        return multi_label.as_cell(names) if manifest.label_sets else "".join(names)

    def row(one: Scored, image: str) -> list[str]:
        chances = "|".join(f"{chance:.6f}" for chance in one.predicted.values())
        return [image, cell(one.own), cell(list(one.predicted)), chances]

    rows = map(row, scored(result), manifest.validation.names_from(result.root))
    output.write_table(["image", "label", "predicted", "probability"], rows)


def write_page(output: Output, result: Result) -> None:
    """Writes the page: the classes, their confusions, and the most confident mistakes."""
    manifest, labels = result.data, result.each_image["labels"]
    images = [one for one in scored(result, _PREDICTIONS) if labels[one.example] >= 0]
    wrong = sorted((one for one in images if one.wrongness), key=lambda one: -one.wrongness)
    shown = wrong[:_THUMBNAILS]
    split = manifest.validation.take(np.array([one.example for one in shown], np.int64))
    pairs = collections.Counter(
        (one.own[0], best) for one in images if not manifest.label_sets for best in one.predicted
    )
    seen = sorted({number for pair in pairs for number in pair})
    confused = [(*pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
    page = html.render(
        "mistakes.html",
        format_version=files.FORMAT_VERSIONS[files.MISTAKES],
        result=result,
        summary=metrics.describe(result.record, len(manifest.classes)),
        has_top5=has_top5(len(manifest.classes)),
        words=list(map(classes.readable, manifest.classes)),
        sizes=manifest.class_counts(
            manifest.validation.take(np.array([i.example for i in images]))
        ),
        pairs=pairs,
        matrix=seen if len(seen) <= _MATRIX_CLASSES else [],
        confused=confused[:_PAIRS],
        wrong=len(wrong),
        mistakes=list(
            zip(shown, split.names_from(result.root), thumbnails(split, result.colors), strict=True)
        ),
    )
    output.write(page)


def thumbnails(split: Split, colors: Colors) -> list[str]:
    """Each of those images, small, as a data URL."""
    contents = reading.read(split, np.arange(len(split)))
    decoded = decoding.whole(contents, True, colors, with_tensorflow=False)
    by_number = {number: _thumbnail(pixels) for number, pixels in decoded}
    return [by_number[number] for number in range(len(split))]


def _thumbnail(pixels: np.ndarray | BadImageError) -> str:
    """The whole image, small, as a data URL. It is empty if the file has gone bad."""
    if isinstance(pixels, BadImageError):
        return ""
    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
