"""Writes any dataset as a shuffled TFDS dataset, in steps that survive an interruption.

The output has a folder called `unfinished` for as long as it is no dataset. That holds the plan,
a receipt for each shard that is whole, and plain copies of any compressed source.
"""

import contextlib
import functools
import io
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from PIL import ExifTags, Image

from input_pipeline import sampling
from input_pipeline.containers import records
from input_pipeline.errors import BadImageError, DataError, naming_unreadable_files
from input_pipeline.formats import tfds
from input_pipeline.formats.tfds import RECEIPT_FILE
from input_pipeline.images import pictures
from input_pipeline.images.colors import AS_PYTORCH, Colors
from input_pipeline.indexing import digests, sources
from input_pipeline.indexing.discovery import PLAN, TO_PREPARE, UNFINISHED
from input_pipeline.indexing.sources import Source
from input_pipeline.loading import reading, square_store, survey
from input_pipeline.manifest import Manifest, Split, Stamp
from input_pipeline.names import TRAIN
from input_pipeline.options import LayoutOptions
from input_pipeline.parallel import Progress, in_parallel, no_progress
from input_pipeline.preparing import square_writer
from rn50.store import Store

_FORMAT_VERSION = 1
_DATASET = "images"
_SHARD_IMAGES = 1024
_SAMPLED_IMAGES = 256

_Convert = Callable[[bytes | BadImageError], bytes]


class Shrink(NamedTuple):
    """How larger images are downscaled: to this short side, as JPEGs of this quality."""

    short_side: int
    quality: int = 90


class _OtherWorkError(DataError):
    """The output holds what `rn50 prepare` made of other data, or with other options."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} Choose another --output, or replace it with --overwrite.")


class _Shard(NamedTuple):
    """One file of the output, and the examples that go in it."""

    role: str
    name: str
    split: Split
    examples: NDArray[np.int64]


def prepare(
    source: Source,
    output: Path,
    shrink: Shrink | None = None,
    cores: int = 1,
    progress: Progress = no_progress,
    decoded_side: int | None = None,
    announce: Callable[[str], None] = lambda _: None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes `source` in `output` as a TFDS dataset, and returns the receipt.

    That has the counts, and each bad image that was left out, with the reason. With `decoded_side`
    the output also gets decoded squares, even if it was finished without them. `announce` is then
    told how much disk that needs, before any image is written. With `overwrite`, an output that was
    prepared from other data or with other options is prepared anew.
    """
    if source.holds(output):
        raise DataError(f"{output} is inside the data, where rn50 never writes. Choose another.")
    if source.options.multi_label:
        raise DataError(
            "A prepared dataset has one class for each image. With data.multi_label, train on the "
            "images where they lie."
        )
    if decoded_side and source.is_only_validation:
        raise DataError(
            f"{source.typed[0]} holds only a validation split, and squares are made of training "
            "images. Leave out --decoded_side."
        )
    write = functools.partial(
        _write_dataset, source, output, shrink, cores, progress, decoded_side, announce
    )
    try:
        was_finished, receipt = (output / RECEIPT_FILE).exists(), write()
    except _OtherWorkError:
        if not overwrite or output.resolve() in source.train.paths[0].resolve().parents:
            raise
        if source.train.format not in TO_PREPARE:
            source.index(None, progress)  # Nothing is removed for data that cannot be read.
        _remove_prepared(output)
        was_finished, receipt = False, write()
    if not decoded_side:
        return receipt
    with naming_unreadable_files():
        train = sources.locate(str(output)).index(None, progress).train
        if was_finished:
            originals = sum(path.stat().st_size for path in output.glob(f"{_DATASET}-*"))
            announce(square_writer.require_room(output, len(train), decoded_side, originals))
        squares = square_writer.write(
            output,
            train,
            decoded_side,
            Colors.of(*receipt.get("colors", AS_PYTORCH)),
            cores,
            progress,
        )
    bad = np.flatnonzero(squares.table["size"][:, 0] == 0).tolist()
    return receipt | {"bad": receipt["bad"] | {train.name(n): pictures.DAMAGED for n in bad}}


