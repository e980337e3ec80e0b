"""From what a user typed, a folder or a TFDS name, to an index."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from input_pipeline import cache
from input_pipeline.errors import DataError
from input_pipeline.formats import FORMATS, Format, tfds
from input_pipeline.index import Index
from input_pipeline.parallel import Progress, no_progress

_LAYOUTS = (
    "Set --config.data.path to a folder that holds train/<class>/ and val/<class>/, "
    "or to a prepared TFDS dataset."
)


@dataclasses.dataclass(frozen=True)
class Source:
    """A dataset that has been found and recognised, but not yet scanned."""

    format: Format
    root: Path

    def index(self, cache_dir: Path, progress: Progress = no_progress) -> Index:
        """Loads the index from the cache, or scans the data and caches the result."""
        index = cache.load(cache_dir, self.root)
        if index is None:
            with _naming_unreadable_files():
                index = self.format.scan(self.root, progress)
            cache.store(cache_dir, self.root, index)
        return index


def locate(path: str) -> Source:
    """Finds the dataset that `path` means. A folder wins over a TFDS name. This is quick."""
    folder = Path(os.path.expanduser(path))
    with _naming_unreadable_files():
        if not folder.exists():
            if not tfds.is_name(path):
                raise DataError(f"The data folder {folder.absolute()} does not exist. {_LAYOUTS}")
            folder = tfds.folder_for_name(path)
        folder = folder.resolve()
        if not folder.is_dir():
            raise DataError(f"{folder} is a file, not a folder. {_LAYOUTS}")
        for layout in FORMATS:
            if root := layout.find(folder):
                return Source(layout, root)
        names = sorted(os.listdir(folder))
    found = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
    raise DataError(f"No dataset in {folder}, which holds {found or 'nothing'}. {_LAYOUTS}")


@contextlib.contextmanager
def _naming_unreadable_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot read {error.filename}: {error.strerror}. "
            "Check that it exists and that you may read it."
        ) from error
