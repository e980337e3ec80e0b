"""The shipped sbatch file on a real Slurm, and a real mpirun."""

import json
import os
import re
import signal
import sys

import psutil
import pytest

from tests.support import jobs, slurm

pytestmark = pytest.mark.cluster

TWO_NODES = "--nodes=2 --ntasks-per-node=1"
ONE_TASK = "--ntasks-per-node=1"


@pytest.fixture(scope="module")
def site():
    with slurm.cluster() as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _cancel_leftover_jobs(request):
    yield
    if "site" in request.fixturenames:
        request.getfixturevalue("site").run("scancel", "--me")


def tiny(data, workdir, **settings):
    config = jobs.ONE_LAYER if data == "synthetic" else jobs.TINY
    flags = f"--config={config}", f"--config.data.path={data}", f"--workdir={workdir}"
    return [*flags, *jobs.overrides(settings)]


def python_with(fault, folder):
    """A stand-in for `python` in `python -m rn50 ...` that puts the fault in."""
    script = folder / "python"
    script.write_text(f'#!/bin/sh\nshift 2\nexec {sys.executable} {jobs.WRAPPER} "{fault}" "$@"\n')
    script.chmod(0o755)
    return {"RN50_PYTHON": script}


def test_preempted_then_out_of_time_it_requeues_and_ends_bit_for_bit(
    site, folders, reference_of_two, tmp_path
):
    workdir, flag = tmp_path / "a run with spaces", tmp_path / "paused"
    env = python_with(f"pause('{flag}', moment=3, starts=2)", tmp_path)
    job = site.submit(TWO_NODES, *tiny(folders, workdir), env=env)

    jobs.wait_for(flag.exists)
    site.run("sbatch", "-p", "urgent", "-N2", "--exclusive", "-o", "/dev/null", "--wrap=true")
    jobs.wait_for(lambda: site.show(job)["JobState"] != "RUNNING", pause=0.2)
    jobs.release(flag)
    jobs.wait_for(lambda: jobs.status(workdir)["state"] == "stopped")
    assert "got SIGTERM. Saved step" in jobs.status(workdir)["cause"]

    site.drain(until=flag.exists)
    site.run("scancel", "--batch", "--signal=USR1", job)  # What Slurm sends ahead of the limit.
    jobs.release(flag)
    site.drain()

    shown = site.show(job)
    assert (shown["JobState"], shown["Restarts"]) == ("COMPLETED", "2"), site.output(job)
    assert "2 hosts x 1 device (CPU)" in site.output(job)
    assert "got SIGUSR1. Saved step" in site.output(job)
    jobs.assert_same_run(workdir, reference_of_two)


def test_a_lost_process_is_restarted_in_place_a_bounded_number_of_times(site, tmp_path):
    env = python_with("send('SIGKILL', 'start-up', to='worker')", tmp_path)
    env["RN50_MAX_RESTARTS"] = 2
    job = site.submit(
        "--ntasks-per-node=2", *tiny("synthetic", tmp_path / "run", devices=2), env=env
    )
    site.drain()
    assert site.show(job).items() >= {"ExitCode": "75:0", "Restarts": "0"}.items()
    assert "Restart 2 of 2" in site.output(job)
    assert "Giving up after 2 restarts" in site.output(job)


def test_with_min_processes_the_job_completes_without_a_lost_task(site, tmp_path):
    workdir, flag = tmp_path / "run", tmp_path / "paused"
    env = python_with(f"pause('{flag}', moment=6, starts=1)", tmp_path)
    job = site.submit(
        "--nodes=2 --ntasks-per-node=2 --no-kill",
        *tiny("synthetic", workdir, devices=2),
        "--min_processes=2",
        env=env,
    )
    jobs.wait_for(flag.exists)
    worker = psutil.Process(
        int(json.loads((workdir / "owner.json").read_text())["holder"].split()[1])
    )
    worker.parent().kill()
    site.drain()
    assert site.show(job).items() >= {"JobState": "COMPLETED", "Restarts": "0"}.items(), (
        site.output(job)
    )
    assert "3 devices (CPU) on 2 hosts" in site.output(job)
    assert "went on without process 0 on node1" in site.output(job)
    assert "Restart" not in site.output(job)
    assert [step for step, _ in jobs.losses(workdir)] == list(range(1, 13))


