"""Quick checks of one host. Training shows their warnings, and `rn50 doctor` shows them all."""

import math
import os
import resource
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rn50.cluster import host, nvml
from rn50.cluster.network import interfaces
from rn50.config import Config
from rn50.errors import InputError
from rn50.startup import transport
from rn50.startup.devices import Devices
from rn50.supervision import job

CORES_PER_GPU = 8  # The fewest that draw no warning.

_SYS = Path("/sys")
_SHARED_MEMORY = Path("/dev/shm")
_ENOUGH_SHARED_MEMORY = 2**30
_ENOUGH_LOCKED_MEMORY = 2**30


class Finding(NamedTuple):
    """The result of one check: its name, what it found, and what to do if that is a problem."""

    check: str
    found: str
    remedy: str | None = None  # None if all is well.
    fatal: bool = False

    @property
    def level(self) -> str:
        """`ok`, `warning` or `error`."""
        return "error" if self.fatal else "warning" if self.remedy else "ok"


def before_training(config: Config, devices: Devices, more: Iterable[Finding] = ()) -> list[str]:
    """Checks this host, and returns the warnings that no earlier process has given.

    It raises `InputError` for what cannot work. `more` are the caller's own findings.
    """
    problems = [found for found in (*of_host(config, devices), *more) if found.remedy]
    for finding in problems:
        if finding.fatal:
            raise InputError(f"{finding.found} {finding.remedy}")
    own = [f"{job.launch.host}: {finding.found} {finding.remedy}" for finding in problems]
    earlier = job.gather("warnings", own)[: job.launch.process]
    return [text for text in own if not any(text in others for others in earlier)]


def of_host(config: Config, devices: Devices) -> Iterator[Finding]:
    """Checks this host's cores, memory, network and GPUs.

    Where training uses no NCCL, NCCL's needs are reported but draw no warning.
    """
    on_gpu = devices.platform == "gpu"
    uses_nccl = on_gpu and devices.total > 1
    between_hosts = on_gpu and devices.hosts > 1
    nccl = transport.users_settings() | transport.configured(config.network)
    adapters = sorted(path.name for path in _SYS.glob("class/infiniband/*"))
    uses_infiniband = between_hosts and bool(adapters) and nccl.get("NCCL_IB_DISABLE") != "1"
    data = config.data
    streams = data.source_at(data.train_size) != "devices"

    yield _cores(devices, matters=on_gpu and streams and data.path != "synthetic")
    yield Finding("host memory", f"{host.read_memory()} in use.")
    yield _shared_memory(matters=uses_nccl)
    yield _locked_memory(matters=uses_infiniband)
    yield _interfaces(config.network.interface, nccl.get("NCCL_SOCKET_IFNAME"))
    yield _infiniband(adapters, config.network.ib_adapter)
    gpus = nvml.inspect() if on_gpu else []
    own = [gpu for position, gpu in enumerate(gpus) if position in devices.positions]
    yield from map(_gpu, own)
    if len(gpus) > 1:
        yield _peer_access(gpus)
    yield _numa(own)


def _cores(devices: Devices, matters: bool) -> Finding:
    each = devices.cores / devices.count
    remedy = "Decoding photos may starve them. Ask for more with sbatch --cpus-per-task."
    few = matters and each < CORES_PER_GPU
    return Finding("cores", f"The cores for each device number {each:g}.", remedy if few else None)


def _shared_memory(matters: bool) -> Finding:
    free = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else 0
    remedy = "NCCL can crash with so little. Start Docker with --shm-size=1g or --ipc=host."
    low = matters and free < 0.9 * _ENOUGH_SHARED_MEMORY
    found = f"{_SHARED_MEMORY} has {free / 2**20:,.0f} MiB free."
    return Finding("shared memory", found, remedy if low else None)


