import csv
import io
import json
import os
import re

import numpy as np
import pytest

from input_pipeline.errors import DataError
from input_pipeline.indexing import sources
from input_pipeline.options import LayoutOptions
from tests.support.layouts import put
from tests.support.tables import TRAIN, VAL, divided, photos, read, refusal, rows_of, table


@pytest.fixture
def splits(tmp_path):
    """The rows of two splits, whose images are mixed up in two folders."""
    train = photos(tmp_path / "set", "part {odd}/scan_{n}.jpg")
    return [sorted(train), sorted(photos(tmp_path / "set", "part {odd}/scan_{n}.jpg", VAL, 50))]


def with_splits(splits, words=("train", "val")):
    return [(*row, word) for word, rows in zip(words, splits, strict=True) for row in rows]


def saved(rows, header=("image", "label", "split"), **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows([header, *rows])
    return file.getvalue()


def one_hot(rows):
    marked = [(file, *(int(name == own) for own in TRAIN), split) for file, name, split in rows]
    return saved(marked, ("file", *TRAIN, "set"))


def as_objects(rows):
    return [dict(zip(("file_name", "label", "split"), row, strict=True)) for row in rows]


FORMS = {
    "plain": saved,
    "Excel": lambda rows: f"\ufeffsep=;\nMy photos;;\n;;\n{saved(rows, delimiter=';')};;\n",
    "Unicode text": lambda rows: saved(rows, delimiter="\t").encode("utf-16"),
    "Windows": lambda rows: saved([(f"D:\\x\\{f.replace('/', chr(92))}", *r) for f, *r in rows]),
    "capitals": lambda rows: saved([(f.upper(), n, s.title()) for f, n, s in rows], "ABC"),
    "no header, backwards": lambda rows: saved([row[::-1] for row in rows], ()),
    "bare ids": lambda rows: saved([(os.path.basename(f)[:-4], *rest) for f, *rest in rows]),
    "a note over two lines": lambda rows: saved(
        [(f, 'seen,\n"twice"', n, s) for f, n, s in rows], ("image", "note", "class", "Split")
    ),
    "yes or no": lambda rows: saved(
        [(f, n, s == "val") for f, n, s in rows], ("path", "label", "is_valid")
    ),
    "a column for each class": one_hot,
    "JSON Lines": lambda rows: "\r\n".join(map(json.dumps, as_objects(rows))).encode("utf-8-sig"),
    "a JSON object": lambda rows: json.dumps(
        {file: {"label": name, "split": split} for file, name, split in rows}, indent=2
    ),
    "NumPy's marks": lambda rows: re.sub(r",([01])\b", r",\1.0000e+00", one_hot(rows)),
    "1 and -1": lambda rows: one_hot(rows).replace(",0", ",-1"),
    "JSON": lambda rows: json.dumps(as_objects(rows), indent=2),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_is_the_dataset_however_it_was_saved(form, splits, tmp_path):
    labels = put(
        tmp_path / f"elsewhere/any.{'json' if 'object' in form else 'txt'}",
        FORMS[form](with_splits(splits)),
    )
    assert rows_of(read(tmp_path / "set", labels=labels), tmp_path / "set") == splits


@pytest.mark.parametrize("form", ["plain", "Excel", "a column for each class", "JSON Lines"])
def test_one_that_lies_with_the_images_is_found_or_can_be_the_path(form, splits, tmp_path):
    root, name = tmp_path / "set", "labels.jsonl" if "JSON" in form else "labels.csv"
    labels = put(root / name, FORMS[form](with_splits(splits)))
    assert rows_of(read(root), root) == rows_of(read(labels), root) == splits


@pytest.mark.parametrize(
    ("words", "values"),
    [(("train", "test"), "Test=val"), ((3, 0.0), "0=validation"), ((0, 1), "1=val, 0=train")],
)
def test_any_values_can_be_said_to_be_splits(words, values, splits, tmp_path):
    root, rows = tmp_path / "set", with_splits(splits, words)
    labels = put(root / "t.csv", saved(rows, ("image", "label", "fold")))
    assert rows_of(read(labels, split_column="fold", split_values=values), root) == splits
    for wrong, message in (("9=val", "names 9, which the split"), ("val=1", "as in 1=validation")):
        with pytest.raises(DataError, match=message):
            read(labels, split_column="fold", split_values=wrong)


def test_values_need_a_column_and_a_spreadsheet_may_drop_an_ids_zeros(tmp_path):
    rows = photos(tmp_path, "{n:05}.jpg")
    labels = table(tmp_path / "t.csv", ("id", "label"), *((int(f[:-4]), n) for f, n in rows))
    assert rows_of(read(labels), tmp_path) == [rows, []]
    with pytest.raises(DataError, match=r"Add --config.data.split_column=NAME"):
        read(labels, split_values="1=val")


def test_what_stands_for_no_label_or_marks_classes_is_never_silently_a_class(tmp_path):
    photos(tmp_path, "{n}.jpg", {"x": 2})
    assert read(put(tmp_path / "t.csv", "0.jpg,ant\n1.jpg,NaN")).classes == ("ant",)
    with pytest.raises(DataError, match=r'"\[0, 1, 0\]", which mark classes'):
        read(put(tmp_path / "t.csv", "0.jpg;[0, 1, 0]\n1.jpg;[1, 1, 0]"), multi_label=True)


def test_spaces_may_part_three_columns(tmp_path):
    rows = [photos(tmp_path, "{n}.jpg", {"ant": 2, "bee": 3}, first) for first in (0, 5)]
    put(tmp_path / "labels.txt", "\n".join(map(" ".join, with_splits(rows))))
    assert rows_of(read(tmp_path), tmp_path) == rows


def test_what_is_left_out_is_counted_and_changes_no_fingerprint(splits, tmp_path):
    root, rows = tmp_path / "set", with_splits(splits)
    before = read(root, labels=put(tmp_path / "t.csv", saved(rows))).fingerprint()
    (test, _), *_ = photos(root, "more/{n}.jpg", {"x": 3}, 90)
    more = [(test, "", "test"), ("gone.jpg", "ant", "train")]
    labels = put(tmp_path / "t.csv", saved([*rows, *more, ("lost.jpg", "", "test"), ("Total", 9)]))
    assert "not there (1, such as gone.jpg)" in refusal(root, labels=labels)
    index = read(root, labels=labels, accept="missing_images")
    assert index.fingerprint() == before
    assert f"are not used (3, such as {root / test})" in " ".join(index.notes)


def test_two_tables_over_one_folder_are_the_two_splits(splits, tmp_path):
    root = tmp_path / "set"
    train, val = (
        table(root / f"{n}.csv", *r) for n, r in zip(("train", "val"), splits, strict=True)
    )
    assert rows_of(read(root), root) == rows_of(read(root, val, labels=train), root) == splits
    assert rows_of(read(train, val), root) == splits
    table(val, *splits[1], splits[0][0])
    with pytest.raises(DataError, match=r"val.csv, line 7: .* is also on line 1 of .*train.csv"):
        read(root, val, labels=train)


def test_a_table_may_lead_out_of_its_folder(splits, tmp_path):
    rows = [(f"../set/{file}" if n % 2 else tmp_path / "set" / file, *rest)
            for n, (file, *rest) in enumerate(with_splits(splits))]  # fmt: skip
    (tmp_path / "set.csv").mkdir()
    (tmp_path / "set.csv/dead").symlink_to("nowhere")  # It would stop a search of that folder.
    assert rows_of(read(table(tmp_path / "set.csv/t.csv", *rows)), tmp_path / "set") == splits


def test_without_a_split_column_the_folders_say_and_the_same_name_may_recur(tmp_path):
    rows = [photos(tmp_path, "train/{n}.jpg"), photos(tmp_path, "val/{n}.jpg", VAL)]
    labels = table(tmp_path / "all.csv", *rows[0], *rows[1], *photos(tmp_path, "test/{n}.jpg"))
    assert rows_of(read(tmp_path, labels=labels), tmp_path) == list(map(sorted, rows))
    table(labels, *((os.path.basename(file), *rest) for file, *rest in with_splits(rows)))
    assert rows_of(read(tmp_path, labels=labels), tmp_path) == list(map(sorted, rows))


@pytest.mark.parametrize(("own", "test"), [("a/train", "a/Test"), ("seg_train", "seg_test/x")])
def test_a_test_folder_is_unused_at_any_depth_but_a_class_may_have_such_a_name(own, test, tmp_path):
    rows = photos(tmp_path, own + "/{name}/{n}.jpg", {"test": 2, "test tube": 2, "bullet train": 2})
    unused = photos(tmp_path, test + "/{n}.jpg", {"test tube": 2})
    labels = table(tmp_path / "t.csv", *rows, *unused)
    assert rows_of(read(tmp_path, labels=labels), tmp_path) == [sorted(rows), []]


def test_folders_that_are_all_called_tests_are_used(tmp_path):
    rows = photos(tmp_path, "lab/test{odd}/{n}.jpg")
    assert rows_of(read(table(tmp_path / "t.csv", *rows)), tmp_path) == [sorted(rows), []]


@pytest.mark.parametrize("heading", ["is_test", "Is Test"])
def test_a_column_that_marks_the_test_images_is_obeyed(heading, splits, tmp_path):
    rows = with_splits(splits, (False, True))
    labels = put(tmp_path / "set/t.csv", saved(rows, ("image", "label", heading)))
    assert rows_of(read(labels), tmp_path / "set") == [splits[0], []]


@pytest.mark.parametrize(
    ("heading", "words"),
    [("train", (1, 0)), ("Usage", ("Training", "PublicTest")), ("use", ("train", "holdout"))],
)
def test_a_column_that_may_be_the_split_is_named(heading, words, splits, tmp_path):
    root = tmp_path / "set"
    labels = put(root / "t.csv", saved(with_splits(splits, words), ("image", "label", heading)))
    assert f"--config.data.split_column={heading} " in refusal(labels)
    index = read(labels, split_column=heading, split_values=f"{words[1]}=validation")
    assert rows_of(index, root) == splits
    assert not len(read(labels, split_column="none").validation)


def test_a_table_of_only_test_images_serves_for_scoring(splits, tmp_path):
    root = tmp_path / "set"
    train = table(tmp_path / "a.csv", *splits[0])
    test = put(tmp_path / "b.csv", saved((*row, "test") for row in splits[1]))
    assert rows_of(read(root, test, labels=train), root) == splits
    rows = photos(alone := tmp_path / "other/photos", "{n}.jpg", VAL)
    put(alone / "labels.csv", saved((*row, "test") for row in rows))
    assert rows_of(read(alone), alone) == [rows, []]


def test_each_table_names_the_images_in_its_own_folder(tmp_path):
    rows = [photos(tmp_path, f"{f}/{{n}}.jpg", sizes) for f, sizes in (("a", TRAIN), ("b", VAL))]
    first, second = (
        table(tmp_path / folder / "metadata.csv", *((file[2:], name) for file, name in own))
        for folder, own in zip("ab", rows, strict=True)
    )
    assert rows_of(read(tmp_path, second, labels=first), tmp_path) == list(map(sorted, rows))


def test_skipped_folders_are_left_out_of_a_table_too(tmp_path):
    rows, masks = photos(tmp_path, "photos/{n}.jpg"), photos(tmp_path, "masks/{n}.jpg")
    photos(tmp_path, "train/{name}/x{n}.jpg")
    for cells in (rows + masks, [(os.path.basename(file), name) for file, name in rows]):
        index = read(tmp_path, labels=table(tmp_path / "t.csv", *cells), skip_folders="Masks")
        assert rows_of(index, tmp_path)[0] == sorted(rows)


def test_a_column_may_be_named_for_the_one_split_that_has_a_table(tmp_path):
    rows = [photos(tmp_path, "train/{name}/{n}.jpg"), photos(tmp_path, "val/{n}.jpg", VAL, 50)]
    with pytest.raises(DataError, match="A column is named, and no table with it"):
        read(tmp_path / "train", label_column="dx")
    assert len(read(tmp_path / "train", split_column="none").train) == len(rows[0])
    table(tmp_path / "val/t.csv", ("id", "age", "dx"), *((f[4:], 7, n) for f, n in rows[1]))
    assert rows_of(read(tmp_path, label_column="dx"), tmp_path) == list(map(sorted, rows))


def test_captions_never_pass_silently_for_classes(tmp_path):
    def captions(folder, rows):
        records = ({"file_name": file, "text": f"Photo {file}"} for file, _ in rows)
        put(folder / "metadata.jsonl", "\n".join(map(json.dumps, records)))

    captions(a := tmp_path / "a", rows := photos(a, "{name}/{n}.jpg", {"c1": 6, "c2": 6}))
    assert rows_of(read(a), a)[0] == sorted(rows)
    captions(b := tmp_path / "b", rows := photos(b, "{n}.jpg"))
    assert "gives each image a class of its own" in refusal(b)
    table(b / "labels.csv", *rows)
    assert rows_of(read(b), b)[0] == sorted(rows)


def test_a_row_whose_folder_alone_is_missing_is_named(tmp_path):
    rows = photos(tmp_path, "{name}/{n}.jpg")
    labels = table(tmp_path / "t.csv", *rows[1:], ("wasp/0.jpg", "wasp"))
    assert "line 12: wasp/0.jpg is not there, so ant/0.jpg would be taken" in refusal(labels)


@pytest.mark.parametrize("line", ["{0}", "{0:.4s}", "{0} {1}"])
def test_lists_over_class_folders_take_their_names(line, tmp_path):
    sizes = {"zz": 3, "yy": 2}
    rows = [photos(tmp_path, "{name}/{n}.jpg", sizes, first) for first in (0, 5)]
    train, val = (
        put(tmp_path / name, "\n".join(line.format(f, list(sizes).index(n)) for f, n in own))
        for name, own in zip(("a.txt", "b.txt"), rows, strict=True)
    )
    assert rows_of(read(tmp_path, val, labels=train), tmp_path) == list(map(sorted, rows))


def test_a_missing_image_is_never_taken_for_its_namesake_in_another_class(tmp_path):
    rows = photos(tmp_path, "{name}/{n}.jpg")
    labels = table(tmp_path / "t.csv", *rows[1:], ("é/0.jpg", "é"))
    assert rows_of(read(tmp_path, labels=labels, accept="missing_images"), tmp_path)[0] == sorted(
        rows[1:]
    )


def test_columns_are_named_by_heading_or_number(tmp_path):
    rows, masks = photos(tmp_path, "a/{n}.jpg"), photos(tmp_path, "b/{n}.jpg")
    cells = [
        (mask, file, 40, name, n % 5)
        for n, ((file, name), (mask, _)) in enumerate(zip(rows, masks, strict=True))
    ]
    labels = table(tmp_path / "t.csv", ("one", "two", "age", "DX", "split"), *cells)
    given = {}
    for message, answer in (
        (
            "Columns 1 and 2 .* both name images. Add --config.data.image_column",
            {"image_column": "x"},
        ),
        ("has no column x, which data.image_column names", {"image_column": "Two"}),
        (
            "which is the class. Add --config.data.label_column=NAME, with one of one, age, DX",
            {"label_column": "y"},
        ),
        ("has no column y, which data.label_column names", {"label_column": "4"}),
        ("line 2: its split is 0.* --config.data.split_column=none", {"split_column": "none"}),
    ):
        with pytest.raises(DataError, match=message):
            read(tmp_path, labels=labels, **given)
        given |= answer
    assert rows_of(read(tmp_path, labels=labels, **given), tmp_path) == [sorted(rows), []]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "image,ant,bee\n0.jpg,1,0\n1.jpg,1,1",
            "line 3: 1.jpg has the classes ant and bee.*multi_label",
        ),
        ("image,ant,bee\n0.jpg,1,0\n1.jpg,0,0", "line 3: 1.jpg has no label"),
        ("image,ant,bee,age\n0.jpg,1,0,7\n1.jpg,0,1,9", "--config.data.label_column=ant,bee"),
        ("id,a,b\n0,1,0\n1,1,0\n2,1,0\n3,0,1\n4,0,1\n5,#N/A,1", "line 7: a is #N/A"),
        ("image,ant,bee\n0.jpg,1,0\n1.jpg,-1,1", "line 3: ant is -1"),
        ("0.jpg,ant,train\n1.jpg,ant,val\n0.jpg,ant,val", "line 3: 0.jpg is in another split"),
        ("0.jpg,ant,train\n1.jpg,bee,val", "bee is not a class in the training images"),
        ('{"image": "0.jpg", "label": "ant"}\n{"image": ', "line 2: it is not JSON"),
        ("image,split\n0.jpg,train\n1.jpg,val", "t.csv has no column of labels"),
        ("x.jpg,ant", "names none of the images"),
        ("", "t.csv is empty"),
        ("\ufeff\n,,\n", "t.csv is empty"),
        ("image,label\n", "t.csv has only a header"),
        ("PK\x03\x04", "Save the table as CSV"),
    ],
)
def test_a_doubt_is_a_message(content, message, tmp_path):
    photos(tmp_path / "set", "{n}.jpg")
    with pytest.raises(DataError, match=message):
        read(tmp_path / "set", labels=put(tmp_path / "t.csv", content))


