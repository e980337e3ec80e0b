"""Finds NCCL settings under which an all-reduce works, before a run depends on it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rn50 import text
from rn50.cluster.network import VIRTUAL_INTERFACES, interfaces
from rn50.config import NetworkConfig
from rn50.errors import InputError
from rn50.supervision import job

Environment = dict[str, str]

# From the cheapest to the costliest. Each is tried on top of those before it.
_FALLBACKS = (
    {"NCCL_P2P_DISABLE": "1"},  # Peer-to-peer, which PCIe ACS or an IOMMU can break.
    {"NCCL_NET_GDR_LEVEL": "LOC"},  # GPUDirect RDMA.
    {"NCCL_SHM_DISABLE": "1"},  # Shared memory.
    {"NCCL_IB_DISABLE": "1"},  # InfiniBand and RoCE.
)
_HIDDEN = (
    "The tasks on a host cannot see each other's GPUs, which breaks peer-to-peer. Slurm's "
    "--gpus-per-task and --gpu-bind do that."
)
_SHOW_THEM = "ask for --gres=gpu:N instead, or add --gpu-bind=none"

# A Python exception, or a fatal line of XLA's log.
_ERROR_LINE = re.compile(r"^(?:[\w.]+(?:Error|Exception)\b.*|F\d{4} .*|.* F \S+:\d+\] .*)", re.M)
_OF_A_TRANSPORT = re.compile(r"nccl|gloo|socket|connect|\bpeer|DEADLINE_EXCEEDED", re.IGNORECASE)
_OF_A_DEVICE = re.compile(r"out.of.memory|JAX cannot start", re.IGNORECASE)


class AllReduce(NamedTuple):
    """The result of one all-reduce check. `problem` follows the words "The all-reduce"."""

    problem: str | None
    seconds: float = 0.0
    warning: str | None = None  # If it passed only with a fallback.
    is_local: bool = False  # Whether it failed for a cause that no transport would change.

    @property
    def hung(self) -> bool:
        """Whether it ran past its deadline, as against crashing or giving a wrong sum."""
        return (self.problem or "").startswith("hung")


def users_settings(env: Mapping[str, str] = os.environ) -> Environment:
    """The NCCL variables that the user has set, in NCCL's two files or in the environment."""
    found: Environment = {}
    for name in ("/etc/nccl.conf", env.get("NCCL_CONF_FILE", "~/.nccl.conf")):
        path = Path(os.path.expanduser(name))
        if os.access(path, os.R_OK):
            pairs = (line.strip().partition("=") for line in path.read_text().splitlines())
            found |= {key: value for key, _, value in pairs}
    return {key: value for key, value in {**found, **env}.items() if key.startswith("NCCL_")}


def configured(network: NetworkConfig) -> Environment:
    """The config's `network` section as NCCL variables, less those that are already set."""
    interface = network.interface or _better_interface()
    wanted = {
        # A leading "=" asks for that exact name. Without it, mlx5_1 would match mlx5_10.
        "NCCL_SOCKET_IFNAME": interface and f"={interface}",
        "NCCL_IB_HCA": network.ib_adapter and f"={network.ib_adapter}",
        "NCCL_IB_DISABLE": "1" if network.tcp else None,
        "NCCL_NET": "Socket" if network.tcp else None,  # Or a plug-in could still take over.
    }
    return {key: value for key, value in wanted.items() if value and key not in os.environ}


