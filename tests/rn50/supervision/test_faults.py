"""The second promise: a fault ends every process in bounded time, and names its cause."""

import functools
import os
import random
import signal
import socket
import sys
import time

import psutil
import pytest

from rn50.startup import runtime
from rn50.startup.devices import Devices
from tests.support import data, jobs

pytestmark = pytest.mark.faults

STALL_TIMEOUT = 30  # Well above any phase of a healthy run, even on a busy machine.

train = functools.partial(jobs.train, config=jobs.ONE_LAYER)
train_together = functools.partial(jobs.train_together, config=jobs.ONE_LAYER)


@pytest.fixture(scope="module")
def reference_of_two(folders, made_once):
    return made_once("one layer in two", lambda run: jobs.expect_all(train_together(folders, run)))


def last_line(workdir, process):
    return (workdir / f"logs/process-{process}.log").read_text().splitlines()[-1]


def assert_no_orphans(*tasks):
    jobs.wait_for(lambda: not any(task.survivors() for task in tasks), seconds=10)


def has_met_the_others(task):
    connections = psutil.Process(task.process.pid).net_connections()
    return any(connection.status == psutil.CONN_LISTEN for connection in connections)


def paused_job(folders, workdir, **settings):
    """Two processes, in the middle of training."""
    flag = workdir.with_name("paused")
    tasks = train_together(folders, workdir, faults={0: f"pause('{flag}', 5)"}, **settings)
    jobs.wait_for(flag.exists, *tasks)
    return tasks, flag


@pytest.mark.parametrize("culprit", [0, 1])
def test_each_fault_ends_the_others_and_names_the_culprit_and_the_run_then_finishes(
    culprit, folders, reference_of_two, tmp_path
):
    workdir, other = tmp_path / "run", 1 - culprit

    def check(tasks, symptom, state, seconds=60):
        assert f"Process {culprit} on " in tasks[other].expect(75, seconds).err
        assert symptom in tasks[other].err
        assert symptom in last_line(workdir, other)
        status = jobs.status(workdir)
        assert (status["state"], status["culprit"]) == (state, culprit)
        assert symptom in status["cause"]
        assert_no_orphans(tasks[other])

    tasks, flag = paused_job(folders, workdir)
    tasks[culprit].process.kill()
    flag.unlink()
    check(tasks, "was lost", "interrupted")
    assert " GiB." in tasks[other].err
    assert_no_orphans(tasks[culprit])

    # The whole task is frozen in one case, and its worker alone in the other.
    tasks, flag = paused_job(folders, workdir)
    for process in [tasks[culprit].worker, psutil.Process(tasks[culprit].process.pid)][
        : 2 - culprit
    ]:
        process.suspend()
    flag.unlink()
    check(tasks, "it is frozen", "interrupted")
    tasks[culprit].end()

    tasks = train_together(folders, workdir, faults={culprit: f"explode(3, '{flag}')"})
    jobs.wait_for(flag.exists, *tasks)
    check(tasks, "ZeroDivisionError: put here by the test", "crashed")
    assert "Traceback" in tasks[culprit].expect(1, 10).err
    flag.unlink()

    faults = {culprit: f"stall(3, '{flag}')"}
    tasks = train_together(folders, workdir, faults=faults, stall_timeout=STALL_TIMEOUT)
    jobs.wait_for(flag.exists, *tasks)
    check(tasks, "stalled while reading data after step", "interrupted", STALL_TIMEOUT + 30)
    tasks[culprit].expect(75, 10)
    assert "stuck_in_the_test" in (workdir / f"logs/process-{culprit}.log").read_text()
    assert_no_orphans(*tasks)

    jobs.expect_all(train_together(folders, workdir))
    jobs.assert_same_run(workdir, reference_of_two)


