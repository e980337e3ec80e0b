import dataclasses
import itertools
import sys
import threading

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from input_pipeline.errors import DataError
from input_pipeline.images import pictures, resizing
from input_pipeline.images.crops import CenterCrop, RandomCrop
from input_pipeline.indexing import sources
from input_pipeline.loading import batches, reading
from input_pipeline.manifest import Split
from input_pipeline.sampling import Part
from tests.support import data, jobs
from tests.support.data import decoded

WHOLE = RandomCrop(32, min_area=1, max_aspect=1, flip=False)


@pytest.fixture(scope="module")
def split(folders, tmp_path_factory):
    """Each example's label is its number, to tell them apart."""
    train = sources.locate(str(folders)).index(tmp_path_factory.mktemp("cache")).train
    return dataclasses.replace(train, labels=np.arange(len(train)))


def training(split, slots, steps, seed=0, crop=None):
    part = Part(np.array(slots), batch_size=16, cores=2)
    return list(batches.training_batches(split, crop or RandomCrop(16), part, seed, steps))


def one_image(folder, content, crop):
    (folder / "image.JPEG").write_bytes(content)
    split, part = Split.of_files(folder, ["image.JPEG"], [0]), Part(np.arange(1), 1)
    if isinstance(crop, CenterCrop):
        return next(batches.evaluation_batches(split, crop, part))[0][0].astype(int)
    return next(batches.training_batches(split, crop, part, 0, range(1)))[0][0].astype(int)


def test_an_epoch_has_each_example_at_most_once_and_drops_its_partial_batch(split):
    first, second = np.split(
        np.concatenate([y for _, y in training(split, range(16), range(8))]), 2
    )
    assert len(set(first)) == len(set(second)) == 64
    assert set(first) != set(second)


def test_a_batch_depends_only_on_the_seed_and_the_step(split):
    from_start = training(split, range(16), range(7))
    (resumed,) = training(split, range(16), range(6, 7))
    np.testing.assert_array_equal(resumed[0], from_start[6][0])
    assert not np.array_equal(training(split, range(16), range(1), seed=1)[0][1], from_start[0][1])


def test_a_host_reads_only_its_slots_and_its_padding_is_black(split, monkeypatch):
    ((images, labels),) = training(split, range(16), range(5, 6))
    read, original = [], reading.read
    monkeypatch.setattr(
        reading, "read", lambda s, wanted: read.extend(wanted) or original(s, wanted)
    )
    ((own_images, own_labels),) = training(split, [[8, 9], [13, -1]], range(5, 6))
    assert own_labels.tolist() == [[labels[8], labels[9]], [labels[13], -1]]
    assert read == labels[[8, 9, 13]].tolist()
    np.testing.assert_array_equal(own_images.reshape(4, 16, 16, 3)[:3], images[[8, 9, 13]])
    assert not own_images[1, 1].any()


def test_evaluation_has_every_example_once(split):
    parts = [Part(slots, 16) for slots in np.arange(16).reshape(2, 8)]
    hosts = [list(batches.evaluation_batches(split, CenterCrop(8, 9), part)) for part in parts]
    assert [len(host) for host in hosts] == [5, 5]
    labels = np.concatenate([labels for host in hosts for _, labels in host])
    assert sorted(labels[labels >= 0]) == list(range(70))


def test_the_evaluation_view_is_pillows_resize_and_centre_crop(tmp_path):
    image = data.picture(0, size=(90, 151))
    expected = image.resize((67, 40), Image.BILINEAR).crop((18, 4, 50, 36))
    found = one_image(tmp_path, data.encoded(image, "PNG"), CenterCrop(32, 40))
    assert np.abs(found - np.asarray(expected)).max() <= 1


def test_antialiasing_is_a_choice(tmp_path):
    stripes = Image.fromarray(np.tile(np.uint8([0, 255, 0]), (96, 32)))
    content = data.encoded(stripes, "PNG")
    smooth = RandomCrop(32, min_area=1, max_aspect=1, antialias=True)
    assert one_image(tmp_path, content, WHOLE).min() == 255
    assert abs(one_image(tmp_path, content, smooth).mean() - 85) < 3


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("RGB", "JPEG"),
        ("L", "JPEG"),
        ("CMYK", "JPEG"),
        ("RGBA", "PNG"),
        ("P", "GIF"),
        ("RGB", "WEBP"),
    ],
)
def test_images_are_decoded_by_content_with_the_right_colours(tmp_path, mode, kind):
    content = data.encoded(data.picture(0, size=(32, 32)).convert(mode), kind)
    found = one_image(tmp_path, content, WHOLE)
    with Image.open(tmp_path / "image.JPEG") as stored:
        assert np.abs(found - np.asarray(stored.convert("RGB"))).max() <= 2


