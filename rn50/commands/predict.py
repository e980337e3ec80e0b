"""Says what is in images.

rn50 predict --weights=W IMAGE_OR_FOLDER... [--top=5] [--output=FILE.csv]
"""

import csv
import functools
import io
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rn50 import text
from rn50.cluster.launch import Launch
from rn50.cluster.outcome import Outcome
from rn50.cluster.peers import Peers
from rn50.cluster.supervisor import supervise
from rn50.commands import outputs
from rn50.commands.options import Options
from rn50.errors import InputError

if TYPE_CHECKING:
    from rn50.commands.inference import Prediction

_log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    options = Options(__doc__, config_is_optional=True, takes_paths=True)
    options.add_weights_flag()
    options.number("top", "How many classes to give for each image. By default, 5.", 5, least=1)
    options.text("output", "FILE.csv", "Writes a row for each image there, and prints none.")
    options.parse(arguments)
    options.require("weights")
    if not options.paths:
        raise InputError("Name an image or a folder: rn50 predict --weights=W IMAGE_OR_FOLDER...")
    supervise(functools.partial(_predict, options), Launch())


def _predict(options: Options, peers: Peers) -> Outcome:
    from rn50.cluster import devices as device_choice  # The supervisor needs none of these.
    from rn50.cluster import runtime
    from rn50.commands import datasets, inference, job

    values, config = options.values, job.begin(options, peers)
    output = values.output and outputs.checked(values.output, ".csv")
    paths = inference.image_files(options.paths)
    weights = job.load_weights(options, config, peers)
    config.devices = 1
    # ImageNet's recipes ignore the tag, and people's own photos need it.
    config.data.exif_orientation |= "data.exif_orientation" not in options.overridden_keys
    devices = device_choice.choose(config, peers)
    runtime.start(devices)

    peers.phase("compiling", compiling=True)
    found = []
    with datasets.showing_progress(None, peers) as progress:
        for one in inference.predictions(weights, config, paths, values.top, devices.precision):
            peers.phase("predicting")
            found.append(one)
            if one.error:
                _log.warning(f"Skipping {text.inline(one.path)}: {one.error}.")
            elif not output:
                _log.info(_lines(one))
            if output:
                progress("Predicting", len(found), len(paths))
    if all(one.error for one in found):
        raise InputError("None of the images could be read. Check their paths.")
    if output:
        outputs.write(output, _table(found))
        _log.info(f"Wrote {len(found):,} rows to {output}.")
    return Outcome("finished")


def _lines(prediction: "Prediction") -> str:
    lines = [text.inline(prediction.path)]
    for label, name, probability in prediction.guesses:
        lines.append(
            f"  {probability:>6.1%}  {text.inline(name + f' ({label})' * (label != name))}"
        )
    return "\n".join(lines)


def _table(predictions: "list[Prediction]") -> str:
    top = max(len(prediction.guesses) for prediction in predictions)
    suffixes = ["", *(f"_{rank}" for rank in range(2, top + 1))]
    columns = [name + suffix for suffix in suffixes for name in ("class", "name", "probability")]
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["file", *columns, "error"])
    for path, guesses, error in predictions:
        cells = [
            c
            for g in guesses
            for c in (text.cell(g.label), text.cell(g.name), f"{g.probability:.6f}")
        ]
        writer.writerow([text.cell(path), *(cells or [""] * len(columns)), error])
    return file.getvalue()