def _locked_memory(matters: bool) -> Finding:
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    limit = math.inf if soft == resource.RLIM_INFINITY else soft
    shown = "unlimited" if limit == math.inf else f"limited to {limit / 2**10:,.0f} KiB"
    remedy = (
        "InfiniBand needs more. Use `ulimit -l unlimited`, sbatch --propagate=NONE, or Docker's "
        "--ulimit memlock=-1."
    )
    low = matters and limit < _ENOUGH_LOCKED_MEMORY
    return Finding("locked memory", f"Locked memory is {shown}.", remedy if low else None)


def _interfaces(configured: str | None, wanted: str | None) -> Finding:
    up = interfaces()
    found = f"The interfaces that are up are {', '.join(up) or 'none'}."
    if wanted and not any(_matches(name, wanted) for name in up):
        from_config = wanted == f"={configured}"
        asked = f"network.interface={configured}" if from_config else f"NCCL_SOCKET_IFNAME={wanted}"
        remedy = "Name the one that joins the hosts."
        return Finding("interfaces", f"{asked} matches nothing. {found}", remedy, fatal=from_config)
    return Finding("interfaces", found)


def _matches(name: str, wanted: str) -> bool:
    """NCCL's rule: a list of prefixes. A leading ^ excludes them, and a = makes them exact."""
    names = wanted.removeprefix("^")
    exact, entries = names.startswith("="), tuple(names.removeprefix("=").split(","))
    return (name in entries if exact else name.startswith(entries)) != wanted.startswith("^")


def _infiniband(adapters: list[str], configured: str | None) -> Finding:
    found = f"The InfiniBand adapters are {', '.join(adapters) or 'none'}."
    names = [entry.partition(":")[0] for entry in configured.split(",")] if configured else []
    if absent := [name for name in names if name not in adapters]:
        found = f"network.ib_adapter names {absent[0]}, which is absent. {found}"
        return Finding("InfiniBand", found, "Name one of them, or set network.tcp.", fatal=True)
    return Finding("InfiniBand", found)


def _gpu(gpu: nvml.GpuHealth) -> Finding:
    if gpu.uncorrected_errors or gpu.needs_reset:
        found = f"{gpu.name} has faulty memory ({gpu.uncorrected_errors} uncorrected errors)."
        return Finding("GPU", found, "Have it reset or replaced, and use another host meanwhile.")
    if gpu.slowdowns:
        found = f"{gpu.name} is throttled ({gpu.slowdowns}), and would slow all the others."
        return Finding("GPU", found, "Check its cooling and its power supply.")
    if (gpu.memory_in_use or 0) > 0.1:
        found = f"{gpu.name} already has {gpu.memory_in_use:.0%} of its memory in use."
        return Finding("GPU", found, "Find the other process with nvidia-smi, or use another GPU.")
    return Finding("GPU", f"{gpu.name} reports no errors and no throttling.")


def _peer_access(gpus: list[nvml.GpuHealth]) -> Finding:
    marks = {True: "y", False: "n", None: "?"}
    matrix = " ".join("".join(marks[reached] for reached in gpu.reaches) for gpu in gpus)
    remedy = "NCCL goes through host memory there, which is slower. See nvidia-smi topo -m."
    return Finding(
        "peer access", f"Peer access, by rows: {matrix}.", remedy if "n" in matrix else None
    )


def _numa(gpus: list[nvml.GpuHealth]) -> Finding:
    nodes = sorted(_SYS.glob("devices/system/node/node[0-9]*"))
    cores = os.sched_getaffinity(0)
    near = {node.name[4:] for node in nodes if any((node / f"cpu{c}").exists() for c in cores)}
    found = f"This process runs on NUMA node {', '.join(sorted(near)) or '0'}."
    for gpu in gpus:
        placement = _SYS / f"bus/pci/devices/{gpu.bus_id}/numa_node"
        node = placement.read_text().strip() if placement.exists() else "-1"
        if near and node not in (*near, "-1"):
            remedy = "Copies cross sockets. Ask for sbatch --gres-flags=enforce-binding."
            return Finding("NUMA", f"{found} {gpu.name} is on node {node}.", remedy)
    return Finding("NUMA", found)
