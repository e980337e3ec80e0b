"""Contenders for the training input at 224 px. All give batches of uint8 crops."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Round

_BATCH = 128
_SIZE = 224
_CORES = min(4, len(os.sched_getaffinity(0)))  # With more, rn50 would decode in other processes.


def rn50(
    folder: str, count: int, antialias: bool = False, prepared: str = "", cores: int = _CORES
) -> Round:
    """rn50's training input: from the photos, or from a folder that `prepare` has made of them."""
    from rn50.startup import environment

    environment.set_defaults()  # Before TensorFlow loads, as in a run.
    from input_pipeline.images.crops import RandomCrop
    from input_pipeline.indexing import sources
    from input_pipeline.loading import batches

    split, part = photo_split(folder, count), batches.Part(np.arange(_BATCH), _BATCH, cores)
    if prepared:
        split = sources.locate(prepared).index(None).train
    crop = RandomCrop(_SIZE, antialias=antialias, upright=False)
    stream = batches.training_batches(split, crop, part, seed=0, steps=range(2**31))
    return lambda: _settled(sum(_BATCH for _ in itertools.islice(stream, count // _BATCH)))


def rn50_squares(prepared: str, batch: int, steps: int) -> Round:
    """The batches that a run hands to its devices, from the decoded squares in that folder."""
    from rn50.cluster import allocator
    from rn50.config import Config, DataConfig
    from rn50.data.batches import StreamedBatches
    from rn50.resolve import resolve
    from rn50.startup import environment
    from rn50.startup.devices import assumed

    environment.set_defaults()
    allocator.reuse_buffers()
    config = Config(batch_size=batch, data=DataConfig(path=prepared, decoded_max_size=_SIZE))
    run = resolve(config, devices=assumed(config))
    stream = StreamedBatches(config, run.dataset, run.layout, _CORES).training(range(2**31), _SIZE)
    return lambda: _settled(sum(batch for _ in itertools.islice(stream, steps)))


def rn50_reader(folder: str, count: int) -> Round:
    """rn50's reader alone, which fetches the bytes and decodes nothing."""
    from input_pipeline.loading import reading

    split = photo_split(folder, count)
    chunks = np.array_split(np.random.default_rng(0).permutation(count), count // 64)
    pool = ThreadPoolExecutor(_CORES)
    return lambda: sum(pool.map(lambda chunk: len(reading.read(split, chunk)), chunks))


def decoding_alone(folder: str, count: int) -> Round:
    """The limit: the same crops from files in memory, neither resized nor batched."""
    import tensorflow as tf

    from input_pipeline import sampling
    from input_pipeline.images import pictures
    from input_pipeline.images.crops import RandomCrop
    from input_pipeline.loading import reading

    contents = reading.read(photo_split(folder, count), np.arange(count))
    found = [pictures.look(content, upright=False) for content in contents]
    found = [picture for picture in found if picture.decoder == pictures.Decoder.JPEG]
    draws = sampling.uniform(0, 0, np.arange(len(found)), RandomCrop.DRAWS)
    windows, _ = RandomCrop(_SIZE).choose(np.array([picture[2:] for picture in found]), draws)

    def decode(content: Any, window: Any) -> Any:
        return tf.io.decode_and_crop_jpeg(content, window, 3, dct_method="INTEGER_ACCURATE")[0, 0]

    columns = [picture.content for picture in found], windows.astype(np.int32)
    dataset = tf.data.Dataset.from_tensor_slices(columns).map(decode, _CORES).batch(_BATCH)
    return lambda: sum(len(batch) for batch in dataset)


def plain_tf_data(folder: str, count: int, antialias: bool) -> Round:
    """The usual pipeline of a Flax trainer, made to give the same uint8 crops as the others."""
    import tensorflow as tf

    def load(path: Any) -> Any:
        content = tf.io.read_file(path)
        corner, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(content),
            tf.zeros([1, 0, 4]),
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(content, tf.concat([corner[:2], extent[:2]], 0), 3)
        image = tf.image.resize(image, [_SIZE] * 2, antialias=antialias)
        return tf.image.random_flip_left_right(tf.cast(image + 0.5, tf.uint8))

    paths = tf.data.Dataset.from_tensor_slices(_paths(folder, count))
    dataset = paths.map(load, tf.data.AUTOTUNE).batch(_BATCH).prefetch(2)
    return lambda: sum(len(batch) for batch in dataset.as_numpy_iterator())


def torchvision(folder: str, count: int, decoder: str, antialias: bool) -> Round:
    """torchvision at its best: uint8 batches, and no worker processes to pass them through."""
    import torch
    from PIL import Image
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    crop = v2.RandomResizedCrop(_SIZE, antialias=antialias)
    augment = v2.Compose([crop, v2.RandomHorizontalFlip(), v2.PILToTensor()])

    def collate(paths: list[str]) -> Any:
        if decoder == "PIL":
            return torch.stack([augment(Image.open(path).convert("RGB")) for path in paths])
        return torch.stack([augment(decode_image(path, "RGB")) for path in paths])

    loader = torch.utils.data.DataLoader(_paths(folder, count), _BATCH, collate_fn=collate)
    return lambda: sum(len(batch) for batch in loader)


def prepare(folder: str, count: int, output: Path, *flags: str) -> str:
    """Has `rn50 prepare` make `output` from the photos, repeated until there are `count`."""
    with tempfile.TemporaryDirectory() as links:
        for number, path in enumerate(_paths(folder, count)):
            (link := Path(links, f"{number % 2}/{number}.jpg")).parent.mkdir(exist_ok=True)
            link.symlink_to(path)
        command = [sys.executable, "-m", "rn50", "prepare", f"--data={links}", f"--output={output}"]
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL, timeout=3600)
    return str(output)


def _settled(images: int) -> int:
    """Waits until a pipeline has prefetched all that it will, which belongs to this round."""
    while True:
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return images


def _paths(folder: str, count: int) -> list[str]:
    photos = sorted(p for p in Path(folder).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    return [str(photos[number % len(photos)]) for number in range(count)]


def photo_split(folder: str, count: int) -> Any:
    """A split of the JPEG files in a folder, repeated until there are `count`."""
    from input_pipeline.manifest import Split
    from rn50.cluster import allocator

    allocator.reuse_buffers()
    names = [os.path.relpath(path, folder) for path in _paths(folder, count)]
    return Split.of_files(Path(folder), names, np.zeros(count))
