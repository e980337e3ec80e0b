"""Parquet, and the Arrow files of Hugging Face's `save_to_disk`. A row has an image or its path."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.containers import records
from input_pipeline.errors import DataError
from input_pipeline.labels import grid, splits
from input_pipeline.listing import Document, Listing, Scan, Table, Tag
from input_pipeline.manifest import MAX_RECORD_BYTES, Storage
from input_pipeline.options import LayoutOptions, flag

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_USUAL_COLUMNS = {
    "image_column": ("image", "img", "jpg", "image_path", "path", "file_name", "filename", "file"),
    "label_column": ("label", "labels", "fine_label", "cls", "class", "category", "target"),
}
_ROWS_AT_ONCE = 64


def recognises(head: bytes) -> bool:
    """Whether a file that begins with these bytes is Parquet or Arrow."""
    is_stream = head.startswith(_ARROW_STREAM) and head[8:12] == b"\x10\0\0\0"
    return is_stream or head.startswith((_PARQUET, _ARROW_FILE))


def scan(paths: Sequence[Path], scan: Scan) -> Listing:
    """Copies the images of those files into `scan.scratch`, and lists them with their labels."""
    is_parquet = Document(paths[0]).head(4) == _PARQUET
    scan.require_scratch(paths[0], "Parquet" if is_parquet else "Arrow")
    scan.notes.extend(records.check_shards(paths))

    def scan_file(path: Path) -> tuple[Path, Table, list[str], list[str]]:
        import pyarrow  # noqa: PLC0415

        try:
            schema, batches = _opened(path)
            image, label = (_column(path, schema, key, scan) for key in _USUAL_COLUMNS)
            values = list(_values(batches, label))
            roles = _roles(path, schema, batches, scan)
            copy, spans = scan.copy_images(
                path, lambda: (_image(value, path) for value in _values(batches, image))
            )
        except (pyarrow.ArrowException, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            reason = str(error).partition("\n")[0].rstrip(".")
            raise DataError(f"{path} is damaged: {reason}. Download it again.") from error
        if several := next((value for value in values if isinstance(value, list)), None):
            raise DataError(
                f"{path} has lists in its column {label}, such as {several}, and a prepared "
                f"dataset has one class for each image. If it holds paths, train with "
                f"{flag('labels', path)} {flag('multi_label')}."
            )
        table = Table()
        for span, value in zip(spans, values, strict=True):
            table.add(span.start, span.length, Tag.of("" if value is None else str(value)))
        return copy, table, _class_names(schema, label), roles

    copies, tables, classes, roles = zip(*scan.each(scan_file, paths), strict=True)
    listing = Listing.of_tables("parquet" if is_parquet else "arrow", Storage.FILE, copies, tables)
    listing = listing._replace(origin=paths[0], roles=[role for own in roles for role in own])
    return listing.named(classes[0]) if classes[0] else listing


def _opened(path: Path) -> tuple[Any, Any]:
    """A file's schema, and a function that gives its record batches, with at least that column."""
    import pyarrow.ipc  # noqa: PLC0415
    import pyarrow.parquet  # noqa: PLC0415

    if (head := Document(path).head(6)).startswith(_PARQUET):
        file = pyarrow.parquet.ParquetFile(path)
        return file.schema_arrow, lambda column: file.iter_batches(_ROWS_AT_ONCE, columns=[column])
    reader = pyarrow.ipc.open_file if head == _ARROW_FILE else pyarrow.ipc.open_stream
    whole = reader(pyarrow.memory_map(str(path))).read_all()  # It is mapped, and not copied.
    return whole.schema, lambda column: whole.select([column]).to_batches(_ROWS_AT_ONCE)


def _values(batches: Any, column: str) -> Iterator[Any]:
    return (value for batch in batches(column) for value in batch[column].to_pylist())


def _column(path: Path, schema: Any, key: str, scan: Scan) -> str:
    given = getattr(scan.options, key)
    for name in [given] if given else _USUAL_COLUMNS[key]:
        if name in schema.names:
            return str(name)
    raise DataError(
        f"{path} has the columns {', '.join(schema.names)}. Name one of them "
        f"{_USUAL_COLUMNS[key][0]}, or say which it is with --{key}=NAME."
    )


def _roles(path: Path, schema: Any, batches: Any, scan: Scan) -> list[str]:
    """Each row's split, if a column says. Files that are named for a split are of that one."""

    def holds_splits(name: str) -> bool:
        values = map(str, _values(batches, name))  # Unread, if the name settles it.
        return name.lower() == "split" or all(
            splits.roles(set(values), name, LayoutOptions()).values()
        )

    if scan.options.ignores_splits:
        return []
    headed = filter(holds_splits, filter(splits.HEADING.fullmatch, schema.names))
    column = scan.options.split_column or next(headed, "split")
    is_named = any(map(scan.options.role_of, (path.name, path.parent.name)))
    if column not in schema.names:
        if scan.options.split_column or scan.options.split_values:
            raise grid.no_column(path, "split_column", column, ", ".join(schema.names))
        return []
    values = list(map(str, _values(batches, column)))
    roles = splits.roles(set(values), column, scan.options)
    if is_named and set(roles.values()) <= {scan.role, None}:
        return []
    if unknown := [value for value, role in roles.items() if not role]:
        raise splits.unknown(f"{path}, row {values.index(min(unknown)) + 1}", min(unknown))
    return [str(roles[value]) for value in values]


def _class_names(schema: Any, label: str) -> list[str]:
    try:
        about = json.loads(schema.metadata[b"huggingface"])
        return [str(name) for name in about["info"]["features"][label]["names"]]
    except (KeyError, TypeError, ValueError):
        return []


def _image(value: Any, table: Path) -> bytes:
    """A row's own bytes, or those of the file that it names. With neither, it is an empty image."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if not isinstance(value, str):
        return value if isinstance(value, bytes) else b""
    for folder in (table.parent, *table.parents[1:2], table.parent / "images"):
        if (path := folder / value.replace("\\", "/")).is_file():
            return Document(path).head(MAX_RECORD_BYTES)
    raise DataError(
        f"{table} names the image {value}, which is not in its folder or the one above. Give the "
        f"images' folder as the data, with --labels={table}."
    )