def test_a_table_past_the_limit_is_refused_unread(tmp_path):
    photos(tmp_path, "{n}.jpg")
    os.truncate(labels := put(tmp_path / "t.csv", ""), 2**28 + 1)
    with pytest.raises(DataError, match="over the limit of 256 MiB"):
        read(labels)


SETS = [["ant"], ["ant", "bee"], ["bee"], ["ant", "bee", "cat"], []]
CELLS = [
    *(" ".join, "|".join, "; ".join, ",".join, json.dumps, repr),
    lambda names: str(tuple(names)),
    lambda names: str(np.array(names)),
    lambda names: str(list(np.array(names))),
    lambda names: f"{{{repr(names)[1:-1]}}}",
    lambda names: f"[{', '.join(names)}]",
]


@pytest.mark.parametrize("write", CELLS)
def test_several_classes_in_a_cell_are_named_and_with_multi_label_read(write, tmp_path):
    files = [file for file, _ in photos(tmp_path, "{n}.jpg", {"x": len(SETS)})]
    rows = list(zip(files, map(write, SETS), strict=True))
    labels = put(tmp_path / "t.csv", saved(rows[:-1], ("image", "tags")))
    assert "--config.data.multi_label" in refusal(labels)
    put(labels, saved(rows, ("image", "tags")))
    source = sources.locate(str(labels), options=LayoutOptions(multi_label=True))
    for index in (source.index(tmp_path.parent / "cache") for _ in range(2)):
        assert rows_of(index, tmp_path)[0] == list(zip(files, map("+".join, SETS), strict=True))
        assert (index.classes, index.class_counts(index.train)) == (
            ("ant", "bee", "cat"),
            [3, 3, 1],
        )
    held = divided(index, 0.9)
    assert min(held.class_counts(held.train)) >= 1 <= len(held.validation)


