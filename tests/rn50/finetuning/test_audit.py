import csv
import shutil
import tracemalloc

import bs4
import numpy as np
import pytest
from PIL import ImageOps

from rn50.finetuning import audit
from rn50.inference.features import Embedded
from tests.support import data, jobs


def dataset(count, width=32):
    rng, labels = np.random.default_rng(0), np.arange(count) % 4
    features = np.float32(rng.normal(size=(4, width))[labels] + rng.normal(size=(count, width)))
    classes, splits = [("abcd"[n],) for n in labels], ["train"] * count
    sketches = rng.integers(0, 256, (count, 48), np.uint8)
    return Embedded(features, [], classes, splits, np.zeros(count, np.uint64), []), sketches


def findings(embedded, sketches, multi_label=False):
    return audit.findings(embedded, sketches, multi_label, lambda: None)


@pytest.mark.parametrize("multi_label", [False, True])
def test_wrong_labels_come_first_and_then_the_duplicates_that_cross(multi_label):
    embedded, sketches = dataset(200)
    for wrong in (0, 4, 9, 100):
        embedded.classes[wrong] = ("d",)
    for one, copy in ((0, 100), (20, 120), (21, 121)):  # A wrong copy must not vouch for its own.
        embedded.features[copy], sketches[copy] = embedded.features[one], sketches[one]
    embedded.features[121] += 0.3
    embedded.splits[121] = "test"
    found = findings(embedded, sketches, multi_label)
    assert {one.image: one.suggested for one in found[:4]} == {
        0: ("a",),
        4: ("a",),
        9: ("b",),
        100: ("a",),
    }
    pairs = [(one.image, one.other) for one in found if one.kind == audit.NEAR_DUPLICATE]
    assert (pairs[0], set(pairs[1:])) == ((21, 121), {(0, 100), (20, 120)})
    assert found[-1].kind == audit.NEAR_DUPLICATE


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_class_with_one_image_is_not_judged(count):
    assert not [one for one in findings(*dataset(count)) if one.image % 4]


def test_such_classes_do_not_hide_the_mistakes_in_others():
    embedded, sketches = dataset(100, width=16)
    for number, name in {0: "b", 1: "c", 2: "d", 97: "x", 98: "y", 99: "z"}.items():
        embedded.classes[number] = (name,)
    suggested = {one.image: one.suggested[0] for one in findings(embedded, sketches)}
    assert suggested.items() >= {0: "a", 1: "b", 2: "c"}.items()
    assert set(suggested.values()) <= set("abcd")


def test_no_table_of_all_pairs_is_made(monkeypatch):
    monkeypatch.setattr(audit, "_SIMILARITIES", 2**20)
    embedded, sketches = dataset(count := 6000)
    tracemalloc.start()
    assert not list(audit._near_duplicates(embedded.features, sketches, lambda: None))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < count**2


@pytest.mark.slow
def test_a_resized_copy_is_found_names_stay_text_and_the_table_corrects(
    reference, folders, tmp_path
):
    root, nasty = shutil.copytree(folders, tmp_path / "data"), "=<img src=x>.jpg"
    (root / "test/bee").mkdir(parents=True)
    ImageOps.scale(data.picture(0), 2).save(root / "test/bee" / nasty)
    before = jobs.snapshot(root)
    flags = f"--weights={reference}", "--data=data", "--output=audit.csv", "--report=audit.html"
    assert "Among 108 images" in jobs.rn50("audit", *flags, cwd=tmp_path).expect().out
    assert jobs.snapshot(root) == before
    with (tmp_path / "audit.csv").open() as file:
        rows = list(csv.DictReader(file))
    wrong = next(row for row in rows if row["image"] == f"test/bee/{nasty}")
    assert (wrong["finding"], wrong["label"], wrong["suggested"]) == ("wrong_label", "bee", "ant")
    pair = next(row for row in rows if row["other"])
    assert (pair["image"], pair["other"]) == ("train/ant/0000.jpg", wrong["image"])
    page = bs4.BeautifulSoup((tmp_path / "audit.html").read_text(), "html.parser")
    assert [i["alt"] for i in page.select(".pair img")[:2]] == [pair["image"], pair["other"]]
    assert all(image["src"].startswith("data:") for image in page.select("img"))

    flags = f"--weights={reference}", "--data=data", "--output=f.npz", "--corrections=audit.csv"
    text = (tmp_path / "audit.csv").read_text()
    (tmp_path / "audit.csv").write_text(text.replace(f"{wrong['score']},bee,ant", "1,ant,ant", 1))
    jobs.rn50("embed", *flags, cwd=tmp_path).expect()
    with np.load(tmp_path / "f.npz") as stored:
        assert stored["splits"].tolist() == ["train"] * 70 + ["validation"] * 37 + ["test"]
        assert (stored["paths"][-1], stored["labels"][-1]) == (wrong["image"], "ant")
        assert stored["features"].shape == (108, 64)

    flags = *flags[:2], "--corrections=audit.csv", "--output=again.csv"
    jobs.rn50("audit", *flags, cwd=tmp_path).expect()
    with (tmp_path / "again.csv").open() as file:
        again = [row for row in csv.DictReader(file) if row["image"] == wrong["image"]]
    assert [row["label"] for row in again if row["label"]] == ["ant"]
