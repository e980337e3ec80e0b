import os
import shutil

import numpy as np
import psutil
import pytest

from input_pipeline.errors import DataError
from input_pipeline.images.crops import CenterCrop, RandomCrop
from input_pipeline.loading import batches
from tests.support import data, jobs, layouts, tables
from tests.support.layouts import SYNSETS, TRAIN, VAL, assert_is_the_dataset, index_of, put


def views(split):
    """What the model is given, by label and then by brightness."""
    part = batches.Part(np.arange(len(split)), len(split))
    ((images, labels),) = batches.evaluation_batches(split, CenterCrop(16, 16), part)
    order = np.lexsort((images.mean((1, 2, 3)), labels))
    return images[order].astype(int), labels[order].tolist()


@pytest.fixture(scope="module")
def expected_views(tmp_path_factory):
    return views(index_of(layouts.write("folders", tmp_path_factory.mktemp("plain"))).validation)


@pytest.mark.parametrize("layout", layouts.IN_PLACE)
def test_every_layout_gives_the_same_classes_labels_and_pixels(layout, tmp_path, expected_views):
    path = layouts.write(layout, tmp_path / "data")
    before = jobs.snapshot(tmp_path / "data")
    for _ in ("scanned", "cached"):
        assert_is_the_dataset(index := index_of(path, cache=tmp_path / "cache"))
    images, labels = views(index.validation)
    assert labels == expected_views[1]
    assert np.abs(images - expected_views[0]).max() <= 1
    part = batches.Part(np.arange(18), 18)
    ((_, labels),) = batches.training_batches(index.train, RandomCrop(8), part, 0, range(1))
    assert sorted(labels) == sorted(example.label for example in TRAIN)
    assert jobs.snapshot(tmp_path / "data") == before


def test_the_six_shared_samples_agree_colour_order_included():
    root = data.needs_shared("layouts")
    expected, samples = index_of(root / "folders"), sorted(root.iterdir())
    assert (len(samples), len(expected.train), len(expected.validation)) == (6, 12, 6)
    for index in map(index_of, samples):
        assert index.classes == expected.classes
        assert layouts.contents(index.train) == layouts.contents(expected.train)
        assert layouts.contents(index.validation) == layouts.contents(expected.validation)


@pytest.mark.parametrize("level", ["ILSVRC", "ILSVRC/Data", "ILSVRC/Data/CLS-LOC"])
def test_kaggles_tree_is_found_from_any_level(level, tmp_path):
    assert_is_the_dataset(index_of(layouts.write("Kaggle", tmp_path) / level))


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        (("Caffe2, raw", "ilsvrc12_train_lmdb"), ("OFRecord", "validation")),
        (("official archives", "ILSVRC2012_img_train.tar"), ("Kaggle", "ILSVRC/Data/CLS-LOC/val")),
        (("folders", "train"), ("Caffe, encoded", "ilsvrc12_val_lmdb")),
        (("TFRecord", ""), ("official archives", "ILSVRC2012_img_val.tar")),
    ],
)
def test_the_splits_may_lie_apart_in_different_formats(train, validation, tmp_path):
    paths = (layouts.write(kind, tmp_path / kind) / below for kind, below in (train, validation))
    assert_is_the_dataset(index_of(*paths))


@pytest.mark.parametrize(
    "layout", ["official archives", "WebDataset", "TFRecord", "OFRecord", "Caffe2, encoded"]
)
def test_indexing_photo_sized_records_reads_under_a_tenth_of_them(layout, tmp_path, monkeypatch):
    large = [e._replace(content=e.content.ljust(110_000, b"\0")) for e in TRAIN]
    monkeypatch.setattr(layouts, "TRAIN", large)
    monkeypatch.setitem(layouts.SPLITS, "train", large)
    index_of(layouts.write(layout, tmp_path))  # So that all is imported.
    before = psutil.Process().io_counters().read_chars
    index_of(tmp_path)
    fraction = (psutil.Process().io_counters().read_chars - before) / (18 * 110_000)
    print(f"{layout}: {fraction:.1%}")
    assert fraction < 0.1


def test_the_content_tells_the_format_whatever_the_name(tmp_path):
    layouts.tfrecord(tmp_path)
    for shard in list(tmp_path.iterdir()):
        shard.rename(f"{shard}.tar")
    assert index_of(tmp_path).format == "tfrecord"


def tree(*folders):
    return [(f"{folder}/{number}.jpg", TRAIN[0].content) for folder in folders for number in "01"]


