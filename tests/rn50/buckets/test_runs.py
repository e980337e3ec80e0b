"""Whole runs whose folder, data and weights are in a bucket."""

import functools
import json
import os
import signal
import subprocess
import threading

import numpy as np
import pytest

import rn50
from rn50 import files
from rn50.buckets.stores import store_at
from tests.support import jobs, s3, slurm

pytestmark = pytest.mark.cluster

train = functools.partial(jobs.train, config=jobs.ONE_LAYER)


@pytest.fixture(scope="module")
def unbroken(folders, made_once):
    return made_once("one layer", lambda run: train(folders, run).expect())


def status(url):
    return json.loads(store_at(url).read(files.STATUS) or "{}")


def test_a_run_resumes_and_is_used_there_and_stores_no_credential(
    folders, reference, server, url, tmp_path
):
    data, run = s3.upload(folders, f"{url}/data"), f"{url}/run"
    said = [jobs.train(data, run, stop_at_step=stop).expect() for stop in (5, None)]
    assert "Resuming from step 5" in said[1].out
    jobs.assert_same_run(copy := server.download(run, tmp_path / "run"), reference)
    assert (jobs.status(copy)["state"], jobs.status(copy)["saved_step"]) == ("finished", 12)
    assert {"report.html", "tensorboard", "logs", "code"} < {path.name for path in copy.iterdir()}
    stored = [content for content, _ in jobs.snapshot(copy).values()]
    stored += [(task.out + task.err).encode() for task in said]
    assert not any(word.encode() in content for word in (s3.KEY, s3.SECRET) for content in stored)

    scored = jobs.rn50("eval", f"--weights={run}:latest", f"--data={data}", "--json").expect()
    assert json.loads(scored.out)["top1"] == pytest.approx(jobs.rows(copy, "eval")[-1]["top1"])
    assert "finished" in jobs.rn50("report", run, cwd=tmp_path).expect().out
    assert (tmp_path / "report.html").exists()

    rn50.export(run, tmp_path / "exported/w.safetensors")
    s3.upload(tmp_path / "exported", url)
    there, here = (rn50.load_weights(w).variables for w in (f"{url}/w.safetensors", reference))
    np.testing.assert_array_equal(*(own["params"]["head"]["kernel"] for own in (there, here)))


def test_steps_go_on_during_an_upload_and_expired_credentials_lose_nothing(
    folders, unbroken, server, proxy, url, tmp_path
):
    released = threading.Event()
    proxy.fault = lambda method, path: released if method == "PUT" and "/3/" in path else None
    task = train(folders, url, fault="be_impatient(8)")
    jobs.wait_for(lambda: "step  5/12" in task.out, task)
    assert files.saved_steps(store_at(url)) == []
    proxy.fault = lambda _, path: (400, "ExpiredToken") if "/6/" in path else None
    released.set()
    assert "the credentials have expired" in task.expect(75).err
    assert s3.SECRET not in task.err
    proxy.fault = lambda *_: None
    assert "Resuming from step 3" in train(folders, url).expect().out
    jobs.assert_same_run(server.download(url, tmp_path / "run"), unbroken)


def test_of_two_jobs_that_start_together_one_trains_and_the_other_changes_nothing(url):
    settings = {"steps": 10**6, "checkpoint__every_steps": 0, "log_every": 1000}
    tasks = [train("synthetic", url, **settings) for _ in range(2)]
    loser = jobs.wait_for(lambda: next((task for task in tasks if task.code is not None), None))
    assert "in use by another job" in loser.expect(2).err
    (winner,) = set(tasks) - {loser}
    jobs.wait_for(lambda: status(url).get("step"), winner, pause=0.2)
    os.kill(winner.process.pid, signal.SIGTERM)
    winner.expect(75)
    assert len(files.read_lines(store_at(url), files.STARTS)) == 1
    assert files.saved_steps(store_at(url)) == [status(url)["step"]]


def test_a_mounted_bucket_is_a_safe_run_folder(folders, unbroken, server, url, tmp_path):
    slurm.require("rclone", "fusermount3", root=False)
    (mount := tmp_path / "mount").mkdir()
    remote = f":s3,provider=Minio,env_auth,endpoint='http://{server.address}':{url[5:]}"
    rclone = jobs.Task(
        ["rclone", "mount", "--vfs-cache-mode=writes", "--vfs-write-back=0s", remote, mount],
        {"HOME": tmp_path},
    )
    jobs.wait_for(lambda: mount.is_mount() or rclone.code is not None)
    if rclone.code is not None:
        pytest.skip(f"cannot mount: {rclone.err}")
    try:
        task = train(folders, run := mount / "run")
        jobs.wait_for((run / "checkpoints/6.unfinished").exists, task, pause=0.001)
        task.end()
        assert "damaged" not in train(folders, run).expect().err
        jobs.assert_same_run(server.download(f"{url}/run", tmp_path / "run"), unbroken)
    finally:
        subprocess.run(["fusermount3", "-uz", mount], check=False, timeout=60)