def test_16_bit_grey_is_scaled_and_a_single_pixel_fills_the_crop(tmp_path):
    deep = Image.fromarray(np.full((1, 1), 100 * 257, np.uint16))
    assert np.unique(one_image(tmp_path, data.encoded(deep, "PNG"), RandomCrop(8))).tolist() == [
        100
    ]


@pytest.mark.parametrize("crop", [RandomCrop(24), CenterCrop(24, 28)])
def test_a_photo_is_turned_upright_unless_that_is_switched_off(tmp_path, crop):
    image = data.picture(0, size=(40, 60))
    turned = image.transpose(Image.Transpose.ROTATE_90)
    for upright, expected in ((True, image), (False, turned)):
        found = one_image(
            tmp_path, data.sideways(image), dataclasses.replace(crop, upright=upright)
        )
        assert np.abs(found - one_image(tmp_path, data.encoded(expected, "PNG"), crop)).mean() < 4


@pytest.mark.parametrize("content", data.bad_images(), ids=range(len(data.bad_images())))
def test_a_bad_image_is_named(tmp_path, content):
    with pytest.raises(DataError, match=f"Cannot use {tmp_path}/image.JPEG"):
        one_image(tmp_path, content, WHOLE)


def test_repeats_are_different_crops_of_one_image_and_lie_apart(split):
    part = Part(np.arange(16), 16)
    found = list(batches.training_batches(split, RandomCrop(16), part, 0, range(4), repeats=4))
    images, labels = map(np.stack, zip(*found, strict=True))
    assert (labels == np.tile(labels[:, :4], 4)).all()
    assert len(np.unique(labels)) == 16
    assert not np.array_equal(images[0, 0], images[0, 4])


def test_reads_that_wait_do_not_take_the_decoders_threads(split, monkeypatch):
    together, read = threading.Barrier(reading.PARALLEL_CHUNKS, timeout=60), reading.read

    def waiting(*arguments):
        together.wait()
        return read(*arguments)

    monkeypatch.setattr(reading, "read", waiting)
    part, steps = Part(np.arange(4), batch_size=4, cores=1), range(reading.PARALLEL_CHUNKS)
    assert len(list(batches.training_batches(split, RandomCrop(16), part, 0, steps))) == len(steps)


@pytest.mark.parametrize("side", [64, 65], ids=["as floats", "as bytes"])
def test_a_training_image_is_resized_bilinearly_and_rounded(tmp_path, side):
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    found = one_image(tmp_path, pictures.encode(Image.fromarray(pixels), "PNG"), WHOLE)
    exact = ndimage.zoom(
        pixels / 1, (32 / side, 32 / side, 1), order=1, grid_mode=True, mode="nearest"
    )
    assert np.abs(found - exact).max() < 0.501


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("source", ["noise", "photos"])
def test_the_resize_differs_from_tensorflows_which_was_released_by_rounding(source, antialias):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    shapes = (1, 1), (2, 40_000), (17, 23), (96, 96), (333, 500)
    images = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
    if source == "photos":
        images = [decoded(p.read_bytes(), False)[5:, 9:] for p, _ in data.shared_photos()[:8]]
    filter = resizing.Filter.ANTIALIASED if antialias else resizing.Filter.PLAIN
    for image, flip in itertools.product(images, (False, True)):
        resizing.resize(image, found := np.empty((96, 96, 3), np.uint8), filter, flip)
        released = np.floor(tf.image.resize(image, [96, 96], antialias=antialias) + 0.5)
        errors = np.abs(found - (released[:, ::-1] if flip else released))
        assert errors.mean() < 0.3
        assert errors.max() <= 2


def test_a_batch_that_is_still_held_is_never_written_over(split):
    part, crop = Part(np.arange(16), 16, cores=2), RandomCrop(16)
    stream = batches.training_batches(split, crop, part, 0, range(60))
    held = next(stream)[0][3:5]
    expected = held.copy()
    addresses = {images.ctypes.data for images, _ in stream}
    np.testing.assert_array_equal(held, expected)
    assert len(addresses) < 30


def test_a_program_that_abandons_a_pipeline_still_exits(folders):
    program = f"""
import numpy as np
from input_pipeline.images import crops
from input_pipeline.indexing import sources
from input_pipeline.loading import batches
split, part = sources.locate({str(folders)!r}).index(None).train, batches.Part(np.arange(64), 64)
stream = batches.training_batches(split, crops.RandomCrop(224), part, 0, range(10**6))
next(stream)
"""
    assert "Exception" not in jobs.Task([sys.executable, "-c", program]).expect(seconds=60).err
