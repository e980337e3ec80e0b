"""Where the data could mean two things, it is read rightly or refused with the key for each."""

import csv
import json
import re
import shutil
from urllib.parse import quote

import openpyxl
import pytest

from input_pipeline.errors import DataError
from tests.support.layouts import put
from tests.support.tables import TRAIN, VAL, obeying, photos, read, refusal, rows_of, table


@pytest.mark.parametrize("name", ["survey.csv", "meta/lists/a.txt", "ant/_a.tsv", "../beside.csv"])
def test_a_table_that_would_change_a_label_is_refused_and_one_that_agrees_is_not(name, tmp_path):
    rows = photos(root := tmp_path / "set", "{name}/img_{n}.jpg")
    put(root / "LICENSE.txt", "".join(f"{file} by photographer {file}\n" for file, _ in rows))
    table(tmp_path / "accounts.csv", (1, 2), (3, 4))
    path = table(root / name, *rows).resolve()
    assert rows_of(read(root), root)[0] == sorted(rows)
    table(path, *(corrected := [(rows[0][0], "é"), *rows[1:]]))
    assert f"{path} may give the images other labels" in (said := refusal(root))
    assert rows_of(obeying(root, said), root)[0] == sorted(corrected)
    assert rows_of(obeying(root, said, -1), root)[0] == sorted(rows)


