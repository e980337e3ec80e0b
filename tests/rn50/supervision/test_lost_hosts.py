"""With `--min_processes`, the survivors go on, and the run stays the same run."""

import contextlib
import json
import os
import signal
import time

import numpy as np
import pytest

from rn50.cluster.launchers import Launch
from rn50.errors import InputError
from rn50.run_folder import ownership
from rn50.run_folder.ownership import Lease
from rn50.store import Store
from rn50.supervision import job
from rn50.supervision.group import Group
from tests.support import jobs, s3

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def unbroken(folders, made_once):
    return made_once(
        "one layer", lambda run: jobs.train(folders, run, config=jobs.ONE_LAYER).expect()
    )


def start(network, data, workdir, least, faults, **settings):
    """A process on each of three hosts."""
    flags = "--coordinator_address=host0:29500", "--num_processes=3", f"--min_processes={least}"
    return [
        jobs.train(
            data,
            workdir,
            *flags,
            f"--process_id={n}",
            config=jobs.ONE_LAYER,
            fault=faults.get(n),
            host=host,
            **settings,
        )
        for n, host in enumerate(network.hosts)
    ]


def paused(network, data, workdir, least, flag, process=0):
    """The job, a step or two after its checkpoint of step 3."""
    tasks = start(network, data, workdir, least, {process: f"pause('{flag}', 6)"})
    jobs.wait_for(flag.exists, *tasks)
    return tasks


def assert_same_losses(workdir, unbroken):
    np.testing.assert_allclose(jobs.losses(workdir), jobs.losses(unbroken), atol=1e-4)
    assert jobs.status(workdir)["state"] == "finished"


@pytest.mark.cluster
def test_in_a_bucket_two_hosts_finish_without_the_first_which_returns_and_changes_nothing(
    network, folders, unbroken, tmp_path, monkeypatch
):
    run, flag = f"{s3.BUCKET}/run", tmp_path / "paused"
    with contextlib.closing(s3.Server(tmp_path / "minio", network.switch)) as server:
        for name, value in s3.environment(server.address).items():
            monkeypatch.setenv(name, value)
        first, *others = paused(network, folders, run, 1, flag)
        jobs.wait_for(lambda: jobs.saved_steps(server.download(run, tmp_path / f"{time.time()}")))
        network.vanish(0)
        flag.unlink()
        jobs.wait_for(lambda: "Going on with 2 processes" in others[0].err, *others)
        jobs.expect_all(others)
        finished = server.download(run, tmp_path / "finished")
        assert first.code is None
        network.heal()
        assert "The job has gone on without process 0 on host0" in first.expect(75).err
        later = server.download(run, tmp_path / "later")

    def contents(folder):
        return {path.relative_to(folder): own[0] for path, own in jobs.snapshot(folder).items()}

    assert contents(later) == contents(finished)
    assert_same_losses(finished, unbroken)
    (loss,) = jobs.status(finished)["lost"]
    assert loss["processes"] == ["Process 0 on host0"]
    assert loss["cause"].startswith("Process 0 on host0 has not answered for 30 s")
    assert loss["steps"] in (0, 1, 2)
    for name in ("report.html", "logs/process-1.log"):
        assert loss["summary"] in (finished / name).read_text()


def test_a_frozen_leader_and_then_a_second_loss_during_the_recovery(
    network, folders, unbroken, tmp_path
):
    run = tmp_path / "run"
    frozen, second, last = paused(network, folders, run, 1, flag := tmp_path / "paused")
    os.killpg(frozen.process.pid, signal.SIGSTOP)
    flag.unlink()
    jobs.wait_for(lambda: "Going on with 2 processes" in second.err, second, last)
    second.end()
    last.expect()
    before = jobs.snapshot(run)
    os.killpg(frozen.process.pid, signal.SIGCONT)  # With its worker, in the middle of a step.
    assert "gone on without process 0" in frozen.expect(75).err
    assert jobs.snapshot(run) == before
    assert_same_losses(run, unbroken)
    lost = [loss["processes"] for loss in jobs.status(run)["lost"]]
    assert lost == [["Process 0 on host0"], ["Process 1 on host1"]]


def test_in_a_partition_only_the_larger_side_goes_on_though_both_reach_the_folder(
    network, folders, unbroken, tmp_path
):
    run = tmp_path / "run"
    alone, *others = paused(network, folders, run, 1, flag := tmp_path / "paused")
    network.part([0])
    flag.unlink()
    assert "gone on without process 0" in alone.expect(75).err
    jobs.expect_all(others)
    assert_same_losses(run, unbroken)
    starts = [json.loads(line) for line in (run / "starts.jsonl").read_text().splitlines()]
    assert [row["hardware"][:7] for row in starts] == ["3 hosts", "2 hosts"]


def test_with_too_few_left_all_end_and_name_the_loss(network, folders, tmp_path):
    tasks = paused(network, folders, run := tmp_path / "run", 3, tmp_path / "paused")
    tasks.pop().end()
    for task in jobs.expect_all(tasks, 75, 60):
        assert "Process 2 on host2 was lost" in task.err
    assert (jobs.status(run)["state"], jobs.status(run)["lost"]) == ("interrupted", [])


@pytest.mark.parametrize(
    ("faults", "settings", "codes"),
    [
        ({}, {"optimizer__learning_rate": 1e30}, [1, 1, 1]),
        ({1: "explode(2, '/dev/null')"}, {}, [75, 1, 75]),
    ],
)
def test_a_fault_of_the_run_itself_is_not_retried(faults, settings, codes, network, tmp_path):
    tasks = start(network, "synthetic", tmp_path, 1, faults, **settings)
    assert [task.wait().code for task in tasks] == codes
    assert not (tmp_path / "regroupings").exists()


def test_more_than_there_are_is_refused(tmp_path):
    assert (
        "more than this job's 1"
        in jobs.train("synthetic", tmp_path, "--min_processes=2").expect(2).err
    )


def test_survivors_break_only_their_own_leaders_lock_and_it_cannot_take_the_folder_back(
    tmp_path, monkeypatch
):
    def lease_of(name, generation):
        monkeypatch.setattr(job, "group", Group(name, generation))
        return Lease(Store(tmp_path))

    monkeypatch.setattr(job, "launch", Launch(least=1))
    monkeypatch.setattr(ownership, "_LOCK_SECONDS", 0)
    (frozen := lease_of("ours", 0)).take()  # It has not marked the folder yet.
    with pytest.raises(InputError, match="in use"):
        lease_of("another", 1).take()
    (survivors := lease_of("ours", 1)).share()
    lease_of("ours", 0)
    with pytest.raises(InputError, match="in use"):
        frozen.share()
    survivors.require_own()
