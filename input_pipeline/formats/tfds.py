"""Datasets that TensorFlow Datasets has prepared. They are read without it, from its JSON files."""

import contextlib
import dataclasses
import functools
import io
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.containers import wire
from input_pipeline.containers.window import Span, Window
from input_pipeline.errors import DataError
from input_pipeline.formats import tfrecord
from input_pipeline.images.colors import AS_PYTORCH, Colors
from input_pipeline.listing import Listing, Scan, Table
from input_pipeline.manifest import Storage
from input_pipeline.names import TEST, TRAIN, VALIDATION
from rn50 import store
from rn50.buckets.paths import is_in_bucket

INFO_FILE, FEATURES_FILE = "dataset_info.json", "features.json"
RECEIPT_FILE = "rn50.json"  # In a dataset that `rn50 prepare` has written.
ORIGINS_FILE, ORIGINS_VERSION = "origins.npz", 1  # There too: its originals' digests and subjects.

_SPLIT_NAMES = {TRAIN: ("train",), VALIDATION: ("validation", "val", "valid", TEST), TEST: (TEST,)}
_USUAL_SHARD = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class _Feature(NamedTuple):
    """A feature's class, such as `Image`, and its settings."""

    kind: str
    content: dict[str, Any]


def is_prepared(folder: Path) -> bool:
    """Whether a folder holds a TFDS dataset.

    Hugging Face has an info file of the same name, which describes its features in itself.
    """
    info = folder / INFO_FILE
    return info.is_file() and b'"_type"' not in info.read_bytes()


def scan(paths: Sequence[Path], scan: Scan) -> Listing:
    """Lists one split of a prepared dataset, with the class names of its metadata."""
    (root,) = paths
    for path in (root, *root.glob("*.json"), *root.glob("*.txt")):
        scan.stamp(path)
    with _reading_metadata(root):
        info = json.loads((root / INFO_FILE).read_bytes())
        features = _features(json.loads((root / FEATURES_FILE).read_bytes()))
        splits = {split["name"]: split for split in info.get("splits", ())}
        label_key = _feature_key(root, info, features, "ClassLabel", "label")
        keys = tfrecord.Keys(_feature_key(root, info, features, "Image", "image"), label_key)
        classes = _class_names(root, label_key, features[label_key])
    stored_as = info.get("fileFormat") or "tfrecord"
    if stored_as not in (Storage.TFRECORD, Storage.ARRAY_RECORD):
        raise DataError(f"{root} is stored as {stored_as}. Prepare it as tfrecord or array_record.")
    if stored_as == Storage.ARRAY_RECORD and is_in_bucket(root):
        raise DataError(
            f"{root} is stored as array_record, which cannot be read in a bucket. Prepare it as "
            "tfrecord, or download it."
        )
    wanted = TEST if scan.role == VALIDATION and scan.options.validates_on_test else scan.role
    name = next((name for name in _SPLIT_NAMES[wanted] if name in splits), None)
    if name is None and scan.is_certain and len(splits) == 1:
        (name,) = splits
    if name is None:
        if scan.is_certain:
            raise DataError(
                f"{root} has the splits {', '.join(splits) or '(none)'}. "
                f"Prepare it with one named {wanted}."
            )
        return Listing.of_tables("tfds", Storage(stored_as), [root], [Table()])

    with _reading_metadata(root):
        shards = [root / file for file in _shard_names(info["name"], splits[name], stored_as)]
        count = sum(map(int, splits[name].get("shardLengths", ())))
    scan_shard = tfrecord.scan_shard if stored_as == Storage.TFRECORD else _scan_array_record
    tables = scan.each(functools.partial(scan_shard, keys), shards)
    listing = Listing.of_tables("tfds", Storage(stored_as), shards, tables)._replace(origin=root)
    if len(listing.split) != count:
        raise DataError(
            f"The {name} shards in {root} hold {len(listing.split)} examples, and {INFO_FILE} "
            f"lists {count}. Copy or prepare the dataset again."
        )
    return _with_origins(listing, root / ORIGINS_FILE, name, scan).named(classes)


def prepared_colors(root: Path) -> Colors | None:
    """How `rn50 prepare` made 8-bit RGB of the images that it converted, if it wrote `root`."""
    if not (root / RECEIPT_FILE).exists():
        return None
    with _reading_metadata(root):
        return Colors.of(*json.loads((root / RECEIPT_FILE).read_bytes()).get("colors", AS_PYTORCH))


