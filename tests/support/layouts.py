"""One small dataset, written in every layout with each format's usual library where it has one."""

import io
import json
import shutil
import tarfile
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.support import data
from tests.support.data import decoded

SYNSETS = ("n01440764", "n02102040", "n03000684")
DEVKIT_NUMBERS = (2, 3, 1)  # The devkit's order is not the sorted one.


class Example(NamedTuple):
    name: str
    content: bytes
    label: int

    @property
    def synset(self):
        return SYNSETS[self.label]

    @property
    def pixels(self):
        return np.asarray(Image.open(io.BytesIO(self.content)))


def _examples(count, seed, name):
    labels = [(2 * number + number // 3) % 3 for number in range(count)]
    return [
        Example(name(n, SYNSETS[label]), data.encoded(data.picture(seed + n, label)), label)
        for n, label in enumerate(labels)
    ]


SPLITS = {
    "train": _examples(18, 0, lambda number, _: f"photo_{number}.JPEG"),
    "val": _examples(6, 100, lambda number, _: f"ILSVRC2012_val_{number + 1:08}.JPEG"),
}
TRAIN, VAL = SPLITS.values()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def tar(members, mode="w", format=tarfile.GNU_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=format) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 1.5 if format == tarfile.PAX_FORMAT else 1
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def message(*fields):
    """Protobuf's wire format, from pairs of a field's number and an integer or bytes."""

    def varint(value):
        return bytes([value & 127 | 128]) + varint(value >> 7) if value > 127 else bytes([value])

    return b"".join(
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(value)) + value
        for number, value in fields
    )


def class_folders(folder, examples, below=""):
    for example in examples:
        put(folder / example.synset / below / example.name, example.content)


def flat(folder, examples=VAL):
    for example in examples:
        put(folder / example.name, example.content)


def devkit_files():
    import scipy.io

    rows = sorted(zip(DEVKIT_NUMBERS, SYNSETS, strict=True))
    meta = io.BytesIO()
    scipy.io.savemat(meta, {"synsets": np.array(rows, [("ILSVRC2012_ID", "O"), ("WNID", "O")])})
    truth = "".join(f"{DEVKIT_NUMBERS[example.label]}\n" for example in VAL).encode()
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": truth}
    return [(f"ILSVRC2012_devkit_t12/data/{name}", content) for name, content in files.items()]


def folders(root):
    class_folders(root / "train", TRAIN)
    class_folders(root / "val", VAL)


def nested_and_linked_folders(root):
    class_folders(root / "Train", TRAIN, "more/images")
    class_folders(root / ".elsewhere", VAL)
    (root / "VALIDATION").mkdir()
    for synset in SYNSETS:
        (root / "VALIDATION" / synset).symlink_to(root / ".elsewhere" / synset)


def flat_with_caffes_list(root):
    class_folders(root / "train", TRAIN)
    flat(root / "valid")
    put(root / "val.txt", "".join(f"{e.name} {e.label}\n" for e in VAL))


def flat_with_unpacked_devkit(root):
    class_folders(root / "train", TRAIN)
    flat(root / "val")
    for name, content in devkit_files():
        put(root / name, content)


def kaggle(root):
    class_folders(root / "ILSVRC/Data/CLS-LOC/train", TRAIN)
    flat(root / "ILSVRC/Data/CLS-LOC/val")
    flat(root / "ILSVRC/Data/CLS-LOC/test")
    put(root / f"ILSVRC/Annotations/CLS-LOC/train/{SYNSETS[0]}/photo_0.xml", "<annotation/>")
    stems = [example.name.removesuffix(".JPEG") for example in VAL]
    counted = "".join(f"{stem} {number}\n" for number, stem in enumerate(stems, 1))
    put(root / "ILSVRC/ImageSets/CLS-LOC/val.txt", counted)
    rows = (f"{stem},{e.synset} 1 2 30 40 \n" for stem, e in zip(stems, VAL, strict=True))
    put(root / "LOC_val_solution.csv", "ImageId,PredictionString\n" + "".join(rows))
    put(root / "LOC_synset_mapping.txt", "".join(f"{s} some words\n" for s in SYNSETS))


def official_archives(root):
    inner = {s: tar((e.name, e.content) for e in TRAIN if e.synset == s) for s in SYNSETS[::-1]}
    put(root / "ILSVRC2012_img_train.tar", tar((f"{s}.tar", part) for s, part in inner.items()))
    put(root / "ILSVRC2012_img_train_t3.tar", tar([(f"{SYNSETS[0]}.tar", inner[SYNSETS[0]])]))
    put(root / "ILSVRC2012_img_val.tar", tar((e.name, e.content) for e in VAL[::-1]))
    put(root / "ILSVRC2012_devkit_t12.tar.gz", tar(devkit_files(), "w:gz"))


def an_archive_for_each_class(root):
    for synset in SYNSETS:
        own = ((e.name, e.content) for e in TRAIN if e.synset == synset)
        put(root / f"train/{synset}.tar", tar(own))
    class_folders(root / "val", VAL)


def whole_tree(mode="w"):
    long = "a folder with a name that is too long for a header " * 3
    paths = ((f"./{long}/{s}/{e.synset}/{e.name}", e.content) for s in SPLITS for e in SPLITS[s])
    return tar(paths, mode)


def one_archive(root):
    return put(root / "images.tar", whole_tree())


def webdataset(root):
    for split, examples in SPLITS.items():
        for shard in range(2):
            members = [
                (f"{e.name[:-5]}.{suffix}", content)
                for e in examples[shard::2]
                for suffix, content in (("cls", b"%d" % e.label), ("jpg", e.content))
            ]
            put(root / f"imagenet-{split}-{shard:06}.tar", tar(members, format=tarfile.PAX_FORMAT))
    put(root / "synsets.txt", "\n".join(SYNSETS))


def tfrecord(root, synsets=True, first=1, spacing=1):
    import tensorflow as tf

    root.mkdir(exist_ok=True)
    for split, examples in (("train", TRAIN), ("validation", VAL)):
        for shard in range(2):
            with tf.io.TFRecordWriter(f"{root}/{split}-{shard:05}-of-00002") as writer:
                for e in examples[shard::2]:
                    record = tf.train.Example()
                    feature = record.features.feature
                    feature["image/encoded"].bytes_list.value.append(e.content)
                    feature["image/class/label"].int64_list.value.append(first + spacing * e.label)
                    feature["image/object/bbox/xmin"].float_list.value.append(0.5)
                    if synsets:
                        feature["image/class/synset"].bytes_list.value.append(e.synset.encode())
                    writer.write(record.SerializeToString(deterministic=True))


def ofrecord(root):
    def entry(key, kind, value):
        return 1, message((1, key), (2, message((kind, message((1, value))))))

    for split, examples in (("train", TRAIN), ("validation", VAL)):
        records = [
            message(
                entry(b"encoded", 1, e.content),
                entry(b"class/label", 4, bytes([e.label])),
                entry(b"class/synset", 1, e.synset.encode()),
            )
            for e in examples
        ]
        for part in range(2):
            framed = (len(record).to_bytes(8, "little") + record for record in records[part::2])
            put(root / f"{split}/part-{part:05}", b"".join(framed))


def database(path, records):
    import lmdb

    path.mkdir(parents=True)
    with lmdb.open(str(path), map_size=2**28) as opened, opened.begin(write=True) as writing:
        for key, value in records:
            writing.put(key.encode(), value)
    (path / "lock.mdb").unlink()


def _lmdb(value_of):
    def write(root):
        for split, examples in SPLITS.items():
            # As in Caffe's own scripts, only the training keys have the class's folder.
            names = (f"{e.synset}/" * (split == "train") + e.name for e in examples)
            keys = (f"{number:08}_{name}" for number, name in enumerate(names))
            database(
                root / f"ilsvrc12_{split}_lmdb", zip(keys, map(value_of, examples), strict=True)
            )

    return write


def _raw_datum(e):
    (height, width, _), planes = e.pixels.shape, e.pixels[..., ::-1].transpose(2, 0, 1)
    return message((1, 3), (2, height), (3, width), (4, planes.tobytes()), (5, e.label))


def _tensor_protos(e, *image):
    return message((1, message(*image)), (1, message((2, 2), (4, bytes([e.label])))))


def _raw_tensor_protos(e):
    dims = ((1, size) for size in e.pixels.shape)
    return _tensor_protos(e, *dims, (2, 3), (5, e.pixels[..., ::-1].tobytes()))


def _tfds(file_format):
    def write(root):
        folders(root / ".source")
        data.write_tfds(root / ".source", root, file_format=file_format)

    return write


def parquet(root):
    import pyarrow as pa
    import pyarrow.parquet

    names = {"info": {"features": {"label": {"names": SYNSETS, "_type": "ClassLabel"}}}}
    (root / "data").mkdir(parents=True)
    for split, examples in (("train", TRAIN), ("validation", VAL)):
        for shard in range(2):
            own = examples[shard::2]
            images = [{"bytes": e.content, "path": e.name} for e in own]
            table = pa.table({"image": images, "label": [e.label for e in own]})
            table = table.replace_schema_metadata({"huggingface": json.dumps(names)})
            name = f"data/{split}-{shard:05}-of-00002-{'ab'[shard] * 8}.parquet"
            pyarrow.parquet.write_table(table, root / name)


def gzipped_tree(root):
    return put(root / "images.tar.gz", whole_tree("w:gz"))


def zipped_kaggle(root):
    kaggle(root / ".source")
    return shutil.make_archive(root / "challenge", "zip", root / ".source")


IN_PLACE = {
    "folders": folders,
    "nested and linked folders": nested_and_linked_folders,
    "flat, with Caffe's list": flat_with_caffes_list,
    "flat, with the unpacked devkit": flat_with_unpacked_devkit,
    "Kaggle": kaggle,
    "official archives": official_archives,
    "an archive for each class": an_archive_for_each_class,
    "one archive": one_archive,
    "WebDataset": webdataset,
    "TFRecord": tfrecord,
    "OFRecord": ofrecord,
    "Caffe, raw": _lmdb(_raw_datum),
    "Caffe, encoded": _lmdb(lambda e: message((4, e.content), (5, e.label), (7, 1))),
    "Caffe2, raw": _lmdb(_raw_tensor_protos),
    "Caffe2, encoded": _lmdb(lambda e: _tensor_protos(e, (1, 1), (2, 4), (6, e.content))),
    "TFDS": _tfds("tfrecord"),
    "TFDS in ArrayRecord": _tfds("array_record"),
}
TO_PREPARE = {"Parquet": parquet, "tar.gz": gzipped_tree, "Kaggle's zip": zipped_kaggle}


def write(layout, root):
    """Returns the path to give rn50."""
    return (IN_PLACE | TO_PREPARE)[layout](root) or root


def index_of(path, *more, cache=None, **options):
    from input_pipeline.indexing import sources

    return sources.locate(str(path), *(part and str(part) for part in more)).index(cache, **options)


def contents(split):
    """Each example's label and pixels, in an order of their own."""
    from input_pipeline.loading import reading

    images = [decoded(c, True) for c in reading.read(split, np.arange(len(split)))]
    pairs = zip(split.labels.tolist(), images, strict=True)
    return sorted((label, image.shape, image.tobytes()) for label, image in pairs)


def assert_is_the_dataset(index, classes=SYNSETS):
    assert index.classes == classes
    for split, examples in ((index.train, TRAIN), (index.validation, VAL)):
        assert contents(split) == sorted(
            (e.label, e.pixels.shape, e.pixels.tobytes()) for e in examples
        )
