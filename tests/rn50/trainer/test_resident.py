"""`data.resident` makes the streamed run, wherever the images are kept."""

import functools
import json
import shutil

import numpy as np
import pytest

from tests.support import data, jobs

train = functools.partial(jobs.train, config=jobs.ONE_LAYER, data__resident=True)

STEPS = 12
SWITCHING = {"data__early_sizes": "(8,)", "data__early_fraction": 0.5, "data__decoded_max_size": 8}


@pytest.fixture(scope="module")
def one_size(made_once):
    """70 training images of 20 x 28, one of them damaged."""

    def make(root):
        for split, count in (("train", 70), ("val", 37)):
            for number in range(count):
                (folder := root / split / data.CLASSES[number % 3]).mkdir(
                    parents=True, exist_ok=True
                )
                data.picture(10 * count + number, number, (20, 28)).save(folder / f"{number}.png")
        damaged = root / "train/bee/4.png"
        damaged.write_bytes(damaged.read_bytes()[:200] + bytes(50) + damaged.read_bytes()[250:])

    return made_once("one size", make)


def batches_of(path, folder, count=1, fault="", **settings):
    """Trains in `folder/run`. Returns the images that each step was given, and the first log."""
    folder.mkdir()
    faults = dict.fromkeys(range(count), f"record_batches('{folder}'); {fault}")
    tasks = jobs.train_together(
        path, folder / "run", count, faults, config=jobs.ONE_LAYER, **settings
    )
    log = jobs.expect_all(tasks)[0].out
    parts = [sorted(folder.glob(f"{step}-*.npy")) for step in range(1, STEPS + 1)]
    return [np.concatenate([np.load(path) for path in paths]).astype(int) for paths in parts], log


def assert_same_up_to_rounding(found, expected, folders):
    for ours, theirs in zip(found, expected, strict=True):
        assert np.abs(ours - theirs).max() <= 2
        assert np.abs(ours - theirs).mean() < 0.3
    runs = [folder / "run" for folder in folders]
    np.testing.assert_allclose(*map(jobs.losses, runs), atol=2e-3, rtol=0)
    ours, theirs = (jobs.rows(run, "eval")[-1] for run in runs)
    assert (ours["count"], ours["loss"]) == (37, pytest.approx(theirs["loss"], abs=2e-3))


@pytest.fixture(scope="module")
def streamed(one_size, tmp_path_factory):
    folder = tmp_path_factory.mktemp("streamed") / "batches"
    return folder, batches_of(one_size, folder)[0]


@pytest.mark.parametrize(
    ("layout", "how"),
    [
        ({}, "whole"),
        ({"devices": 3, "fault": "leave_room_for_a_shard()"}, "sharded over 3 devices"),
        ({"devices": 2, "count": 2, "fault": "leave_room_for_a_shard()"}, "sharded over 4 devices"),
    ],
    ids=["1 device", "3 shards with padding", "4 shards in 2 processes"],
)
def test_the_batches_are_the_streamed_ones(layout, how, one_size, streamed, tmp_path):
    found, log = batches_of(one_size, tmp_path / "own", data__resident=True, **layout)
    assert f"Loading the images into device memory, {how}:" in log
    assert_same_up_to_rounding(found, streamed[1], [tmp_path / "own", streamed[0]])
    assert "bee/4.png" in (tmp_path / "own/run/bad_images.jsonl").read_text()


@pytest.mark.slow
def test_squares_stay_on_the_devices_and_larger_sizes_stream(prepared, tmp_path):
    expected, _ = batches_of(prepared, tmp_path / "streamed", **SWITCHING)
    fault = "leave_room_for_a_shard()"
    found, log = batches_of(
        prepared, tmp_path / "own", fault=fault, devices=2, data__resident=True, **SWITCHING
    )
    assert "sharded over 2 devices" in log
    assert [batch.shape[1] for batch in found] == [8] * 6 + [16] * 6
    assert_same_up_to_rounding(found, expected, [tmp_path / "own", tmp_path / "streamed"])


def test_a_run_saves_and_resumes_exactly_without_tensorflow_or_ml_collections(one_size, tmp_path):
    env = jobs.without(tmp_path / "absent", *jobs.NOT_IN_A_STOCK_CONTAINER)
    train(one_size, tmp_path / "whole").expect()
    train(one_size, tmp_path / "parts", env=env, stop_at_step=5).expect()
    assert "Resuming from step 5" in train(one_size, tmp_path / "parts", env=env).expect().out
    jobs.assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.slow
def test_prepared_squares_need_no_tensorflow_either(prepared, tmp_path):
    env = jobs.without(tmp_path / "absent", "tensorflow", "tensorflow_datasets", "ml_collections")
    refusal = train(prepared, tmp_path / "mixed", env=env, **SWITCHING).expect(2).err
    assert "at 16 px streams from the originals, which needs tensorflow" in refusal
    assert jobs.losses(tmp_path / "mixed") == []
    train(prepared, tmp_path / "run", env=env, data__decoded_max_size=16, steps=2).expect()
    assert jobs.rows(tmp_path / "run", "eval")[0]["count"] == 37


def test_what_cannot_fit_is_refused_before_it_is_loaded(one_size, tmp_path):
    task = train(one_size, tmp_path, fault="leave_room(100_000)").expect(2)
    for part in (
        "70 training images of 28 x 20",
        "has 0.1 MB left",
        "--config.data.resident=False",
    ):
        assert part in task.err
    assert "Loading" not in task.out


def test_images_of_several_sizes_are_refused_with_the_remedy(folders, prepared, tmp_path):
    assert "--decoded_side=256" in train(folders, tmp_path).expect(2).err
    assert "--config.data.decoded_max_size=16" in train(prepared, tmp_path).expect(2).err


def test_one_image_of_another_size_is_named(one_size, tmp_path):
    root = shutil.copytree(one_size, tmp_path / "data")
    data.picture(0, size=(28, 20)).save(root / "train/cat/2.png")
    assert "cat/2.png is 20 x 28" in train(root, tmp_path / "run").expect(2).err


def test_bench_times_the_resident_input(one_size):
    flags = f"--config={jobs.ONE_LAYER}", f"--config.data.path={one_size}", "--config.data.resident"
    task = jobs.rn50("bench", *flags, "--seconds=0.1", "--json").expect()
    assert "Loading the images into device memory" in task.err
    assert json.loads(task.out)["images_per_second"]["together"] > 0


def test_eval_scores_the_test_split_that_a_run_validated_on(one_size, tmp_path):
    root = shutil.copytree(one_size, tmp_path / "data")
    (root / "val").rename(root / "test")
    train(root, tmp_path / "run", data__validation_split="test", steps=2).expect()
    flags = f"--weights={tmp_path}/run", f"--config={jobs.ONE_LAYER}", f"--data={root}", "--json"
    found, (own,) = jobs.rn50("eval", *flags).expect().out, jobs.rows(tmp_path / "run", "eval")
    assert json.loads(found)["count"] == 37
    assert json.loads(found)["loss"] == pytest.approx(own["loss"], abs=1e-4)
