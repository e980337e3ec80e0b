"""The LMDB databases of Caffe and Caffe2, with raw or encoded images.

It walks down the B+ tree as 64-bit hosts write it. LMDB's own library maps the file, so there
damage would kill the process with SIGBUS or SIGSEGV.
"""

import itertools
import math
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from input_pipeline.containers import wire
from input_pipeline.containers.window import Span, Window, opened
from input_pipeline.errors import DataError
from input_pipeline.listing import Listing, Scan, Table, Tag
from input_pipeline.manifest import Storage

_KEY = re.compile(rb"\d+_(?:.*/)?([^/]+)/[^/]+")  # Caffe puts the image's path after a counter.
_REPORT_EVERY = 1000
_MAGIC = (0xBEEFC0DE).to_bytes(4, "little")
_PAGE = struct.Struct("<Q2xHH2x")  # Its number, its flags, and the end of its table of nodes.
_META = struct.Struct("<16x4sI16xI44x32xQQ8xQ")  # Magic, version, page size, entries, root, txn.
_NODE = struct.Struct("<IHH")  # A value's size or a child's low bits, flags or high bits, key size.
_BRANCH, _LEAF = 1, 2  # Flags of a page.
_OVERFLOWS = 1  # A node's flag: the value has pages of its own.


class _Record(NamedTuple):
    """Where one example's image lies, how it is stored, and its label."""

    storage: Storage
    image: Span
    label: int
    shape: tuple[int, ...] = ()  # Of raw pixels: height, width, channels.


def recognises(head: bytes) -> bool:
    """Whether a file that begins with these bytes is an LMDB database."""
    return head[_PAGE.size :].startswith(_MAGIC)


def scan(paths: Sequence[Path], scan: Scan) -> Listing:
    """Lists the records of one database, each with its label."""
    if len(paths) > 1:
        raise DataError(f"{paths[0].parent} holds several databases. Give the path of one.")
    table, storage = Table(), Storage.FILE
    with opened(scan.stamp(paths[0])) as window:
        for key, value in _walk(window):
            record = _parse(window, value)
            if table.count and record.storage != storage:
                raise ValueError("it mixes raw and encoded images")
            storage, folder = record.storage, _KEY.fullmatch(key)
            tag = Tag(os.fsdecode(folder[1]) if folder else None, record.label)
            table.add(record.image.start, record.image.length, tag, *record.shape)
            if table.count % _REPORT_EVERY == 0:
                scan.progress(f"Indexing the {scan.role} split", value.end, window.size)
    listing = Listing.of_tables("lmdb", storage, paths, [table])
    # The folders in the keys are the classes' names only if each goes with one number.
    folders, numbers = ({tag[part] for tag in listing.tags} for part in (0, 1))
    if None in folders or not len(folders) == len(numbers) == len(listing.tags):
        return listing._replace(tags=[Tag(number=tag.number) for tag in listing.tags])
    return listing


def _parse(window: Window, value: Span) -> _Record:
    fields = list(wire.fields(window, value))
    is_caffe2 = all(number == 1 for number, _ in fields)
    record = _tensor_protos(window, fields) if is_caffe2 else _datum(window, dict(fields))
    if record.storage != Storage.FILE:
        fits = len(record.shape) == 3 and min(record.shape) > 0 and record.shape[2] in (1, 3)
        if not fits or math.prod(record.shape) != record.image.length:
            raise ValueError(
                "a record's pixels are not bytes of 1 or 3 channels in its stated size"
            )
    return record


def _datum(window: Window, fields: dict[int, Span]) -> _Record:
    if 4 not in fields or 5 not in fields:
        raise ValueError("a record is not a Caffe Datum with bytes and a label")
    channels, height, width, label, encoded = (
        wire.integer(window, fields[number]) if number in fields else 0
        for number in (1, 2, 3, 5, 7)
    )
    if encoded:
        return _Record(Storage.FILE, fields[4], label)
    return _Record(Storage.BGR_PLANES, fields[4], label, (height, width, channels))


def _tensor_protos(window: Window, tensors: list[tuple[int, Span]]) -> _Record:
    if len(tensors) < 2:
        raise ValueError("a record is not a Caffe2 TensorProtos with an image and a label")
    image = list(wire.fields(window, tensors[0][1]))
    label = wire.integer(window, wire.field(window, tensors[1][1], 4))
    if encoded := dict(image).get(6):
        return _Record(Storage.FILE, encoded, label)
    dims = (size for number, span in image if number == 1 for size in wire.integers(window, span))
    shape = tuple(itertools.islice(dims, 4))
    pixels = wire.field(window, tensors[0][1], 5)
    return _Record(Storage.BGR_ROWS, pixels, label, (*shape, 1) if len(shape) == 2 else shape)


def _walk(window: Window) -> Iterator[tuple[bytes, Span]]:
    """Yields each key of the database, and where its value lies."""
    page_size, entries, root = _newest_meta(window)
    pending, seen, count = [root] if entries else [], set(), 0
    while pending:
        number = pending.pop()
        start = number * page_size
        page = window.read(start, page_size)
        window.place = start
        stated, flags, table_end = _PAGE.unpack_from(page)
        if number in seen or stated != number or flags & (_BRANCH | _LEAF) not in (_BRANCH, _LEAF):
            raise ValueError("a page is not the one that belongs here")
        seen.add(number)
        try:
            table = struct.iter_unpack("<H", page[_PAGE.size : table_end])
            nodes = [(at + _NODE.size, *_NODE.unpack_from(page, at)) for (at,) in table]
        except struct.error as error:
            raise ValueError("a node lies outside its page") from error
        if flags & _BRANCH:
            pending += [low | high << 32 for _, low, high, _ in reversed(nodes)]
            continue
        for key_start, size, node_flags, key_size in nodes:
            value = start + key_start + key_size
            if node_flags == _OVERFLOWS:
                first = page[key_start + key_size :][:8]
                value = int.from_bytes(first, "little") * page_size + _PAGE.size
            elif node_flags:
                raise ValueError("it has named databases or repeated keys, which Caffe's do not")
            if value + size > window.size:
                raise ValueError("it is cut short")
            window.place, count = value, count + 1
            yield page[key_start : key_start + key_size], Span(value, value + size)
    if count != entries:
        raise ValueError(f"it has {count:,} records, and says that it has {entries:,}")


def _newest_meta(window: Window) -> tuple[int, int, int]:
    """The first two pages take turns to describe the tree."""
    versions, position = [], 0
    for _ in range(2):
        window.place = position
        magic, version, size, entries, root, txn = _META.unpack(window.read(position, _META.size))
        if magic != _MAGIC or version not in (1, 3) or size not in [2**n for n in range(9, 17)]:
            raise ValueError("its header is not LMDB's")
        versions.append((txn, size, entries, root))
        position = size
    return max(versions)[1:]
