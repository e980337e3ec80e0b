import asyncio
import dataclasses

import pytest

from rn50.cluster import launchers
from rn50.errors import InputError
from rn50.supervision import meeting
from rn50.supervision.group import Group
from rn50.supervision.handshake import Secret

SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "16",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "3,2(x2)",
    "SLURM_STEP_NODELIST": "localhost,n[1-2]",
    "SLURM_PROCID": "5",
    "SLURMD_NODENAME": "n2",
}
MPIRUN = {
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("n[01-04]-ib", "n01-ib"),
        ("gpu[1-2].cluster", "gpu1.cluster"),
        ("r[1-2]n[01-04]", "r1n01"),
        ("n[7]", "n7"),
        ("a[3,5-9],b[1-2]", "a3"),
        ("one,two", "one"),
    ],
)
def test_odd_node_lists(nodes, first):
    assert launchers.first_node(nodes) == first


def test_srun_gives_the_steps_tasks_and_each_step_its_own_port():
    found = launchers.detect(env=SRUN)
    assert (found.process, found.count, found.host, found.coordinator) == (5, 7, "n2", "localhost")
    assert launchers.detect(env=SRUN | {"SLURM_PROCID": "0"}).port == found.port
    assert launchers.detect(env=SRUN | {"SLURM_STEP_ID": "1"}).port != found.port


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"},  # A batch script.
        SRUN | {"SLURM_STEP_ID": "4294967290"},  # salloc's interactive step.
    ],
)
def test_a_shell_in_an_allocation_is_one_process(env):
    assert launchers.detect(env=env).count == 1


@pytest.mark.parametrize(("terminal", "count"), [("/dev/pts/3", 1), (None, 7)])
def test_the_shell_of_srun_pty_is_alone_and_tasks_started_from_it_are_not(
    terminal, count, monkeypatch
):
    monkeypatch.setattr("psutil.Process.terminal", lambda _: terminal)
    assert launchers.detect(env=SRUN | {"SLURM_PTY_PORT": "40001"}).count == count


@pytest.mark.parametrize(
    ("name", "resolved", "bound"),
    [
        ("node1", "10.0.0.7", "10.0.0.7"),
        ("localhost", "127.0.0.1", "127.0.0.1"),
        ("node1", "127.0.1.1", "0.0.0.0"),
    ],
)
def test_process_0_listens_where_the_others_reach_it(name, resolved, bound, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (resolved, 0))])
    assert launchers.detect(f"{name}:99", 2, 0).listening_host() == bound


@pytest.mark.parametrize("job", ["1234567", "prterun-node1-4242@1"], ids=["version 4", "version 5"])
def test_open_mpi_wins_over_the_slurm_step_of_its_daemons(job):
    found = launchers.detect(env=SRUN | MPIRUN | {"PMIX_NAMESPACE": job})
    assert (found.process, found.count, found.coordinator) == (3, 4, "127.0.0.1")


def test_open_mpi_on_several_hosts_meets_through_a_file_that_is_then_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = launchers.detect(
        env=MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "PMIX_NAMESPACE": tmp_path.name}
    )
    leader = dataclasses.replace(other, process=0, host="127.0.0.1")

    async def meet():
        visiting = asyncio.create_task(meeting.visit(other, Group(), Secret([], value="ours")))
        async with meeting.hosting(leader, Group(), Secret([], value="ours")):
            channel = await asyncio.wait_for(visiting, 30)
            channel.send("hello", 3, 4, "a visitor")
            reply = await asyncio.wait_for(anext(channel.messages()), 30)
            channel.close()
            return reply

    assert asyncio.run(meet())[0] == "beat"
    assert list(tmp_path.iterdir()) == []


def test_flags_win_over_a_launcher_and_the_address_alone_moves_its_meeting():
    explicit = launchers.detect("[::1]:99", 2, 1, env=SRUN)
    assert (explicit.count, explicit.launcher, explicit.coordinator) == (2, None, "::1")
    moved = launchers.detect("n1-ib:99", env=SRUN)
    assert (moved.count, moved.coordinator, moved.port) == (7, "n1-ib", 99)


