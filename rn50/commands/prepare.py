"""`rn50 prepare`: writes any dataset as a shuffled TFDS dataset."""

import logging
import shlex
from pathlib import Path

from input_pipeline.preparing import dataset_writer
from rn50.cli.options import Options
from rn50.cluster import host
from rn50.config import Config
from rn50.data import locating
from rn50.reporting import console
from rn50.text import count_of

_log = logging.getLogger(__name__)


def run(options: Options, config: Config) -> None:
    """Prepares the config's data, and says what the output holds."""
    values, side = options.values, options.values.decoded_side
    source, output = locating.locate_files(config.data), Path(values.output).expanduser().absolute()
    shrink = dataset_writer.Shrink(values.short_side, values.quality) if values.short_side else None
    with console.showing_progress("preparing") as progress:
        how = host.usable_cores(), progress, side, _log.info, values.overwrite
        receipt = dataset_writer.prepare(source, output, shrink, *how)
    for note in receipt["notes"]:
        _log.info(note)
    for name, reason in receipt["bad"].items():
        _log.warning(f"Left out {name}: {reason}.")
    counts = " and ".join(f"{count:,} {split}" for split, count in receipt["splits"].items())
    _log.info(f"{output} holds {counts} images in {count_of(receipt['classes'], 'class')}.")
    _log.info(f"Train on it with --config.data.path={shlex.quote(str(output))}")
    if side:
        _log.info(f"Sizes up to data.decoded_max_size will be cut from its squares of {side} px.")