def test_rows_or_columns_may_give_the_several_classes_and_names_with_spaces_are_not_several(
    tmp_path,
):
    photos(tmp_path, "{n}.jpg", {"x": 2})
    expected = [("0.jpg", "grey owl+red fox"), ("1.jpg", "red fox")]
    for content in ("0,grey owl\n0,red fox\n1,red fox", "id,red fox,grey owl\n0,1,1\n1,1,0"):
        index = read(put(tmp_path / "t.csv", content), multi_label=True)
        assert rows_of(index, tmp_path)[0] == expected
    for names in (("grey fox", "red fox"), ("dog", "hot dog")):
        assert read(table(tmp_path / "t.csv", *enumerate(names))).classes == names


def test_classes_that_run_on_past_the_header_are_named_or_read(tmp_path):
    photos(tmp_path, "{n}.jpg", {"x": 2})
    labels = put(tmp_path / "t.csv", "image,labels\n0.jpg,owl\n1.jpg,red fox,owl")
    assert "line 3: it goes on past the last heading" in refusal(labels)
    index = read(labels, multi_label=True)
    assert rows_of(index, tmp_path)[0] == [("0.jpg", "owl"), ("1.jpg", "owl+red fox")]
    index = read(put(labels, "image,labels\n0.jpg,owl,train\n1.jpg,owl,val"), multi_label=True)
    assert rows_of(index, tmp_path) == [[(f"{n}.jpg", "owl")] for n in (0, 1)]


