import openpyxl
import pytest

from input_pipeline.errors import DataError
from input_pipeline.indexing import sources
from input_pipeline.labels.corrections import FINDINGS
from input_pipeline.options import LayoutOptions
from tests.support import data, tables

ROWS = (
    FINDINGS,
    ("train/ant/0000.jpg", "wrong_label", "0.9", "BEE", "bee", ""),
    ("train/ant/0000.jpg", "near_duplicate", "0.9", "ant", "", "val/ant/0000.jpg"),
    ("train/bee/0001.jpg", "wrong_label", "0.8", "bee", "cat", ""),
    ("val\\cat\\0002.jpg", "near_duplicate", "0.8", "no_label", "", "val/ant/0000.jpg"),
)


@pytest.fixture
def root(tmp_path):
    return data.write_folders(tmp_path / "data", 6, 3)


def labels_of(root, table=None, **options):
    manifest = sources.locate(
        str(root), options=LayoutOptions(**options), corrected_by=table
    ).index(None)
    return {
        name: "|".join(manifest.classes[n] for n in manifest.classes_of(label))
        for split in manifest.splits
        for name, label in zip(split.names_from(root), split.labels, strict=True)
    }


@pytest.mark.parametrize("form", ["csv", "semicolons under a title", "workbook"])
def test_only_edited_labels_change_and_only_if_the_table_is_given(form, root):
    expected, table = labels_of(root), root.parent / "labels.csv"
    if form == "workbook":
        book, table = openpyxl.Workbook(), table.with_suffix(".xlsx")
        for row in ROWS:
            book.active.append(row)
        book.save(table)
    elif form == "csv":
        tables.table(table, *ROWS)
    else:
        lines = "Checked", "", ";".join(FINDINGS).upper(), *map(";".join, ROWS[1:]), ";;;;;"
        table.write_text("\r\n".join(lines), "utf-16")
    assert labels_of(root) == expected
    expected["train/ant/0000.jpg"] = "bee"
    del expected["val/cat/0002.jpg"]
    assert labels_of(root, table) == labels_of(root, labels=table) == expected


def test_a_blank_label_on_an_images_later_row_changes_nothing(root):
    rows = ("image", "label"), ("train/ant/0000.jpg", "bee"), ("train/ant/0000.jpg", "")
    assert labels_of(root, tables.table(root.parent / "fixes.csv", *rows))[rows[1][0]] == "bee"


def test_an_image_may_get_several_classes_or_none(root):
    rows = ("image", "label"), ("train/ant/0000.jpg", "cat|ant"), ("train/bee/0001.jpg", "")
    tables.table(table := root.parent / "fixes.csv", *rows)
    found = labels_of(root, table, multi_label=True)
    assert [found[row[0]] for row in rows[1:]] == ["ant|cat", ""]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("train/ant/0003.jpg", "", "", "bea"), "line 6: bea is none of the data's classes"),
        (("train/ant/0003.jpg", "", "", ""), "an empty cell is none .* no_label to leave"),
        (("train/ant/0000.jpg", "", "", "cat"), "has another new label"),
        (("ant/0003.jpg", "", "", "cat"), r"(?s)not in .*such as ant/0003.jpg.*missing_images"),
        (("", "", "", "cat"), "line 6 does not fit the header"),
    ],
)
def test_a_row_that_cannot_be_followed_is_named(row, message, root):
    tables.table(table := root.parent / "audit.csv", *ROWS, row)
    with pytest.raises(DataError, match=message):
        labels_of(root, table)
