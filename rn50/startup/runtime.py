"""Starts JAX on the chosen devices, joined to the other processes and with its compile cache."""

import contextlib
import functools
import logging
import os
import platform
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import jax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

from rn50 import paths
from rn50.cluster.network import free_port, join_address
from rn50.errors import InputError
from rn50.startup import environment
from rn50.startup.devices import Devices
from rn50.supervision import job

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


class Coordinator(NamedTuple):
    """Where JAX's own coordination service listens, and this process's place in it."""

    address: str
    process: int
    processes: int
    own_address: str  # By which the others reach this process.


def find_coordinator() -> Coordinator | None:
    """Where JAX's coordination service is to listen, or None in a job of one process.

    Process 0 picks a free port, so that the user has only the arbiter's to think of.
    """
    if job.launch.count == 1:
        return None
    host, port = job.group.peers[0].address, 0
    if job.is_leader():
        port = free_port(host)
    address = join_address(host, job.from_leader("coordinator's port", port))
    own = job.group.peers[job.launch.process].address
    return Coordinator(address, job.launch.process, job.launch.count, own)


def start(
    devices: Devices, coordinator: Coordinator | None = None, cached: bool = True
) -> list[jax.Device]:
    """Starts JAX, and returns this process's devices. Nothing may have used JAX before."""
    on_gpu = devices.platform == "gpu"
    jax.config.update("jax_platforms", "cuda,cpu" if on_gpu else "cpu")
    if on_gpu:
        environment.set_gpu_defaults(os.environ)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, devices.positions)))
    else:
        environment.add_xla_flags(os.environ, environment.CPU_FLAGS)
        jax.config.update("jax_num_cpu_devices", devices.count)
    if devices.precision == "float32":  # Or Ampere and later would round matmuls to 10 bits.
        jax.config.update("jax_default_matmul_precision", "highest")
    if cached and may_compile_apart(devices):
        _use_compile_cache(devices.platform)
    if coordinator is not None:
        _join(coordinator, devices)
    try:
        return list(jax.local_devices())
    except RuntimeError as error:
        raise InputError(
            f"JAX cannot start on the {devices.platform.upper()}: {error}\n"
            "Check that nvidia-smi works, and that LD_LIBRARY_PATH holds no other CUDA libraries."
        ) from error


def may_compile_apart(devices: Devices) -> bool:
    """Whether the processes may come by a program differently: from a cache, or in another order.

    On CPUs only process 0 finds its programs in the cache. From JAX 0.11, the all-reduces of a
    program from there and of one that is newly compiled wait for each other for ever.
    """
    return devices.platform == "gpu" or devices.processes == 1 or jax.__version_info__ < (0, 11)


def keep_off_gpus() -> None:
    """Keeps JAX on the CPU, for light work that should not take a GPU's memory from a run."""
    jax.config.update("jax_platforms", "cpu")


class _CacheRepairer(logging.Handler):
    """Deletes an entry that JAX warns of, since JAX never writes over one.

    The warning names only the program, so that program's other entries go too. It comes before the
    compiling, whose result is then stored.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        if (found := _UNREADABLE.search(record.getMessage())) and jax.process_index() == 0:
            with contextlib.suppress(OSError):
                for entry in self._folder.glob(f"{found[1]}-*-cache"):
                    entry.unlink()


def _join(coordinator: Coordinator, devices: Devices) -> None:
    host = coordinator.address.rpartition(":")[0].strip("[]")
    os.environ["no_grpc_proxy"] = host  # noqa: SIM112 - gRPC would go through a web proxy.
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator.address,
        coordinator.processes,
        coordinator.process,
        local_device_ids=list(devices.positions) if devices.platform == "gpu" else None,
        cluster_detection_method="deactivate",  # It would give each task one GPU.
        coordinator_bind_address=coordinator.address,
        initialization_timeout=environment.NEVER,
        heartbeat_timeout_seconds=environment.NEVER,
    )
    # GPU jobs start the CPU back end too. It would give a slow host 2 and 5 minutes.
    for topology in ("local", "global"):
        jax.config.update(
            f"jax_cpu_get_{topology}_topology_timeout_minutes", environment.NEVER // 60
        )
    # Gloo would take the address of the host's name, which may be loopback or lead nowhere.
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, coordinator.own_address)
    make_client = functools.partial(xla_bridge.make_cpu_client, gloo)
    xla_bridge.register_backend_factory("cpu", make_client, fail_quietly=False)


def _use_compile_cache(platform_name: str) -> None:
    """Switches the cache on, unless the user has their own. One that fails costs only time."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    # Code for one CPU may not run on another, and hosts often share a home folder.
    name = "gpu" if platform_name == "gpu" else f"cpu-{_cpu_features():08x}"
    folder = paths.cache_dir("compiled") / name
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # XLA would write its own caches there too, and fail outright where it cannot.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    logging.getLogger("py.warnings").addHandler(_CacheRepairer(folder))


def _cpu_features() -> int:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return zlib.crc32((platform.machine() + features).encode())