@pytest.mark.parametrize(
    ("heading", "value", "is_refused"),
    [
        ("dx", lambda n: "nv" if n % 3 else "mel", True),
        ("split", lambda n: "train" if n % 3 else "val", True),
        ("patient_id", lambda n: n // 2, True),
        ("height", lambda n: 480 + n % 2, False),
        ("caption", lambda n: f"Photo {n}", False),
    ],
)
def test_so_is_one_with_classes_splits_or_patients_of_its_own(heading, value, is_refused, tmp_path):
    rows = photos(tmp_path, "{name}/img_{n}.jpg")
    cells = ((file, 640, value(n)) for n, (file, _) in enumerate(rows))
    table(tmp_path / "about.csv", ("image", "width", heading), *cells)
    assert "about.csv may give" in refusal(tmp_path) if is_refused else read(tmp_path)


@pytest.mark.parametrize("name", ["test.txt", "val_split.json"])
def test_and_a_splits_list_in_an_archive_or_in_a_folder_beside_the_data(name, tmp_path):
    rows = photos(root := tmp_path / "a/set", "{name}/img_{n}.jpg")
    path = table(tmp_path / "a/train_test_split" / name, *rows[:4])
    assert f"{path} may give" in refusal(root)
    path.rename(root / name)
    archive = shutil.make_archive(tmp_path / "b/all", "tar", root)
    assert f"{archive}/{name} may give" in refusal(archive)


@pytest.mark.parametrize("held", ["val", "test"])
def test_lists_beside_class_folders_are_named_with_the_keys_that_obey_them(held, tmp_path):
    rows = [photos(tmp_path, "{name}/{n}.jpg"), photos(tmp_path, "{name}/{n}.jpg", VAL, 50)]
    train, val = (
        table(tmp_path / f"{n}_list.txt", *r) for n, r in zip(("train", held), rows, strict=True)
    )
    keys = f"--config.data.labels={train} --config.data.validation_labels={val}"
    assert keys in refusal(tmp_path)


def test_a_split_column_that_the_folders_contradict_is_refused(tmp_path):
    rows = photos(tmp_path / "train", "a{n}.jpg") + photos(tmp_path / "val", "b{n}.jpg")
    table(tmp_path / "labels.csv", ("image", "label", "split"), *((*r, "train") for r in rows))
    with pytest.raises(DataError, match=r"in another split. To obey it, add --config.data.labels"):
        read(tmp_path)


@pytest.mark.parametrize("pattern", ["site {odd}/{name}/{n}.jpg", "all/{name:.1}_/{name}/{n}.jpg"])
def test_an_outer_level_gets_the_key_that_picks_the_classes(pattern, tmp_path):
    rows = photos(tmp_path, pattern)
    index = obeying(tmp_path, refusal(tmp_path))
    assert rows_of(index, tmp_path)[0] == sorted(rows)
    assert read(tmp_path, class_level=-1).fingerprint() == index.fingerprint()
    assert "so none is at data.class_level=9" in refusal(tmp_path, class_level=9)


@pytest.mark.parametrize("photos_in", ["images/", ""])
def test_masks_get_the_key_that_leaves_them_out(photos_in, tmp_path):
    rows, _ = (photos(tmp_path, f"{{name}}/{kind}{{n}}.png") for kind in (photos_in, "Masks/"))
    assert rows_of(obeying(tmp_path, refusal(tmp_path)), tmp_path)[0] == sorted(rows)


def test_a_class_with_images_of_its_own_keeps_those_in_its_folders(tmp_path):
    rows = photos(tmp_path, "{name}/{n}.jpg") + photos(tmp_path, "ant/may/{n}.jpg", {"ant": 2})
    assert rows_of(read(tmp_path), tmp_path)[0] == sorted(rows)


@pytest.mark.parametrize("target", ["..", "../..", "../../..", "."])
def test_a_link_that_leads_up_is_not_followed(target, tmp_path):
    root = tmp_path / "set"
    rows = [photos(root, "train/{name}/{n}.jpg"), photos(root, "val/{name}/{n}.jpg", VAL)]
    (root / "train/ant/up").symlink_to(target)
    index = read(root)
    assert rows_of(index, root) == list(map(sorted, rows))
    assert f"{root}/train/ant/up is a link that leads back up" in " ".join(index.notes)


@pytest.mark.parametrize("twin", ["ANT", "e\u0301", "Queen  Bee"])
@pytest.mark.parametrize("in_a_table", [False, True])
def test_classes_that_differ_only_by_case_or_form_are_one(twin, in_a_table, tmp_path):
    rows = photos(tmp_path, "{n}.jpg" if in_a_table else "{name}/{n}.jpg", TRAIN | {twin: 2})
    path = table(tmp_path / "t.csv", *rows) if in_a_table else tmp_path
    index = read(path)
    assert (index.classes, len(index.train)) == (tuple(TRAIN), len(rows))
    assert twin in read(path, accept="spellings").classes


def test_but_letters_may_be_classes(tmp_path):
    photos(tmp_path, "{name}/{n}.jpg", {"A": 2, "a": 3})
    assert obeying(tmp_path, refusal(tmp_path)).classes == ("A", "a")


@pytest.mark.parametrize("none", ["no_label", "NA", "Unlabeled", "[]"])
@pytest.mark.parametrize("form", ["folders", "found", "given"])
def test_what_stands_for_no_label_is_left_out_of_both_splits(none, form, tmp_path):
    pattern, names = "{name}/{n}.jpg" if form == "folders" else "{n}.jpg", list(map(str, range(11)))
    rows = photos(tmp_path, f"train/{pattern}", dict.fromkeys([*names, none], 2))
    rows += photos(tmp_path, f"val/{pattern}", {"2": 2, none: 1}, 50)
    labels = None if form == "folders" else table(tmp_path / "labels.csv", *rows)
    index = read(tmp_path, labels=labels if form == "given" else None)
    assert index.classes == tuple(sorted(names) if form == "folders" else names)
    assert (len(index.train), len(index.validation)) == (22, 2)
    assert none in read(tmp_path, labels=labels, accept="no_label").classes


def test_an_empty_label_is_refused_until_it_is_accepted(tmp_path):
    rows = photos(tmp_path, "{n}.jpg", TRAIN | {"": 1})
    labels = table(tmp_path / "t.csv", *rows)
    assert rows_of(obeying(labels, refusal(labels)), tmp_path)[0] == sorted(rows[:-1])


def test_a_found_tables_missing_images_are_refused_too(tmp_path):
    table(tmp_path / "labels.csv", *photos(tmp_path, "images/{n}.jpg"), ("images/lost.jpg", "ant"))
    assert "(1, such as images/lost.jpg)" in refusal(tmp_path)


@pytest.mark.parametrize("heading", ["is_valid_photo", "is_valid_image", "is_tested", "vehicle"])
def test_a_column_is_the_split_only_if_it_says_so(heading, tmp_path):
    values = ("train", "bus", "bus") if heading == "vehicle" else (0, 1, 1)
    rows = [(*row, values[n % 3]) for n, row in enumerate(photos(tmp_path, "{n}.jpg"))]
    assert len(read(table(tmp_path / "t.csv", ("image", "label", heading), *rows)).train) == 12


def test_is_valid_is_no_split_without_a_word_if_most_images_are(tmp_path):
    rows = [(*row, n > 0) for n, row in enumerate(photos(tmp_path, "{n}.jpg"))]
    labels = table(tmp_path / "t.csv", ("image", "label", "is_valid"), *rows)
    assert len(obeying(labels, refusal(labels)).train) == 12


URLS = {
    "local": lambda file: f"/data/local-files/?d={quote(file)}",
    "Windows": lambda file: "/data/local-files/?d=" + quote("D:\\" + file.replace("/", "\\")),
    "uploaded": lambda file: (
        f"/data/upload/3/0a1b2c3d-{re.sub('[()]', '', file[7:]).replace(' ', '_')}"
    ),
    "signed": lambda file: f"https://bucket.invalid/{quote(file)}?signature=a%2Fb",
}


def label_studio(path, rows, url):
    """Its exports of those rows as tasks 1, 2 and so on. An empty class has no annotation."""
    flat, tasks = [], []
    for n, (file, name) in enumerate(rows, 1):
        flat.append({"annotation_id": n, "annotator": 1, "kind": name, "id": n, "image": url(file)})
        result = [{"from_name": "kind", "type": "choices", "value": {"choices": [name]}}]
        annotations = [{"result": result, "was_cancelled": not name}]
        tasks.append({"id": n, "data": {"image": url(file)}, "annotations": annotations})
    if path.suffix == ".json":
        return put(path, json.dumps(flat if path.stem == "min" else tasks))
    with path.open("w", encoding="utf-8") as file:
        csv.writer(file).writerows([flat[0], *(row.values() for row in flat)])
    return path


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize("name", ["export.csv", "export.json", "min.json"])
def test_label_studios_exports_read_as_they_are(name, url, tmp_path):
    rows = sorted(
        photos(tmp_path, "images/{n}.jpg", first=1) + photos(tmp_path, "images/é ({n}).jpg")
    )
    path = label_studio(
        tmp_path / name, rows + photos(tmp_path, "images/x{n}.jpg", {"": 2}), URLS[url]
    )
    for index in (read(tmp_path), read(path), read(tmp_path / "images", labels=path)):
        assert rows_of(index, tmp_path)[0] == rows


def test_task_numbers_are_never_taken_for_the_images_of_another_folder(tmp_path):
    rows = photos(tmp_path, "{n}.jpg", first=1)
    path = label_studio(tmp_path / "t.csv", [(f"x{f}", n) for f, n in rows], URLS["local"])
    assert "may just count the rows" in refusal(path, label_column="kind")


def test_a_workbook_is_a_table(tmp_path):
    rows, book = photos(tmp_path, "images/{n:03}.jpg"), openpyxl.Workbook()
    book.active.append(["Notes on the survey"])
    sheet = book.create_sheet("Labels")
    for cells in (["My photos"], [], ["Image", "Age", "Label"], *((f, 7.0, n) for f, n in rows)):
        sheet.append(cells)
    book.save(path := tmp_path / "labels.xlsx")
    assert rows_of(read(tmp_path), tmp_path)[0] == rows_of(read(path), tmp_path)[0] == rows
    book.copy_worksheet(sheet)
    book.save(path)
    assert "names images on several sheets: Labels, Labels Copy" in refusal(path)


def test_a_column_that_counts_the_rows_never_passes_for_the_images(tmp_path):
    rows = sorted(photos(tmp_path, "{n}.jpg", first=1))
    cells = [(n, file[:-4], name) for n, (file, name) in enumerate(rows, 1)]
    table(tmp_path / "labels.csv", ("id", "image_id", "label"), *cells)
    assert rows_of(read(tmp_path), tmp_path)[0] == rows
    table(tmp_path / "labels.csv", ("id", "name", "label"), *cells)
    assert "Columns 1 and 2" in refusal(tmp_path)


def test_a_table_of_patients_leaves_the_classes_to_the_folders(tmp_path):
    rows = photos(tmp_path, "{name}/img{n}.jpg")
    table(
        tmp_path / "meta.csv",
        ("image", "patient_id"),
        *((f, n // 2) for n, (f, _) in enumerate(rows)),
    )
    index = obeying(tmp_path, refusal(tmp_path))
    assert (index.classes, len(set(index.train.subjects))) == (tuple(TRAIN), 6)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        (("folder", "label"), lambda file, name: (file[:6], name)),
        (tuple(TRAIN), lambda file, name: [int(name == own) for own in TRAIN]),
        (("level", "age"), lambda file, name: (list(TRAIN).index(name), 40 + len(name))),
    ],
)
def test_an_unused_table_is_noticed_in_any_form(header, cells, tmp_path):
    rows = photos(tmp_path, "part_{odd}/img{n}.jpg")
    table(tmp_path / "survey.csv", ("image", *header), *((f, *cells(f, n)) for f, n in rows))
    assert "survey.csv may give" in refusal(tmp_path)


def test_kaggles_agreeing_tables_stop_nothing(tmp_path):
    rows = photos(tmp_path, "train/{name}/{n}.jpg")
    table(tmp_path / "train.csv", ("id", "label"), *((f, n.replace(" ", "_")) for f, n in rows))
    table(tmp_path / "sample_submission.csv", *photos(tmp_path, "test/{n}.jpg", {"ant": 5}))
    assert rows_of(read(tmp_path), tmp_path)[0] == sorted(rows)


def test_masks_beside_their_images_are_left_out(tmp_path):
    rows, _ = (photos(tmp_path, f"{{name}}/{{n}}{kind}.png") for kind in ("", "_mask"))
    assert rows_of(read(tmp_path), tmp_path)[0] == sorted(rows)


def test_no_row_is_lost_without_a_word(tmp_path):
    rows = photos(tmp_path, "train/a{n}.jpg") + photos(tmp_path, "val/b{n}.jpg", VAL)
    labels = table(
        tmp_path / "labels.csv", *((f.split("/")[1], n) for f, n in rows), ("c.HEIC", "ant")
    )
    assert "(1, such as c.HEIC)" in refusal(tmp_path)
    table(
        labels, ("image", "label", "note"), (*rows[0], '"blurry'), *((*row, "") for row in rows[1:])
    )
    assert rows_of(read(labels), tmp_path) == [sorted(rows[:12]), sorted(rows[12:])]


def test_two_columns_of_classes_are_refused_unless_they_agree(tmp_path):
    rows, header = photos(root := tmp_path / "set", "{n}.jpg"), ("image", "label", "class")
    path = table(root / "labels.csv", header, *((file, name, len(name)) for file, name in rows))
    assert rows_of(read(path), root)[0] == sorted(rows)
    table(path, header, *((file, f"batch {n % 2}", name) for n, (file, name) in enumerate(rows)))
    assert "has the columns label and class, which differ" in (said := refusal(path))
    assert rows_of(obeying(path, said), root)[0] == sorted(rows)


@pytest.mark.parametrize("separator", ",;\t")
def test_a_column_of_labels_that_is_wholly_empty_is_not_replaced_by_the_folders(
    separator, tmp_path
):
    rows = photos(tmp_path, "{name}/img_{n}.jpg")
    lines = [f"image{separator}species", *(f"{file}{separator}" for file, _ in rows)]
    path = put(tmp_path / "list.csv", "\n".join(lines))
    assert "no label under any" in refusal(path)
    assert rows_of(read(path, accept="empty_labels"), tmp_path)[0] == sorted(rows)
    table(path, ["Exported on Monday, by the lab"], ["image"], *([file] for file, _ in rows))
    assert rows_of(read(path), tmp_path)[0] == sorted(rows)


@pytest.mark.parametrize("header", [[], [("specimen", "kind")], [("0", "1")]])
@pytest.mark.parametrize("lost", [("img_99", "moth"), ("unsorted", "ant")])
def test_a_missing_first_image_without_an_extension_is_no_title(header, lost, tmp_path):
    rows = photos(tmp_path, "img_{n}.jpg")
    bare = [(file.removesuffix(".jpg"), name) for file, name in rows]
    assert rows_of(read(table(tmp_path / "t.csv", *header, *bare)), tmp_path)[0] == sorted(rows)
    assert f"not there (1, such as {lost[0]})" in refusal(
        table(tmp_path / "t.csv", *header, lost, *bare)
    )


def test_a_missing_training_image_is_not_its_namesake_among_the_validation_images(tmp_path):
    train, held = photos(tmp_path, "train/{n}.jpg"), photos(tmp_path, "val/{n}.jpg", VAL)
    rows = [
        (file.partition("/")[2], name, file.partition("/")[0]) for file, name in train + held[:4]
    ]
    path = table(tmp_path / "t.csv", ("image", "label", "split"), *rows)
    (tmp_path / "train/5.jpg").unlink()
    assert "not there (1, such as 5.jpg)" in refusal(path)
    found = rows_of(read(path, accept="missing_images"), tmp_path)
    assert found == [sorted(set(train) - {train[5]}), sorted(held[:4])]


@pytest.mark.parametrize("source", ["train.txt", "classes.txt", "labels.txt"])
@pytest.mark.parametrize("order", [sorted(TRAIN), sorted(TRAIN, reverse=True)])
def test_numbered_validation_labels_are_checked_against_any_other_order(source, order, tmp_path):
    rows = [photos(tmp_path, "train/{name}/{n}.jpg"), photos(tmp_path, "val/{n}.jpg", VAL, 50)]
    train, val = ([(file, order.index(name)) for file, name in own] for own in rows)
    table(tmp_path / "val.txt", *val)
    others = {"classes.txt": enumerate(order), "labels.txt": ([name.title()] for name in order)}
    table(tmp_path / source, *others.get(source, train))
    if order != sorted(order):
        assert source in (said := refusal(tmp_path))
        if source == "train.txt":
            assert rows_of(obeying(tmp_path, said), tmp_path) == list(map(sorted, rows))
        put(tmp_path / "classes.txt", "\n".join(order))
    assert rows_of(read(tmp_path), tmp_path) == list(map(sorted, rows))


@pytest.mark.parametrize("heading", ["", "id", "Unnamed: 0"])
def test_a_column_that_counts_the_rows_is_not_the_class(heading, tmp_path):
    rows = photos(tmp_path, "{name}/img_{n}.jpg")
    files = table(tmp_path / "files.csv", (heading, "path"), *enumerate(file for file, _ in rows))
    assert rows_of(read(files), tmp_path)[0] == sorted(rows)


def test_a_list_of_images_in_two_levels_of_folders_needs_to_say_which(tmp_path):
    rows = photos(tmp_path, "{name}/day {odd}/img_{n}.jpg")
    files = table(tmp_path / "files.csv", ["path"], *([file] for file, _ in rows))
    assert rows_of(obeying(files, refusal(files)), tmp_path)[0] == sorted(rows)


def test_other_facts_about_the_images_do_not_replace_their_numbered_classes(tmp_path):
    rows = photos(tmp_path / "a", "{name}/img_{n}.jpg", {"0": 3, "1": 4})
    sources = ((file, "ab"[n % 2]) for n, (file, _) in enumerate(rows))
    table(tmp_path / "a/metadata.csv", ("file_name", "source"), *sources)
    assert rows_of(obeying(tmp_path / "a", refusal(tmp_path / "a")), tmp_path / "a")[0] == rows

    rows = photos(root := tmp_path / "b", "img_{n}.jpg", dict.fromkeys(map(str, range(12)), 2))
    table(root / "labels.txt", *rows)
    authors = ((file, "ab"[n % 2]) for n, (file, _) in enumerate(rows))
    table(root / "credits.csv", ("image", "author"), *authors)
    assert rows_of(obeying(root, refusal(root)), root)[0] == sorted(rows)


@pytest.mark.parametrize("heading", ["class_name", "labels"])
def test_a_category_does_not_silently_win_over_a_finer_column(heading, tmp_path):
    rows = photos(tmp_path, "img_{n}.jpg")
    cells = ((file, "insect" if name != "é" else "letter", name) for file, name in rows)
    labels = table(tmp_path / "all.csv", ("image", "category", heading), *cells)
    assert rows_of(obeying(labels, refusal(labels)), tmp_path)[0] == sorted(rows)


@pytest.mark.parametrize(
    ("classes", "is_refused"),
    [(["cat", "dog", "?"], True), (["10", '"10,000"'], False), (["+", "-"], False)],
)
def test_odd_cells_are_neither_classes_nor_merged_without_a_word(classes, is_refused, tmp_path):
    labels = table(tmp_path / "all.csv", *photos(tmp_path, "i_{n}.jpg", dict.fromkeys(classes, 3)))
    assert classes[-1].strip('"') in (refusal(labels) if is_refused else read(labels).classes)


def test_a_table_of_the_dataset_next_door_is_neither_used_nor_in_the_way(tmp_path):
    table(tmp_path / "theirs.csv", *photos(tmp_path, "theirs/{n}.jpg", {"x": 6, "y": 6}))
    rows = photos(tmp_path / "ours", "{name}/{n}.jpg")
    assert rows_of(read(tmp_path / "ours"), tmp_path / "ours")[0] == sorted(rows)
    photos(tmp_path / "flat", "{n}.jpg")
    assert "it names theirs/0.jpg, which is there" in refusal(tmp_path / "flat")
    assert read(tmp_path / "theirs").classes == ("x", "y")


@pytest.mark.parametrize(
    ("train", "held"),
    [("0.0 0.5 1.0", "0.0 1.0"), ("-1.0 0.0 1.0", "0.0 1.0"), ("01 02 other", "01 02")],
)
def test_numbers_among_names_are_never_positions_in_the_other_split(train, held, tmp_path):
    rows = [
        photos(tmp_path, f"{split}/i{{n}}.jpg", dict.fromkeys(classes.split(), 2), first)
        for split, classes, first in (("train", train, 0), ("val", held, 50))
    ]
    first, second = (table(tmp_path / f"{n}.csv", *rows[n == "val"]) for n in ("train", "val"))
    for index in (read(tmp_path), read(tmp_path, second, labels=first)):
        assert rows_of(index, tmp_path) == list(map(sorted, rows))
    table(second, *((file, 0 if "other" in train else 2) for file, _ in rows[1]))
    assert "is not a class in" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (lambda n: 40 if n == 23 else 10 + 10 * (n % 2), "40 is the class of some validation"),
        (lambda n: "O" if n == 5 else n % 3, "one row has O"),
        (lambda n: n + 1, "a class of its own"),
        (lambda n: 90_000 - 7 * n, "a class of its own"),
    ],
)
def test_numbers_that_may_be_no_classes_are_refused(label, message, tmp_path):
    files = photos(tmp_path, "i{n:02}.jpg", {"x": 24})
    rows = ((file, label(n), "val" if n > 19 else "train") for n, (file, _) in enumerate(files))
    labels = table(tmp_path / "labels.csv", *rows)
    assert message in refusal(tmp_path)
    assert message in refusal(labels)


