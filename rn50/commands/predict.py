"""`rn50 predict`: says what is in images."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from input_pipeline.indexing.sources import Source
from input_pipeline.manifest import Manifest
from rn50 import text
from rn50.cli.options import Options
from rn50.config import Config, settings
from rn50.data import dataset, locating, manifests
from rn50.errors import InputError
from rn50.inference import inputs, predict
from rn50.inference.predict import ForwardPass, Prediction
from rn50.models.spec import ModelSpec
from rn50.reporting import console
from rn50.resolve import resolve_weights
from rn50.startup import runtime
from rn50.startup.devices import choose
from rn50.supervision import job
from rn50.weights.trained import Weights

_log = logging.getLogger(__name__)


def run(options: Options, config: Config) -> None:
    """Prints each image's likeliest classes, or writes them as a table."""
    values, found, output = options.values, [], options.outputs.get("output")
    work = functools.partial(predict.predictions, top=values.top)
    for one in each_result(work, options, config, "Predicting" if output else None):
        found.append(one)
        if not one.error and not output:
            _log.info(_lines(one))
    if output:
        output.write_table(*_table(found))
        _log.info(f"Wrote {len(found):,} rows to {output.path}.")


def each_result(
    work: Callable[..., Iterator[Any]],
    options: Options,
    config: Config,
    title: str | None,
) -> Iterator[Any]:
    """What `work(forward, weights, images)` yields, with progress under any `title`.

    It warns of each result that has an `error`, and raises `InputError` if all have.
    """
    images, failed = inputs.listed(options.paths), 0
    forward, weights = _started(options, config)
    with console.showing_progress(None) as progress:
        for done, one in enumerate(work(forward, weights, images), 1):
            job.phase("predicting")
            if one.error:
                failed += 1
                _log.warning(f"Skipping {text.inline(one.path)}: {one.error}.")
            yield one
            if title:
                progress(title, done, len(images))
    if failed == len(images):
        raise InputError("None of the images could be read. Check their paths.")


def started_on(
    options: Options, config: Config, as_listed: bool = False
) -> tuple[ForwardPass, Weights, Source, dict[str, Manifest]]:
    """As `_started`, with the config's data and the result of `manifests.every_split`."""
    source = locating.locate_files(config.data)
    splits = manifests.every_split(source, config.data, as_listed)
    first = next(iter(splits.values()))
    for output in options.outputs.values():
        output.require_apart_from(first.tables, "the data's labels")
    for note in first.notes:
        _log.info(note)
    colors = functools.partial(dataset.color_settings, config.data, source, first)
    return *_started(options, config, colors), source, splits


def _started(
    options: Options, config: Config, measure: Callable[[], dict[str, Any]] | None = None
) -> tuple[ForwardPass, Weights]:
    """Loads `--weights`, and starts JAX on one device.

    `measure` gives settings of the data, which stand in for those that the weights leave at `auto`.
    """
    overridden, upright = options.overridden_keys, "data.exif_orientation"
    # ImageNet's recipes ignore the EXIF tag, and people's own photos need it.
    config.data.exif_orientation |= upright not in overridden
    config.devices = 1
    spec, weights = resolve_weights(config, options.values.weights, {*overridden, upright})
    if measure and spec.preprocessing.pixel_range == "auto":
        spec = ModelSpec.of(settings.copied(config, measure()), spec.classes)
    runtime.start(devices := choose(config))
    job.phase("compiling", compiling=True)
    return ForwardPass(spec, weights, devices.precision, config.device_batch_limit), weights


def _lines(prediction: Prediction) -> str:
    lines = [text.inline(prediction.path)]
    for label, name, probability in prediction.guesses:
        lines.append(
            f"  {probability:>6.1%}  {text.inline(name + f' ({label})' * (label != name))}"
        )
    return "\n".join(lines)


def _table(predictions: list[Prediction]) -> tuple[list[str], list[list[str]]]:
    top = max(len(prediction.guesses) for prediction in predictions)
    suffixes = ["", *(f"_{rank}" for rank in range(2, top + 1))]
    columns = [name + suffix for suffix in suffixes for name in ("class", "name", "probability")]
    rows = []
    for path, guesses, error in predictions:
        cells = [cell for g in guesses for cell in (g.label, g.name, f"{g.probability:.6f}")]
        rows.append([path, *(cells or [""] * len(columns)), error or ""])
    return ["file", *columns, "error"], rows