def both_ways(files, root, archived):
    if archived:
        return put(root / "all.tar", layouts.tar(files)).parent
    return [put(root / name, content) for name, content in files] and root


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize(
    ("files", "classes", "validation"),
    [
        (tree("bus", "train", "val_d_isere"), ("bus", "train", "val_d_isere"), 0),
        (
            tree("bus", "train_interior", "train_station"),
            ("bus", "train_interior", "train_station"),
            0,
        ),
        (tree("bullet_train/day", "bullet_train/night", "bus/day"), ("bullet_train", "bus"), 0),
        (tree("bullet_train", "steam_train"), ("bullet_train", "steam_train"), 0),
        (tree("blood test", "TrainStation"), ("TrainStation", "blood test"), 0),
        (tree("trainset/a", "trainset/b", "valset/b"), ("a", "b"), 2),
        (
            tree("x_train/x_train/a", "x_train/x_train/b", "x_val/x_val/b", "x_test/c"),
            ("a", "b"),
            2,
        ),
        (tree("seg_train/a", "seg_train/b", "seg_test/c", "seg_pred"), ("a", "b"), 0),
        (tree("TrainData/a", "TrainData/b", "ValData/a"), ("a", "b"), 2),
        (tree("train/a", "train/b", "train_masks/c", "val/a"), ("a", "b"), 2),
        (
            [*tree("0", "1"), ("folds.csv", b"0/0.jpg,7\n0/1.jpg,8\n1/0.jpg,7\n1/1.jpg,8")],
            ("0", "1"),
            0,
        ),
        (
            [*tree("part_1"), ("part_2/2.jpg", b""), ("metadata.csv", b"0,a\n1,b\n2,b")],
            ("a", "b"),
            0,
        ),
        (tree("pets/images/a", "pets/images/b"), ("a", "b"), 0),
        ([*tree("train", "test"), ("train.csv", b"0,b\n1,a")], ("a", "b"), 0),
        (
            [
                *tree("train/0"),
                *tree("train/1")[:1],
                ("train.csv", b"0/0.jpg,a\n0/1.jpg,b\n1/0.jpg,a"),
            ],
            ("a", "b"),
            0,
        ),
        ([*tree("train/a", "train/b", "val/a"), ("train/kit/read.me", b"")], ("a", "b"), 2),
    ],
)
def test_splits_wrappers_and_classes_are_told_apart(files, classes, validation, archived, tmp_path):
    index = index_of(both_ways(files, tmp_path, archived), unchecked=True)
    assert (index.classes, len(index.validation)) == (classes, validation)
    is_ambiguous = {"bullet_train/day/0.jpg", "folds.csv"} & {name for name, _ in files}
    assert bool(index.ambiguities) == bool(is_ambiguous)


def test_what_is_left_out_or_assumed_is_noted(tmp_path):
    layouts.webdataset(tmp_path / "wds")
    (tmp_path / "wds/imagenet-train-000001.tar").rename(tmp_path / "wds/imagenet-train-000005.tar")
    assert "seem to be missing, such as number 1" in index_of(tmp_path / "wds").notes[0]
    root = layouts.write("flat, with Caffe's list", tmp_path / "flat")
    put(root / f"train/{SYNSETS[0]}/IMG_1.HEIC", b"")
    layouts.class_folders(root / "train_more", TRAIN)
    put(root / "val.txt", (root / "val.txt").read_text() + "gone.jpg 1")
    put(root / "classes.txt", "\n".join(SYNSETS[::-1]))
    assert "(1, such as gone.jpg)" in tables.refusal(root)
    index = tables.read(root, accept="missing_images")
    assert index.validation.labels.tolist() == [2 - example.label for example in VAL]
    for note in (
        "IMG_1.HEIC",
        "train_more is not used",
        "no image here: 1.",
        f"0 is taken for {SYNSETS[2]}",
    ):
        assert note in " ".join(index.notes)


def test_without_a_validation_split_a_seeded_fraction_of_each_class_is_held_out(folders):
    whole = index_of(folders / "train")
    index = tables.divided(whole, 0.2)
    assert np.bincount(index.validation.labels).tolist() == [5, 5, 5]
    names = [
        [s.name(n) for n in range(len(s))] for s in (index.train, index.validation, whole.train)
    ]
    assert sorted(names[0] + names[1]) == sorted(names[2])
    assert "15 images are held out: 20% of each class" in index.notes[0]
    again, other = (tables.divided(whole, 0.2, seed).fingerprint() for seed in (0, 1))
    assert index.fingerprint() == again != other


def test_a_large_lmdb_with_small_values_comes_back_in_key_order(tmp_path):
    values = [layouts.message((4, b"%d" % n), (5, n % 7), (7, 1)) for n in range(60_000)]
    layouts.database(tmp_path / "db", ((f"{n:08}_x", value) for n, value in enumerate(values)))
    assert index_of(tmp_path / "db").train.labels.tolist() == [n % 7 for n in range(60_000)]


@pytest.mark.parametrize("first", [0, 1])
def test_bare_tfrecord_labels_count_from_0_or_are_converted(first, tmp_path):
    layouts.tfrecord(tmp_path, synsets=False, first=first)
    assert_is_the_dataset(index_of(tmp_path), tuple(str(first + n) for n in range(3)))


