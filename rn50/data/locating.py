"""Finds and indexes the data that a config names."""

import logging
import os

from input_pipeline.errors import NoTestSplitError
from input_pipeline.indexing import sources
from input_pipeline.indexing.scanning import SHARED_SUBJECTS
from input_pipeline.manifest import Manifest, Split
from input_pipeline.names import TEST
from input_pipeline.options import LayoutOptions
from rn50 import paths
from rn50.config import DataConfig, settings
from rn50.data.dataset import SYNTHETIC
from rn50.errors import InputError
from rn50.outputs import Output, writer_of
from rn50.reporting.console import showing_progress

_log = logging.getLogger(__name__)


def locate(data: DataConfig) -> sources.Source | None:
    """Finds the dataset that `data` names, or returns None for synthetic data.

    It is quick, so that a wrong path is reported early.
    """
    if data.path == SYNTHETIC:
        return None
    if not os.path.exists(os.path.expanduser(data.path)) and not data.path.startswith(("/", ".")):
        paths.refuse_url(os.environ.get("TFDS_DATA_DIR", ""), "TFDS_DATA_DIR=", unless_bucket=True)
    options = LayoutOptions(*(getattr(data, key) for key in LayoutOptions._fields))
    places = data.path, data.validation_path, data.validation_labels
    return sources.locate(*places, options, lambda path: bool(writer_of(path)), data.corrections)


def locate_files(data: DataConfig) -> sources.Source:
    """As `locate`, for a command that has no use for synthetic data."""
    if source := locate(data):
        return source
    raise InputError(f"{data.path} is noise that training makes as it goes. Give a dataset's path.")


def require_outside(source: sources.Source, *outputs: Output | None) -> None:
    """Raises `InputError` for an output that would lie in the data."""
    for output in filter(None, outputs):
        if source.holds(output.path):
            raise InputError(
                f"{output.path} is inside the data, where rn50 never writes. Choose another."
            )


def scan(source: sources.Source, unchecked: bool = False) -> Manifest:
    """All that the source lists, from the cache or from a scan that shows its progress."""
    with showing_progress("indexing") as progress:
        return source.index(paths.cache_dir("indexes"), progress, unchecked=unchecked)


def for_scoring(data: DataConfig) -> DataConfig:
    """Splits that share a patient are no ambiguity to a score, which leaves such images out."""
    return settings.copied(data, {"accept": ",".join(filter(None, [data.accept, SHARED_SUBJECTS]))})


def with_test_split(data: DataConfig, validation: Split) -> tuple[sources.Source, Manifest] | None:
    """The data with its test split in the validation's place, if it has one besides `validation`.

    A test split that cannot be used, such as one without labels, is passed over with a message.
    """
    if data.validation_split == TEST:
        return None
    others = {"validation_split": TEST, "validation_path": None, "validation_labels": None}
    try:
        manifest = scan(source := locate_files(settings.copied(for_scoring(data), others)))
    except NoTestSplitError:
        return None
    except InputError as error:
        _log.info(f"No test split is used. {error}")
        return None
    test = manifest.validation
    is_apart = len(test) and test.name(0) not in map(validation.name, range(len(validation)))
    return (source, manifest) if is_apart else None
