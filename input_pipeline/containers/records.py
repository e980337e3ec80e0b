"""Files of records that each begin with their length: TFRecord, and OneFlow's OFRecord."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from input_pipeline.containers.window import Span, Window
from input_pipeline.errors import DataError

_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
TFRECORD_HEADER_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES
_SHARD_NAME = re.compile(r"-(\d+)-of-(\d+)")
_NUMBERED = re.compile(r"[-_](\d+)$")


def checksum(content: bytes) -> bytes:
    """TFRecord's checksum of those bytes: a CRC-32C, rotated and offset."""
    import google_crc32c  # noqa: PLC0415 - Only TFRecords need it, and a stock JAX container lacks it.

    crc = google_crc32c.value(content)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(_CHECKSUM_BYTES, "little")


def framed(message: bytes) -> bytes:
    """The message as a record of a TFRecord file."""
    length = len(message).to_bytes(_LENGTH_BYTES, "little")
    return b"".join((length, checksum(length), message, checksum(message)))


def starts_tfrecord(head: bytes) -> bool:
    """Whether these bytes begin with a record's length and its checksum."""
    return checksum(head[:_LENGTH_BYTES]) == head[_LENGTH_BYTES:TFRECORD_HEADER_BYTES]


def is_intact_tfrecord(record: bytes) -> bool:
    """Whether a whole record's message matches its checksum."""
    return checksum(record[TFRECORD_HEADER_BYTES:-_CHECKSUM_BYTES]) == record[-_CHECKSUM_BYTES:]


def walk(window: Window, checksums: bool) -> Iterator[tuple[Span, Span]]:
    """Yields where each record lies, and where the message in it does."""
    header, footer = (TFRECORD_HEADER_BYTES, _CHECKSUM_BYTES) if checksums else (_LENGTH_BYTES, 0)
    position = 0
    while position < window.size:
        window.place = position
        head = window.read(position, header)
        if checksums and not starts_tfrecord(head):
            raise ValueError("a record's length fails its checksum")
        end = position + header + int.from_bytes(head[:_LENGTH_BYTES], "little")
        if end + footer > window.size:
            raise ValueError("the record runs past the end of the file")
        yield Span(position, end + footer), Span(position + header, end)
        position = end + footer


def check_shards(paths: Sequence[Path]) -> list[str]:
    """Checks that no shard is missing, and returns notes on any doubt.

    Names such as `train-00003-of-01024` prove that a copy is not whole, which raises `DataError`.
    """
    matches = [match for path in paths if (match := _SHARD_NAME.search(path.name))]
    totals = sorted({int(match[2]) for match in matches})
    if len(totals) > 1:
        raise DataError(
            f"{paths[0].parent} mixes a set of {totals[0]} shards with one of {totals[1]}. "
            "Move one of them away."
        )
    if totals and len(matches) < totals[0]:
        present = {int(match[1]) for match in matches}
        missing = next(number for number in range(totals[0]) if number not in present)
        raise DataError(
            f"{paths[0].parent} has {len(matches)} of the {totals[0]} shards like {paths[0].name}, "
            f"and lacks number {missing}. Copy the rest."
        )
    numbers = sorted(int(found[1]) for path in paths if (found := _NUMBERED.search(path.stem)))
    gaps = [before + 1 for before, after in itertools.pairwise(numbers) if after > before + 1]
    if gaps and not totals:
        return [f"Shards like {paths[0]} seem to be missing, such as number {gaps[0]}."]
    return []