def test_a_legend_of_the_classes_names_no_numbered_images(tmp_path):
    sizes = dict.fromkeys("012", 3)
    rows = [
        photos(tmp_path, "Train/{name}/a{n}.png", sizes),
        photos(tmp_path, "Test/{n:05}.png", sizes),
    ]
    table(tmp_path / "Test.csv", ("ClassId", "Path"), *(row[::-1] for row in rows[1]))
    table(tmp_path / "Meta.csv", ("ClassId", "Shape", "Sign"), *((n, 1, n // 2) for n in range(3)))
    assert rows_of(read(tmp_path, validation_split="test"), tmp_path) == rows


@pytest.mark.parametrize("row", ["cat, tabby,{}", "cat;{}", "{}"])
@pytest.mark.parametrize("place", [1, 5])
def test_a_row_whose_image_is_in_another_column_is_not_lost(row, place, tmp_path):
    lines = ["label,image", *(f"{name},{file}" for file, name in photos(tmp_path, "i{n}.jpg"))]
    lines[place] = row.format(f"i{place - 1}.jpg")
    assert f"i{place - 1}.jpg" in refusal(put(tmp_path / "t.csv", "\n".join(lines)))


def test_a_named_table_settles_the_labels_but_not_anothers_splits(tmp_path):
    labels = table(tmp_path / "t.csv", *(rows := photos(tmp_path, "images/i{n}.jpg")))
    table(tmp_path / "old labels.csv", *((file, "ab"[n % 2]) for n, (file, _) in enumerate(rows)))
    assert rows_of(read(tmp_path, labels=labels), tmp_path)[0] == sorted(rows)
    table(tmp_path / "test_list.txt", *([file] for file, _ in rows[:4]))
    assert "test_list.txt may give" in refusal(tmp_path, labels=labels)
