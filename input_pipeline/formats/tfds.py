"""Datasets that TensorFlow Datasets has prepared as TFRecord files. Nothing is downloaded."""

import os
import re
from pathlib import Path
from typing import Any

from input_pipeline.errors import DataError
from input_pipeline.formats import tfrecord
from input_pipeline.index import Index, Split, Stamp
from input_pipeline.parallel import Progress, in_parallel

_INFO_FILE = "dataset_info.json"
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_NAME = re.compile(rf"[a-zA-Z]\w*(/[\w.-]+)?(:{_VERSION.pattern})?")  # name/config:version
_VALIDATION_NAMES = ("validation", "val", "valid", "test")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def folder_for_name(name: str) -> Path:
    """The folder of the prepared dataset `name`, in `TFDS_DATA_DIR`."""
    data_dir = Path(os.path.expanduser(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"))
    folder = data_dir / name.replace(":", "/")
    if folder.is_dir() and find(folder):
        return folder
    if name.partition(":")[0] == "imagenet2012":
        raise DataError(
            f"This run wants ImageNet, and TFDS's imagenet2012 is not prepared in {data_dir}.\n"
            "  If you have it, set TFDS_DATA_DIR, or pass --config.data.path=DIR, where DIR holds\n"
            "  train/<synset>/ and val/<synset>/. If not, download ILSVRC2012_img_train.tar and\n"
            f"  ILSVRC2012_img_val.tar from image-net.org into {data_dir}/downloads/manual; run\n"
            '    python -c "import tensorflow_datasets as t; '
            "t.builder('imagenet2012').download_and_prepare()\""
        )
    raise DataError(
        f"There is no folder {Path(name).absolute()}, and no prepared TFDS dataset {name} in "
        f"{data_dir}. Correct --config.data.path, or set TFDS_DATA_DIR."
    )


def find(folder: Path) -> Path | None:
    """Takes a version's folder, or one up to three levels above it that leads to one dataset."""
    for pattern in ("", "*.*.*/", "*/*.*.*/", "*/*/*.*.*/"):
        if pattern and (folder / "train").is_dir():  # Class folders: far too many names to list.
            return None
        found = [info.parent for info in folder.glob(pattern + _INFO_FILE)]
        if not pattern and found:
            return folder
        versions = [version for version in found if _VERSION.fullmatch(version.name)]
        datasets = sorted({str(version.parent) for version in versions})
        if len(datasets) > 1:
            raise DataError(
                f"{folder} holds several TFDS datasets. "
                f"Set --config.data.path to one of: {', '.join(datasets)}."
            )
        if versions:
            return max(versions, key=lambda version: tuple(map(int, version.name.split("."))))
    return None


def scan(root: Path, progress: Progress) -> Index:
    stamps = [Stamp.of(root), *(Stamp.of(path) for path in sorted(root.iterdir()))]
    info = _read_info(root)
    image_key = _feature_key(root, info, "Image", "image")
    label_key = _feature_key(root, info, "ClassLabel", "label")
    classes = tuple(info.features[label_key].names)

    def scan_split(names: tuple[str, ...]) -> Split:
        name = next((name for name in names if name in info.splits), None)
        if name is None:
            raise DataError(
                f"{root} has the splits {', '.join(info.splits) or '(none)'}. "
                f"Prepare it with a split named {' or '.join(names)}."
            )
        files = info.splits[name].filenames
        shards = in_parallel(
            lambda file: tfrecord.scan_shard(root / file, image_key, label_key),
            files,
            f"Indexing {info.name} {name}",
            progress,
        )
        split = Split.of_shards(root, dict(zip(files, shards, strict=True)))
        if len(split) != info.splits[name].num_examples or not len(split):
            raise DataError(
                f"The {name} shards in {root} hold {len(split)} examples, and {_INFO_FILE} lists "
                f"{info.splits[name].num_examples}. Copy or prepare the dataset again."
            )
        if (wrong := (split.labels < 0) | (split.labels >= len(classes))).any():
            example = int(wrong.argmax())
            raise DataError(
                f"{split.name(example)} has the label {split.labels[example]}, outside 0 to "
                f"{len(classes) - 1}. Prepare the dataset with a label for every {name} image."
            )
        return split

    return Index(
        "tfds", classes, scan_split(("train",)), scan_split(_VALIDATION_NAMES), tuple(stamps)
    )


def _read_info(root: Path) -> Any:
    os.environ.setdefault("NO_GCE_CHECK", "true")  # Keeps it off cloud metadata servers.
    import tensorflow_datasets  # Slow, and not needed once the index is cached.

    try:
        info = tensorflow_datasets.builder_from_directory(root).info
    except Exception as error:  # TFDS has no exception of its own for bad metadata.
        raise DataError(
            f"TFDS cannot open {root}: {str(error).partition(os.linesep)[0]}. "
            "Copy or prepare the dataset again."
        ) from error
    if info.file_format is not None and info.file_format.value != "tfrecord":
        raise DataError(
            f"{root} is stored as {info.file_format.value}. Prepare it with file_format='tfrecord'."
        )
    return info


def _feature_key(root: Path, info: Any, kind: str, usual_key: str) -> str:
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    keys = [key for key, feature in features.items() if type(feature).__name__ == kind]
    for key in (*(info.supervised_keys or ()), usual_key):
        if key in keys:
            return str(key)
    if len(keys) != 1:
        raise DataError(
            f"{root} has {len(keys)} {kind} features among {', '.join(features)}. "
            f"Prepare it with one, or name the right one '{usual_key}'."
        )
    return str(keys[0])
