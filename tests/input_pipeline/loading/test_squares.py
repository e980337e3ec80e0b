import io
import os
import shutil

import numpy as np
import psutil
import pytest
from PIL import Image, ImageOps

from input_pipeline.errors import DataError
from input_pipeline.images import pictures
from input_pipeline.images.crops import RandomCrop
from input_pipeline.indexing import sources
from input_pipeline.loading import batches, reading, square_store
from input_pipeline.loading.square_store import Squares
from input_pipeline.preparing import dataset_writer, square_writer
from input_pipeline.sampling import Part
from rn50.parallel.cropping import Uncropped, cropped
from rn50.text import in_units
from tests.support import data, jobs, layouts

SIDE = 64


def prepare(path, output, side=SIDE, **options):
    dataset_writer.prepare(sources.locate(str(path)), output, decoded_side=side, **options)
    return output


def opened(folder):
    split = layouts.index_of(folder).train
    return split, Squares.open(folder / "decoded", split)


def from_both(split, squares, crop, part, steps, repeats=1):
    """For each step: the crops and labels from the originals, and those from the squares."""
    which = crop, part, 3, steps, repeats
    for original, arrays in zip(
        batches.training_batches(split, *which),
        batches.square_batches(split, squares, *which),
        strict=True,
    ):
        yield original, map(np.asarray, cropped(Uncropped(*arrays, crop.size, crop.antialias)))


def assert_same_crops(*arguments, **options):
    """The pictures are smooth, so squeezing them loses little."""
    for (images, labels), (cut, own_labels, _) in from_both(*arguments, **options):
        assert (cut.dtype, own_labels.tolist()) == (np.uint8, labels.tolist())
        assert np.abs(cut.astype(int) - images).mean((-3, -2, -1)).max() < 2.5


@pytest.fixture(scope="module")
def prepared(folders, made_once):
    """Do not change it."""
    return made_once("squares", lambda output: prepare(folders, output))


@pytest.mark.parametrize("antialias", [False, True])
def test_the_crops_and_flips_are_those_of_the_originals(prepared, antialias):
    part = Part(np.reshape([3, 4, 15, 0, 9, 7, 1, -1], (2, 2, 1, 2)), batch_size=16, cores=2)
    crop = RandomCrop(12, antialias=antialias)
    assert_same_crops(*opened(prepared), crop, part, range(2, 7), repeats=2)


def test_a_square_is_the_whole_image_and_the_folder_is_still_a_tfds_dataset(prepared):
    import tensorflow_datasets as tfds

    split, squares = opened(prepared)
    everything = np.arange(len(split))
    for content, square in zip(
        reading.read(split, everything), squares.read(everything, upright=False), strict=True
    ):
        expected = Image.open(io.BytesIO(content)).resize((SIDE, SIDE), Image.LANCZOS)
        assert np.abs(square.astype(int) - expected).mean() < 0.5
    assert len(list(tfds.builder_from_directory(prepared).as_dataset("train"))) == 70


def test_a_holdout_leaves_each_example_its_own_square(prepared):
    index = layouts.index_of(prepared)
    train = index.train.take(np.arange(1, len(index.train), 2))
    squares = Squares.open(prepared / "decoded", index.train).of_subset(index.train, train)
    assert_same_crops(train, squares, RandomCrop(12), Part(np.arange(8), 8), range(3))


@pytest.mark.parametrize("side", [SIDE, SIDE + 1], ids=["even", "odd"])
def test_turning_is_the_configs_choice_and_bad_images_get_the_originals_substitutes(side, tmp_path):
    for orientation in range(1, 9):
        content = data.sideways(data.picture(orientation, size=(30, 50)), orientation)
        layouts.put(tmp_path / f"data/a/{orientation}.jpg", content)
    layouts.put(tmp_path / "data/b/damaged.jpg", data.bad_images()[4])
    split, squares = opened(prepare(tmp_path / "data", tmp_path / "out", side))
    receipt = dataset_writer.prepare(
        sources.locate(f"{tmp_path}/data"), tmp_path / "out", decoded_side=side
    )
    assert list(receipt["bad"]) == [split.name(split.labels.argmax())]
    for upright in (True, False):
        told = []
        part = Part(np.arange(9), 9, on_bad_image=lambda *bad, told=told: told.append(bad))
        assert_same_crops(split, squares, RandomCrop(12, upright=upright), part, range(2))
        assert len(told) >= 4
        assert set(told) == {(split.name(split.labels.argmax()), pictures.DAMAGED)}
    example = np.flatnonzero(squares.table["orientation"] == 6)
    turned = ImageOps.exif_transpose(Image.open(io.BytesIO(reading.read(split, example)[0])))
    assert squares.original_sizes(example, upright=True).tolist() == [list(turned.size[::-1])]


