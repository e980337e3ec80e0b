"""Seeded mixes of layouts and tables. Each is read as it was meant, whether given or found."""

import csv
import json
import os
import random
from urllib.parse import quote

import openpyxl
import pytest

from tests.support.layouts import put
from tests.support.tables import read, refusal, rows_of

FILES = ["img_{}.jpg", "{}.jpg", "{:05}.png", "IMG {}.JPG", "a.b.{}.jpg"]
CLASSES = [
    *(("ant", "bee", "cat"), ("grey owl", "red fox", "ant"), ("C++", "C#", "Go")),
    *(("0", "1", "2"), ("1", "2", "3"), ("1001", "1007", "250000"), ("-1", "1"), ("01", "2", "x")),
]
CELLS = [
    os.path.basename,
    lambda path: path,
    lambda path: os.path.splitext(os.path.basename(path))[0].lstrip("0"),
    lambda path: "D:\\photos\\" + path.replace("/", "\\"),
    lambda path: f"https://host.invalid/photos/{quote(path)}",
]
HEADERS = [("image", "label"), ("File Name", "Class"), ("id", "target")]
EXTRAS = {"width": ["640", "480"], "note": ["", "fine, sharp", "seen\ntwice"], "kfold": "012"}


def write(path, header, rows, form):
    if form == "json":
        records = [dict(zip(header, row, strict=True)) for row in rows]
        return put(path.with_suffix(".json"), json.dumps(records, indent=1))
    if form == "xlsx":
        book = openpyxl.Workbook()
        for row in (header, *rows):
            book.active.append(row)
        book.save(path := path.with_suffix(".xlsx"))
        return path
    with (path := path.with_suffix(".csv")).open("w", newline="") as file:
        csv.writer(file, delimiter=form).writerows([header, *rows])
    return path


def dataset(root, seed, layouts, name):
    """Writes images and one table of them. Returns the table, and each split's true rows."""
    choice = random.Random(seed).choice
    layout, file, classes, cell = map(choice, (layouts, FILES, CLASSES, CELLS))
    extra, truth, rows = choice(list(EXTRAS)), {"train": [], "val": []}, []
    for n in range(1, 25):
        split, label = "val" if n > 18 else "train", classes[n // 2 % len(classes)]
        path = layout.format(file=file.format(n), split=split, odd=n % 2)
        put(root / path, b"")
        truth[split].append((path, label))
        rows.append([cell(path), label, split, EXTRAS[extra][n % len(EXTRAS[extra])]])
    header = [*choice(HEADERS), "split", extra]
    labels = write(root / name, header, rows, choice([*",;\t| ", "json", "xlsx"]))
    return labels, list(map(sorted, truth.values()))


@pytest.mark.parametrize("seed", range(60))
def test_a_table_is_read_rightly_whether_it_is_given_or_found(seed, tmp_path):
    layouts = "{file}", "images/{file}", "{split}/{file}", "{split}/images/{file}"
    labels, truth = dataset(root := tmp_path / "set", seed, layouts, "labels")
    for manifest in (read(root), read(root, labels=labels), read(labels)):
        assert rows_of(manifest, root) == truth
        assert set(manifest.classes) == {label for _, label in truth[0]}


@pytest.mark.parametrize("seed", range(40))
def test_a_table_that_is_not_found_is_never_passed_over(seed, tmp_path):
    labels, _ = dataset(root := tmp_path / "set", seed, ["part {odd}/{file}"], "survey")
    assert f"{labels} may give the images other labels" in refusal(root)
