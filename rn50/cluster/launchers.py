"""Which process this is, of how many, and where they meet: from flags or from a launcher.

To add a launcher, write a function such as `from_slurm`, and list it in `_from_launchers`.
"""

import contextlib
import dataclasses
import ipaddress
import os
import re
import socket
import subprocess
import zlib
from collections.abc import Mapping
from pathlib import Path

import psutil

from rn50.cluster.network import is_hidden
from rn50.errors import InputError
from rn50.store import Store

_PORTS = range(20000, 32000)  # Below those that Linux hands to outgoing connections.
LOOPBACK = "127.0.0.1"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps.
_TORCHRUN = "torchrun"
_USUAL_PORT = 29500
_EVERY_INTERFACE = "0.0.0.0"


@dataclasses.dataclass(frozen=True)
class Launch:
    """One process's place in a job, and process 0's address. The default is a job of one."""

    process: int = 0
    count: int = 1
    host: str = dataclasses.field(default_factory=socket.gethostname)
    launcher: str | None = None  # With none, each process counts as a host of its own.
    coordinator: str | None = LOOPBACK  # None if process 0 is to write it in `rendezvous_file`.
    port: int = 0
    rendezvous_file: Path | None = None
    local_rank: int | None = None  # Orders the processes that share a host's GPUs, if it is given.
    job: str = ""  # The launcher's name for the job.
    least: int | None = None  # With so many processes left, it goes on without the others.
    first_process: int | None = None  # What `process` was, before the job lost any.

    @property
    def id(self) -> int:
        """The number that it was started with."""
        return self.process if self.first_process is None else self.first_process

    @property
    def name(self) -> str:
        """This process as messages name it, such as "Process 3 on node2"."""
        return f"Process {self.id} on {self.host}"

    def coordinator_host(self) -> str:
        """Process 0's host. Raises `OSError` while process 0 has not yet said where it is."""
        if self.coordinator is not None:
            return self.coordinator
        assert self.rendezvous_file is not None
        if self.process == 0:
            return self.host
        Store(self.rendezvous_file.parent).refresh()
        return self.rendezvous_file.read_text()

    def listening_host(self) -> str:
        """The address on which process 0 listens, so that the others can reach it."""
        name = self.coordinator_host()
        address = str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
        # A host may find its own name at loopback or at docker0, where no other host does.
        if is_hidden(address) and name not in (address, "localhost"):
            return _EVERY_INTERFACE
        return address


def port_for(job: str) -> int:
    """A port that every process of a job works out alike, from the job's name."""
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def detect(
    address: str | None = None,
    count: int | None = None,
    process: int | None = None,
    env: Mapping[str, str] = os.environ,
) -> Launch:
    """This process's place in its job, from the three launch flags or else from a launcher.

    An `address` alone only changes where a launcher's tasks meet.
    """
    if count is None and process is None:
        launch = _from_launchers(env)
        if address is None:
            return launch or Launch()
        if launch is not None:
            host, port = _split_address(address)
            return dataclasses.replace(launch, coordinator=host, port=port, rendezvous_file=None)
    if address is None or count is None or process is None:
        raise InputError(
            "--coordinator_address, --num_processes and --process_id go together. Give all three, "
            "or none under a launcher such as srun."
        )
    if not 0 <= process < count:
        raise InputError(
            f"--process_id={process} does not fit --num_processes={count}. "
            "Number the processes from 0, and count them all."
        )
    host, port = _split_address(address)
    return Launch(process, count, coordinator=host, port=port)


def from_slurm(env: Mapping[str, str]) -> Launch | None:
    """The launch that Slurm's variables describe, or None if `srun` did not start us."""
    # A batch script or an interactive shell has the job's variables, but no peers were started.
    step = int(env.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP))
    count = env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS")
    if not 0 <= step < _FIRST_SPECIAL_STEP or count is None:
        return None
    # So has the shell of `srun --pty`. Tasks started from it inherit this, but not its terminal.
    if "SLURM_PTY_PORT" in env and psutil.Process().terminal():
        return None
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or "localhost"
    first = first_node(nodes)
    return Launch(
        process=int(env.get("SLURM_PROCID", 0)),
        count=int(count),
        host=env.get("SLURMD_NODENAME") or socket.gethostname(),
        launcher="srun",
        coordinator=LOOPBACK if first == nodes else _node_address(first),
        port=port_for(job := f"{env.get('SLURM_JOB_ID')}.{step}"),
        job=job,
    )


