import json
import os
import sys

import jax
import pytest

from rn50.config import NetworkConfig
from rn50.errors import InputError
from rn50.startup import connection, transport
from rn50.startup.transport import AllReduce
from rn50.supervision import job
from rn50.supervision.group import Group, Peer
from tests.support import jobs

P2P, GDR, SHM, IB = "NCCL_P2P_DISABLE", "NCCL_NET_GDR_LEVEL", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"


def settle(needs, strict=False, hides_peers=False):
    def attempt(extra):
        return AllReduce(None if needs <= extra.keys() else "gave a wrong sum")

    return transport.settle(attempt, strict, hides_peers)


def test_a_healthy_interconnect_is_left_alone():
    assert settle(set()) == ({}, AllReduce(None))


def test_peer_to_peer_is_switched_off_with_a_warning_unless_strict():
    extra, trial = settle({P2P})
    assert extra == {P2P: "1"}
    assert f"gave a wrong sum, and passed with {P2P}=1." in trial.warning
    with pytest.raises(InputError, match=f"passed with {P2P}=1"):
        settle({P2P}, strict=True)


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ({GDR}, f"passed with {GDR}=LOC\\."),
        ({IB}, f"passed with {IB}=1\\."),
        ({P2P, SHM}, f"passed with {P2P}=1 {GDR}=LOC {SHM}=1\\."),
        ({"a new cable"}, f"also with {P2P}=1 .* {IB}=1"),
    ],
)
def test_a_costlier_fallback_is_only_printed(needs, message):
    with pytest.raises(InputError, match=message):
        settle(needs)


def test_gpus_that_slurm_hides_from_each_other_are_blamed_in_place_of_acs():
    assert "ACS" in settle({P2P})[1].warning
    hidden = settle({P2P}, hides_peers=True)[1].warning
    assert ("--gpus-per-task" in hidden, "--gpu-bind=none" in hidden, "ACS" in hidden) == (
        True,
        True,
        False,
    )
    with pytest.raises(InputError, match="--gpus-per-task"):
        settle({P2P}, strict=True, hides_peers=True)


def test_nccl_is_given_the_interface_that_joins_the_hosts_if_it_would_pick_a_virtual_one(
    monkeypatch,
):
    def chosen(*names):
        up = {name: ["10.0.0.2" if name == "eth0" else "172.17.0.1"] for name in names}
        monkeypatch.setattr(transport, "interfaces", lambda: up)
        return transport.configured(NetworkConfig()).get("NCCL_SOCKET_IFNAME")

    monkeypatch.setattr(job, "group", Group(peers=[Peer(0, "Process 0", "10.0.0.2", 1)]))
    assert chosen("lo", "docker0", "br-1f2e", "eth0") == "=eth0"
    assert chosen("lo", "docker0", "eth0") is chosen("lo", "br-1f2e", "eth0", "ib0") is None


def test_a_first_try_that_was_only_slow_switches_nothing_off():
    trials = iter([AllReduce("hung for 120 s in process 0"), AllReduce(None), AllReduce(None, 2.0)])
    assert transport.settle(lambda _: next(trials), strict=True) == (
        {},
        AllReduce(None, 2.0),
    )


def test_a_setting_in_the_users_nccl_file_is_never_overridden(tmp_path, monkeypatch):
    (tmp_path / "nccl.conf").write_text(f"# Ours.\n{P2P}=0\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    with pytest.raises(InputError, match=f"also with {GDR}"):
        settle({P2P})


def test_a_probe_that_hangs_is_killed_and_one_that_crashes_is_named():
    def run(code, seconds):
        return transport.run_killably([sys.executable, "-c", code], {}, seconds).problem

    assert run("import time; time.sleep(600)", 0.5).startswith("hung for 0.5 s in process 0")
    crash = run("raise RuntimeError('CUDA_ERROR_OUT_OF_MEMORY')", 60)
    assert crash.startswith("crashed with status 1")
    assert "RuntimeError: CUDA_ERROR_OUT_OF_MEMORY" in crash


HIDDEN_FRAMES = "For simplicity, JAX has removed its internal frames from the traceback."


@pytest.mark.parametrize(
    ("error", "tries"),
    [
        ("jax.errors.JaxRuntimeError: INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE", 1),
        ("rn50.errors.InputError: JAX cannot start on the GPU: cuDNN failed to load", 1),
        ("ValueError: NCCL operation ncclCommInitRank failed: Cuda failure 'out of memory'", 1),
        ("F1226 10:00:00.000000 77 cuda_executor.cc:9] Check failed: no kernel image", 1),
        ("jax.errors.JaxRuntimeError: INTERNAL: NCCL operation failed: unhandled system error", 5),
    ],
)
def test_the_real_error_is_quoted_and_only_a_transports_has_others_tried(error, tries, capsys):
    output, tried = f"An early warning\nTraceback:\n{error}\n-----\n{HIDDEN_FRAMES}", []

    def attempt(extra):
        tried.append(extra)
        command = [sys.executable, "-c", f"raise SystemExit({output!r})"]
        return transport.run_killably(command, extra, 60)

    with pytest.raises(InputError) as caught:
        transport.settle(attempt, strict=False)
    assert error in str(caught.value)
    assert ("firewall" in str(caught.value), len(tried)) == (tries > 1, tries)
    assert output in capsys.readouterr().err


def test_the_probe_notices_a_wrong_sum(monkeypatch):
    assert connection.all_reduce(1000, repeats=1).problem is None
    monkeypatch.setattr(jax.lax, "psum", lambda values, _: 4 * values)
    assert connection.all_reduce(1000, repeats=1).problem == "gave a wrong sum"


@pytest.mark.faults
def test_a_hang_on_one_host_makes_every_host_train_without_peer_to_peer(tmp_path):
    faults = {n: f"hang_with_peer_to_peer('{tmp_path}', hangs={n == 1})" for n in (0, 1)}
    tasks = jobs.train_together(
        "synthetic",
        tmp_path / "run",
        config=jobs.ONE_LAYER,
        faults=faults,
        network__check_timeout=25,
    )
    assert "hung for 25 s in every process" in jobs.expect_all(tasks)[0].err
    assert f"passed with {P2P}=1" in tasks[0].err
    assert [json.loads(path.read_text()) for path in tmp_path.glob("*.json")] == ["1", "1"]
    assert not any(task.survivors() for task in tasks)


def test_a_probe_that_fails_does_not_wait_for_the_others_and_pass_for_hung():
    program = (
        "import atexit, sys, time; from rn50.startup import connection as probe; "
        "atexit.register(time.sleep, 600); probe._main(*sys.argv[1:])"
    )
    request = json.dumps([os.getpid(), {"platform": "none"}, None, 1])
    trial = transport.run_killably([sys.executable, "-c", program, request], {}, 60)
    assert (trial.hung, trial.is_local, "TypeError" in trial.problem) == (False, True, True)