def _write_dataset(
    source: Source,
    output: Path,
    shrink: Shrink | None,
    cores: int,
    progress: Progress,
    decoded_side: int | None,
    announce: Callable[[str], None],
) -> dict[str, Any]:
    paths = [path for place in source.places for path in place.paths]
    with naming_unreadable_files():
        plan: dict[str, Any] = {
            "format_version": _FORMAT_VERSION,
            "source": list(map(Stamp.of, filter(None, [*paths, source.label_file]))),
            "shrink": shrink,
        }
        if options := _given(source.options._asdict()):
            plan["stated"] = options | {
                "labels": source.options.labels and Stamp.of(source.options.labels)
            }
        plan = json.loads(json.dumps(plan))
        if finished := _finished(output, plan):
            if all(place.format not in TO_PREPARE for place in source.places):
                _require_unchanged(finished, source.index(None, progress).fingerprint(), output)
            return finished
        with _working_in(output, plan) as work:
            manifest = source.index(None, progress, scratch=work / "copies")
            fingerprint = manifest.fingerprint()
            manifest = digests.added(manifest, None, progress)
            earlier = source.train.format is tfds and tfds.prepared_colors(source.train.paths[0])
            colors = earlier or Colors(pixel_range=survey.pixel_range(manifest.train) or "auto")
            convert = functools.partial(_converted, shrink, colors)
            if decoded_side:
                size = sum(_converted_bytes(split, convert) for split in manifest.splits)
                announce(
                    square_writer.require_room(output, len(manifest.train), decoded_side, size)
                )
            shards = _deal(manifest, source)
            write = functools.partial(_write_shard, output, convert, fingerprint)
            receipts = list(in_parallel(write, shards, "Writing shards", progress, cores))
            counts = _write_metadata(output, manifest, shards, receipts)
            _write_origins(output, shards, receipts)
            bad = {name: reason for receipt in receipts for name, reason in receipt["bad"].items()}
            receipt = plan | {"fingerprint": fingerprint, "notes": manifest.notes, "colors": colors}
            receipt |= {"classes": len(manifest.classes), "splits": counts, "bad": bad}
            if decoded_side:  # From here on it is the squares that are seen to be half-written.
                (output / square_store.FOLDER).mkdir(exist_ok=True)
            _write_json(output / RECEIPT_FILE, receipt)
    return receipt


def _finished(output: Path, plan: dict[str, Any]) -> dict[str, Any] | None:
    """Refuses an output that holds anything but this very work."""
    for path in (output / UNFINISHED / PLAN, output / RECEIPT_FILE):
        if stored := _read_json(path):
            if _what_decides(stored) != _what_decides(plan):
                raise _OtherWorkError(
                    f"{output} was prepared from other data, or with other options."
                )
            return stored if path.name == RECEIPT_FILE else None
    if output.exists() and (not output.is_dir() or set(os.listdir(output)) - {UNFINISHED}):
        raise DataError(f"{output} is not an empty folder. Choose another --output.")
    return None


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """The keys that say something, and can change the images or their labels."""
    unsaid = LayoutOptions()._asdict()
    return {k: v for k, v in options.items() if v and v != unsaid.get(k) and k != "accept"}


def _what_decides(plan: dict[str, Any]) -> list[Any]:
    return [*map(plan.get, ("format_version", "source", "shrink")), _given(plan.get("stated", {}))]


def _remove_prepared(output: Path) -> None:
    """Empties a folder that has only what `prepare` writes, and last what says that it has."""
    described = tfds.INFO_FILE, tfds.FEATURES_FILE, "label.labels.txt", tfds.ORIGINS_FILE
    own = [
        *output.glob(f"{_DATASET}-*.tfrecord-*"),
        *map(output.joinpath, (*described, RECEIPT_FILE)),
    ]
    folders = output / square_store.FOLDER, output / UNFINISHED
    if others := set(output.iterdir()) - {*own, *folders}:
        raise DataError(f"{min(others)} is not rn50's. Move it away, or choose another --output.")
    folders[1].mkdir(exist_ok=True)
    with square_writer.locked(folders[1], output):
        shutil.rmtree(folders[0], ignore_errors=True)
        for path in own:
            path.unlink(missing_ok=True)
        shutil.rmtree(folders[1], ignore_errors=True)


@contextlib.contextmanager
def _working_in(output: Path, plan: dict[str, Any]) -> Iterator[Path]:
    work, is_new = output / UNFINISHED, not output.exists()
    work.mkdir(parents=True, exist_ok=True)
    with square_writer.locked(work, output):
        _write_json(work / PLAN, plan)
        try:
            yield work
        except DataError:
            if not any(output.glob(f"{_DATASET}-*")):  # The source needs fixing, so start afresh.
                shutil.rmtree(output if is_new else work, ignore_errors=True)
            raise
        (work / PLAN).unlink()
    shutil.rmtree(work, ignore_errors=True)


def _deal(manifest: Manifest, source: Source) -> list[_Shard]:
    held = source.options.validation_split
    splits = {
        held: manifest.validation,
        held if source.is_only_validation else TRAIN: manifest.train,
    }
    shards = []
    for role, split in splits.items():
        if count := math.ceil(len(split) / _SHARD_IMAGES):
            parts = np.array_split(sampling.epoch_order(0, 0, len(split)), count)
            name = f"{_DATASET}-{role}.tfrecord-{{:05}}-of-{count:05}"
            shards += [_Shard(role, name.format(n), split, part) for n, part in enumerate(parts)]
    return shards


def _require_unchanged(receipt: dict[str, Any], fingerprint: str, output: Path) -> None:
    if receipt["fingerprint"] != fingerprint:
        raise _OtherWorkError(f"The images or their labels have changed since {output} was begun.")


