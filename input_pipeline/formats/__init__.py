"""Storage formats. Each is a module that only finds the examples of one split, and their tags."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, cast

from input_pipeline.formats import archives, caffe, compressed, ofrecord, parquet, tfrecord
from input_pipeline.listing import Listing, Scan

_HEAD_BYTES = 512


class Format(Protocol):
    def scan(self, paths: Sequence[Path], scan: Scan) -> Listing:
        """Lists every example, without reading the images."""


class FileFormat(Format, Protocol):
    def recognises(self, head: bytes) -> bool:
        """Whether a file that begins with these bytes is in this format."""


IN_PLACE: tuple[FileFormat, ...] = (tfrecord, archives, caffe, ofrecord)
TO_PREPARE: tuple[FileFormat, ...] = (parquet, compressed)


def recognise(path: Path) -> Format | None:
    """The format of a file, by its content."""
    if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
        return None
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    found = next((format for format in IN_PLACE + TO_PREPARE if format.recognises(head)), None)
    return cast(Format | None, found)
