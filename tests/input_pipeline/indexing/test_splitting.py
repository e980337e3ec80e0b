"""No image, copy or subject is on both sides, and new images leave the old where they were."""

import os
import shutil

import numpy as np
import psutil
import pytest

from input_pipeline.errors import DataError
from input_pipeline.indexing import digests, sources, splitting
from input_pipeline.indexing.digests import Seen
from input_pipeline.indexing.splitting import Splitting
from input_pipeline.preparing import dataset_writer
from tests.support import layouts
from tests.support.layouts import put
from tests.support.tables import TRAIN, VAL, divided, photos, read, refusal, table


def names(split):
    return {os.path.basename(split.name(n)) for n in range(len(split))}


def files(root, classes, numbers):
    for name in classes:
        for n in numbers:
            put(root / name / f"{name}{n}.jpg", f"{name} {n}")


def test_one_more_image_or_class_moves_at_most_one_other(tmp_path):
    files(tmp_path, "bc", range(100))
    before = divided(read(tmp_path))
    files(tmp_path, "a", range(30)), files(tmp_path, "b", ["_new"])
    after = divided(read(tmp_path))
    assert after.class_counts(after.validation) == [3, 10, 10]
    assert len(names(before.validation) - names(after.validation)) <= 1
    assert not names(before.train) & names(after.validation)


@pytest.mark.parametrize("seed", range(3))
def test_with_a_past_no_image_changes_sides(seed, tmp_path):
    files(tmp_path, "ab", range(40))
    before = divided(read(tmp_path))
    files(tmp_path, "ab", range(40, 120))
    listed = digests.added(read(tmp_path), None)
    pasts = splitting.pasts_of(listed, Seen(*map(digests.of, before.splits)))
    after = Splitting(holdout_seed=seed).of(listed, pasts)
    assert len(after.validation) == 24
    assert names(before.train) <= names(after.train)
    assert names(before.validation) <= names(after.validation)


