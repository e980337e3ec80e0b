import base64
import csv
import dataclasses
import io
import json
import shutil
import tracemalloc
from pathlib import Path

import bs4
import cv2
import numpy as np
import pytest
from PIL import Image

import rn50
from input_pipeline.images.colors import DEFAULT
from input_pipeline.manifest import Manifest
from rn50.inference import mistakes
from rn50.inference.evaluate import Result
from rn50.outputs import Output
from rn50.run_folder.metrics import EvalRecord
from rn50.training import evaluation
from tests.support import data, jobs, tables
from tests.support.layouts import put

NASTY = "=1+1<img src=x>&"


def rows_in(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def page_in(path):
    page = bs4.BeautifulSoup(path.read_text(), "html.parser")
    assert all(tag["src"].startswith("data:") for tag in page.select("[src]"))
    assert not page.select("script, link")
    return page


def test_the_rows_the_scores_and_the_page_agree_with_predict_in_two_processes(
    reference, folders, tmp_path
):
    weights = dataclasses.replace(rn50.load_weights(reference), classes=("ant", "bee", NASTY))
    root = shutil.copytree(folders / "val", tmp_path / "val")
    (root / "cat").rename(root / NASTY)
    (root / NASTY / "0002.jpg").rename(root / "ant/<b>.jpg")
    put(root / "bee/0000_bad.jpg", "")
    flags = f"--weights={rn50.export(weights, tmp_path / 'w.safetensors')}", f"--data={root}"
    flags += "--json", "--per_class", f"--output={tmp_path}/e.csv", f"--report={tmp_path}/e.html"
    flags += "--config.devices=2", "--config.device_batch_limit=4", "--config.group_size=4"
    port = jobs.free_port()
    tasks = [jobs.rn50("eval", *flags, *jobs.launch_flags(port, 2, n)) for n in (0, 1)]
    found, rows = json.loads(jobs.expect_all(tasks)[0].out), rows_in(tmp_path / "e.csv")

    assert list(rows[0]) == ["image", "label", "predicted", "probability"]
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    rows = [{key: cell.removeprefix("'") for key, cell in row.items()} for row in rows]
    for row, one in zip(rows, rn50.predict(weights, root), strict=True):
        assert (str(root / row["image"]), row["label"]) == (one.path, row["image"].split("/")[0])
        assert row["predicted"] == ("" if one.error else one.guesses[0].label)
        assert one.error or abs(float(row["probability"]) - one.guesses[0].probability) < 1e-5
    pairs = [(row["label"], row["predicted"]) for row in rows if row["predicted"]]
    counts = np.array([[pairs.count((a, b)) for b in weights.classes] for a in weights.classes])
    precision = counts.diagonal() / np.maximum(counts.sum(0), 1)
    f1 = 2 * counts.diagonal() / (counts.sum(0) + counts.sum(1))
    for key, expected in (("precision", precision), ("f1", f1)):
        assert [row[key] for row in found["per_class"]] == pytest.approx(expected)
        assert found[f"macro_{key}"] == pytest.approx(expected.mean())

    page = page_in(tmp_path / "e.html")
    assert [int(cell.text or 0) for cell in page.select(".matrix td")] == counts.ravel().tolist()
    wrong = [row for row in rows if row["predicted"] not in ("", row["label"])]
    wrong.sort(key=lambda row: -float(row["probability"]))
    assert [image["alt"] for image in page.select("img")] == [row["image"] for row in wrong] != []
    for figure, row in zip(page.select("figure"), wrong, strict=True):
        assert [bold.text for bold in figure.select("b")] == [row["label"], row["predicted"]]
        thumbnail = Image.open(io.BytesIO(base64.b64decode(figure.img["src"].partition(",")[2])))
        assert thumbnail.size == Image.open(root / row["image"]).size


def test_many_classes_get_pairs_and_can_be_limited_to_the_datas(reference, folders, tmp_path):
    weights = rn50.load_weights(reference)
    bias = np.zeros(40, "f4")
    bias[[5, 39]] = 1, 2  # So every image is 39, or among the data's classes 5.
    weights.variables["params"]["head"] = {"kernel": np.zeros((64, 40), "f4"), "bias": bias}
    file = rn50.export(
        dataclasses.replace(weights, classes=tuple(f"c{n}" for n in range(40))),
        tmp_path / "w.safetensors",
    )
    tables.photos(tmp_path / "data", "{name}/{n}.jpg", {str(n): 1 + (n == 7) for n in range(2, 32)})
    flags = f"--weights={file}", f"--data={tmp_path}/data", f"--report={tmp_path}/e.html", "--json"
    task = jobs.rn50("eval", *flags, "--limit_classes").expect()
    assert json.loads(task.out)["top1"] == pytest.approx(1 / 31)
    assert "10 is output 10 (c10)" in task.err
    page = page_in(tmp_path / "e.html")
    first = page.find("h2", string="The most confused pairs").find_next("td").parent
    assert ([cell.text for cell in first("td")], page.select(".matrix")) == (
        ["c7", "c5", "2", "100.0%"],
        [],
    )


def test_average_precision_is_scikit_learns():
    own = np.array([0, 0, 1, 1], bool)  # The example in its manual, and then a tie.
    assert evaluation.average_precision(np.array([0.1, 0.4, 0.35, 0.8]), own) == pytest.approx(
        5 / 6
    )
    assert evaluation.average_precision(np.array([0.1, 0.8, 0.8, 0.8]), own) == pytest.approx(2 / 3)


@pytest.mark.optimised
@pytest.mark.slow
def test_several_classes_an_image_are_trained_scored_and_predicted_independently(tmp_path):
    colours, rng, rows = ("blue", "green", "red"), np.random.default_rng(0), []
    for n in range(96):
        has = [n & 1, n & 2, n & 4]
        pixels = rng.integers(0, 80, (16, 16, 3)) + 150 * np.array(has[::-1], bool)
        put(tmp_path / f"set/{n}.png", data.encoded(Image.fromarray(pixels.astype("u1")), "PNG"))
        rows.append((f"{n}.png", " ".join(np.compress(has, colours)), "val" if n < 24 else "train"))
    table, run = (
        tables.table(tmp_path / "set/t.csv", ("image", "tags", "split"), *rows),
        tmp_path / "run",
    )
    settings = {"steps": 40, "checkpoint__every_steps": 40, "eval_every_epochs": 0}
    settings |= {"optimizer__learning_rate": 0.8, "batch_size": 32, "group_size": 16, "devices": 2}
    task = jobs.train(table, run, data__multi_label=True, **settings).expect()
    assert "The best mean_average_precision was" in task.out
    (row,) = jobs.rows(run, "eval")

    found = rn50.predict(
        rn50.export(run, tmp_path / "w.safetensors"), [table.with_name(r[0]) for r in rows[:24]]
    )
    chances = np.array([[p for _, _, p in sorted(one.guesses)] for one in found])
    own = np.array([[colour in tags for colour in colours] for _, tags, _ in rows[:24]])
    assert (chances > 0.5).tolist() == own.tolist()
    assert row["loss"] == pytest.approx(
        -np.log(np.where(own, chances, 1 - chances)).sum(1).mean(), abs=1e-4
    )
    assert (row["mean_average_precision"], row["macro_f1"], row["count"]) == (1, 1, 24)

    outputs = f"--output={tmp_path}/e.csv", f"--report={tmp_path}/e.html", "--per_class"
    assert (
        "mAP 1.0000"
        in jobs.rn50("eval", f"--weights={run}", f"--data={table}", *outputs).expect().out
    )
    for line in rows_in(tmp_path / "e.csv"):
        assert sorted(line["predicted"].split("|")) == line["label"].split("|")
    assert "Average precision" in page_in(tmp_path / "e.html").text


def test_the_documented_onnx_code_sees_odd_images_as_predict_does(reference, tmp_path, monkeypatch):
    weights = rn50.load_weights(reference)
    own = weights.settings | {"data.pixel_range": [1000, 1255], "data.eval_crop_fraction": 1.0}
    weights = dataclasses.replace(weights, settings=own)
    rn50.export(weights, tmp_path / "mine.onnx")
    photo = data.picture(0, size=(32, 32))
    images = {"wide.png": data.picture(1, size=(20, 80))}
    images["deep.png"] = Image.fromarray(np.asarray(photo.convert("L"), np.uint16) + 1000)
    for ink in ("black", "white"):
        images[f"{ink}.png"] = Image.new("RGB", photo.size, ink)
        images[f"{ink}.png"].putalpha(photo.convert("L"))
    monkeypatch.chdir(tmp_path)
    code = (data.ROOT / "docs/finetuning.md").read_text().split("```python\n")[1]
    exec(code.partition("print(")[0], shipped := {})
    head = weights.variables["params"]["head"]
    for name, image in images.items():
        image.save(name)
    grey = np.asarray(photo.convert("L"), np.uint16)
    cv2.imwrite("ink.png", np.dstack([np.full_like(grey, 1000)] * 3 + [grey * 257]))
    Path("12 bits.pgm").write_bytes(b"P5 32 32 4095\n" + (grey // 16 + 63).astype(">u2").tobytes())
    for name in (*images, "ink.png", "12 bits.pgm"):
        expected = rn50.embed(weights, name)[0] @ head["kernel"] + head["bias"]
        np.testing.assert_allclose(shipped["logits_of"](name), expected, atol=5e-3)


def test_the_page_takes_about_as_much_memory_as_the_logits_of_many_classes(folders, tmp_path):
    split, classes = tables.read(folders).train, tuple(map(str, range(10_000)))
    manifest = Manifest("folders", classes, split, split, label_sets=((0,), (1, 2), (3,)))
    logits = np.random.default_rng(0).standard_normal((len(split), len(classes)), "f4")
    each = {"labels": split.labels, "logits": logits, "targets": np.zeros_like(logits)}
    means = dict.fromkeys(("macro_precision", "macro_recall", "macro_f1"), 0)
    about = EvalRecord(0, 0, 0, 0, len(split)), [], means, None, 0, "w", folders
    tracemalloc.start()
    mistakes.write_page(
        Output(tmp_path / "e.html", "eval"), Result(*about, manifest, DEFAULT, each)
    )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * logits.nbytes
