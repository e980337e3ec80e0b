"""`data.validation_split=test` validates on the test images, and on no others."""

import shutil

import pytest

from input_pipeline.errors import DataError
from input_pipeline.indexing import sources
from input_pipeline.options import LayoutOptions
from input_pipeline.preparing import dataset_writer
from tests.support.tables import TRAIN, VAL, photos, read, table

TEST = {"ant": 4, "queen bee": 2, "é": 1}
SPLITS = {"train": (TRAIN, 0), "val": (VAL, 100), "test": (TEST, 200)}


def in_folders(root):
    for split, own in SPLITS.items():
        photos(root, split + "/{name}/{n}.jpg", *own)
    return root


def in_a_tar(root):
    return shutil.make_archive(root / "all", "tar", in_folders(root / "images"))


def by_a_column(root):
    rows = [(*row, s) for s, own in SPLITS.items() for row in photos(root, "all/{n}.jpg", *own)]
    return table(root / "labels.csv", ("image", "label", "split"), *rows)


def by_a_table_of_folders(root):
    rows = [row for s, own in SPLITS.items() for row in photos(root, s + "/{n}.jpg", *own)]
    return table(root / "labels.csv", ("image", "label"), *rows)


def by_a_table_each(root):
    for split, own in SPLITS.items():
        table(root / f"{split}.csv", ("image", "label"), *photos(root, split + "/{n}.jpg", *own))
    return root


@pytest.mark.parametrize(
    "write", [in_folders, in_a_tar, by_a_column, by_a_table_of_folders, by_a_table_each]
)
def test_the_test_split_takes_the_place_of_the_validation_split(write, tmp_path):
    path = write(tmp_path)
    for split, sizes in (("validation", VAL), ("test", TEST)):
        index = read(path, validation_split=split)
        counts = [index.class_counts(own) for own in (index.train, index.validation)]
        assert counts == [list(TRAIN.values()), list(sizes.values())]


def test_data_without_a_test_split_is_refused(tmp_path):
    shutil.rmtree(in_folders(tmp_path) / "test")
    with pytest.raises(DataError, match="has no test split"):
        read(tmp_path, validation_split="test")


def test_a_prepared_dataset_keeps_its_test_split_and_a_plan_gains_no_key_unasked(tmp_path):
    root = by_a_column(tmp_path / "data")
    for split, sizes in (("validation", VAL), ("test", TEST)):
        source = sources.locate(str(root), options=LayoutOptions(validation_split=split))
        receipt = dataset_writer.prepare(source, tmp_path / split)
        assert ("validation_split" in receipt["stated"]) == (split == "test")
        index = read(tmp_path / split, validation_split=split)
        assert index.class_counts(index.validation) == list(sizes.values())
