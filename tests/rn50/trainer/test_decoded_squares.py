"""Whole runs that start on decoded squares and end on the originals."""

import functools
import json
import shutil

import numpy as np
import pytest

from tests.support import data, jobs

SWITCHING = {"data__early_sizes": "(8,)", "data__early_fraction": 0.5, "data__decoded_max_size": 8}

train = functools.partial(jobs.train, config=jobs.ONE_LAYER)


@pytest.mark.slow
def test_a_run_resumes_exactly_across_the_switch_and_keeps_to_its_source(prepared, tmp_path):
    whole, parts, copy = (tmp_path / name for name in ("whole", "parts", "copy"))
    task = train(prepared, whole, fault=f"pretend(memory=({2**30 - 60_480}, {2**30}))", **SWITCHING)
    assert "8, 16 px, up to 8 from decoded squares" in task.expect().out
    # Half of each square of 1,728 bytes is not cached.
    assert "needs a read rate of 8.6 MB/s for every 10,000 images a second" in task.err
    train(prepared, parts, fault="send('SIGKILL', 'after a save', to='both')", **SWITCHING).expect(
        -9
    )

    shutil.copytree(prepared, copy, ignore=shutil.ignore_patterns("decoded"))
    refusal = train(copy, parts, **SWITCHING).expect(2).err
    assert "has no decoded squares" in refusal
    assert "the decoded squares were of 24 px and are absent" in refusal

    assert "Resuming from step 3" in train(prepared, parts, **SWITCHING).expect().out
    jobs.assert_same_run(parts, whole)

    early = {key: value for key, value in SWITCHING.items() if "early" in key}
    with_key = tmp_path / "config.py"
    with_key.write_text(
        jobs.ONE_LAYER.read_text().replace("return", "config.data.decoded_max_size = 8; return")
    )
    train(copy, tmp_path / "originals", config=with_key, stop_at_step=1, **early).expect()
    assert jobs.losses(tmp_path / "originals")[0] != jobs.losses(whole)[0]
    later = train(prepared, tmp_path / "originals", config=with_key, stop_at_step=2, **early)
    assert "began with data.decoded_max_size=0, so it keeps that" in later.expect().out


def test_doctor_gives_the_read_rate_and_names_an_altered_store(prepared, tmp_path):
    def findings(path, code, fault=None):
        flags = f"--config={jobs.TINY}", f"--config.data.path={path}", f"--workdir={tmp_path}/run"
        task = jobs.rn50("doctor", *flags, *jobs.overrides(SWITCHING), "--json", fault=fault)
        return {row["check"]: row for row in json.loads(task.expect(code).out)["findings"]}

    assert findings(prepared, 0)["squares"]["level"] == "ok"
    short = findings(prepared, 0, f"pretend(memory=({2**30}, {2**30}))")["squares"]
    assert (short["level"], "17.3 MB/s for every 10,000" in short["found"]) == ("warning", True)
    pixels = shutil.copytree(prepared, tmp_path / "copy") / "decoded/pixels.u8"
    pixels.write_bytes(pixels.read_bytes()[::-1])
    assert f"{pixels} has been altered" in findings(tmp_path / "copy", 2)["data"]["found"]


@pytest.mark.recipes
@pytest.mark.timeout(2400)  # Three programs of ResNet-50, compiled for one process and for two.
def test_mosaic_trains_resnet50_on_photos_alike_when_killed_and_in_two_processes(tmp_path):
    photos, prepared = data.link_shared_photos(tmp_path / "photos"), tmp_path / "prepared"
    for folder in sorted(photos.glob("val/*"))[16:]:
        shutil.rmtree(folder)
    jobs.rn50("prepare", f"--data={photos}", f"--output={prepared}", "--decoded_side=256").expect()
    short = {"config": "mosaic", "platform": "cpu", "devices": 1, "steps": 6, "log_every": 1}
    short |= {"batch_size": 16, "group_size": 8, "checkpoint__every_steps": 2}
    short |= {"data__early_sizes": "(48,)", "data__early_fraction": 0.5, "data__eval_size": 64}
    short |= {"data__decoded_max_size": 48, "data__train_size": 64}
    # Untrained, this model is chaotic. A low learning rate keeps rounding from growing.
    short |= {"optimizer__learning_rate": 1e-5}
    whole, parts, two = (tmp_path / name for name in ("whole", "parts", "two"))
    task = jobs.train(prepared, whole, **short).expect(seconds=900)
    assert "resnet50, 23,770,304 parameters, 48, 64 px, up to 48 from decoded squares" in task.out
    jobs.train(prepared, parts, fault="send('SIGKILL', 'after a save', to='both')", **short).expect(
        -9
    )
    assert "Resuming from step 2" in jobs.train(prepared, parts, **short).expect().out
    jobs.assert_same_run(parts, whole)
    jobs.expect_all(jobs.train_together(prepared, two, **short), seconds=1200)
    np.testing.assert_allclose(jobs.losses(two), jobs.losses(whole), rtol=1e-3)
