"""Facts about this host and this installation."""

import hashlib
import os
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may use, which a scheduler or a container may have limited."""
    cores = len(os.sched_getaffinity(0))
    limit = Path("/sys/fs/cgroup/cpu.max")  # What `docker run --cpus` sets.
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, max(1, round(int(quota) / int(period))))


def cores_for_task(tasks_on_host: int) -> int:
    """Tasks that are not bound to cores of their own share the host's."""
    unbound = len(os.sched_getaffinity(0)) == os.cpu_count()
    return max(1, usable_cores() // tasks_on_host) if unbound else usable_cores()


def source_hash() -> str:
    """Of both packages' Python files, wherever they are installed."""
    root = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for package in ("input_pipeline", "rn50"):
        for path in sorted((root / package).rglob("*.py")):
            if path.parent != root / "rn50/configs":  # Only a wheel has them there.
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
