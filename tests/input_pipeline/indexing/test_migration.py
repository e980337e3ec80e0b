"""An earlier release's reading of some data is found again from its fingerprint."""

import json

import pytest

from input_pipeline.indexing import migration, sources
from input_pipeline.indexing.splitting import Splitting
from input_pipeline.options import LayoutOptions
from input_pipeline.parallel import no_progress
from tests.support import tables


def with_a_split_column(root):
    rows = tables.photos(root, "{n}.jpg", {"ant": 12, "bee": 12})
    cells = ((*row, "train" if n % 4 else "val") for n, row in enumerate(rows))
    tables.table(root / "labels.csv", ("image", "label", "split"), *cells)


def with_a_link_up(root):
    tables.photos(root, "{name}/{n}.jpg")
    (root / "ant/up").symlink_to("..")


def with_avif(root):
    tables.photos(root, "{name}/{n}.jpg"), tables.photos(root, "{name}/{n}.avif")


def with_one_image_a_class(root):
    tables.photos(root, "{name}/{n}.jpg", {"ant": 1, "bee": 1, "cat": 1})


# What the first release's own code gives for each, with its held-out split.
RELEASED = {
    with_a_split_column: "2831a81276cec8c5",
    with_a_link_up: "728596b76fc56f90",
    with_avif: "6f2dce890788a875",
    with_one_image_a_class: "80c4560498104efe",
}


def found(root, fingerprint, is_first, **options):
    source = sources.locate(str(root), options=LayoutOptions(**options))
    return migration.manifest_with(
        fingerprint, source, Splitting(), is_first, root / "x", no_progress
    )


@pytest.mark.parametrize("write", RELEASED)
def test_the_first_releases_reading_is_found(write, tmp_path):
    write(tmp_path)
    assert tables.divided(tables.read(tmp_path)).fingerprint() != RELEASED[write]
    assert found(tmp_path, RELEASED[write], True).fingerprint() == RELEASED[write]
    assert found(tmp_path, "0" * 16, True) is None


def with_a_column_that_is_no_split(root):
    rows = tables.photos(root, "{n}.jpg", {"ant": 6, "bee": 6})
    cells = ((*row, int(n % 3 > 0)) for n, row in enumerate(rows))
    tables.table(root / "labels.csv", ("image", "label", "is_valid_photo"), *cells)
    return {}


def with_test_rows_scored_too(root):
    rows = tables.photos(root, "{n}.jpg", {"ant": 6, "bee": 6})
    cells = ((*row, ("train", "val", "test")[n % 3]) for n, row in enumerate(rows))
    tables.table(root / "labels.csv", ("image", "label", "split"), *cells)
    return {"split_values": "test=validation"}


def with_task_numbers_for_images(root):
    rows = sorted(tables.photos(root, "images/{n}.jpg", {"ant": 6, "bee": 6}, first=1))
    cells = ((n, name, f"/?d=images%5C{file[7:]}") for n, (file, name) in enumerate(rows, 1))
    labels = tables.table(root / "export.csv", ("id", "choice", "image"), *cells)
    return {"labels": labels, "label_column": "choice"}


def with_ids_for_classes(root):
    tables.table(root / "labels.csv", *tables.photos(root, "i{n}.jpg", {"10": 6, "20": 6}))
    return {}


def with_an_open_quote(root):
    rows = tables.photos(root, "{n}.jpg", {"ant": 6, "bee": 6})
    cells = ((*row, '"blurry' * (n == 9)) for n, row in enumerate(rows))
    return {"labels": tables.table(root / "t.csv", ("image", "label", "note"), *cells)}


def with_json_that_was_not_found(root):
    rows = tables.photos(root, "part {odd}/i{n}.jpg", {"ant": 6, "bee": 6})
    (root / "labels.json").write_text(json.dumps(dict(rows)))
    return {}


# What the code of 6054b77 gives for each.
LATER = {
    with_a_column_that_is_no_split: "43541a78abdab201",
    with_test_rows_scored_too: "43541a78abdab201",
    with_task_numbers_for_images: "0d2c1a3a2923d80d",
    with_ids_for_classes: "39fc55249fde8290",
    with_an_open_quote: "2a3e4a989d7696c4",
    with_json_that_was_not_found: "8a97dcb214b96da9",
}


@pytest.mark.parametrize("write", LATER)
def test_so_is_the_second_releases(write, tmp_path):
    options = write(tmp_path)
    assert tables.read(tmp_path, **options).fingerprint() != LATER[write]
    assert found(tmp_path, LATER[write], False, **options).fingerprint() == LATER[write]
