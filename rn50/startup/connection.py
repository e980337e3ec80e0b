"""From chosen devices to a running JAX whose all-reduce is known to work.

As a program, it is the check of one all-reduce that `transport` can kill.
"""

import dataclasses
import json
import os
import sys
import time
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rn50 import paths
from rn50.cluster.host import die_with
from rn50.config import NetworkConfig
from rn50.errors import InputError
from rn50.startup import runtime, transport
from rn50.startup.devices import Devices
from rn50.startup.transport import AllReduce
from rn50.supervision import job

_AXIS = "devices"
_PERIOD = 13  # Small whole numbers, so that float32 sums them exactly in any order.


def connect(
    devices: Devices, network: NetworkConfig, gradient_size: int
) -> tuple[list[jax.Device], transport.AllReduce | None]:
    """Starts JAX, and checks an all-reduce of `gradient_size` numbers over all devices.

    Returns this process's devices, and the check's result unless the job has only one device.
    """
    trial = None
    several = devices.total > 1
    if several and devices.platform == "gpu":
        os.environ.update(transport.configured(network))
        extra, trial = transport.settle(
            lambda extra: try_in_child(devices, gradient_size, extra, network.check_timeout),
            network.strict,
            devices.hides_peers,
        )
        os.environ.update(extra)

    coordinator = runtime.find_coordinator()
    job.phase("starting JAX", on_devices=True)
    local_devices = runtime.start(devices, coordinator)
    if several and trial is None:
        job.phase("checking the all-reduce", on_devices=True)
        trial = all_reduce(gradient_size, repeats=2)
        if trial.problem:
            raise InputError(f"The all-reduce check {trial.problem}. Take this host out of use.")
    return local_devices, trial


def try_in_child(
    devices: Devices, elements: int, extra: transport.Environment, seconds: float
) -> transport.AllReduce:
    """Tries one all-reduce in a child process, with the `extra` NCCL variables.

    NCCL reads its settings once, and a hung call never returns, so each try needs a process.
    """
    request = os.getpid(), dataclasses.asdict(devices), runtime.find_coordinator(), elements
    command = [sys.executable, "-P", "-m", __name__, json.dumps(request)]
    path = {"PYTHONPATH": os.pathsep.join([str(paths.PACKAGE.parent), *sys.path])}
    return transport.run_killably(command, extra | path, seconds)


def all_reduce(elements: int, repeats: int = 3) -> AllReduce:
    """Sums `elements` float32 numbers over all devices. Every process must call it."""
    terms = np.outer(np.arange(1, jax.device_count() + 1), np.arange(_PERIOD)) % _PERIOD

    def tiled(period: jax.Array) -> jax.Array:
        return period.astype(jnp.float32)[jnp.arange(elements) % _PERIOD]

    fill = jax.pmap(lambda _: tiled(jnp.asarray(terms)[lax.axis_index(_AXIS)]), _AXIS)
    reduce = jax.pmap(lambda values: lax.psum(values, _AXIS), _AXIS)
    count_wrong = jax.pmap(lambda sums: jnp.sum(sums != tiled(jnp.asarray(terms.sum(0)))), _AXIS)

    values = jax.block_until_ready(fill(np.zeros(jax.local_device_count())))
    seconds, wrong = [], 0
    for _ in range(repeats):
        start = time.perf_counter()
        sums = jax.block_until_ready(reduce(values))
        seconds.append(time.perf_counter() - start)
        wrong += int(np.sum(jax.device_get(count_wrong(sums))))
    return AllReduce("gave a wrong sum" if wrong else None, min(seconds))


def _main(request: str, reply_file: str) -> None:
    parent, devices, coordinator, elements = json.loads(request)
    die_with(parent)
    try:
        runtime.start(Devices(**devices), coordinator and runtime.Coordinator(*coordinator))
        Path(reply_file).write_text(json.dumps(all_reduce(elements)))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # JAX's exit handler would wait for the others, and this would pass for a hang.


if __name__ == "__main__":
    _main(*sys.argv[1:])
