import csv
import json
import os
import shutil

import jax
import numpy as np
import pytest
from scipy import stats

import rn50
from rn50.errors import InputError
from tests.support import data, jobs, tiny_config

NASTY = "=2+3\x1b[31m <b>&\n.jpg"


def evaluated(weights, path, *arguments, **settings):
    flags = f"--weights={weights}", f"--data={path}", "--json", *jobs.overrides(settings)
    return json.loads(jobs.rn50("eval", *flags, *arguments).expect().out)


def test_eval_on_any_devices_gives_the_runs_own_figures_and_each_classes(
    reference, folders, tmp_path
):
    expected = jobs.rows(reference, "eval")[-1]
    del expected["format_version"]
    whole = evaluated(f"{reference}:12", folders, "--per_class", devices=3, device_batch_limit=32)
    by_class = {row["class"]: row for row in whole.pop("per_class")}
    expected["macro_recall"] = expected["balanced_accuracy"]
    expected["macro_precision"] = np.mean([row["precision"] for row in by_class.values()])
    for key in ("top1", "top5"):
        interval = stats.binomtest(round(37 * expected[key]), 37).proportion_ci(method="wilson")
        assert whole.pop(f"{key}_interval") == pytest.approx(list(interval))
    assert 0 < whole.pop("calibration_error") < 1
    assert whole == pytest.approx(expected, abs=1e-6)
    assert [row["count"] for row in by_class.values()] == [13, 12, 12]
    for row in by_class.values():
        test = stats.binomtest(round(row["count"] * row["recall"]), row["count"])
        assert row["top1_interval"] == pytest.approx(list(test.proportion_ci(method="wilson")))

    shutil.copytree(folders / "val/cat", tmp_path / "cat")  # Here its label would be 0.
    (tmp_path / "cat/bad.jpg").write_bytes(b"")
    port, flags = jobs.free_port(), (f"--weights={reference}:12", f"--data={tmp_path}", "--json")
    tasks = jobs.expect_all(
        [jobs.rn50("eval", *flags, *jobs.launch_flags(port, 2, n)) for n in (0, 1)]
    )
    alone = json.loads(tasks[0].out)
    assert (alone["count"], alone["top1"], tasks[1].out) == (12, by_class["cat"]["top1"], "")
    assert "".join(task.err for task in tasks).count("bad.jpg: it is empty") == 1

    (tmp_path / "cat").rename(tmp_path / "dog")
    assert "has no class dog" in jobs.rn50("eval", *flags).expect(2).err


def test_predict_prints_or_writes_plain_text_and_one_bad_image_stops_nothing(
    reference, folders, tmp_path
):
    shutil.copy(folders / "val/bee/0001.jpg", tmp_path / NASTY)
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    arguments = f"--weights={reference}", "broken.jpg", NASTY, folders / "val/cat", "--top=2"
    shown = jobs.rn50("predict", *arguments, cwd=tmp_path).expect()
    assert shown.err.splitlines()[1:] == ["Warning: Skipping broken.jpg: it is not an image."]
    assert shown.out.startswith("=2+3\\x1b[31m <b>&\\n.jpg\n")
    assert shown.out.count("\n") == 13 * 3

    jobs.rn50("predict", *arguments, "--output=out.csv", cwd=tmp_path).expect()
    with (tmp_path / "out.csv").open() as file:
        broken, nasty, *rows = csv.DictReader(file)
    assert (broken["class"], broken["error"]) == ("", "it is not an image")
    assert nasty["file"] == "'=2+3\\x1b[31m <b>&\\n.jpg"
    for row, found in zip(rows, rn50.predict(reference, folders / "val/cat", top=9), strict=True):
        assert (row["file"], row["class"], row["class_2"]) == (
            found.path,
            *(g.label for g in found.guesses[:2]),
        )
        assert float(row["probability"]) == pytest.approx(found.guesses[0].probability, abs=1e-5)
        assert sum(guess.probability for guess in found.guesses) == pytest.approx(1)


