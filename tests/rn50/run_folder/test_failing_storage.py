"""Whole runs on storage that fails, or that is moved from under them."""

import errno
import os
import shutil
import signal

import pytest

from benchmarks.faults.storage import Calls
from rn50 import files
from rn50.errors import InputError
from rn50.run_folder import ownership
from rn50.store import Store
from tests.support import jobs

pytestmark = pytest.mark.faults

READING = Calls.OPEN | Calls.READ


def paused(folders, workdir, moment, **options):
    flag = workdir.with_name("paused")
    task = jobs.train(folders, workdir, fault=f"pause('{flag}', {moment!r})", **options)
    jobs.wait_for(flag.exists, task)
    return task, flag


@pytest.mark.parametrize("moment", [6, "after a save"], ids=["between steps", "in a save"])
def test_a_job_never_writes_in_the_run_that_took_its_folders_place(
    moment, folders, reference, tmp_path
):
    workdir, aside = tmp_path / "run", tmp_path / "aside"
    first, flag = paused(folders, workdir, moment, checkpoint__keep=1)
    os.killpg(first.process.pid, signal.SIGSTOP)
    workdir.rename(aside)
    before = jobs.snapshot(shutil.copytree(reference, workdir))
    flag.unlink()
    os.killpg(first.process.pid, signal.SIGCONT)
    assert f"was moved to {aside} while this job ran" in first.expect(1).err
    assert f"--workdir={aside}" in jobs.status(aside)["cause"]
    assert jobs.snapshot(workdir) == before
    if moment == 6:
        assert "Resuming from step 3" in jobs.train(folders, aside).expect().out
        jobs.assert_same_run(aside, reference)


def test_a_folder_that_is_deleted_is_named_and_not_made_again(folders, tmp_path):
    task, flag = paused(folders, tmp_path / "run", "after a save")
    (tmp_path / "run").rename(tmp_path / "trash")
    jobs.wait_for(lambda: shutil.rmtree(tmp_path / "trash", True) or not list(tmp_path.glob("tr*")))
    flag.unlink()
    assert "was deleted" in task.expect(1).err
    assert "same command" not in task.err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("error", [errno.ENOSYS, 524], ids=["Lustre", "Cray DVS"])
def test_with_no_file_locks_it_saves_and_a_second_job_is_refused(
    error, folders, reference, storage, tmp_path
):
    storage.fail(Calls.LOCK, error, tmp_path)
    first, flag = paused(folders, tmp_path / "run", 6, storage=storage)
    jobs.wait_for(lambda: jobs.saved_steps(tmp_path / "run"), first)
    second = jobs.train(folders, tmp_path / "run", storage=storage)
    assert "is in use by another job" in second.expect(2).err
    flag.unlink()
    first.expect()
    assert jobs.status(tmp_path / "run")["state"] == "finished"
    jobs.assert_same_run(tmp_path / "run", reference)


def test_but_a_dead_jobs_folder_is_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "_SILENCE_SECONDS", 0.1)
    run, lease = Store(tmp_path), ownership.Lease(Store(tmp_path))
    files.write_json(run, files.OWNER, {"holder": "process 1 on a host"})
    files.write_json(run, files.STATUS, {"state": "running"})
    lease.take()
    files.write_json(run, files.OWNER, {"holder": "process 1 on a quicker host"})
    with pytest.raises(InputError, match=r"in use by another job .* a quicker host"):
        lease.take()


