"""MXNet's `.rec` files, as `im2rec` writes them. Their `.idx` is not needed."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from input_pipeline.containers.window import Span, Window, opened
from input_pipeline.errors import DataError
from input_pipeline.listing import Listing, Scan, Table, Tag
from input_pipeline.manifest import Storage

_MAGIC = struct.pack("<I", 0xCED7230A)
_HEADER = struct.Struct("<IfQQ")  # How many labels follow, or else the label; and two ids.
_WHOLE, _LAST = 0, 3  # The kinds of piece that end a record.


def recognises(head: bytes) -> bool:
    """Whether a file that begins with these bytes is RecordIO."""
    return head.startswith(_MAGIC)


def scan(paths: Sequence[Path], scan: Scan) -> Listing:
    """Copies the images of those files into `scan.scratch`, and lists them with their labels."""
    scan.require_scratch(paths[0], "MXNet's RecordIO")

    def scan_file(path: Path) -> tuple[Path, Table]:
        copy, spans = scan.copy_images(path, lambda: _records(path, scan))
        table = Table()
        with opened(copy) as window:
            for span in spans:
                _add(table, window, span, path, scan)
        return copy, table

    copies, tables = zip(*scan.each(scan_file, paths), strict=True)
    return Listing.of_tables("recordio", Storage.FILE, copies, tables)._replace(origin=paths[0])


def _records(path: Path, scan: Scan) -> Iterator[bytes]:
    """The writer cuts a record into pieces wherever the magic number occurs in it."""
    with opened(path) as window:
        pieces = []
        while window.place < window.size:
            magic, word = struct.unpack("<4sI", window.read(window.place, 8))
            if magic != _MAGIC:
                raise ValueError("a record does not begin with the magic number")
            kind, length = divmod(word, 2**29)
            pieces.append(window.read(window.place + 8, length))
            if kind in (_WHOLE, _LAST):
                if len(record := _MAGIC.join(pieces)) < _HEADER.size:
                    raise ValueError("a record has no header")
                yield record
                pieces = []
                scan.progress(f"Copying {path.name}", window.place, window.size)
            window.place += 8 + length + -length % 4
        if pieces:
            raise ValueError("it is cut short")


def _add(table: Table, window: Window, record: Span, path: Path, scan: Scan) -> None:
    count, label, number, _ = _HEADER.unpack(window.read(record.start, _HEADER.size))
    start = record.start + _HEADER.size + 4 * count
    if start >= record.end:  # InsightFace keeps its own index in records with no image.
        return
    if count:
        (label,) = struct.unpack("<f", window.read(record.start + _HEADER.size, 4))
    if count > 1:
        message = f"{path} has several labels in a record, and the first would be its class."
        scan.report_ambiguity("several_classes", message)
    if not label.is_integer():
        raise DataError(
            f"Record {number} of {path} has the label {label:g}, which is no class. "
            "Write it again with whole numbers."
        )
    table.add(start, record.end - start, Tag(number=int(label)))