@pytest.mark.slow
def test_the_api_trains_as_the_command_does_and_its_weights_are_a_flax_model(
    folders, reference, tmp_path
):
    config = tiny_config.get_config()
    with pytest.raises(InputError, match="wants ImageNet"):
        rn50.train(config, tmp_path)
    config.data.path = str(folders)
    jobs.assert_same_run(rn50.train(config, tmp_path), reference)
    weights = rn50.load_weights(tmp_path)
    assert weights.model.apply(weights.variables, np.zeros((2, 16, 16, 3)), train=False).shape == (
        2,
        3,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--data=."], "--weights=W is missing"),
        (["predict", "--weights=x"], "Name an image or a folder"),
        (["export", "--weights=x", "--output=model.pth"], "must end in .safetensors"),
        (["prepare", "--data=."], "--output=DIR is missing"),
        (["report", "."], "is not a run folder"),
        (["data"], "Give one path"),
    ],
)
def test_bad_input_gives_exit_2_and_writes_nothing(arguments, message, tmp_path):
    assert message in jobs.rn50(*arguments, cwd=tmp_path).expect(2).err
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
@pytest.mark.optimised
def test_timms_resnet50_scores_the_photos_and_predicts_as_in_pytorch(tmp_path):
    found = evaluated(
        "hf:timm/resnet50.a1_in1k", data.link_shared_photos(tmp_path / "data") / "val"
    )
    assert (found["count"], found["top1"] * 128 >= 120) == (128, True)
    paths, rows = zip(*data.shared_photos(), strict=True)
    view = jobs.overrides(
        {"data__eval_crop_fraction": 224 / 256, "data__eval_interpolation": "bilinear"}
    )
    flags = "--weights=hf:timm/resnet50.a1_in1k", f"--output={tmp_path}/out.csv", *view
    jobs.rn50("predict", *flags, *paths).expect()
    with (tmp_path / "out.csv").open() as file:
        predicted = [row["class"] for row in csv.DictReader(file)]
    synsets = rn50.load_weights("hf:timm/resnet50.a1_in1k").classes
    assert sum(np.equal(predicted, [synsets[int(row["resnet50_a1_top1"])] for row in rows])) >= 126


@pytest.mark.slow
def test_microsofts_resnet50_is_exported_and_knows_a_brambling(tmp_path):
    output = tmp_path / "exported.safetensors"
    jobs.rn50("export", "--weights=hf:microsoft/resnet-50", f"--output={output}").expect()
    (found,) = rn50.predict(output, data.needs_shared("photos/n01530575_brambling.JPEG"))
    assert found.guesses[0][:2] == ("n01530575", "brambling")


@pytest.mark.slow
def test_fine_tuning_is_one_command_and_beats_training_from_scratch(tmp_path):
    root = data.write_garments(
        tmp_path / "data", ("Coat", "Sandal", "Sneaker", "Shirt", "Bag"), 16, 40
    )
    small = {
        "config": "finetune",
        "steps": 15,
        "eval_every_epochs": 0,
        "data__train_size": 64,
        "data__eval_size": 64,
    }
    tuned = jobs.train(root, tmp_path / "tuned", **small).expect()
    jobs.train(root, tmp_path / "scratch", init_from=None, **small).expect()
    assert "with a new head for 5 classes" in tuned.out
    tuned, scratch = (
        jobs.rows(tmp_path / name, "eval")[-1]["top1"] for name in ("tuned", "scratch")
    )
    assert tuned > scratch + 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "network", ["resnet18", pytest.param("resnet50", marks=pytest.mark.recipes)]
)
def test_a_trained_export_gives_the_same_logits_in_torchvision_and_timm(network, folders, tmp_path):
    if not (python := os.environ.get("TORCH_PYTHON")):
        pytest.skip("needs TORCH_PYTHON, a Python that has torchvision, timm and safetensors")
    sizes = {"data__train_size": 48, "data__eval_size": 48, "group_size": 16, "steps": 3}
    jobs.train(folders, tmp_path / "run", model__name=network, **sizes).expect()
    paths = [tmp_path / name for name in ("w.safetensors", "images.npy", "logits.npy")]
    jobs.rn50("export", f"--weights={tmp_path}/run", f"--output={paths[0]}").expect()
    np.save(paths[1], images := np.random.default_rng(0).standard_normal((4, 48, 48, 3), "f4"))
    jobs.Task(
        [python, data.ROOT / "tests/rn50/weights/check_in_pytorch.py", network, *paths]
    ).expect()
    weights = rn50.load_weights(tmp_path / "run")
    ours = jax.jit(weights.model.apply, static_argnums=2)(weights.variables, images, False)
    print(f"{network}: logits within {np.abs(np.load(paths[2]) - ours).max():.1e}")
    np.testing.assert_allclose(np.load(paths[2]), [ours, ours], atol=1e-3, rtol=0)
