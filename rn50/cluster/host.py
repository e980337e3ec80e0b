"""This host: its cores, its memory, its processes and the installed software."""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import os
import platform
import signal
import sys
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import psutil

from rn50 import paths

# For cgroup v2 and v1: the limit's file, and the counts that the kernel cannot reclaim.
_CGROUP_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_PACKAGES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorflow", "tensorflow-cpu"),
    *("nvidia-cublas-cu12", "nvidia-cudnn-cu12", "nvidia-nccl-cu12"),
    *("nvidia-cublas", "nvidia-cudnn-cu13", "nvidia-nccl-cu13"),
)
_PR_SET_PDEATHSIG = 1


class Memory(NamedTuple):
    """Bytes of host memory in use, and their limit."""

    used: int
    limit: int

    @property
    def free(self) -> int:
        """The bytes that are left under the limit."""
        return self.limit - self.used

    @property
    def fraction(self) -> float:
        """The fraction of the limit that is in use."""
        return self.used / self.limit

    def __str__(self) -> str:
        return f"{self.used / 2**30:.1f} of {self.limit / 2**30:.1f} GiB"


def read_memory(root: Path = Path("/")) -> Memory:
    """The memory reading that is nearest its limit: the host's, or that of a cgroup above us."""
    host = psutil.virtual_memory()
    readings = [Memory(host.total - host.available, host.total)]
    with contextlib.suppress(OSError, ValueError):  # psutil knows nothing of cgroups.
        readings += [reading for reading in _cgroups(root) if reading.limit < host.total]
    return min(readings, key=lambda reading: reading.free)


def serve(parent: int) -> None:
    """Sets up a child that does one task for `parent`, and leaves the signals to that."""
    die_with(parent)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    paths.import_own_input_pipeline()


def usable_cores() -> int:
    """The cores that this process may use, which a scheduler or a container may have limited."""
    cores = len(os.sched_getaffinity(0))
    limit = Path("/sys/fs/cgroup/cpu.max")  # What `docker run --cpus` sets.
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, max(1, round(int(quota) / int(period))))


def core_mask() -> int:
    """A bit for each core that this process may run on."""
    return sum(1 << core for core in os.sched_getaffinity(0))


def share_of_cores(own: int, everyones: Sequence[int]) -> int:
    """One process's cores, from its `core_mask` and those of all on its machine, itself included.

    A core that several may run on is divided among them.
    """
    cores = [core for core in range(own.bit_length()) if own >> core & 1]
    share = sum(Fraction(1, sum(mask >> core & 1 for mask in everyones)) for core in cores)
    return max(1, int(share * usable_cores() / len(cores)))


def environment() -> dict[str, str]:
    """The host, the package versions and the variables that a run records at each start."""
    facts = {"Host": f"{platform.node()}, {platform.platform()}, {usable_cores()} cores"}
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    facts["Software"] = ", ".join(versions)
    named = ("NCCL_", "XLA_", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "SLURM_JOB_NODELIST")
    return facts | {
        name: value for name, value in sorted(os.environ.items()) if name.startswith(named)
    }


def source_hash() -> str:
    """A short hash of rn50's Python files, by which two hosts or two starts compare their code."""
    root = paths.PACKAGE.parent
    digest = hashlib.sha256()
    for package in ("input_pipeline", "rn50"):
        for path in sorted((root / package).rglob("*.py")):
            if path.parent != root / "rn50/configs":  # Only a wheel has them there.
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def die_with(parent: int) -> None:
    """Has the kernel kill this process when `parent` ends, however it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _cgroups(root: Path) -> Iterator[Memory]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, keys = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with contextlib.suppress(OSError, ValueError):  # No such level, or its limit is "max".
                limit = int((folder / limit_file).read_text())
                counts = _counts(folder / "memory.stat")
                yield Memory(sum(counts.get(key, 0) for key in keys), limit)


def _counts(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}
