"""Datasets for the tests: made here, or laid out from the shared photos where those exist."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from input_pipeline.images import pictures
from input_pipeline.images.colors import DEFAULT

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared/data"
CLASSES = ("ant", "bee", "cat")


def needs_shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/data/{name}, which is ImageNet's and not in the repository")
    return SHARED / name


def picture(seed, label=0, size=None):
    """Smooth noise with a tint that gives the class away."""
    rng = np.random.default_rng(seed)
    height, width = size or rng.integers(24, 56, 2)
    coarse = rng.integers(0, 160, (6, 6, 3))
    coarse[..., label % 3] += 90
    return Image.fromarray(coarse.astype(np.uint8)).resize((width, height), Image.BICUBIC)


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write_folders(root, train=70, validation=37):
    for split, count, first_seed in (("train", train, 0), ("val", validation, 10_000)):
        for number in range(count):
            label = number % len(CLASSES)
            path = root / split / CLASSES[label] / f"{number:04}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encoded(picture(first_seed + number, label)))
    return root


def shared_photos():
    """Each photo's path and its row of `photos.csv`."""
    folder = needs_shared("photos")
    with needs_shared("photos.csv").open() as file:
        return [(folder / row["file"], row) for row in csv.DictReader(file)]


def link_shared_photos(root):
    """Each is in both splits, with one more byte in validation so that it is no copy."""
    for path, row in shared_photos():
        for split in ("train", "val"):
            (root / split / row["synset"]).mkdir(parents=True, exist_ok=True)
        (root / "train" / row["synset"] / path.name).symlink_to(path)
        (root / "val" / row["synset"] / path.name).write_bytes(path.read_bytes() + b"\0")
    return root


def write_tfds(folders, data_dir, name="built", file_format="tfrecord"):
    """The same examples as a dataset from TFDS's own builder."""
    import tensorflow_datasets as tfds

    classes = sorted(path.name for path in (folders / "train").iterdir())

    def examples(split):
        for path in sorted((folders / split).glob("*/*")):
            yield str(path.relative_to(folders)), {"image": str(path), "label": path.parent.name}

    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=classes)}
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        name=name,
        version="1.0.0",
        features=tfds.features.FeaturesDict(features),
        split_datasets={"train": examples("train"), "validation": examples("val")},
        data_dir=str(data_dir),
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3),
        file_format=file_format,
    )
    return Path(builder.data_dir)


def sideways(image, orientation=6):
    """A JPEG as a camera stores it when it is held on its side."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(image.transpose(Image.Transpose.ROTATE_90), exif=exif, quality=98)


def odd_images():
    image = picture(7)
    deep = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    return [
        *(encoded(kind, "PNG") for kind in (image, image.convert("RGBA"), deep)),
        *(
            encoded(kind)
            for kind in (image.convert("CMYK"), image.convert("L"), image.resize((1, 1)))
        ),
        sideways(image),
        encoded(image) + b"what some phones append",
    ]


def bad_images():
    """Empty, no image, cut short, too large, and two whose damage shows only in decoding."""
    jpeg, png = (encoded(picture(8, size=(99, 99)), kind) for kind in ("JPEG", "PNG"))
    frame, tables = jpeg.index(b"\xff\xc0") + 5, jpeg.index(b"\xff\xc4") + 4
    return [
        b"",
        b"<html>404</html>",
        jpeg[: len(jpeg) * 3 // 4],
        jpeg[:frame] + b"\xf0\0\xf0\0" + jpeg[frame + 4 :],
        jpeg[:tables] + b"\xff" * 17 + jpeg[tables + 17 :],
        png[:200] + bytes(50) + png[250:],
    ]


def write_garments(root, classes, train, validation):
    """That many real images of each class, from the demo's data."""
    from input_pipeline.indexing import sources
    from input_pipeline.loading import reading

    index = sources.locate(str(ROOT / "rn50/demo_data")).index(None)
    for name, split, count in (
        ("train", index.train, train),
        ("val", index.validation, validation),
    ):
        for kind in classes:
            (root / name / kind).mkdir(parents=True)
            examples = np.flatnonzero(split.labels == index.classes.index(kind))[:count]
            for number, content in enumerate(reading.read(split, examples)):
                (root / name / kind / f"{number}.png").write_bytes(content)
    return root


def decoded(content, upright):
    """An image file's pixels, as Pillow decodes them."""
    return np.asarray(pictures.as_rgb(content, upright, DEFAULT))