def library() -> Any:
    """Imports TensorFlow Datasets, which is slow. Only writing a dataset needs it."""
    os.environ.setdefault("NO_GCE_CHECK", "true")  # Keeps it off cloud metadata servers.
    import tensorflow_datasets  # noqa: PLC0415

    return tensorflow_datasets


def _with_origins(listing: Listing, path: Path, name: str, scan: Scan) -> Listing:
    if not path.exists():
        return listing
    with (
        _reading_metadata(path.parent),
        np.load(io.BytesIO(scan.stamp(path).read_bytes())) as stored,
    ):
        if stored["format_version"] > ORIGINS_VERSION:
            raise DataError(f"{path} is from a later rn50. Upgrade rn50.")
        rows = stored[name].reshape(len(listing.split), 3)
    subjects = rows[:, 2] * (not scan.options.ignores_subjects)
    return listing._replace(
        split=dataclasses.replace(listing.split, digests=rows[:, :2], subjects=subjects)
    )


def _scan_array_record(keys: tfrecord.Keys, path: Path, attempts: int = 2) -> Table:
    """Records are compressed, so finding a label means reading its image too."""
    from array_record.python.array_record_module import ArrayRecordReader  # noqa: PLC0415

    table = Table()
    try:
        reader = ArrayRecordReader(str(path))
        if not reader.ok():
            reader.close()  # Which raises the reason.
        for number in range(reader.num_records()):
            window = Window(content=reader.read())
            features = wire.field(window, Span(0, window.size), 1)
            image, tag = tfrecord.find_example(window, features, keys)
            table.add(number, window.size, tag, image.start, image.length)
    except (RuntimeError, IndexError, KeyError, ValueError) as error:
        store.read_through(path)
        if attempts > 1:  # A transient error may have been over by then.
            return _scan_array_record(keys, path, attempts - 1)
        reason = str(error).partition("\n")[0][:200]
        raise DataError(
            f"{path} is damaged at record {table.count}: {reason}. Copy or prepare it again."
        ) from error
    return table


@contextlib.contextmanager
def _reading_metadata(root: Path) -> Iterator[None]:
    try:
        yield
    except (
        FileNotFoundError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        zipfile.BadZipFile,
    ) as error:
        raise DataError(
            f"The TFDS metadata in {root} cannot be read ({type(error).__name__}: {error}). "
            "Copy or prepare the dataset again."
        ) from error


def _features(top: dict[str, Any]) -> dict[str, _Feature]:
    """The top level of `features.json`, in any of the forms that TFDS has written."""

    def parsed(stored: dict[str, Any]) -> _Feature:
        kind = (stored.get("pythonClassName") or stored["type"]).rpartition(".")[2]
        content = stored.get("content") or stored.get(kind[0].lower() + kind[1:], {})
        return _Feature(kind, json.loads(content) if isinstance(content, str) else content)

    kind, content = parsed(top)
    is_proto = "pythonClassName" in top or "proto_cls" in top
    items = content.get("features", {}) if is_proto else content
    return {key: parsed(item) for key, item in items.items()} if kind == "FeaturesDict" else {}


def _feature_key(
    root: Path, info: dict[str, Any], features: dict[str, _Feature], kind: str, usual_key: str
) -> str:
    keys = [key for key, feature in features.items() if feature.kind == kind]
    pair = info.get("supervisedKeys", {})
    items = [item.get("featureKey") for item in pair.get("tuple", {}).get("items", ())]
    for key in (pair.get("input"), pair.get("output"), *items, usual_key):
        if key in keys:
            return str(key)
    if len(keys) != 1:
        raise DataError(
            f"{root} has {len(keys)} {kind} features among {', '.join(features)}. "
            f"Prepare it with one, or name the right one '{usual_key}'."
        )
    return keys[0]


def _class_names(root: Path, key: str, feature: _Feature) -> list[str]:
    path = root / f"{key.replace('/', '.')}.labels.txt"
    if path.exists():
        return list(filter(None, map(str.strip, path.read_text("utf-8").split("\n"))))
    count = feature.content.get("numClasses") or feature.content["num_classes"]
    return list(map(str, range(int(count))))


def _shard_names(dataset: str, split: dict[str, Any], stored_as: str) -> list[str]:
    template, count = (
        split.get("filepathTemplate", _USUAL_SHARD),
        len(split.get("shardLengths", ())),
    )
    digits = max(5, len(str(count)))
    known = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": stored_as}
    known["NUM_SHARDS"] = total = f"{count:0{digits}}"
    numbers = (f"{number:0{digits}}" for number in range(count))
    return [
        template.format(SHARD_INDEX=n, SHARD_X_OF_Y=f"{n}-of-{total}", **known) for n in numbers
    ]
