"""Reading and writing the JSON files of a run. Each carries a format version."""

import json
import os
from pathlib import Path
from typing import Any

from rn50.errors import InputError

FORMAT_VERSION = 1
CHECKPOINTS, CONFIG, STARTS, STATUS = "checkpoints", "config.json", "starts.jsonl", "status.json"

Json = dict[str, Any]


def to_line(record: Json) -> str:
    return json.dumps({**record, "format_version": FORMAT_VERSION}, allow_nan=False) + "\n"


def write_json(path: Path, record: Json) -> None:
    write_whole(path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2) + "\n")


def write_whole(path: Path, content: str | bytes) -> None:
    """A reader, or a crash, finds the old file or the new one and never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def read_json(path: Path) -> Json | None:
    """The file's record, or None if it is absent, damaged or not rn50's."""
    try:
        return _parse(path.read_bytes(), path)
    except FileNotFoundError:
        return None


def read_lines(path: Path) -> list[Json]:
    """The records of a file of lines, less any that a kill has cut short."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [record for line in lines if (record := _parse(line, path))]


def saved_steps(run_folder: Path) -> list[int]:
    """In order. A checkpoint gets its name only when it is complete."""
    paths = (run_folder / CHECKPOINTS).glob("*")
    return sorted(int(path.name) for path in paths if path.name.isdecimal())


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this rn50 reads up to {FORMAT_VERSION}. "
            "Upgrade rn50."
        )


def _parse(content: bytes, path: Path) -> Json | None:
    try:
        record = json.loads(content)
    except ValueError:
        return None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        return None
    check_version(record["format_version"], path)
    return record
