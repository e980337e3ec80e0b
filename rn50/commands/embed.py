"""`rn50 embed`: writes the features of images."""

import logging

from rn50.cli.options import Options
from rn50.commands.predict import each_result
from rn50.config import Config
from rn50.inference import predict

_log = logging.getLogger(__name__)


def run(options: Options, config: Config) -> None:
    """Writes a row for each image that can be read."""
    output, every = (
        options.outputs["output"],
        each_result(predict.embeddings, options, config, "Embedding"),
    )
    found = [one for one in every if one.features is not None]
    output.write(predict.embeddings_file(found))
    _log.info(f"Wrote the features of {len(found):,} of the images to {output.path}.")
