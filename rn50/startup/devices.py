"""Which devices each process takes. It is settled before JAX starts, and never falls back."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from rn50.cluster import cuda, host
from rn50.config import Config
from rn50.errors import InputError
from rn50.supervision import job


class NoGpuError(InputError):
    """The config wants GPUs, and this host has none at all."""


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices that this process is to use, and the precision that suits the whole job's."""

    platform: str
    positions: tuple[int, ...]  # In the list of visible GPUs.
    kind: str
    precision: str
    hosts: int = 1
    tasks_on_host: int = 1
    cores: int = 1  # This process's share of its machine's.
    processes: int = 1
    hides_peers: bool = False  # Whether the tasks on some host see different GPUs.

    @property
    def count(self) -> int:
        """How many devices this process has."""
        return len(self.positions)

    @property
    def on_host(self) -> int:
        """How many devices all the processes on its host have."""
        return self.count * self.tasks_on_host

    @property
    def total(self) -> int:
        """How many devices the whole job has."""
        return self.count * self.processes

    def describe(self) -> str:
        """The whole job's hardware in words, such as "2 hosts x 8 devices (H100)"."""
        each, rest = divmod(self.total, self.hosts)
        if rest:  # It has lost some of a host's tasks.
            return f"{self.total} devices ({self.kind}) on {self.hosts} hosts"
        tasks = f" in {self.processes} processes" if self.processes > self.hosts else ""
        return (
            f"{self.hosts} host{'s' * (self.hosts > 1)} x {each} device{'s' * (each > 1)} "
            f"({self.kind}){tasks}"
        )


class _Task(NamedTuple):
    """What a process tells the others about the GPUs that it sees."""

    host: str
    gpus: int
    view: int  # The same for tasks that see the same GPUs.
    generation: int  # The major compute capability of its oldest GPU.


def choose(config: Config) -> Devices:
    """Agrees with the other processes on this one's devices. Every process must call it."""
    try:
        gpus, failure = [] if config.platform == "cpu" else cuda.visible_gpus(), None
    except InputError as error:  # The others are about to ask what this process has.
        gpus, failure = [], error
    launch = job.launch
    me = _Task(
        host=launch.host if launch.launcher else str(launch.process),
        gpus=len(gpus),
        view=zlib.crc32(" ".join(gpu.uuid for gpu in gpus).encode()),
        generation=min((gpu.capability[0] for gpu in gpus), default=0),
    )
    mask = host.core_mask()
    gathered = job.gather("finding devices", (me, launch.local_rank, launch.host, mask))
    tasks = [_Task(*task) for task, *_ in gathered]
    if failure:
        raise failure
    neighbours = [task for task in tasks if task.host == me.host]
    hosts = len({task.host for task in tasks})

    # A survivor keeps its own, whichever of its host's tasks are lost.
    kept = job.group.positions if job.group.generation else None
    if config.platform == "gpu" or any(task.gpus for task in tasks):
        sharers = sorted((gathered[n][1] or 0, n) for n, task in enumerate(tasks) if task == me)
        rank = [process for _, process in sharers].index(job.launch.process)
        positions = kept or _share_gpus(config.devices, me, neighbours, rank)
        _require_usable([gpus[position] for position in positions])
        platform, kind = "gpu", gpus[positions[0]].name
        best = cuda.best_precision(min(task.generation for task in tasks))
    else:
        positions = kept or range(_per_task(config.devices or len(neighbours), len(neighbours)))
        platform, kind, best = "cpu", "CPU", "float32"
    precision = best if config.precision == "auto" else config.precision
    cores = host.share_of_cores(mask, [own for *_, name, own in gathered if name == launch.host])
    job.remember(positions=list(positions))
    hides_peers = len({(task.host, task.view) for task in tasks}) > hosts
    return Devices(
        platform,
        tuple(positions),
        kind,
        precision,
        hosts,
        len(neighbours),
        cores,
        launch.count,
        hides_peers,
    )