def _half_prepared(root):
    layouts.write("TFDS", root)
    (root / "built/1.0.0/dataset_info.json").unlink()
    (root / "built/1.0.0").rename(root / "built/incomplete.A1B2_1.0.0")


def _flat_with(name, content):
    def write(root):
        layouts.class_folders(root / "train", TRAIN)
        layouts.flat(root / "val")
        put(root / name, content)

    return write


def _then(layout, spoil):
    return lambda root: spoil(layouts.write(layout, root))


DEVKIT_LIST = "".join(f"{e.name} {layouts.DEVKIT_NUMBERS[e.label]}\n" for e in VAL)
REFUSALS = {
    "no label file": (_flat_with("notes.txt", "Nothing"), "6 images in no class folder.*LOC_val"),
    "half a devkit": (
        _flat_with(layouts.devkit_files()[1][0].rpartition("/")[2], layouts.devkit_files()[1][1]),
        "ground truth needs its meta.mat",
    ),
    "the devkit's numbers": (_flat_with("val.txt", DEVKIT_LIST), "from 1 to 3.*the whole devkit"),
    "an unknown class": (
        _flat_with("val.txt", "".join(f"{e.name} n09999999\n" for e in VAL)),
        "n09999999 is not a class",
    ),
    "labels with gaps": (
        lambda root: layouts.tfrecord(root, synsets=False, spacing=2),
        "may count from 0 or from 1",
    ),
    "a missing shard": (
        _then("TFRecord", lambda root: (root / "train-00001-of-00002").unlink()),
        "1 of the 2 shards.*lacks number 1",
    ),
    "an empty shard": (
        _then("WebDataset", lambda root: put(root / "imagenet-train-000000.tar", b"")),
        "imagenet-train-000000.tar is damaged at byte 0",
    ),
    "half extracted": (
        _then("folders", lambda root: put(root / "train/n09999999.tar", layouts.tar([]))),
        "half extracted",
    ),
    "an empty validation folder": (
        _then("folders", lambda root: (shutil.rmtree(root / "val"), os.mkdir(root / "val"))),
        "val, which holds nothing",
    ),
    "two validation folders": (
        _then("folders", lambda root: shutil.copytree(root / "val", root / "valid")),
        "holds both val and valid",
    ),
    "a class that is a dead link": (
        _then("folders", lambda root: (root / "train/n09999999").symlink_to("gone")),
        "n09999999 is a link that leads nowhere",
    ),
    "a split that is a dead link": (
        lambda root: (
            layouts.class_folders(root / "train", TRAIN),
            (root / "val").symlink_to("gone"),
        ),
        "Cannot use .*val: No such file",
    ),
    "a split that is one empty shard": (
        lambda root: (layouts.class_folders(root / "train", TRAIN), put(root / "val-0-of-1", b"")),
        "val-0-of-1 is not in a format",
    ),
    "an archive beside its own parts": (
        _then(
            "an archive for each class",
            lambda root: put(root / "train/all_train.tar", layouts.tar([])),
        ),
        "holds both all_train.tar and n01440764.tar",
    ),
    "splits or classes": (
        lambda root: both_ways(tree("train/a", "train/b", "extra/a"), root, archived=False),
        "could be splits or classes",
    ),
    "one label file for two splits": (
        lambda root: both_ways([*tree("train", "val"), ("labels.csv", b"0,a\n1,b")], root, False),
        "Both splits have a 0.jpg",
    ),
    "two datasets": (
        lambda root: [layouts.folders(root / name) for name in "ab"],
        "several datasets",
    ),
    "Theano-MPI's batches": (
        lambda root: put(root / "train_hkl_b256_b_128/0000.hkl", b"\x89HDF\r\n\x1a\n"),
        r"0000\.hkl is a batch of Theano-MPI's.*\n  rn50 prepare",
    ),
    "half-prepared TFDS": (_half_prepared, "half-prepared TFDS dataset"),
    "Parquet": (layouts.parquet, r"Parquet.*\n  rn50 prepare --data=\S+ --output=DIR"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_cannot_be_used_is_refused_with_what_was_found(case, tmp_path):
    write, message = REFUSALS[case]
    write(tmp_path)
    with pytest.raises(DataError, match=message):
        index_of(tmp_path)


def test_a_changed_label_file_makes_the_index_stale(tmp_path):
    root = layouts.write("flat, with Caffe's list", tmp_path / "data")
    index_of(root, cache=tmp_path / "cache")
    put(root / "val.txt", "".join(f"{e.name} {SYNSETS[1]}\n" for e in VAL))
    assert index_of(root, cache=tmp_path / "cache").validation.labels.tolist() == [1] * 6