def settle(
    attempt: Callable[[Environment], AllReduce], strict: bool, hides_peers: bool = False
) -> tuple[Environment, AllReduce]:
    """Finds NCCL variables under which `attempt` passes in every process, trying each fallback.

    Returns them with the trial that passed. Raises `InputError` if none works, or if only a costly
    one does. With `hides_peers`, each task sees only its own GPUs.
    """

    def attempt_everywhere(extra: Environment) -> AllReduce:
        trials = [AllReduce(*trial) for trial in job.gather("all-reduce check", attempt(extra))]
        worst = min(
            trials, key=lambda t: (not t.problem, not t.is_local, t.hung)
        )  # A crash hangs the others.
        if len(trials) > 1 and all(trial.hung for trial in trials):
            return AllReduce(
                re.sub(r"process \d+ on \S+", "every process", str(worst.problem), count=1)
            )
        return worst

    first = attempt_everywhere({})
    if first.problem is None:
        return {}, first
    if first.is_local:
        raise InputError(
            f"The all-reduce check {first.problem}. That is no fault of the network. Its whole "
            "output is above. Check the GPUs with nvidia-smi, and the libraries with rn50 doctor."
        )

    fixed = {key for keys in job.gather("NCCL settings", list(users_settings())) for key in keys}
    extra: Environment = {}
    for fallback in _FALLBACKS:
        if fixed & fallback.keys():
            continue
        extra |= fallback
        if (trial := attempt_everywhere(extra)).problem:
            continue
        if first.hung and not (again := attempt_everywhere({})).problem:
            return {}, again  # The first try was only slow, as from cold storage.
        if extra != fallback and not attempt_everywhere(fallback).problem:
            extra = fallback
        finding = f"The all-reduce check {first.problem}, and passed with {_as_text(extra)}."
        is_of_peers = extra == _FALLBACKS[0]
        finding += f" {_HIDDEN}" * (hides_peers and is_of_peers)
        repair = _SHOW_THEM if hides_peers else "have PCIe ACS and the IOMMU checked"
        if strict or not is_of_peers:
            repair = repair if is_of_peers else "repair the interconnect (see rn50 doctor)"
            raise InputError(
                f"{finding} That setting is slower, so it is your choice: set it in the "
                f"environment and run again, or {repair}."
            )
        advice = f"Training uses that setting. For full speed, {repair}."
        return extra, trial._replace(warning=f"{finding} {advice}")
    raise InputError(
        f"The all-reduce check {first.problem}, also with {_as_text(extra) or 'your settings'}. "
        "Run rn50 doctor with NCCL_DEBUG=INFO, and check network.interface and the firewall."
        + f" {_HIDDEN} Try to {_SHOW_THEM}."
        * hides_peers
    )


def run_killably(command: Sequence[str], extra: Environment, seconds: float) -> AllReduce:
    """Runs a program that writes an `AllReduce` in the file named by one more argument."""
    with tempfile.TemporaryDirectory() as scratch:
        reply = Path(scratch, "trial.json")
        output = Path(scratch, "output")
        with output.open("wb") as file:
            env = {"NCCL_DEBUG": "WARN", **os.environ, **extra}
            child = subprocess.Popen([*command, str(reply)], stdout=file, stderr=file, env=env)
        deadline = time.monotonic() + seconds
        while child.poll() is None and time.monotonic() < deadline:
            job.phase("checking the all-reduce")  # This wait has its own deadline.
            time.sleep(0.1)
        hung = child.poll() is None
        child.kill()
        child.wait()
        said = output.read_text(errors="replace").strip()
        replied = reply.read_text() if reply.exists() else ""
    trial = AllReduce(*json.loads(replied)) if replied else _failure(said, hung, child, seconds)
    if said and (trial.problem or "NCCL_DEBUG" in os.environ):  # No run folder has a log yet.
        print(text.printable(said), file=sys.stderr)
    return trial


def _better_interface() -> str | None:
    """The interface that joins the hosts, if NCCL would pick a virtual one in its place."""
    if not job.group.peers or "NCCL_SOCKET_IFNAME" in users_settings():
        return None
    up, own = interfaces(), job.group.peers[job.launch.process].address
    # NCCL takes the first ib*, or else the first that is neither docker* nor lo.
    picked = min(up, key=lambda n: (not n.startswith("ib"), n == "lo", n.startswith("docker")))
    joining = (name for name in up if own in up[name] and name != "lo")
    return next(joining, None) if picked.startswith(VIRTUAL_INTERFACES) else None


def _failure(said: str, hung: bool, child: subprocess.Popen[bytes], seconds: float) -> AllReduce:
    """Why a child left no reply. Its last line is often JAX's note on the frames that it hides."""
    errors = _ERROR_LINE.findall(said)
    quoted = (errors or said.splitlines() or [""])[-1]
    how = f"hung for {seconds:g} s" if hung else f"crashed with status {child.returncode}"
    words = f' ("{quoted[:300]}")' if quoted else ""
    # A hang, or a crash with no error, may be anything. So may an error that names a transport.
    is_local = bool(errors) and (_OF_A_DEVICE.search(quoted) or not _OF_A_TRANSPORT.search(quoted))
    return AllReduce(
        f"{how} in {job.launch.name.lower()}{words}", is_local=not hung and bool(is_local)
    )


def _as_text(env: Environment) -> str:
    return " ".join(f"{key}={value}" for key, value in env.items())