def test_the_holdout_never_takes_a_classes_only_image(tmp_path):
    photos(tmp_path, "{name}/{n}.jpg", {"ant": 1, "bee": 1})
    index = divided(read(tmp_path), 0.9)
    assert (len(index.train), "no class has a second image" in index.notes[-1]) == (2, True)
    photos(tmp_path, "{name}/{n}.jpg", {"cat": 2}, first=2)
    index = divided(read(tmp_path), 0.9)
    assert index.class_counts(index.validation) == [0, 0, 1]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("heading", "split_by"),
    [*((h, None) for h in ("Patient #", "subject", "PlantID")), ("herd", "herd")],
)
def test_a_subjects_images_and_their_copies_stay_together(heading, split_by, seed, tmp_path):
    rows = [(f"{n}.jpg", f"c{n % 2}", f"P{n // 4}") for n in range(80)]
    for n, (file, *_) in enumerate(rows):
        put(tmp_path / file, f"image {n - (n % 8 == 4)}")  # A copy joins every two subjects.
    labels = table(tmp_path / "t.csv", ("image", "label", heading), *rows)
    index = divided(read(labels, split_by=split_by), 0.2, seed)
    train, held = ({int(name[:-4]) // 8 for name in names(split)} for split in index.splits)
    assert (len(index.validation), train & held) == (16, set())
    assert not read(labels, split_by="none").train.subjects.any()


def test_prepared_data_knows_its_originals_and_their_subjects(tmp_path):
    rows = photos(tmp_path / "set", "{n}.bmp", {"ant": 20, "bee": 20}, kind="BMP")
    cells = ((*row, n // 5) for n, row in enumerate(rows))
    labels = table(tmp_path / "set/t.csv", ("image", "label", "patient_id"), *cells)
    dataset_writer.prepare(sources.locate(str(labels)), tmp_path / "out")
    original, prepared = (divided(read(path)).validation for path in (labels, tmp_path / "out"))
    assert len(prepared) == 10
    assert digests.are_among(original, prepared.digests).all()
    pasts = splitting.pasts_of(read(labels), Seen(subjects=prepared.subjects))
    assert (pasts == splitting.TRAINED).sum() == 10


def test_classes_without_images_cost_the_others_no_held_out_image(tmp_path):
    index = divided(
        read(table(tmp_path / "t.csv", *photos(tmp_path, "{n}.jpg", dict.fromkeys("024", 10))))
    )
    assert index.class_counts(index.validation) == [1, 0, 1, 0, 1]


def test_a_class_that_has_only_copies_to_train_on_is_refused(tmp_path):
    photos(tmp_path, "train/{name}/{n}.jpg"), photos(tmp_path, "val/{name}/{n}.jpg", {"ant": 3})
    with pytest.raises(DataError, match="That leaves none of ant"):
        divided(read(tmp_path))


def test_a_subject_in_both_of_the_users_splits_is_refused_until_a_key_decides(tmp_path):
    rows = photos(tmp_path, "{n}.jpg", {"ant": 6, "bee": 6})
    cells = ((*row, n // 2, "train" if n % 6 else "val") for n, row in enumerate(rows))
    labels = table(tmp_path / "t.csv", ("image", "label", "lesion_id", "split"), *cells)
    assert "(2, such as" in refusal(labels)
    sizes = [len(divided(read(labels, split_by=key)).train) for key in ("lesion_id", "none")]
    assert sizes == [8, 10]
    assert "has no column herd" in refusal(labels, split_by="herd")


@pytest.mark.parametrize("place", [shutil.copy, os.symlink, os.link])
def test_a_copy_in_the_users_validation_split_is_left_out_of_training(place, tmp_path):
    photos(tmp_path, "train/{name}/{n}.jpg"), photos(tmp_path, "val/{name}/{n}.jpg", VAL, 50)
    place(tmp_path / "train/ant/0.jpg", tmp_path / "val/ant/x.jpg")
    index = divided(read(tmp_path))
    assert (len(index.train), len(index.validation)) == (sum(TRAIN.values()) - 1, 7)
    assert f"(1, such as {tmp_path}/train/ant/0.jpg)" in index.notes[-1]
    assert len(divided(read(tmp_path), keep_copies=True).train) == sum(TRAIN.values())


@pytest.mark.parametrize(("link", "target"), [(os.symlink, "é"), (os.link, "é/7.jpg")])
def test_a_file_that_links_put_in_two_classes_is_refused(link, target, tmp_path):
    photos(tmp_path, "{name}/{n}.jpg")
    link(tmp_path / target, tmp_path / "ant" / target.replace("/", ""))
    with pytest.raises(DataError, match=r"ant/é.* are the same file"):
        divided(read(tmp_path))


def test_finding_copies_reads_little_and_tells_near_twins_apart(tmp_path):
    rng = np.random.default_rng(0)
    for n in range(40):
        put(tmp_path / f"{'ab'[n % 2]}/{n}.bmp", rng.bytes(500_000))
    content = bytearray((tmp_path / "a/0.bmp").read_bytes())
    put(tmp_path / "a/copy.bmp", bytes(content))
    content[100_000] ^= 1
    put(tmp_path / "a/twin.bmp", bytes(content))
    listed, before = read(tmp_path), psutil.Process().io_counters().read_chars
    listed = digests.added(listed, None)
    assert psutil.Process().io_counters().read_chars - before < 4 * 500_000
    assert len(set(digests.identities(listed.train.digests))) == 41
    is_twin = np.array([listed.train.name(n).endswith("twin.bmp") for n in range(42)])
    assert digests.are_among(listed.train, listed.train.digests[is_twin]).tolist() == list(is_twin)


@pytest.mark.parametrize("layout", ["official archives", "TFRecord", "OFRecord", "Caffe, encoded"])
def test_an_image_has_one_digest_in_every_format(layout, tmp_path):
    plain, other = (
        digests.added(layouts.index_of(layouts.write(name, tmp_path / name)), None)
        for name in ("folders", layout)
    )
    found = [digests.are_among(split, plain.train.digests) for split in other.splits]
    assert (found[0].all(), found[1].any()) == (True, False)


@pytest.mark.parametrize("keep_copies", [False, True])
def test_no_config_validates_on_what_the_starting_weights_were_trained_on(keep_copies, tmp_path):
    photos(tmp_path, "train/{name}/{n}.jpg"), photos(tmp_path, "val/{name}/{n}.jpg", first=50)
    listed = digests.added(read(tmp_path), None)
    pasts = splitting.pasts_of(listed, Seen(digests.of(listed.validation)[:5]))
    assert len(splitting.Splitting(keep_copies=keep_copies).of(listed, pasts).validation) == 7