@pytest.mark.parametrize(
    "flags",
    [
        ("node1", 2, 0),
        ("node1:http", 2, 0),
        ("http://n:1", 2, 0),
        ("n:1", 2, 2),
        ("n:1", None, None),
    ],
)
def test_bad_launch_flags_are_refused(flags):
    with pytest.raises(InputError, match=r"--coordinator_address|--process_id"):
        launchers.detect(*flags, env={})


PYTORCH = {"RANK": "5", "WORLD_SIZE": "16", "MASTER_ADDR": "node1", "MASTER_PORT": "23456"}
TORCHRUN = PYTORCH | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "none"}


def test_pytorchs_variables_are_a_launch_and_torchruns_own_port_is_left_to_it():
    found = launchers.detect(env=PYTORCH)
    assert (found.process, found.count, found.coordinator, found.port) == (5, 16, "node1", 23456)
    found = launchers.detect(env=TORCHRUN)
    assert (found.local_rank, found.coordinator) == (1, "node1")
    assert 23456 != found.port == launchers.detect(env=TORCHRUN | {"RANK": "0"}).port


@pytest.mark.parametrize(
    ("env", "launcher", "count"),
    [
        (SRUN | PYTORCH, "srun", 7),
        (MPIRUN | PYTORCH, "mpirun", 4),
        ({"SLURM_JOB_ID": "77"} | PYTORCH, None, 1),  # Exported by a batch script.
        ({"WORLD_SIZE": "16", "MASTER_ADDR": "node1"}, None, 1),
        (SRUN | TORCHRUN, "torchrun", 16),
        (SRUN | TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}, "srun", 7),
        ({"SLURM_JOB_ID": "77"} | TORCHRUN, "torchrun", 16),
    ],
)
def test_under_slurm_those_variables_count_only_if_torchrun_has_started_more(env, launcher, count):
    found = launchers.detect(env=env)
    assert (found.launcher, found.count) == (launcher, count)


@pytest.mark.parametrize(
    ("more", "bound"),
    [
        ({"KUBERNETES_SERVICE_HOST": "x", "MASTER_ADDR": "not-yet-in-dns"}, "0.0.0.0"),
        ({"LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "localhost"}, "0.0.0.0"),
        ({"LOCAL_WORLD_SIZE": "16", "KUBERNETES_SERVICE_HOST": "x"}, "127.0.0.1"),
        ({"MASTER_ADDR": "127.0.0.1"}, "127.0.0.1"),
    ],
)
def test_rank_0_listens_where_other_pods_and_hosts_reach_it(more, bound):
    assert launchers.detect(env=PYTORCH | {"RANK": "0"} | more).listening_host() == bound


@pytest.mark.parametrize("wrong", [{"RANK": "16"}, {"RANK": "-1"}, {"MASTER_PORT": "tcp://a:1"}])
def test_pytorchs_variables_that_describe_no_job_are_refused(wrong):
    with pytest.raises(InputError, match="{}={}".format(*next(iter(wrong.items())))):
        launchers.detect(env=PYTORCH | wrong)


def test_skypilots_nodes_train_together_and_a_torchrun_on_them_wins():
    env = {"SKYPILOT_NODE_IPS": "10.0.0.5\n10.0.0.6\n", "SKYPILOT_TASK_ID": "sky-2026-1"}
    first, second = (launchers.detect(env=env | {"SKYPILOT_NODE_RANK": rank}) for rank in "01")
    assert (second.process, second.count, second.coordinator) == (1, 2, "10.0.0.5")
    assert (first.process, first.port, first.job) == (0, second.port, "sky-2026-1")
    env |= {"SKYPILOT_NODE_RANK": "1", "RANK": "9", "WORLD_SIZE": "16", "MASTER_ADDR": "10.0.0.5"}
    assert launchers.detect(env=env).count == 16
    assert (
        launchers.detect(env={"SKYPILOT_NODE_IPS": "10.0.0.5", "SKYPILOT_NODE_RANK": "0"}).count
        == 1
    )
