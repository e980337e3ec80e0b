"""A real two-node Slurm from Debian's packages, in network and mount namespaces of its own."""

import contextlib
import os
import shlex
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import jobs

NODES = {"node1": "127.0.0.1", "node2": "127.0.0.2"}


def require(*programs, root=True):
    """CI must not pass by skipping."""
    missing = [name for name in programs if not shutil.which(name)]
    if missing or (root and os.geteuid() != 0):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"needs root and {', '.join(programs)}; as root, its make target installs them")


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self._write_files()
        script = f"""
            set -e
            ip link set lo up
            ip address add 127.0.0.2/8 dev lo  # Slurm resolves nothing with only 127.0.0.1.
            mount --bind {folder}/hosts /etc/hosts
            munged -F --force --key-file={folder}/key --socket={folder}/munge.socket \
                --pid-file={folder}/munged.pid --seed-file={folder}/seed &
            until [ -S {folder}/munge.socket ]; do sleep 0.1; done
            slurmctld -D -c & slurmd -D -N node1 & slurmd -D -N node2 &
            touch {folder}/up
            wait"""
        self._env = {"SLURM_CONF": folder / "slurm.conf", "RN50_PYTHON": sys.executable}
        self._daemons = jobs.Task(["unshare", "-n", "-m", "sh", "-c", script], self._env)
        jobs.started.remove(self._daemons)  # It outlives each test.

    def wait_until_ready(self):
        jobs.wait_for((self.folder / "up").exists, self._daemons, seconds=60)
        idle = ["idle"] * len(NODES)
        sinfo = "sinfo", "-Nh", "--partition=usual", "--format=%T"
        jobs.wait_for(lambda: self.start(*sinfo).wait().out.split() == idle, pause=0.3)

    def start(self, *command, env=None):
        enter = "nsenter", f"--target={self._daemons.process.pid}", "--net", "--mount", "--wd=."
        return jobs.Task([*enter, *command], self._env | (env or {}))

    def run(self, *command, **options):
        return self.start(*command, **options).expect().out.strip()

    def submit(self, options, *arguments, env=None):
        """The shipped script, unedited. These nodes have no GPUs."""
        site = f"--gres=none --cpus-per-task=1 --chdir={jobs.ROOT} {options}"
        output = f"--output={self.folder}/job-%j.out"
        script = jobs.ROOT / "scripts/train.sbatch"
        return self.run(
            "sbatch", "--parsable", output, *shlex.split(site), script, *arguments, env=env
        )

    def output(self, job):
        return (self.folder / f"job-{job}.out").read_text()

    def show(self, job):
        fields = self.run("scontrol", "--oneliner", "show", "job", job).split()
        return dict(field.partition("=")[::2] for field in fields)

    def drain(self, until=lambda: False):
        """Waits until no job is left."""
        jobs.wait_for(lambda: not self.run("squeue", "-h") or until(), pause=0.5, seconds=400)

    def stop(self):
        """Step daemons detach, so they are found by the namespace that was made here."""
        ours = os.readlink(f"/proc/{self._daemons.process.pid}/ns/net")
        if ours != os.readlink("/proc/self/ns/net"):
            for process in psutil.process_iter():
                with contextlib.suppress(OSError, psutil.Error):
                    if os.readlink(f"/proc/{process.pid}/ns/net") == ours:
                        process.kill()
        self._daemons.end()

    def _write_files(self):
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        names = "".join(f"{address} {node}\n" for node, address in NODES.items())
        (folder / "hosts").write_text(f"127.0.0.1 localhost {host}\n{names}")
        nodes = "\n".join(
            f"NodeName={node} NodeHostname={host} NodeAddr={address} Port={17001 + number} "
            "CPUs=4 RealMemory=8192"
            for number, (node, address) in enumerate(NODES.items())
        )
        settings = f"""
            ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmUser=root
            AuthInfo=socket={folder}/munge.socket,cred_expire=10
            StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool-%n
            SlurmctldPidFile={folder}/slurmctld.pid SlurmdPidFile={folder}/slurmd-%n.pid
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
            SelectType=select/cons_tres GresTypes=gpu ReturnToService=2 KillWait=30
            SchedulerParameters=sched_interval=2 SlurmdParameters=config_overrides
            PreemptType=preempt/partition_prio PreemptMode=REQUEUE MailProg=/bin/true""".split()
        partitions = [
            "NodeName=gpu[1-2] NodeAddr=127.0.0.3,127.0.0.4 CPUs=128 RealMemory=1000000 Gres=gpu:8",
            "PartitionName=gpu Nodes=gpu[1-2]",  # These never come up, so its jobs only queue.
            "PartitionName=usual Nodes=node[1-2] Default=YES PriorityTier=1",
            "PartitionName=urgent Nodes=node[1-2] PriorityTier=2",
        ]
        (folder / "slurm.conf").write_text("\n".join([*settings, nodes, *partitions, ""]))


@contextlib.contextmanager
def cluster():
    require("slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter")
    with tempfile.TemporaryDirectory(prefix="slurm") as folder:  # Short, for its sockets' names.
        slurm = Slurm(Path(folder))
        try:
            slurm.wait_until_ready()
            yield slurm
        finally:
            slurm.stop()
