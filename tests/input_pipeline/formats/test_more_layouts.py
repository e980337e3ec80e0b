import json
import struct

import hickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from input_pipeline.errors import DataError
from input_pipeline.loading import reading
from tests.support import data, layouts, tables
from tests.support.data import decoded
from tests.support.layouts import SPLITS, SYNSETS, put

MAGIC = struct.pack("<I", 0xCED7230A)


def in_parts(root):
    for part in range(4):
        layouts.class_folders(root / f"train.X{part + 1}", layouts.TRAIN[part::4])
    layouts.class_folders(root / "val.X", layouts.VAL)


def save_to_disk(root):
    about = {"info": {"features": {"label": {"names": SYNSETS, "_type": "ClassLabel"}}}}
    put(root / "dataset_dict.json", '{"splits": ["train", "validation"]}')
    for split, examples in zip(("train", "validation"), SPLITS.values(), strict=True):
        put(root / split / "dataset_info.json", json.dumps(about["info"]))
        for name, own in (("data-00000-of-00001", examples), ("cache-0a1b", examples[:1])):
            images = [{"bytes": e.content, "path": None} for e in own]
            table = pa.table({"image": images, "label": [e.label for e in own]})
            table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
            with pa.ipc.new_stream(root / split / f"{name}.arrow", table.schema) as file:
                file.write_table(table)


def parquet_of_paths(root):
    for (split, examples), form in zip(SPLITS.items(), (str, lambda p: {"path": p}), strict=True):
        layouts.flat(root / "images", examples)
        paths = [form(f"images/{example.name}") for example in examples]
        table = pa.table({"image": paths, "label": [example.synset for example in examples]})
        pyarrow.parquet.write_table(table, root / f"{split}.parquet")


def parquet_with_a_split_column(root):
    rows = [(e.content, e.synset, split) for split, own in SPLITS.items() for e in own]
    columns = zip(*rows, (b"", "", "test"), strict=True)
    table = pa.table(dict(zip(("img", "label", "Split"), map(list, columns), strict=True)))
    pyarrow.parquet.write_table(table, root / "all.parquet")


def recordio(root):
    """A record whose id is the magic number is cut in two there, as the writer does."""

    def piece(kind, content):
        return (
            MAGIC
            + struct.pack("<I", kind << 29 | len(content))
            + content
            + bytes(-len(content) % 4)
        )

    put(root / "synsets.txt", "\n".join(SYNSETS))
    for split, (first, *others) in SPLITS.items():
        cut = piece(1, struct.pack("<If", 0, first.label)) + piece(3, bytes(12) + first.content)
        whole = (piece(0, struct.pack("<IfQQf", 1, 0, 0, 0, e.label) + e.content) for e in others)
        put(root / f"{split}.rec", cut + b"".join(whole))
        put(root / f"{split}.idx", "0\t0\n")


@pytest.mark.parametrize(
    "write", [in_parts, save_to_disk, parquet_of_paths, parquet_with_a_split_column, recordio]
)
def test_each_gives_the_same_dataset(write, tmp_path):
    (root := tmp_path / "set").mkdir()
    write(root)
    layouts.assert_is_the_dataset(layouts.index_of(root, scratch=tmp_path / "scratch"))
    if write is not in_parts:
        with pytest.raises(DataError, match=f"rn50 prepare --data={root} --output=DIR"):
            layouts.index_of(root)


@pytest.mark.parametrize(
    "names", [("train_224", "train_256"), ("train_v1", "train_v2"), ("train1", "train3")]
)
def test_folders_that_are_not_all_the_parts_of_a_split_are_not_joined(names, tmp_path):
    for name in (*names, "val"):
        layouts.class_folders(tmp_path / name, layouts.TRAIN)
    with pytest.raises(DataError, match="holds both"):
        layouts.index_of(tmp_path)


def test_a_cut_rec_file_is_refused_with_its_offset(tmp_path):
    recordio(root := tmp_path / "set")
    put(root / "val.rec", (root / "val.rec").read_bytes()[:-9])
    with pytest.raises(DataError, match=r"val.rec is damaged at byte \d+: it is cut short"):
        layouts.index_of(root, scratch=tmp_path / "scratch")


def test_avif_is_decoded(tmp_path):
    tables.photos(tmp_path, "{name}/{n}.avif", kind="AVIF")
    (content,) = reading.read(tables.read(tmp_path).train, np.array([0]))
    expected = np.asarray(data.picture(0, size=(8, 8)), float)
    assert np.abs(decoded(content, True) - expected).mean() < 20


@pytest.mark.parametrize("endings", [[""], ["_0", "_1"], ["_00", "_10", "_01", "_11"]])
def test_theano_mpis_batches_keep_their_pixels_and_labels(endings, tmp_path):
    root, rng = tmp_path / "set", np.random.default_rng(0)
    pixels, labels = rng.integers(0, 256, (3, 6, 5, 16), np.uint8), rng.integers(0, 3, 19)
    for split in ("train", "val"):
        (folder := root / f"{split}_hkl_b8_b_{8 // len(endings)}").mkdir(parents=True)
        names = [f"{batch:04}{ending}.hkl" for batch in range(2) for ending in endings]
        for name, part in zip(names, np.split(pixels, len(names), axis=3), strict=True):
            hickle.dump(np.ascontiguousarray(part), folder / name, mode="w")
        np.save(put(root / f"labels/{split}_labels.npy", ""), labels)

    index = layouts.index_of(root, scratch=tmp_path / "scratch")
    found = [decoded(content, True) for content in reading.read(index.train, np.arange(16))]
    np.testing.assert_array_equal(found, pixels.transpose(3, 1, 2, 0))
    assert index.train.labels.tolist() == index.validation.labels.tolist() == labels[:16].tolist()

    for wrong, message in (
        (labels[:15], "has 15 labels"),
        (labels.astype(object), "no plain array"),
    ):
        np.save(root / "labels/val_labels.npy", wrong)
        with pytest.raises(DataError, match=message):
            layouts.index_of(root, scratch=tmp_path / "scratch")
    (folder / names[0]).unlink()
    with pytest.raises(DataError, match="lacks batch 0"):
        layouts.index_of(root, scratch=tmp_path / "scratch")
