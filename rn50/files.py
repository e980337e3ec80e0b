"""The kinds of file that rn50 stores, each with its format version, and their JSON."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rn50.errors import InputError
from rn50.store import Store

CHECKPOINTS, CONFIG, STARTS, STATUS = "checkpoints", "config.json", "starts.jsonl", "status.json"
BAD_IMAGES, METRICS, TIMES = "bad_images.jsonl", "metrics.jsonl", "times.json"
CODE, EVALUATION, LOGS, OWNER = "code", "evaluation.json", "logs", "owner.json"
REPORT, MISTAKES, EXPORT = "report.html", "mistakes.html", "exported weights"
EMBEDDINGS, ONNX, MANIFEST = "embeddings", "exported ONNX", "manifest.npz"
RESULTS, FEATURES, AUDIT = "results.json", "features", "audit.html"
SURVIVORS = "survivors.json"

# Raise one when an older rn50 would misread that kind, and keep reading every older version.
# `input_pipeline` has three more, each beside its code: indexes, prepared data and squares.
FORMAT_VERSIONS = {
    AUDIT: 1,
    BAD_IMAGES: 1,
    CHECKPOINTS: 1,
    CONFIG: 1,
    EMBEDDINGS: 1,
    EVALUATION: 1,
    EXPORT: 3,
    FEATURES: 1,
    MANIFEST: 1,
    METRICS: 1,
    MISTAKES: 1,
    ONNX: 2,
    OWNER: 1,
    REPORT: 1,
    RESULTS: 1,
    STARTS: 1,
    STATUS: 1,
    SURVIVORS: 1,
    TIMES: 1,
}

# What readers rely on in a record. One that lacks any of it has been damaged.
_REQUIRED: dict[str, dict[str, type]] = {
    BAD_IMAGES: {"name": str},
    METRICS: {"kind": str, "step": int},
    OWNER: {"holder": str},
    RESULTS: {"step": int, "ema": bool, "temperature": float},
    STARTS: {"version": str, "source": str},
    TIMES: {"seconds": dict},
}

Json = dict[str, Any]


def versioned(kind: str, record: Json) -> Json:
    """A record with the format version of that kind of file."""
    return {**record, "format_version": FORMAT_VERSIONS[kind]}


def write_json(store: Store, name: str, record: Json) -> None:
    """Writes a record whole, with its format version."""
    store.write(name, to_json(name, record))


def to_json(kind: str, record: Json) -> str:
    """The content of a file of that kind which holds the record."""
    return json.dumps({"format_version": FORMAT_VERSIONS[kind], **record}, indent=2) + "\n"


def write_lines(store: Store, name: str, records: Iterable[Json]) -> None:
    """Writes a JSON Lines file whole, with a format version in each record."""
    store.write(name, "".join(_to_line(name, record) for record in records))


def append_line(store: Store, name: str, record: Json) -> None:
    """Adds a record to a JSON Lines file, with its format version."""
    store.append(name, _to_line(name, record))


def read_json(store: Store, name: str) -> Json | None:
    """The file's record, or None if it is absent, damaged or not rn50's."""
    return parse(store.read(name), store.path / name)


def read_lines(store: Store, name: str) -> list[Json]:
    """The records of a JSON Lines file, less any that is cut short or damaged."""
    records = (parse(line, store.path / name) for line in store.read(name).splitlines())
    return list(filter(None, records))


def parse(content: bytes, path: Path) -> Json | None:
    """The record in the content of that file, or None if it is damaged or not rn50's."""
    try:
        record = json.loads(content)
    except ValueError:
        return None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        return None
    check_version(path.name, record["format_version"], path)
    required = _REQUIRED.get(path.name, {})
    return record if all(isinstance(record.get(key), required[key]) for key in required) else None


def bears(run: Store, mark: Json) -> bool:
    """Whether a run folder's `owner.json` holds that job's mark."""
    return (read_json(run, OWNER) or {}).items() >= mark.items()


def saved_steps(run: Store) -> list[int]:
    """The steps of a run's complete checkpoints, in order."""
    return sorted(int(name) for name in (run / CHECKPOINTS).folders() if name.isdecimal())


def check_version(kind: str, version: int, path: Path) -> None:
    """Refuses a file of that kind which a later rn50 has written."""
    if version > FORMAT_VERSIONS[kind]:
        raise InputError(
            f"{path.resolve()} has format version {version}, and this rn50 reads up to "
            f"{FORMAT_VERSIONS[kind]}. Upgrade rn50. If no later release has written it, it is "
            f"damaged: set its format_version back to {FORMAT_VERSIONS[kind]}."
        )


def _to_line(name: str, record: Json) -> str:
    return json.dumps(versioned(name, record), allow_nan=False) + "\n"
