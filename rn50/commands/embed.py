"""`rn50 embed`: writes the features of images, and of a dataset's also the labels and splits."""

import io
import logging
from typing import Any

import numpy as np

from input_pipeline.labels import multi_label
from rn50 import files
from rn50.cli.options import Options
from rn50.commands.predict import each_result, started_on
from rn50.config import Config
from rn50.inference import features, predict

_log = logging.getLogger(__name__)


def run(options: Options, config: Config) -> None:
    """Writes a row for each image that can be read, in a file that loads without pickle."""
    arrays = (_of_dataset if options.values.data else _of_paths)(options, config)
    np.savez(file := io.BytesIO(), **arrays, format_version=files.FORMAT_VERSIONS[files.EMBEDDINGS])
    (output := options.outputs["output"]).write(file.getvalue())
    _log.info(f"Wrote the features of {len(arrays['paths']):,} of the images to {output.path}.")


def _of_paths(options: Options, config: Config) -> dict[str, Any]:
    every = each_result(predict.embeddings, options, config, "Embedding")
    found = [one for one in every if one.features is not None]
    return {"paths": [one.path for one in found], "features": [one.features for one in found]}


def _of_dataset(options: Options, config: Config) -> dict[str, Any]:
    forward, weights, source, splits = started_on(options, config)
    found = features.of_dataset(forward, weights, splits, source.root)
    as_cell = multi_label.as_cell if source.options.multi_label else "".join
    labels = list(map(as_cell, found.classes))
    return {
        "paths": found.names,
        "features": found.features,
        "labels": labels,
        "splits": found.splits,
    }
