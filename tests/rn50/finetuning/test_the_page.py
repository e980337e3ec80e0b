"""Types the commands of `docs/finetuning.md` and runs its Python, on smaller images."""

import csv
import json
import shlex

import onnxruntime
import pytest
import scipy.special

import rn50
from tests.support import data, jobs, tables

PAGE = (data.ROOT / "docs/finetuning.md").read_text().partition("## Go further")[0]
BIRDS, DOGS = [*range(7, 25), *range(80, 101), *range(127, 147)], range(151, 269)


def blocks(kind):
    return [block.partition("```")[0] for block in PAGE.split(f"```{kind}\n")[1:]]


def rows_in(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def lay_out_birds_and_dogs(root):
    """Returns the name of a dog that is filed as a bird."""
    for kind, labels in (("bird", BIRDS), ("dog", DOGS)):
        own = [path for path, row in data.shared_photos() if int(row["label"]) in labels]
        for number, path in enumerate(own):
            split = ("train", "val", "train", "test")[number % 4]
            link = root / split / ("bird" if number == 0 else kind) / path.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
    return f"train/bird/{own[0].name}"


@pytest.mark.slow
@pytest.mark.optimised
def test_from_a_folder_of_real_photos_to_onnx_runtime(tmp_path, monkeypatch):
    misfiled, said = lay_out_birds_and_dogs(tmp_path / "photos"), ""
    for line in "".join(blocks("sh")).replace("\\\n", "").splitlines():
        program, command, *flags = shlex.split(line, comments=True)
        if program != "rn50":
            continue
        flags += ["--config.data.eval_size=112"] * (command in ("audit", "train"))
        said += jobs.rn50(command, *flags, cwd=tmp_path).expect().out
        if command == "audit":
            first = (rows := rows_in(tmp_path / "audit.csv"))[0]
            assert (first["image"], first["suggested"]) == (misfiled, "dog")
            first["label"] = first["suggested"]
            tables.table(tmp_path / "audit.csv", list(first), *(row.values() for row in rows))
    assert "audit.csv changes 1 of the labels" in said
    assert "rn50 eval --weights=runs/probe --data=photos --corrections=audit.csv --report=" in said
    test = json.loads((tmp_path / "runs/probe/results.json").read_text())["test"]
    assert test["top1"] == 1
    assert f"top-1 is 100.00% (95% interval {test['top1_interval'][0]:.1%} to 100.0%)" in said

    monkeypatch.chdir(tmp_path)
    scored = rows_in(tmp_path / "predictions.csv")
    assert len(scored) == len(list(tmp_path.glob("photos/val/*/*")))
    paths = [f"photos/{row['image']}" for row in scored]
    exec(blocks("python")[0].replace("photo.jpg", paths[0]), shipped := {})
    assert isinstance(shipped["session"], onnxruntime.InferenceSession)
    for row, found in zip(scored, rn50.predict("runs/probe", paths), strict=True):
        assert found.guesses[0].name == row["predicted"]
        assert found.guesses[0].probability == pytest.approx(float(row["probability"]), abs=1e-3)
        served = scipy.special.softmax(shipped["logits_of"](found.path))
        assert dict(zip(shipped["classes"], served, strict=True)) == pytest.approx(
            {guess.name: guess.probability for guess in found.guesses}, abs=0.01
        )