@pytest.mark.parametrize("separator", ", ")
def test_r_writes_no_heading_over_its_row_numbers(separator, tmp_path):
    rows = photos(tmp_path, "img_{n}.jpg")
    numbered = [(n, *row) for n, row in enumerate(rows, 1)]
    content = saved(numbered, ("file", "species"), delimiter=separator, quoting=csv.QUOTE_ALL)
    assert rows_of(read(put(tmp_path / "t.txt", content)), tmp_path)[0] == sorted(rows)


def test_a_split_column_tells_namesakes_apart_in_a_table_that_is_found(tmp_path):
    rows = [photos(tmp_path, "train/{n}.jpg"), photos(tmp_path, "val/{n}.jpg", VAL)]
    bare = [(os.path.basename(file), *rest) for file, *rest in with_splits(rows)]
    put(tmp_path / "labels.csv", saved(bare))
    assert rows_of(read(tmp_path), tmp_path) == list(map(sorted, rows))


def test_sparse_numbers_are_positions_in_a_list_of_the_classes(tmp_path):
    labels = table(tmp_path / "t.csv", *photos(tmp_path, "i{n}.jpg", {"0": 2, "7": 3}))
    put(tmp_path / "README.txt", "It has i0 and i1, and more.")
    assert read(tmp_path).classes == ("0", "7")
    put(tmp_path / "classes.txt", "\n".join("abcdefgh"))
    for index in (read(tmp_path), read(labels)):
        assert {name for _, name in rows_of(index, tmp_path)[0]} == {"a", "h"}


@pytest.mark.parametrize(("content", "said"), [("", "is empty"), ("id,label", "has only a header")])
def test_a_table_without_rows_is_called_that_also_where_it_is_found(content, said, tmp_path):
    photos(tmp_path, "{n}.jpg")
    assert f"{put(tmp_path / 'labels.csv', content)} {said}" in refusal(tmp_path)
