import os

import numpy as np
import pytest
from PIL import Image

from input_pipeline.errors import DataError
from input_pipeline.indexing import sources
from input_pipeline.loading import reading
from input_pipeline.preparing import dataset_writer
from tests.support import data, jobs, layouts
from tests.support.data import decoded
from tests.support.layouts import index_of


def prepare(path, output, **options):
    return dataset_writer.prepare(sources.locate(str(path)), output, **options)


@pytest.mark.parametrize("layout", [*layouts.TO_PREPARE, "official archives", "Caffe, raw"])
def test_the_output_is_the_same_dataset_and_tfds_opens_it(layout, tmp_path):
    import tensorflow_datasets as tfds

    path, output = layouts.write(layout, tmp_path / "data"), tmp_path / "out"
    before = jobs.snapshot(tmp_path / "data")
    assert prepare(path, output)["splits"] == {"train": 18, "validation": 6}
    layouts.assert_is_the_dataset(index_of(output))
    assert jobs.snapshot(tmp_path / "data") == before
    assert not (output / "unfinished").exists()

    builder = tfds.builder_from_directory(output)
    assert builder.info.features["label"].names == list(layouts.SYNSETS)
    read = builder.as_dataset("train", as_supervised=True).as_numpy_iterator()
    found = [(int(label), image.shape) for image, label in read]
    assert sorted(found) == sorted((e.label, e.pixels.shape) for e in layouts.TRAIN)
    assert [label for label, _ in found] != sorted(label for label, _ in found)


def test_it_resumes_and_half_an_output_is_no_dataset(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_writer, "_SHARD_IMAGES", 8)
    prepare(folders, tmp_path / "whole", cores=2)

    def interrupt(title, done, _):
        if title == "Writing shards" and done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(folders, tmp_path / "out", progress=interrupt)
    with pytest.raises(DataError, match=r"half-written\. Run the same rn50 prepare"):
        index_of(tmp_path / "out")
    with pytest.raises(DataError, match="with other options"):
        prepare(folders, tmp_path / "out", shrink=dataset_writer.Shrink(8))
    early = {path: path.stat().st_mtime_ns for path in sorted(tmp_path.glob("out/images-val*"))[:4]}
    prepare(folders, tmp_path / "out")
    assert len(early) == 4
    assert early == {path: path.stat().st_mtime_ns for path in early}
    for shard in tmp_path.glob("whole/images-*"):
        assert shard.read_bytes() == (tmp_path / "out" / shard.name).read_bytes()
    before = jobs.snapshot(tmp_path / "out")
    assert prepare(folders, tmp_path / "out")["splits"] == {"train": 70, "validation": 37}
    assert jobs.snapshot(tmp_path / "out") == before


def test_changed_labels_are_not_taken_for_the_finished_work(tmp_path):
    root = layouts.write("flat, with Caffe's list", tmp_path / "data")
    prepare(root, tmp_path / "out")
    layouts.put(root / "val.txt", "".join(f"{example.name} 0\n" for example in layouts.VAL))
    with pytest.raises(DataError, match="labels have changed"):
        prepare(root, tmp_path / "out")


def test_downscaling_keeps_the_shape_and_the_orientation_and_names_bad_images(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    large, small = data.picture(0, size=(200, 300)), data.encoded(data.picture(1, size=(20, 30)))
    layouts.put(tmp_path / "data/a/large.jpg", data.encoded(large, exif=exif))
    layouts.put(tmp_path / "data/b/small.jpg", small)
    bad = layouts.put(tmp_path / "data/b/bad.jpg", small[:-100])
    receipt = prepare(tmp_path / "data", tmp_path / "out", shrink=dataset_writer.Shrink(50))
    assert receipt["bad"] == {str(bad): "it is cut short or damaged"}
    split = index_of(tmp_path / "out").train
    shrunk, kept = reading.read(split, np.argsort(split.labels))
    expected = np.rot90(np.asarray(large.resize((75, 50)), int), -1)
    assert np.abs(decoded(shrunk, upright=True) - expected).mean() < 3
    assert kept == small


def test_it_overwrites_nothing_and_never_writes_in_the_data(folders, tmp_path):
    layouts.put(tmp_path / "thesis.tex", "Mine")
    with pytest.raises(DataError, match="not an empty folder"):
        prepare(folders, tmp_path)
    with pytest.raises(DataError, match="inside the data"):
        prepare(folders, folders / "prepared")


@pytest.mark.parametrize("layout", ["tar.gz", "Kaggle's zip", "Parquet"])
def test_a_damaged_source_is_named_and_leaves_no_output(layout, tmp_path):
    path = layouts.write(layout, tmp_path / "data")
    damaged = next(path.glob("data/train-00001*")) if layout == "Parquet" else path
    os.truncate(damaged, os.path.getsize(damaged) // 2)
    with pytest.raises(DataError, match=f"{damaged} is damaged"):
        prepare(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_overwrite_replaces_a_prepared_dataset_and_nothing_else(folders, tmp_path):
    source, small = sources.locate(str(folders)), dataset_writer.Shrink(8)
    dataset_writer.prepare(source, tmp_path)
    before = jobs.snapshot(layouts.put(tmp_path / "README.md", "Mine").parent)
    for overwrite, message in ((False, "replace it with --overwrite"), (True, "is not rn50's")):
        with pytest.raises(DataError, match=message):
            dataset_writer.prepare(source, tmp_path, small, overwrite=overwrite)
    assert jobs.snapshot(tmp_path) == before
    (tmp_path / "README.md").unlink()
    assert dataset_writer.prepare(source, tmp_path, small, overwrite=True)["shrink"] == [8, 90]
