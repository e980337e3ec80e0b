"""On a faulty network a job trains on, or ends in bounded time, naming the hosts and the cause."""

import pytest

from benchmarks.faults.network import lacks
from benchmarks.faults.network_kinds import DELAY
from tests.support import jobs

pytestmark = pytest.mark.faults


def start(network, workdir, count=3, fault=None, **settings):
    flags = "--coordinator_address=host0:29500", f"--num_processes={count}"
    return [
        jobs.train(
            "synthetic",
            workdir,
            *flags,
            f"--process_id={n}",
            config=jobs.ONE_LAYER,
            fault=None if n else fault,
            host=host,
            **settings,
        )
        for n, host in enumerate(network.hosts[:count])
    ]


def last_lines(tasks, code):
    return [task.err.splitlines()[-1] for task in jobs.expect_all(tasks, code, 120)]


def after(cut, network, tmp_path, count):
    tasks = start(network, tmp_path / "run", count, f"pause('{tmp_path / 'paused'}', 3)")
    jobs.wait_for((tmp_path / "paused").exists, *tasks)
    cut()
    (tmp_path / "paused").unlink()
    return last_lines(tasks, 75)


def test_misleading_names_on_a_lossy_and_narrow_link(network, tmp_path):
    network.add_dead_end(0)
    network.resolve_own_name(1, "127.0.1.1")
    network.part([1], "numgen random mod 100 < 3")
    network.shape(0, "tbf rate 500kbit burst 4k latency 2s")
    assert "2 hosts x 1 device" in jobs.expect_all(start(network, tmp_path, 2))[0].out


def test_a_slow_link(network, tmp_path):
    if reason := lacks(DELAY):
        pytest.skip(f"cannot delay packets: {reason}")
    network.shape(1, DELAY)
    jobs.expect_all(start(network, tmp_path, 2))


def test_a_link_that_works_one_way(network, tmp_path):
    first, second = after(lambda: network.cut([1], [0]), network, tmp_path, 2)
    assert first.startswith("Process 1 on host1 has not answered for 30 s")
    assert "has not answered for 30 s" in second


def test_a_cut_between_two_hosts_that_both_reach_the_first(network, tmp_path):
    for line in after(lambda: network.cut([1], [2]), network, tmp_path, 3):
        assert all(
            part in line for part in ("1 on host1", "cannot reach", "2 on host2", "both directions")
        )


def test_a_wrong_mtu(network, tmp_path):
    network.lower_mtu(2)
    for line in last_lines(start(network, tmp_path), 2):
        assert all(part in line for part in ("2 on host2", "cannot reach", "the same MTU"))


def test_a_firewall_that_opens_only_the_coordinators_port(network, tmp_path):
    network.open_only(1, 29500)
    for line in last_lines(start(network, tmp_path, 2), 2):
        assert all(part in line for part in ("on host0", "on host1", "every TCP port"))


def test_a_firewall_that_blocks_it(network, tmp_path):
    network.part([1], "tcp dport 29500")
    for line in last_lines(start(network, tmp_path, 2, stall_timeout=5), 2):
        assert all(part in line for part in ("host0:29500", "firewall"))