def test_sigterm_to_one_process_in_any_phase_stops_all_and_loses_no_step(
    folders, reference_of_two, tmp_path
):
    for number, moment in enumerate(["start-up", "compile", 3, "write", "evaluation"]):
        faults = {number % 2 if moment != "write" else 0: f"send('SIGTERM', {moment!r})"}
        for task in jobs.expect_all(train_together(folders, tmp_path, faults=faults), 75):
            assert "got SIGTERM" in task.err
        finished = [step for step, _ in jobs.losses(tmp_path)]
        assert finished[-1:] == jobs.saved_steps(tmp_path)[-1:]
        assert bool(finished) == (moment not in ("start-up", "compile"))
        if moment != "start-up":
            assert jobs.status(tmp_path)["state"] == "stopped"
    assert jobs.status(tmp_path)["phase"] == "saving"
    assert finished[-1] in (8, 12)
    assert finished[-1] not in [row["step"] for row in jobs.rows(tmp_path, "eval")]

    jobs.expect_all(train_together(folders, tmp_path))
    jobs.assert_same_run(tmp_path, reference_of_two)


@pytest.mark.parametrize(
    ("name", "to"), [("SIGINT", "both"), ("SIGHUP", "both"), ("SIGUSR1", "worker")]
)
def test_one_process_saves_and_stops_too(name, to, tmp_path):
    task = train("synthetic", tmp_path, fault=f"send('{name}', 6, to='{to}')").expect(75)
    assert f"got {name}. Saved step 5 and stopped" in task.err
    assert jobs.saved_steps(tmp_path)[-1] == 5


def test_under_nohup_a_closed_terminal_stops_nothing(tmp_path):
    command = ["nohup", sys.executable, jobs.WRAPPER, "send('SIGHUP', 6, to='both')", "train"]
    flags = [f"--config={jobs.ONE_LAYER}", f"--workdir={tmp_path}", "--config.data.path=synthetic"]
    jobs.Task(command + flags).expect()
    assert jobs.status(tmp_path)["state"] == "finished"


def test_ctrl_c_twice_exits_at_once(tmp_path):
    flag = tmp_path / "stuck"
    task = train("synthetic", tmp_path / "run", fault=f"stall(5, '{flag}')")
    jobs.wait_for(flag.exists, task)
    os.killpg(task.process.pid, signal.SIGINT)
    jobs.wait_for(lambda: "Ctrl-C again" in task.err, task)
    os.killpg(task.process.pid, signal.SIGINT)
    assert "Stopped without saving" in task.expect(75, 10).err
    assert_no_orphans(task)


def test_a_soak_of_kills_never_leaves_a_run_that_cannot_resume(tmp_path):
    rng, saved, resumed = random.Random(0), 0, 0
    settings = {"steps": 10**6, "checkpoint__every_steps": 1, "checkpoint__keep": 2}
    for _ in range(25):
        count, devices = rng.choice([(1, 1), (1, 1), (1, 1), (1, 3), (2, 1)])
        tasks = train_together("synthetic", tmp_path, count, devices=devices, **settings)
        if rng.random() < 0.6:  # Otherwise it is killed as it starts.
            jobs.wait_for(lambda s=saved: max([0, *jobs.saved_steps(tmp_path)]) > s, *tasks)
            time.sleep(rng.uniform(0, 0.5))
            resumed += f"Resuming from step {saved}." in tasks[0].out
            assert saved == 0 or f"Resuming from step {saved}." in tasks[0].out
        else:
            if count > 1:  # One that never arrives is bad set-up, and is waited for.
                jobs.wait_for(functools.partial(has_met_the_others, tasks[1]), *tasks)
            time.sleep(rng.uniform(0.1, 1.5))
        victim = rng.choice(tasks)
        os.killpg(victim.process.pid, signal.SIGKILL)
        for task in tasks:
            assert task.wait(60).code == (-signal.SIGKILL if task is victim else 75), task.err
            assert "damaged" not in task.err
        assert_no_orphans(*tasks)
        before, saved = saved, max([0, *jobs.saved_steps(tmp_path)])
        assert saved >= before
    assert resumed >= 10
    train("synthetic", tmp_path, stop_at_step=saved + 2, **settings).expect()
    assert [step for step, _ in jobs.losses(tmp_path)] == list(range(1, saved + 3))