def first_node(node_list: str) -> str:
    """The first name in a Slurm node list: `r1n01` for `r[1-2]n[01-04],other`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def from_open_mpi(env: Mapping[str, str]) -> Launch | None:
    """The launch that Open MPI's variables describe, or None if `mpirun` did not start us."""
    if "OMPI_COMM_WORLD_SIZE" not in env:
        return None
    count = int(env["OMPI_COMM_WORLD_SIZE"])
    port = port_for(job := env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", ""))
    launch = Launch(int(env["OMPI_COMM_WORLD_RANK"]), count, launcher="mpirun", port=port, job=job)
    if int(env.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1)) == count:
        return launch
    # Open MPI does not tell a task where rank 0 is, but starts them all in one folder.
    rendezvous_file = Path.cwd() / f".rn50-{zlib.crc32(job.encode()):08x}"
    return dataclasses.replace(launch, coordinator=None, rendezvous_file=rendezvous_file)


def from_torchrun(env: Mapping[str, str]) -> Launch | None:
    """The launch that `RANK`, `WORLD_SIZE` and `MASTER_ADDR` describe, or None without them."""
    is_torchrun = "TORCHELASTIC_RUN_ID" in env
    # Scripts for Slurm and Open MPI often export these names, and start no process by them.
    is_exported = not is_torchrun and ("SLURM_JOB_ID" in env or "OMPI_COMM_WORLD_SIZE" in env)
    if is_exported or not all(env.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return None

    def number(name: str, default: int = 0) -> int:
        if not (value := env.get(name) or str(default)).strip().isdecimal():
            raise InputError(f"{name}={value} must be a whole number. Correct it, or unset RANK.")
        return int(value)

    process, count, port = number("RANK"), number("WORLD_SIZE"), number("MASTER_PORT", _USUAL_PORT)
    if process >= count or not 0 < port < 2**16:
        raise InputError(
            f"RANK={process}, WORLD_SIZE={count} and MASTER_PORT={port} do not describe a job. "
            "Number the processes from 0, count them all, and give a port from 1 to 65535."
        )
    if is_torchrun:  # Its own store may hold MASTER_PORT, and for as long as the job lasts.
        derived = port_for(f"{env['TORCHELASTIC_RUN_ID']}:{port}")
        port = derived + (derived == port)

    coordinator, on_host = env["MASTER_ADDR"].strip("[]"), number("LOCAL_WORLD_SIZE")
    if on_host == count:
        coordinator = LOOPBACK
    elif process == 0 and "KUBERNETES_SERVICE_HOST" in env:
        coordinator = _EVERY_INTERFACE  # A pod cannot listen at its service's address.
    elif process == 0 and on_host and coordinator in ("localhost", LOOPBACK):
        coordinator = _EVERY_INTERFACE  # The other hosts were given another name for it.
    return Launch(
        process,
        count,
        launcher=_TORCHRUN,
        coordinator=coordinator,
        port=port,
        local_rank=number("LOCAL_RANK"),
        job=env.get("TORCHELASTIC_RUN_ID", ""),
    )


def from_skypilot(env: Mapping[str, str]) -> Launch | None:
    """The launch that SkyPilot's variables describe, with a process on each node."""
    nodes, rank = env.get("SKYPILOT_NODE_IPS", "").split(), env.get("SKYPILOT_NODE_RANK", "")
    if len(nodes) < 2 or not rank.isdecimal():
        return None
    job = env.get("SKYPILOT_TASK_ID", "")
    return Launch(int(rank), len(nodes), coordinator=nodes[0], port=port_for(job), job=job)


def _from_launchers(env: Mapping[str, str]) -> Launch | None:
    # The first to answer wins. mpirun starts its daemons by srun, so it must come first.
    launchers = from_open_mpi, from_slurm, from_torchrun, from_skypilot
    found = [launch for launcher in launchers if (launch := launcher(env))]
    # srun may start a torchrun on each node, which starts several processes in turn.
    inner = [f for f in found if f.launcher == _TORCHRUN and f.count > found[0].count]
    return next(iter(inner + found), None)


def _split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    with contextlib.suppress(ValueError):
        if host.startswith("["):
            host = str(ipaddress.IPv6Address(host.strip("[]")))
        elif not re.fullmatch(r"[\w-]+(\.[\w-]+)*\.?", host):
            raise ValueError(host)
        if 0 < int(port) < 2**16:
            return host, int(port)
    raise InputError(
        f"--coordinator_address={address} must be HOST:PORT, such as node1:29500. "
        "Give process 0's host and a free port, the same in every process."
    )


def _node_address(node: str) -> str:
    """A node's name in Slurm need not be a host name. Slurm is asked only then, to spare it."""
    with contextlib.suppress(OSError):
        socket.getaddrinfo(node, None)
        return node
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["scontrol", "show", "node", node]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
        if found := re.search(r"NodeAddr=(\S+)", shown.stdout):
            return found[1]
    return node
