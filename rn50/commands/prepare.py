"""Writes any dataset as a shuffled TFDS dataset. After an interruption, run it again to carry on.

  rn50 prepare --data=PATH --output=DIR [--short_side=288] [--decoded_side=256]

Only Parquet and compressed archives need it. Downscaling makes any dataset cheaper to decode, and
decoded squares spare a run decoding at all.
"""

import functools
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from rn50.cluster.launch import Launch
from rn50.cluster.outcome import Outcome
from rn50.cluster.peers import Peers
from rn50.cluster.supervisor import supervise
from rn50.commands.options import Options

_log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    options = Options(__doc__, takes_config=False)
    options.text("data", "PATH", "What data.path takes, or Parquet, or compressed archives.")
    options.add_validation_flags()
    options.text("output", "DIR", "A new or empty folder, outside the data.")
    options.number("short_side", "Shrinks larger images until their short side is this.", least=1)
    options.number("quality", "The JPEG quality of those images. By default, 90.", 90, 1, 100)
    options.number(
        "decoded_side",
        "Also stores each training image decoded, as a square of this side: 256 suits ImageNet.",
        least=1,
        most=2048,
    )
    options.parse(arguments)
    options.require("data", "output")
    supervise(functools.partial(_prepare, options), Launch())


def _prepare(options: Options, peers: Peers) -> Outcome:
    from rn50.cluster import host  # The supervisor needs none of these.
    from rn50.commands import datasets, job
    from rn50.reporting.console import count_of

    values, data = options.values, job.begin(options, peers).data
    options.choose_data(data, values.data)
    source = datasets.locate_files(data)
    from input_pipeline import preparing

    output = Path(values.output).expanduser().absolute()
    shrink = values.short_side and preparing.Shrink(values.short_side, values.quality)
    cores, side = host.usable_cores(), values.decoded_side
    with datasets.showing_progress("preparing", peers) as progress:
        receipt = preparing.prepare(source, output, shrink, cores, progress, side, _log.info)
    for note in receipt["notes"]:
        _log.info(note)
    for name, reason in receipt["bad"].items():
        _log.warning(f"Left out {name}: {reason}.")
    counts = " and ".join(f"{count:,} {split}" for split, count in receipt["splits"].items())
    _log.info(f"{output} holds {counts} images in {count_of(receipt['classes'], 'class')}.")
    _log.info(f"Train on it with --config.data.path={shlex.quote(str(output))}")
    if side:
        _log.info(f"Sizes up to data.decoded_max_size will be cut from its squares of {side} px.")
    return Outcome("finished")
