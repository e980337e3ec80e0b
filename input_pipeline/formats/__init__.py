"""Storage formats. Each is a module that only finds examples and their labels."""

from pathlib import Path
from typing import Protocol

from input_pipeline.formats import folders, tfds
from input_pipeline.index import Index
from input_pipeline.parallel import Progress


class Format(Protocol):
    def find(self, folder: Path) -> Path | None:
        """The root of a dataset in this format at or just below `folder`, from a quick look."""

    def scan(self, root: Path, progress: Progress) -> Index:
        """Lists every example, without reading the images."""


FORMATS: tuple[Format, ...] = (tfds, folders)