def test_a_worker_killed_by_signal_9_gets_a_word_on_memory_and_its_peer_the_cause(tmp_path):
    faults = {1: "send('SIGKILL', 6, to='worker')"}
    for task in jobs.expect_all(train_together("synthetic", tmp_path, faults=faults), 75):
        assert task.err.splitlines()[-1].startswith("Process 1 on ")
        assert "killed by SIGKILL" in task.err
        assert " GiB" in task.err
    assert last_line(tmp_path, 0).split(" ", 1)[1] == last_line(tmp_path, 1).split(" ", 1)[1]


def test_compiling_has_its_own_deadline(tmp_path):
    task = train("synthetic", tmp_path, fault="stall('compile')", compile_timeout=12)
    assert "(compile_timeout)" in task.expect(75).err


def test_indexing_that_makes_progress_is_no_stall(tmp_path):
    folders = data.write_folders(tmp_path / "data")
    tasks = train_together(
        folders, tmp_path / "run", faults={0: "slow_index(4)"}, stall_timeout=18, steps=1
    )
    assert "70 training and 37 validation images" in jobs.expect_all(tasks)[0].out
    assert "Indexing" in tasks[0].out


@pytest.mark.parametrize("present", [0, 1])
def test_a_process_that_never_arrives_is_named_with_the_address_and_the_count(present, tmp_path):
    port = jobs.free_port()
    task = train("synthetic", tmp_path, *jobs.launch_flags(port, 2, present), stall_timeout=3)
    for part in (f"127.0.0.1:{port}", "2 processes", f"process {1 - present}", "firewall"):
        assert part in task.expect(2, 33).err
    assert list(tmp_path.iterdir()) == []


