"""No image is trained on that a folder, a column or a list sets apart."""

import json

import openpyxl
import pytest

from tests.support.layouts import put
from tests.support.tables import VAL, obeying, photos, read, refusal, rows_of, table


@pytest.mark.parametrize(
    ("kept", "held"),
    [
        ("train", "public_test"),
        ("ISIC_Training_Input", "ISIC_Test_Input"),
        ("train", "dev"),
        ("images", "holdout"),
        ("{name}/train", "{name}/val"),
        ("site {odd}/train", "site {odd}/val"),
    ],
)
def test_a_table_without_splits_over_such_folders_is_refused(kept, held, tmp_path):
    rows = photos(tmp_path, kept + "/{n}.jpg")
    labels = table(tmp_path / "all.csv", *rows, *photos(tmp_path, held + "/{n}.jpg", VAL, 50))
    assert rows_of(obeying(labels, refusal(labels)), tmp_path) == [sorted(rows), []]


@pytest.mark.parametrize("held", ["test", "val", "{name}/test", "{name}/val"])
def test_so_is_such_a_folder_among_or_in_the_class_folders(held, tmp_path):
    rows = photos(tmp_path, "{name}/{n}.jpg")
    photos(tmp_path, held + "/{n}.jpg", VAL, 50)
    assert rows_of(obeying(tmp_path, refusal(tmp_path)), tmp_path) == [sorted(rows), []]


def test_but_not_a_class_with_such_a_word_or_a_table_that_gives_the_splits(tmp_path):
    rows = photos(tmp_path / "a", "dev/{name}/{n}.jpg", {"beaker": 2, "test_tube": 3})
    assert read(tmp_path / "a").classes == ("beaker", "test_tube")
    rows = photos(tmp_path / "b", "train/{n}.jpg") + photos(tmp_path / "b", "dev/{n}.jpg", VAL, 50)
    labels = table(
        tmp_path / "b/all.csv", ("image", "label", "split"), *((*row, "train") for row in rows)
    )
    assert rows_of(read(labels), tmp_path / "b") == [sorted(rows), []]


@pytest.mark.parametrize(
    ("heading", "kept", "held"),
    [("Usage", "Training", "PublicTest"), ("test", 0, 1), ("set", "train", "holdout")],
)
def test_an_unused_table_whose_column_hints_at_splits_is_refused(heading, kept, held, tmp_path):
    rows = enumerate(photos(tmp_path, "{name}/img_{n}.jpg"))
    cells = ((*row, kept if n % 4 else held) for n, row in rows)
    table(tmp_path / "about.csv", ("image", "label", heading), *cells)
    assert "about.csv may give the images other labels or splits" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["dataset.json", "holdout.txt"])
def test_so_is_a_bare_list_of_such_images(name, tmp_path):
    files = [file for file, _ in photos(tmp_path, "{name}/img_{n}.jpg")]
    lists = json.dumps({"train": files[4:], "test": files[:4]})
    put(tmp_path / name, lists if name.endswith("json") else "\n".join(files[:4]))
    assert f"{name} may give" in refusal(tmp_path)


def test_a_missing_image_is_not_its_namesake_among_the_test_images(tmp_path):
    rows = photos(tmp_path, "train/{n}.jpg")
    photos(tmp_path, "test/{n}.jpg", VAL)
    cells = ((f"{n}.jpg", row[1], "val" if n == 11 else "train") for n, row in enumerate(rows))
    labels = table(tmp_path / "all.csv", ("image", "label", "split"), *cells)
    assert rows_of(read(labels), tmp_path) == [sorted(rows[:11]), rows[11:]]
    (tmp_path / "train/3.jpg").unlink()
    assert "not there (1, such as 3.jpg)" in refusal(labels)


def test_a_small_sheet_of_validation_images_is_not_taken_for_a_legend(tmp_path):
    rows, book = photos(tmp_path, "images/{n}.jpg", first=100), openpyxl.Workbook()
    for title, numbers in (("train", range(10)), ("val", range(10, 12))):
        sheet = book.create_sheet(title)
        for row in [("image_id", "label"), *((100 + n, rows[n][1]) for n in numbers)]:
            sheet.append(row)
    book.save(tmp_path / "all.xlsx")
    assert "on several sheets: train, val" in refusal(tmp_path / "all.xlsx")


@pytest.mark.parametrize("heading", ["patient_uuid", "patient_nbr", "anon_patient"])
def test_a_patient_is_known_by_such_headings_too(heading, tmp_path):
    cells = ((*row, f"p{n // 2}") for n, row in enumerate(photos(tmp_path, "img_{n}.jpg")))
    labels = table(tmp_path / "all.csv", ("image", "label", heading), *cells)
    assert len(set(read(labels).train.subjects) - {0}) == 6
