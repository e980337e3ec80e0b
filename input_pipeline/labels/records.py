"""Tables that come cut into cells: JSON, Label Studio's tasks, Parquet and Excel workbooks."""

import io
import json
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.errors import DataError
from input_pipeline.labels.text import BINARY, Line, Row
from input_pipeline.listing import MAX_TABLE_BYTES

ANNOTATION_ID = "annotation_id"  # A column of every flat export from Label Studio.


def json_rows(lines: Sequence[Line], path: Path) -> list[Row]:
    """The rows of JSON Lines, of a JSON list of objects, or of an object with a key an image.

    The keys come first, as a header.
    """
    starts = [line.lstrip()[0] for _, line in lines[:2]]
    is_whole = starts[0] == "[" or (path.suffix.lower() == ".json" and starts != ["{", "{"])
    records: list[tuple[int, Any]] = []
    for number, source in [(1, "\n".join(line for _, line in lines))] if is_whole else lines:
        try:
            found = json.loads(source)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}, line {number}: it is not JSON ({error}). Mend it.") from error
        if is_whole and isinstance(found, dict):
            rests = ((k, v if isinstance(v, dict) else {"label": v}) for k, v in found.items())
            found = [{"image": image, **rest} for image, rest in rests]
        records += (
            enumerate(found, 1) if is_whole and isinstance(found, list) else [(number, found)]
        )
    if wrong := [number for number, record in records if not isinstance(record, dict)]:
        raise DataError(
            f"{path}, row {wrong[0]}: it is not an object. "
            'Write each as in {"image": "a.jpg", "label": "cat"}.'
        )
    return _rows([(number, flat) for number, record in records for flat in _flattened(record)])


def sheets(content: bytes, path: Path) -> dict[str, list[Row]]:
    """The rows of each sheet of an Excel workbook, or of Parquet as one. Text has no sheets."""
    if content.startswith(b"PAR1"):
        return {"": _parquet_rows(content, path)}
    return _workbook(content, path) if content.startswith(BINARY) else {}


def _parquet_rows(content: bytes, path: Path) -> list[Row]:
    import pyarrow.parquet  # noqa: PLC0415

    try:
        records = pyarrow.parquet.ParquetFile(io.BytesIO(content)).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is damaged: {str(error)[:200]}. Copy it again.") from error
    return _rows(list(enumerate(records, 1)))


def _workbook(content: bytes, path: Path) -> dict[str, list[Row]]:
    """A formula gives its last result."""
    import openpyxl  # noqa: PLC0415

    found = {}
    try:
        with zipfile.ZipFile(file := io.BytesIO(content)) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_TABLE_BYTES:
                raise ValueError(f"unpacked, it is over the limit of {MAX_TABLE_BYTES >> 20} MiB")
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs write wrong ones.
                rows = enumerate((list(map(_cell, row)) for row in sheet.values), 1)
                found[sheet.title] = [(number, cells) for number, cells in rows if any(cells)]
    except Exception as error:  # Zip and XML fail in a dozen ways.
        raise DataError(
            f"{path} cannot be read as an .xlsx workbook ({str(error)[:200]}). "
            "Save the table as CSV, or as .xlsx."
        ) from error
    width = max((len(cells) for rows in found.values() for _, cells in rows), default=0)
    return {
        title: [(number, cells + [""] * (width - len(cells))) for number, cells in rows]
        for title, rows in found.items()
    }


def _flattened(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The record itself, or for a task of Label Studio's, a record for each person's choices."""
    try:
        data, kept = dict(record["data"]), record["annotations"]
        answers = [
            {r["from_name"]: chosen for r in one["result"] if (chosen := _chosen(r["value"]))}
            for one in kept
            if not one.get("was_cancelled")
        ]
    except (KeyError, TypeError, ValueError, AttributeError):
        yield record
        return
    for answer in list(filter(None, answers)) or [{}]:
        only = {"choice": next(iter(answer.values()))} if len(answer) == 1 else {}
        yield {ANNOTATION_ID: "", **data, **only, **answer}


def _chosen(value: dict[str, Any]) -> list[str]:
    """The classes in one of Label Studio's results. A taxonomy has a path to each."""
    return value.get("choices") or [path[-1] for path in value.get("taxonomy", ())]


def _rows(records: Sequence[tuple[int, dict[str, Any]]]) -> list[Row]:
    keys = list({key: None for _, record in records for key in record})
    return [(0, keys), *((n, [_cell(record.get(key)) for key in keys]) for n, record in records)]


def _cell(value: Any) -> str:
    if isinstance(value, dict):  # Hugging Face's images, or Label Studio's choices.
        value = value.get("path", value.get("choices"))
    if isinstance(value, list):
        return json.dumps(value, default=str)
    return "" if value is None else str(value).strip()
