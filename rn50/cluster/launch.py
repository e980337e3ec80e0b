"""Which process this is, of how many, and where they meet: from flags, Slurm or Open MPI."""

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

from rn50.errors import InputError

_PORTS = range(20000, 32000)  # Below those that Linux hands to outgoing connections.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps.
_LOOPBACK = "127.0.0.1"


@dataclasses.dataclass(frozen=True)
class Launch:
    process: int = 0
    count: int = 1
    host: str = dataclasses.field(default_factory=socket.gethostname)
    launcher: str | None = None  # With none, each process counts as a host of its own.
    coordinator: str | None = _LOOPBACK  # None if process 0 is to write it in `meeting_file`.
    port: int = 0
    meeting_file: Path | None = None

    @property
    def name(self) -> str:
        return f"Process {self.process} on {self.host}"

    def coordinator_host(self) -> str:
        """Raises `OSError` while process 0 has not yet said where it is."""
        if self.coordinator is not None:
            return self.coordinator
        assert self.meeting_file is not None
        if self.process == 0:
            return self.host
        os.listdir(self.meeting_file.parent)  # Makes NFS forget that the file was absent.
        return self.meeting_file.read_text()

    def listening_host(self) -> str:
        """The one address at which the others reach process 0."""
        name = self.coordinator_host()
        address = str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
        # Many systems map a host's own name to loopback, which hides the address that others know.
        if ipaddress.ip_address(address).is_loopback and name not in (address, "localhost"):
            return "0.0.0.0"
        return address


def detect(
    address: str | None = None,
    count: int | None = None,
    process: int | None = None,
    env: Mapping[str, str] = os.environ,
) -> Launch:
    """The three flags win over a launcher. The address alone only changes where its tasks meet."""
    if count is None and process is None:
        # mpirun starts its daemons through srun, so its tasks inherit Slurm's variables too.
        launch = _from_open_mpi(env) or _from_slurm(env)
        if address is None:
            return launch or Launch()
        if launch is not None:
            host, port = _split_address(address)
            return dataclasses.replace(launch, coordinator=host, port=port, meeting_file=None)
    if address is None or count is None or process is None:
        raise InputError(
            "--coordinator_address, --num_processes and --process_id go together. Give all three, "
            "or none under srun or mpirun."
        )
    if not 0 <= process < count:
        raise InputError(
            f"--process_id={process} does not fit --num_processes={count}. "
            "Number the processes from 0, and count them all."
        )
    host, port = _split_address(address)
    return Launch(process, count, coordinator=host, port=port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def first_node(node_list: str) -> str:
    """`r[1-2]n[01-04],other` gives `r1n01`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _from_slurm(env: Mapping[str, str]) -> Launch | None:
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
        coordinator=_LOOPBACK if first == nodes else _node_address(first),
        port=_port(f"{env.get('SLURM_JOB_ID')}.{step}"),
    )


def _from_open_mpi(env: Mapping[str, str]) -> Launch | None:
    if "OMPI_COMM_WORLD_SIZE" not in env:
        return None
    count = int(env["OMPI_COMM_WORLD_SIZE"])
    port = _port(job := env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", ""))
    launch = Launch(int(env["OMPI_COMM_WORLD_RANK"]), count, launcher="mpirun", port=port)
    if int(env.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1)) == count:
        return launch
    # Open MPI does not tell a task where rank 0 is, but starts them all in one folder.
    meeting_file = Path.cwd() / f".rn50-{zlib.crc32(job.encode()):08x}"
    return dataclasses.replace(launch, coordinator=None, meeting_file=meeting_file)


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


def _port(job: str) -> int:
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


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