def test_it_resumes_and_half_a_store_is_refused(folders, prepared, tmp_path, monkeypatch):
    def interrupt(title, done, _):
        if title == "Decoding" and done == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(square_writer, "_PART_IMAGES", 8)
    with pytest.raises(KeyboardInterrupt):
        prepare(folders, tmp_path, progress=interrupt)
    with pytest.raises(DataError, match=r"decoded is half-written\. Run the same rn50 prepare"):
        opened(tmp_path)
    with pytest.raises(DataError, match=f"holds squares of {SIDE} px"):
        prepare(folders, tmp_path, side=32)

    decoded, read = [], reading.read
    monkeypatch.setattr(
        reading, "read", lambda s, wanted: decoded.extend(wanted) or read(s, wanted)
    )
    prepare(folders, tmp_path)
    assert min(decoded) >= 24
    assert sorted(os.listdir(tmp_path / "decoded")) == ["pixels.u8", "table.npz"]
    whole = (prepared / "decoded/pixels.u8").read_bytes()
    assert (tmp_path / "decoded/pixels.u8").read_bytes() == whole


def test_squares_can_be_added_later_and_change_nothing_else(folders, tmp_path):
    dataset_writer.prepare(sources.locate(str(folders)), tmp_path)
    before, fingerprint = jobs.snapshot(tmp_path), layouts.index_of(tmp_path).fingerprint()
    after = jobs.snapshot(prepare(folders, tmp_path))
    assert after.items() > before.items()
    assert layouts.index_of(tmp_path).fingerprint() == fingerprint
    assert jobs.snapshot(prepare(folders, tmp_path)) == after
    with pytest.raises(DataError, match=f"Use --decoded_side={SIDE}"):
        prepare(folders, tmp_path, side=32)


def test_it_says_first_how_much_disk_it_needs_and_refuses_too_little(
    folders, tmp_path, monkeypatch
):
    said = []

    def announce(text):
        said.append((text, list(tmp_path.glob("out/images-*"))))

    prepare(folders, tmp_path / "out", side=256, announce=announce)
    written = sum(path.stat().st_size for path in (tmp_path / "out").rglob("*") if path.is_file())
    ((text, shards),) = said
    assert (f"needs {in_units(written)} more" in text, shards) == (True, [])

    usage = shutil.disk_usage(tmp_path)._replace(free=int(0.95 * written))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(DataError, match=r"70 squares of 256 px take 13\.8 MB.* Make room"):
        prepare(folders, tmp_path / "full", side=256)
    assert not (tmp_path / "full").exists()


def flip_a_bit(content):
    return content[:1500] + bytes([content[1500] ^ 1]) + content[1501:]


def swap_halves(content):
    return content[len(content) // 2 :] + content[: len(content) // 2]


@pytest.mark.parametrize("name", ["pixels.u8", "table.npz"])
@pytest.mark.parametrize(
    "damage",
    [lambda c: c[:-1000], lambda c: b"", flip_a_bit, swap_halves, None],
    ids=["cut", "empty", "one bit", "reordered", "deleted"],
)
def test_a_cut_or_altered_store_is_refused_by_name(name, damage, prepared, tmp_path):
    path = shutil.copytree(prepared, tmp_path / "copy") / "decoded" / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(DataError, match=str(path if damage else path.parent)):
        opened(tmp_path / "copy")


@pytest.mark.parametrize("damage", [flip_a_bit, lambda c: c[:-1]], ids=["one bit", "cut"])
def test_damage_that_comes_later_is_refused_when_it_is_read(damage, prepared, tmp_path):
    split, squares = opened(shutil.copytree(prepared, tmp_path / "copy"))
    path = squares.folder / "pixels.u8"
    path.write_bytes(damage(path.read_bytes()))
    stream = batches.square_batches(
        split, squares, RandomCrop(8), Part(np.arange(70), 70), 0, range(1)
    )
    with pytest.raises(DataError, match=f"{path} has "):
        next(stream)


def test_another_datasets_squares_and_a_newer_format_are_refused(prepared, tmp_path):
    split, _ = opened(prepared)
    with pytest.raises(DataError, match="made from other images"):
        Squares.open(prepared / "decoded", split.take(np.arange(70)[::-1]))
    table = dict(np.load(prepared / "decoded/table.npz"))
    np.savez(tmp_path / "table.npz", **table | {"format_version": 2})
    with pytest.raises(DataError, match=r"format version 2.*Upgrade rn50"):
        Squares.open(tmp_path, split)


def test_reading_leaves_none_of_the_store_mapped(prepared):
    _, squares = opened(prepared)
    squares.read(np.arange(70), upright=True)
    assert not [m for m in psutil.Process().memory_maps() if m.path.startswith(str(prepared))]


def test_a_failed_read_of_the_map_is_an_error_and_no_signal(prepared, tmp_path, monkeypatch):
    _, squares = opened(shutil.copytree(prepared, tmp_path / "copy"))
    expected, gathered = squares.read(np.arange(70), upright=False), square_store._gathered

    def on_a_file_that_has_shrunk(*arguments):
        os.truncate(squares.folder / "pixels.u8", 0)
        return gathered(*arguments)

    monkeypatch.setattr(square_store, "_gathered", lambda *_: False)  # As where it is forbidden.
    np.testing.assert_array_equal(squares.read(np.arange(70), upright=False), expected)
    monkeypatch.setattr(square_store, "_gathered", on_a_file_that_has_shrunk)
    with pytest.raises(DataError, match=r"pixels\.u8"):
        squares.read(np.arange(70), upright=False, out=np.zeros_like(expected))