def test_a_kill_for_memory_counts_as_a_lost_process_though_srun_exits_1(tmp_path):
    """The test's Slurm has no memory cgroups, so this `srun` only exits as it would with them."""
    for name, script in (("srun", 'shift 3; "$@"; exit 1'), ("squeue", "echo RUNNING")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = python_with("send('SIGKILL', 2, to='worker')", tmp_path)
    env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": 1, "RN50_MAX_RESTARTS": 0}
    task = jobs.Task(["bash", "scripts/train.sbatch", *tiny("synthetic", tmp_path / "run")], env)
    assert "Giving up after 0 restarts" in task.expect(75).err


def test_restarts_that_make_progress_go_on_to_the_end(site, tmp_path):
    env = python_with("send('SIGKILL', 'after a save', to='worker')", tmp_path)
    arguments = tiny("synthetic", tmp_path / "run", steps=9, checkpoint__every_steps=4)
    job = site.submit(ONE_TASK, *arguments, env=env | {"RN50_MAX_RESTARTS": 1})
    site.drain()
    assert site.output(job).count("Restart 1 of 1") >= 2
    assert jobs.status(tmp_path / "run")["state"] == "finished"


@pytest.mark.parametrize(
    ("setting", "code", "message"),
    [({"batchsize": 8}, 2, "Did you mean"), ({"optimizer__learning_rate": 1e30}, 1, "diverged")],
)
def test_bad_input_and_divergence_are_never_retried(site, tmp_path, setting, code, message):
    job = site.submit(ONE_TASK, *tiny("synthetic", tmp_path, **setting))
    site.drain()
    assert site.show(job).items() >= {"ExitCode": f"{code}:0", "Restarts": "0"}.items()
    assert site.output(job).count(message) == 1


def test_where_requeueing_is_off_it_resubmits_with_the_same_resources(site, tmp_path):
    workdir, flag = tmp_path / "my run", tmp_path / "paused"
    env = python_with(f"pause('{flag}', moment=3, starts=1)", tmp_path)
    job = site.submit(f"{ONE_TASK} --no-requeue --time=77", *tiny("synthetic", workdir), env=env)
    jobs.wait_for(flag.exists)
    site.run("scancel", "--batch", "--signal=USR1", job)
    jobs.release(flag)
    site.drain()
    first, second = site.show(job), site.show(str(int(job) + 1))
    assert (first["ExitCode"], second["JobState"]) == ("75:0", "COMPLETED")
    for key in ("TimeLimit", "NumTasks", "NumCPUs", "Partition", "MinMemoryCPU", "WorkDir"):
        assert second[key] == first[key]
    assert "Finished 12 steps." in site.output(job)
    assert jobs.status(workdir)["state"] == "finished"


def test_a_cancelled_job_saves_and_stays_cancelled(site, tmp_path):
    job = site.submit(
        ONE_TASK, *tiny("synthetic", tmp_path, steps=10**6, checkpoint__every_steps=0)
    )
    jobs.wait_for(lambda: jobs.losses(tmp_path)[1:])  # In its first step, a job stops unsaved.
    site.run("scancel", job)
    site.drain()
    assert site.show(job).items() >= {"JobState": "CANCELLED", "Restarts": "0"}.items()
    assert jobs.saved_steps(tmp_path) == [jobs.losses(tmp_path)[-1][0]]


def test_an_array_sweeps_a_setting_each_job_in_its_own_folder(site, tmp_path):
    sweep = "--sweep=optimizer.learning_rate=0.16,0.32"
    site.submit(f"{ONE_TASK} --array=0-1", *tiny("synthetic", tmp_path), sweep)
    site.drain()
    for value in (0.16, 0.32):
        first = jobs.rows(tmp_path / f"optimizer.learning_rate={value}", "train")[0]
        assert first["learning_rate"] == pytest.approx(value / 16)


# A value for each option that a message names without one, and what the job must then show.
ADVICE = {
    "--mem-per-cpu": ("=3G", "MinMemoryCPU=3G"),
    "--cpus-per-task": ("=16", "CPUs/Task=16"),
}


def test_slurm_takes_every_option_that_is_advised_with_the_scripts_own(site):
    texts = [
        path.read_text()
        for folder in ("configs", "docs", "input_pipeline", "rn50")
        for path in (jobs.ROOT / folder).rglob("*")
        if path.suffix in (".py", ".md")
    ]
    advised = set(re.findall(r"(?<!\.)sbatch ((?:--[\w=:-]+ ?)+)", "\n".join(texts)))
    assert {options.strip() for options in advised} > {"--mem-per-cpu", "--cpus-per-task"}
    for options in map(str.strip, advised):
        value, shown = ADVICE.get(options, ("", "gpu:8" if "gpu:8" in options else "gpu:4"))
        submit = "sbatch", "--parsable", "--hold", "--partition=gpu", *(options + value).split()
        job = site.run(*submit, "scripts/train.sbatch")
        assert shown in site.run("scontrol", "show", "job", job), options


def test_doctor_under_srun_with_two_tasks_on_each_node(site):
    command = sys.executable, "-m", "rn50", "doctor", "--json", "--config.model.name=resnet8"
    report = json.loads(site.run("srun", "-N2", "--ntasks-per-node=2", *command))
    found = {finding["check"]: finding for finding in report["findings"]}
    assert found["devices"]["found"] == "2 hosts x 2 devices (CPU) in 4 processes."
    assert "over 4 devices gave the right sum" in found["all-reduce"]["found"]
    assert found["all-reduce"]["hosts"] == ["node1", "node2"]


def test_inside_an_allocation_without_srun_it_waits_for_nobody(site, tmp_path):
    command = sys.executable, "train.py", *tiny("synthetic", tmp_path), "--dry_run"
    assert "1 host x 1 device" in site.run("salloc", "-N2", "-n4", *command)


def test_mpirun_needs_no_flags(folders, reference_of_two, tmp_path):
    slurm.require("mpirun", root=False)
    mpirun = "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2
    task = jobs.Task([*mpirun, sys.executable, "train.py", *tiny(folders, tmp_path, devices=2)])
    assert "1 host x 2 devices (CPU) in 2 processes" in task.expect().out
    jobs.assert_same_run(tmp_path, reference_of_two)


def test_under_the_mpirun_script_a_signal_leaves_time_for_a_slow_save(tmp_path):
    slurm.require("mpirun", root=False)
    mpirun = "scripts/mpirun.sh", "--allow-run-as-root", "--oversubscribe", "-n", 2
    settings = {"devices": 2, "steps": 10**6, "checkpoint__every_steps": 0, "log_every": 20}
    train = (
        sys.executable,
        jobs.WRAPPER,
        "slow_writes(6)",
        "train",
        *tiny("synthetic", tmp_path, **settings),
    )
    task = jobs.Task([*mpirun, *train])
    try:
        jobs.wait_for(lambda: jobs.losses(tmp_path), task)
    finally:
        os.killpg(task.process.pid, signal.SIGTERM)
    assert "Saved step" in task.expect(75).err
    assert jobs.saved_steps(tmp_path) == [jobs.status(tmp_path)["step"]]


def test_torchrun_needs_no_flags(folders, reference_of_two, tmp_path):
    if not (python := os.environ.get("TORCH_PYTHON")):
        pytest.skip("needs TORCH_PYTHON, a Python that has PyTorch")
    torchrun = python, "-m", "torch.distributed.run", "--nproc_per_node=2", "--no-python"
    store = "--master_addr=127.0.0.1", f"--master_port={jobs.free_port()}"
    train = sys.executable, "train.py", *tiny(folders, tmp_path, devices=2)
    task = jobs.Task([*torchrun, *store, *train]).expect()
    assert "1 host x 2 devices (CPU) in 2 processes" in task.out
    jobs.assert_same_run(tmp_path, reference_of_two)