def assumed(config: Config) -> Devices:
    """The devices that the config asks for on one host, without a look at the hardware."""
    positions = tuple(range(config.devices or 1))
    cores, processes = host.usable_cores(), job.launch.count
    return Devices("cpu", positions, "not checked", config.precision, 1, 1, cores, processes)


def _share_gpus(wanted: int | None, me: _Task, neighbours: list[_Task], rank: int) -> range:
    """Tasks that see the same GPUs divide them. One that has its own keeps them."""
    visible = sum(task.gpus for task in set(neighbours))
    if me.gpus == 0:
        plural = "a GPU" if (wanted or 1) == 1 else f"{wanted} GPUs"
        raise NoGpuError(
            f"This run wants {plural}, and this host shows none.\n"
            "  Check nvidia-smi and CUDA_VISIBLE_DEVICES. On a login node, use --dry_run; to\n"
            "  train without a GPU, --config.platform=cpu."
        )
    if (wanted or 0) > visible:
        raise InputError(
            f"This run wants {wanted} GPUs on each host, and this one shows {visible}. "
            f"Pass --config.devices={visible}: the updates stay the same."
        )
    per_task = _per_task(wanted or visible, len(neighbours))
    if per_task * neighbours.count(me) > me.gpus:
        raise InputError(
            f"{neighbours.count(me)} tasks on {me.host} need {per_task} GPUs each, and see "
            f"{me.gpus} between them. Give every task as many GPUs."
        )
    return range(rank * per_task, (rank + 1) * per_task)


def _per_task(devices: int, tasks: int) -> int:
    if devices % tasks:
        raise InputError(
            f"{tasks} tasks on this host cannot share {devices} "
            f"device{'s' if devices > 1 else ''} equally. Start one task a device or one a host, "
            "or change --config.devices."
        )
    return devices // tasks


def _require_usable(gpus: Sequence[cuda.Gpu]) -> None:
    oldest = min(gpus, key=lambda gpu: gpu.capability)
    found = f"{oldest.name} has compute capability {oldest.capability[0]}.{oldest.capability[1]}"
    if oldest.capability < cuda.PASCAL:
        raise InputError(
            f"{found}, and JAX needs 6.0 (Pascal) or later. Use a newer GPU, or "
            "--config.platform=cpu."
        )
    is_legacy = oldest.capability < cuda.TURING
    needs_cuda_13 = next(filter(cuda.has_tensor_memory, gpus), None)
    remedy = "Run `make setup CUDA=1` or `pip install 'jax[cuda12]'`"
    if is_legacy:
        remedy = f"Run `make setup CUDA=legacy` or `pip install 'jax[cuda12]' {cuda.LEGACY_CUDNN}`"
    elif needs_cuda_13:
        remedy = (
            "With driver 580 or later, run `make setup CUDA=13`, or `pip uninstall "
            f"jax-cuda12-plugin jax-cuda12-pjrt; pip install 'jax[cuda13]' '{cuda.SAFE_CUBLAS}'`"
        )
    if not cuda.jax_has_cuda():
        raise InputError(
            f"This host has a GPU ({oldest.name}), but JAX is installed without CUDA. {remedy}, "
            "or pass --config.platform=cpu."
        )
    if is_legacy and (package := cuda.package_that_needs_turing()):
        if package.startswith("jax-cuda13"):  # No install replaces it.
            remedy = f"Run `pip uninstall jax-cuda13-plugin jax-cuda13-pjrt`. {remedy}"
        raise InputError(f"{found}, which the installed {package} has dropped. {remedy}.")
    if needs_cuda_13 and (version := cuda.unsafe_cublas()):
        raise InputError(
            f"On a {needs_cuda_13.name}, cuBLAS {version} can silently corrupt data when kernels "
            f"overlap, as rn50's do. CUDA 13 with cuBLAS 13.2 has the fix. {remedy}."
        )
