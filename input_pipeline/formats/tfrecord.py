"""Finds the image and the label of each `tf.train.Example` in a TFRecord file.

The protobuf library can only parse a whole record, image included. Stepping over the wire format
instead reads about a page for each record, and tells where in the file the image lies.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from input_pipeline.errors import DataError

_HEADER_BYTES = 12  # The record's length (8), and that length's checksum (4).
_FOOTER_BYTES = 4  # The record's checksum.
_WINDOW_BYTES = 1024
_VARINT, _LENGTH_DELIMITED = 0, 2
_BYTES_LIST, _INT64_LIST = 1, 3  # Fields of `tf.train.Feature`.


class _Span(NamedTuple):
    start: int
    end: int


def scan_shard(path: Path, image_key: str, label_key: str) -> NDArray[np.int64]:
    """One row of (image offset, image length, label) for each record."""
    rows = []
    position = 0
    with path.open("rb", buffering=0) as file:
        wire = _Wire(file.fileno())
        size = os.fstat(file.fileno()).st_size
        try:
            while position < size:
                (length,) = struct.unpack("<Q", wire.read(position, 8))
                record = _Span(position + _HEADER_BYTES, position + _HEADER_BYTES + length)
                if record.end + _FOOTER_BYTES > size:
                    raise ValueError("the record runs past the end of the file")
                rows.append(_scan_example(wire, record, image_key.encode(), label_key.encode()))
                position = record.end + _FOOTER_BYTES
        except ValueError as error:
            raise DataError(
                f"{path} is damaged at byte {position}: {error}. Copy or prepare it again."
            ) from error
    return np.array(rows, np.int64).reshape(-1, 3)


def _scan_example(
    wire: "_Wire", record: _Span, image_key: bytes, label_key: bytes
) -> tuple[int, int, int]:
    image = label = None
    for _, entry in wire.fields(wire.field(record, 1)):
        name = wire.field(entry, 1)
        key = wire.read(name.start, min(name.end - name.start, _WINDOW_BYTES))
        if key == image_key:
            image = wire.field(wire.field(wire.field(entry, 2), _BYTES_LIST), 1)
        elif key == label_key:
            values = wire.field(wire.field(wire.field(entry, 2), _INT64_LIST), 1)
            label, _ = wire.varint(values.start)
    if image is None or label is None:
        raise ValueError("the record lacks its image or its label")
    return image.start, image.end - image.start, label - (label >> 63 << 64)  # Two's complement.


class _Wire:
    """Protobuf's wire format, read from a file through a small window."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._window = b""
        self._window_start = 0
        if hasattr(os, "posix_fadvise"):  # Or the kernel would read ahead, through the images.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def read(self, position: int, count: int) -> bytes:
        start = position - self._window_start
        if start < 0 or start + count > len(self._window):
            self._window = os.pread(self._descriptor, _WINDOW_BYTES, position)
            self._window_start, start = position, 0
            if count > len(self._window):
                raise ValueError("the file ends inside a record")
        return self._window[start : start + count]

    def varint(self, position: int) -> tuple[int, int]:
        """The unsigned 64-bit number at `position`, and the position after it."""
        value = 0
        for index in range(10):
            (byte,) = self.read(position + index, 1)
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value & (2**64 - 1), position + index + 1
        raise ValueError("a number does not end")

    def fields(self, message: _Span) -> Iterator[tuple[int, _Span]]:
        """Each field's number, and where its value lies."""
        position = message.start
        while position < message.end:
            tag, start = self.varint(position)
            value, position = self.varint(start)
            if tag & 7 == _LENGTH_DELIMITED:
                start, position = position, position + value
            elif tag & 7 != _VARINT:
                raise ValueError("the record is no tf.train.Example")
            if position > message.end:
                raise ValueError("a field runs past the end of its record")
            yield tag >> 3, _Span(start, position)

    def field(self, message: _Span, number: int) -> _Span:
        for found, span in self.fields(message):
            if found == number:
                return span
        raise ValueError("the record lacks a field that it should have")