def test_a_port_that_is_taken(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        flags = jobs.launch_flags(squatter.getsockname()[1], 2, 0)
        assert "already in use" in train("synthetic", tmp_path, *flags).expect(2, 30).err


def test_two_processes_with_one_id(tmp_path):
    port = jobs.free_port()
    tasks = [train("synthetic", tmp_path, *jobs.launch_flags(port, 3, n)) for n in (0, 1, 1)]
    for task in jobs.expect_all(tasks, 2, 60):
        assert "has the same id as process 1" in task.err


@pytest.mark.parametrize("difference", ["config", "version", "devices", "data", "folder"])
def test_hosts_that_differ_are_refused_with_the_field_and_the_host(
    difference, folders, tmp_path, monkeypatch
):
    monkeypatch.setenv("RN50_JOB_SECRET", "ours")  # Or one with another folder would be a stranger.
    port, workdir = jobs.free_port(), tmp_path / "run"
    changes, message = {
        "config": ({"seed": 1}, "seed is 1 here, and 0 in process 0"),
        "version": ({"fault": "pretend(version='9.9')"}, "rn50's version is 9.9 here"),
        "devices": ({"devices": 2}, "devices is 2 here"),
        "data": ({"data": data.write_folders(tmp_path / "b", 71)}, "train is 71 here, and 70"),
        "folder": ({"workdir": tmp_path / "local"}, "is not the one that process 0 sees"),
    }[difference]
    own = {"data": folders, "workdir": workdir} | changes
    tasks = [
        train(folders, workdir, *jobs.launch_flags(port, 2, 0)),
        train(own.pop("data"), own.pop("workdir"), *jobs.launch_flags(port, 2, 1), **own),
    ]
    for task in jobs.expect_all(tasks, 2):
        assert task.err.startswith("Process 1 on ")
        assert message in task.err
    assert not (workdir / "config.json").exists()


def test_a_healthy_job_is_unmoved_by_a_proxy_a_stray_process_and_a_second_job(tmp_path):
    port, flag, workdir = jobs.free_port(), tmp_path / "paused", tmp_path / "run"
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # It never answers.
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {"http_proxy": address, "https_proxy": address, "no_proxy": "", "NO_PROXY": ""}
        tasks = [
            train("synthetic", workdir, *jobs.launch_flags(port, 2, n), fault=fault, env=env)
            for n, fault in enumerate([f"pause('{flag}', 4)", None])
        ]
        jobs.wait_for(flag.exists, *tasks)

    # Both of process 0's services listen where they were told to, and nowhere else.
    arbiter, coordinator = (
        [c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        for process in (psutil.Process(tasks[0].process.pid), tasks[0].worker)
    )
    assert ("127.0.0.1", port) in arbiter
    assert [address.ip for address in arbiter] == ["127.0.0.1"] * 2  # The other is for its links.
    assert coordinator
    assert not {address.ip for address in coordinator} & {"0.0.0.0", "::"}

    with socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
    stray = train("synthetic", workdir, *jobs.launch_flags(port, 2, 1))
    assert "does not share a secret" in stray.expect(2).err
    assert "in use by another job" in train("synthetic", workdir).expect(2).err
    flag.unlink()
    jobs.expect_all(tasks)


def test_a_slow_host_and_nearly_full_memory_are_named(tmp_path):
    faults = {0: "pretend(memory=(95 * 2**30, 100 * 2**30))", 1: "slow_reader(1)"}
    tasks = train_together("synthetic", tmp_path, faults=faults, steps=25, log_every=5)
    fast, slow = jobs.expect_all(tasks)
    assert "Process 1 on" in slow.err
    assert "is slower than the others" in slow.err
    assert "cores" in slow.err
    assert "waiting for data" not in fast.err
    assert fast.err.count("host memory is at 95.0 of 100.0 GiB") == 1
    assert jobs.rows(tmp_path, "train")[2]["data_wait"] > 0.3


def test_divergence_stops_all_names_the_step_and_saves_nothing_that_is_not_finite(tmp_path):
    tasks = train_together("synthetic", tmp_path, optimizer__learning_rate=1e30)
    for task in jobs.expect_all(tasks, 1):
        assert "is not finite at step 2" in task.err
    assert (jobs.saved_steps(tmp_path), jobs.status(tmp_path)["state"]) == ([], "failed")


@pytest.mark.parametrize(
    ("fault", "code", "message", "saved"),
    [
        ("run_out_of_memory()", 2, "--config.device_batch_limit=4", []),
        ("fill_disk()", 1, "Cannot save step 6", [3]),
        ("fill_disk_for_metrics()", 1, "No space left on device", [3]),
    ],
)
def test_a_known_failure_is_one_plain_message(fault, code, message, saved, tmp_path):
    task = train("synthetic", tmp_path, fault=fault, devices=2).expect(code)
    assert message in task.err
    assert "Traceback" not in task.err
    assert message in jobs.status(tmp_path)["cause"]
    assert sorted(int(path.name) for path in tmp_path.glob("checkpoints/*")) == saved


def test_a_lost_decoder_process_ends_all_and_the_run_resumes_alike_and_leaves_none_behind(
    folders, reference_of_two, tmp_path
):
    flag, workdir = tmp_path / "paused", tmp_path / "run"
    faults = {1: f"decode_in_processes(); pause('{flag}', 2)"}
    tasks = train_together(folders, workdir, faults=faults)
    jobs.wait_for(flag.exists, *tasks)
    (decoder,) = tasks[1].worker.children()
    decoder.kill()
    flag.unlink()
    for task in jobs.expect_all(tasks, 75):
        assert "A process that decodes images was killed by SIGKILL" in task.err
    assert (jobs.status(workdir)["state"], jobs.status(workdir)["culprit"]) == ("interrupted", 1)

    tasks = train_together(folders, workdir, faults={1: "decode_in_processes()"})
    assert_no_orphans(*jobs.expect_all(tasks))
    jobs.assert_same_run(workdir, reference_of_two)


@pytest.mark.skipif(
    not runtime.may_compile_apart(Devices("cpu", (0,), "CPU", "float32", processes=2)),
    reason="with this JAX, processes on CPUs compile at the step itself, and wait for no barrier",
)
def test_no_process_starts_a_step_before_all_have_compiled_it(tmp_path):
    flag = tmp_path / "compiling"
    faults = {0: f"forbid_steps_while('{flag}')", 1: f"slow_compiler('{flag}', 4)"}
    flag.touch()
    jobs.expect_all(train_together("synthetic", tmp_path / "run", faults=faults, steps=2))


@pytest.mark.usefixtures("network")
def test_a_few_faults_of_the_campaign():
    command = [sys.executable, "-m", "benchmarks.faults", "--count=6", "--seed=0", "--at_once=1"]
    assert "6 faults were survived" in jobs.Task(command).expect(seconds=600).out