def _write_shard(
    output: Path, convert: _Convert, fingerprint: str, shard: _Shard
) -> dict[str, Any]:
    receipt_file = output / UNFINISHED / f"{shard.name}.json"
    if (receipt := _read_json(receipt_file)) and (output / shard.name).exists():
        _require_unchanged(receipt, fingerprint, output)
        return receipt
    receipt = {"fingerprint": fingerprint, "count": 0, "bad": {}}
    with Store(output, output / UNFINISHED).writing(shard.name) as file:
        for chunk in reading.chunks(shard.examples):
            with reading.to_decode(shard.split, chunk) as contents:
                for example, content in zip(chunk, contents, strict=True):
                    try:
                        image = convert(content)
                    except BadImageError as error:
                        receipt["bad"][shard.split.name(example)] = str(error)
                        continue
                    file.write(records.framed(_example(image, shard.split.labels[example])))
                    receipt["count"] += 1
    _write_json(receipt_file, receipt)
    return receipt


def _converted(shrink: Shrink | None, colors: Colors, content: bytes | BadImageError) -> bytes:
    """A JPEG or a PNG, which TFDS can decode. Whatever needs no change keeps its bytes."""
    picture = pictures.look(content, upright=False)
    scale = shrink.short_side / min(picture.height, picture.width) if shrink else 1
    with pictures.opened(picture.content) as image:
        if scale >= 1 and image.format in ("JPEG", "PNG"):
            return picture.content
        exif = Image.Exif()  # Whether to turn an image stays the config's choice.
        if image.format != "TIFF" and (orientation := pictures.orientation(image)) != 1:
            exif[ExifTags.Base.Orientation] = orientation
        kept = {"exif": exif} if exif else {}
        if shrink is None or scale >= 1:
            return pictures.encode(pictures.as_rgb(picture.content, False, colors), "PNG", **kept)
        size = round(image.width * scale), round(image.height * scale)
        image.draft(None, (2 * size[0], 2 * size[1]))  # A large JPEG decodes at a reduced scale.
        rgb = (
            colors.to_rgb(image)
            if image.format == "JPEG"
            else pictures.as_rgb(picture.content, False, colors)
        )
        small = rgb.resize(size, Image.Resampling.BICUBIC)
        return pictures.encode(small, "JPEG", quality=shrink.quality, **kept)


def _converted_bytes(split: Split, convert: _Convert) -> int:
    """An estimate of what a split's images will take in the output, from an even sample."""
    sample = np.arange(0, len(split), 1 + len(split) // _SAMPLED_IMAGES)
    total = 0
    for chunk in reading.chunks(sample):
        with reading.to_decode(split, chunk) as contents:
            for content in contents:
                with contextlib.suppress(BadImageError):
                    total += len(convert(content))
    return total * len(split) // max(1, len(sample))


def _example(image: bytes, label: int) -> bytes:
    example = tf.train.Example()
    example.features.feature["image"].bytes_list.value.append(image)
    example.features.feature["label"].int64_list.value.append(label)
    return bytes(example.SerializeToString(deterministic=True))


def _write_origins(output: Path, shards: list[_Shard], receipts: list[dict[str, Any]]) -> None:
    """So that a converted image is still known as its original, and keeps to its subject."""
    rows: dict[str, list[NDArray]] = {}
    for shard, receipt in zip(shards, receipts, strict=True):
        own = shard.split.take(shard.examples)
        if not own.digests.size:
            return
        is_kept = [own.name(n) not in receipt["bad"] for n in range(len(own))]
        rows.setdefault(shard.role, []).append(
            np.column_stack([own.digests, own.subjects])[is_kept]
        )
    arrays: dict[str, Any] = {role: np.concatenate(parts) for role, parts in rows.items()}
    np.savez(file := io.BytesIO(), format_version=tfds.ORIGINS_VERSION, **arrays)
    Store(output, output / UNFINISHED).write(tfds.ORIGINS_FILE, file.getvalue())


def _write_metadata(
    output: Path, manifest: Manifest, shards: list[_Shard], receipts: list[dict[str, Any]]
) -> dict[str, int]:
    library = tfds.library()
    splits = []
    for role in sorted({shard.role for shard in shards}):
        own = [pair for pair in zip(shards, receipts, strict=True) if pair[0].role == role]
        lengths = [receipt["count"] for _, receipt in own]
        if not sum(lengths):
            name, reason = next(iter(own[0][1]["bad"].items()))
            raise DataError(f"Every {role} image is bad, such as {name}: {reason}. Check the data.")
        size = sum((output / shard.name).stat().st_size for shard, _ in own)
        splits.append(library.core.SplitInfo(role, shard_lengths=lengths, num_bytes=size))
    # TFDS keeps a class name on each line of a file, in UTF-8.
    classes = [
        " ".join(n.split()).encode(errors="backslashreplace").decode() for n in manifest.classes
    ]
    features = {
        "image": library.features.Image(),
        "label": library.features.ClassLabel(names=classes),
    }
    library.folder_dataset.write_metadata(
        data_dir=output,
        features=library.features.FeaturesDict(features),
        split_infos=splits,
        supervised_keys=("image", "label"),
        check_data=False,
    )
    return {split.name: sum(split.shard_lengths) for split in splits}


def _read_json(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def _write_json(path: Path, record: dict[str, Any]) -> None:
    scratch = path.parent if path.parent.name == UNFINISHED else path.parent / UNFINISHED
    Store(path.parent, scratch).write(path.name, f"{json.dumps(record, indent=2)}\n")