def test_a_checkpoint_that_cannot_be_read_for_now_is_not_damaged(
    folders, reference, storage, tmp_path
):
    workdir = shutil.copytree(reference, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/12")
    storage.fail(READING, errno.EIO, workdir / "checkpoints/9/state")
    task = jobs.train(folders, workdir, storage=storage, fault="be_impatient()").expect(75)
    assert "Input/output error" in task.err
    storage.fail(READING, errno.ESTALE, workdir / "checkpoints/9/state", times=5)
    assert "Resuming from step 9" in jobs.train(folders, workdir, storage=storage).expect().out
    assert (storage.hits, (workdir / "damaged").exists()) == (5, False)
    jobs.assert_same_run(workdir, reference)


@pytest.mark.parametrize("count", [1, 2])
def test_an_image_that_cannot_be_read_is_retried_and_then_the_run_saves_and_stops(
    count, folders, storage, request, tmp_path
):
    def start(**options):
        faults = dict.fromkeys(range(count), "be_impatient()")
        return jobs.train_together(folders, tmp_path, count, faults, storage=storage, **options)

    tasks = start(steps=10**5, eval_every_epochs=0, checkpoint__every_steps=0)
    jobs.wait_for(lambda: jobs.losses(tmp_path), *tasks)
    storage.fail(READING, errno.ESTALE, folders / "train/ant/0003.jpg")
    for task in jobs.expect_all(tasks, 75):
        assert "0003.jpg: Stale file handle" in task.err
        assert f"Saved step {jobs.losses(tmp_path)[-1][0]} and stopped" in task.err
    assert jobs.saved_steps(tmp_path) == [jobs.losses(tmp_path)[-1][0]]
    assert not (tmp_path / "bad_images.jsonl").exists()

    shutil.rmtree(tmp_path)
    storage.fail(Calls.READ, errno.ESTALE, folders / "train", times=4)
    jobs.expect_all(start())
    assert storage.hits == 4
    unbroken = request.getfixturevalue("reference" if count == 1 else "reference_of_two")
    jobs.assert_same_run(tmp_path, unbroken)


def test_images_whose_folder_has_gone_are_not_bad_and_the_run_saves(folders, tmp_path):
    root, workdir = shutil.copytree(folders, tmp_path / "data"), tmp_path / "run"
    task = jobs.train(root, workdir, steps=10**5, eval_every_epochs=0, checkpoint__every_steps=0)
    jobs.wait_for(lambda: jobs.losses(workdir), task)
    root.rename(tmp_path / "unmounted")
    assert "No such file or directory" in task.expect(2).err
    assert jobs.saved_steps(workdir) == [jobs.losses(workdir)[-1][0]]
    assert not (workdir / "bad_images.jsonl").exists()


@pytest.mark.parametrize("lost", ["metrics.jsonl", "checkpoints/*/evaluation.json"])
def test_the_best_checkpoint_outlives_either_record_of_its_evaluation(
    lost, folders, reference, tmp_path
):
    workdir = shutil.copytree(reference, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/12")
    for path in workdir.glob(lost):
        os.truncate(path, 20)
    jobs.train(folders, workdir, checkpoint__keep=1).expect()
    assert jobs.saved_steps(workdir) == [8, 12]
    assert jobs.rows(workdir, "eval") == jobs.rows(reference, "eval")
    assert len(list(workdir.glob("checkpoints/*/evaluation.json"))) == 2


def test_a_follower_that_cannot_evaluate_lets_the_leader_finish_its_save(folders, tmp_path):
    faults = {0: "slow_writes(4)", 1: "lose_storage('evaluation')"}
    tasks = jobs.train_together(folders, tmp_path, 2, faults, checkpoint__every_steps=0)
    jobs.expect_all(tasks, 75)
    assert jobs.saved_steps(tmp_path) == [8]


@pytest.mark.parametrize(
    ("calls", "where"), [(Calls.STAT, "run"), (READING, "config.py"), (READING, "weights")]
)
def test_passing_errors_at_the_start_cost_only_time(
    calls, where, folders, reference, storage, tmp_path
):
    shutil.copytree(reference, tmp_path / "weights")
    (tmp_path / "run").mkdir()
    config = shutil.copy(jobs.TINY, tmp_path / "config.py")
    storage.fail(calls, errno.ESTALE, tmp_path / where, times=6)
    options = {"init_from": tmp_path / "weights", "stop_at_step": 1}
    jobs.train(folders, tmp_path / "run", storage=storage, config=config, **options).expect()
    assert (storage.hits, jobs.saved_steps(tmp_path / "run")) == (6, [1])
