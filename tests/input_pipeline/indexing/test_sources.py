import os
import shutil

import numpy as np
import pytest

from input_pipeline.errors import DataError
from input_pipeline.formats import folders as folder_format
from input_pipeline.indexing import manifest_file, sources
from input_pipeline.loading import reading
from tests.support import data


@pytest.fixture
def index_of(tmp_path):
    return lambda path, **options: sources.locate(str(path)).index(tmp_path / "cache", **options)


@pytest.fixture
def small(tmp_path):
    return data.write_folders(tmp_path / "data", train=6, validation=3)


@pytest.fixture(scope="module")
def built(folders, tmp_path_factory):
    return data.write_tfds(folders, tmp_path_factory.mktemp("tfds"))


def examples(split):
    return sorted(
        zip(reading.read(split, np.arange(len(split))), split.labels.tolist(), strict=True)
    )


def test_folders_give_each_files_bytes_under_its_sorted_class(folders, index_of):
    index = index_of(folders)
    assert index.classes == data.CLASSES
    for name, split in (("train", index.train), ("val", index.validation)):
        paths = (folders / name).glob("*/*")
        assert examples(split) == sorted(
            (path.read_bytes(), data.CLASSES.index(path.parent.name)) for path in paths
        )


def test_a_tfds_dataset_gives_the_same_by_folder_or_by_name(folders, built, index_of, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(built.parents[1]))
    expected = index_of(folders)
    for path in (built, built.parent, built.parents[1], "built", "built:1.0.0"):
        index = index_of(path)
        assert (index.format, index.classes) == ("tfds", data.CLASSES)
        assert examples(index.train) == examples(expected.train)
        assert examples(index.validation) == examples(expected.validation)


def test_a_shard_that_is_cut_short_is_named_with_the_offset(built, tmp_path, index_of):
    copy = shutil.copytree(built, tmp_path / "copy")
    shard = sorted(copy.glob("*train.tfrecord*"))[1]
    os.truncate(shard, shard.stat().st_size - 9)
    with pytest.raises(DataError, match=rf"{shard.name} is damaged at byte \d+"):
        index_of(copy)


def test_a_class_that_validation_lacks_shifts_no_label_and_litter_is_no_class(small, index_of):
    shutil.rmtree(small / "val/ant")
    for litter in (".ipynb_checkpoints", "__MACOSX"):
        shutil.copytree(small / "train/ant", small / "train" / litter)
    (small / "train/ant/._0000.jpg").write_bytes(b"resource fork")
    index = index_of(small)
    assert (index.classes, len(index.train)) == (data.CLASSES, 6)
    assert index.validation.labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "val/ant").rename(root / "val/asp"), "asp is not a class"),
        (lambda root: shutil.rmtree(root), "does not exist"),
        (lambda root: [path.unlink() for path in root.glob("*/*/*")], "No dataset .* train, val"),
    ],
)
def test_what_is_no_dataset_is_refused_with_what_was_found(small, index_of, spoil, message):
    spoil(small)
    with pytest.raises(DataError, match=message):
        index_of(small)


def test_the_index_is_scanned_once_with_progress_until_the_data_changes(
    small, index_of, monkeypatch
):
    reports = []
    first = index_of(small, progress=lambda *report: reports.append(report[1:]))
    assert reports == [(1, 3), (2, 3), (3, 3)] * 2
    with monkeypatch.context() as patch:
        patch.delattr(folder_format, "scan")
        assert index_of(small).fingerprint() == first.fingerprint()
    shutil.copy(small / "train/ant/0000.jpg", small / "train/bee/new.jpg")
    os.utime(small / "train/bee", ns=(1, 1))  # The clock may be too coarse to show the copy.
    assert len(index_of(small).train) == 7
    assert index_of(small).fingerprint() != first.fingerprint()


def test_a_cache_that_is_damaged_or_unwritable_costs_only_time(small, tmp_path, index_of):
    expected = index_of(small).fingerprint()
    (cached,) = (tmp_path / "cache").iterdir()
    os.truncate(cached, 100)
    assert index_of(small).fingerprint() == expected
    assert sources.locate(str(small)).index(cached / "under-a-file").fingerprint() == expected


def test_moved_data_keeps_its_fingerprint(small, tmp_path, index_of):
    assert index_of(small).fingerprint() == index_of(small.rename(tmp_path / "b")).fingerprint()


def test_folders_nested_past_the_limit_are_refused_before_their_end(small, index_of):
    deepest = small / "train/ant" / ("d/" * (folder_format.MAX_DEPTH - 1))
    deepest.mkdir(parents=True)
    shutil.copy(small / "train/ant/0000.jpg", deepest)
    assert len(index_of(small).train) == 7
    (deepest / "d").mkdir()
    (deepest / "d/never seen").symlink_to("nowhere")
    with pytest.raises(DataError, match="train/ant has folders over 100 levels deep"):
        index_of(small)


def test_an_index_that_other_code_has_cached_is_not_used(small, index_of, monkeypatch):
    index_of(small)
    monkeypatch.setattr(manifest_file, "_code_hash", lambda: "another")
    reports = []
    index_of(small, progress=lambda *report: reports.append(report))
    assert reports
