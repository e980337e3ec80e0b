"""Hosts on a network of their own, whose links can be cut, narrowed and filtered.

Each host is a set of namespaces, joined by a veth pair to a bridge. All of that lies inside a
private namespace with no way out, so the machine's own network is never touched.
"""

import ctypes
import functools
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SWITCH = "10.50.0.254"  # A server that `Network.switch` runs can be reached there.

_KINDS = {"user": "-U", "net": "-n", "uts": "-u", "mnt": "-m"}
_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])


class Host(NamedTuple):
    """A host's name and address, and the process that holds its namespaces."""

    name: str
    address: str
    pid: int

    @property
    def prefix(self) -> list[str]:
        """What goes before a command that is to run on it."""
        own = "nsenter", f"--target={self.pid}", "--preserve-credentials", "--wd=."
        return [*own, *_KINDS.values()]

    def run(self, script: str) -> None:
        """Runs shell commands on it."""
        subprocess.run(
            [*self.prefix, "sh", "-ec", script], check=True, env={"PATH": _PATH}, timeout=60
        )

    def enter(self) -> None:
        """Moves this process there. It must have only one thread."""
        files = [os.open(f"/proc/{self.pid}/ns/{kind}", os.O_RDONLY) for kind in _KINDS]
        for file in files:
            if ctypes.CDLL(None, use_errno=True).setns(file, 0):
                raise OSError(ctypes.get_errno(), f"Cannot enter {self.name}")
            os.close(file)


@functools.cache
def lacks(qdisc: str = "tbf rate 1mbit burst 4k latency 1s") -> str | None:
    """Why this machine cannot build a network with that queueing discipline, or None if it can."""
    for program in ("unshare", "nsenter", "ip", "tc", "nft"):
        if not shutil.which(program, path=_PATH):
            return f"it needs {program}, from util-linux, iproute2 or nftables"
    script = "ip link add name one type veth peer name two; ip link add name br0 type bridge"
    script += f"; nft add table bridge faults; tc qdisc add dev one root {qdisc}"
    command = "unshare", "-rn", "sh", "-ec", script
    tried = subprocess.run(command, capture_output=True, text=True, env={"PATH": _PATH})
    return f"the kernel does not allow it ({tried.stderr.strip()})" if tried.returncode else None


class Network:
    """Hosts `host0`, `host1` and so on. Faults act in the switch, so no sender gets an error."""

    def __init__(self, folder: Path, count: int = 3) -> None:
        self._folder, self._holders = folder, list[subprocess.Popen[bytes]]()
        self.switch = self._host("switch", SWITCH, ["unshare", "-rnum"])
        self.switch.run(
            f"ip link add name br0 type bridge; ip address add {SWITCH}/24 dev br0; "
            "ip link set dev br0 up"
        )
        inside = [*self.switch.prefix, "unshare", "-num"]
        self.hosts = [self._host(f"host{n}", f"10.50.0.{n + 1}", inside) for n in range(count)]
        for host in self.hosts:
            self.switch.run(
                f"ip link add name {host.name} type veth peer name eth0 netns {host.pid}; "
                f"ip link set dev {host.name} master br0 up"
            )
            (folder / host.name).touch()
            host.run(  # With one segment to a packet, the MTU counts.
                f"ip address add {host.address}/24 dev eth0; "
                "ip link set dev eth0 gso_max_segs 1 up; "
                f"mount --bind {folder / host.name} /etc/hosts"
            )
        self.heal()

    def cut(self, sources: Sequence[int], targets: Sequence[int], only: str = "") -> None:
        """Drops what those hosts send to those. `only` is a condition in nftables' words."""
        ours, theirs = (
            ", ".join(self.hosts[n].address for n in side) for side in (sources, targets)
        )
        self._drop("forward", f"ip saddr {{ {ours} }} ip daddr {{ {theirs} }} {only}")

    def part(self, side: Sequence[int], only: str = "") -> None:
        """Cuts those hosts off from the rest, both ways. All still reach the switch's servers."""
        rest = [number for number in range(len(self.hosts)) if number not in side]
        self.cut(side, rest, only)
        self.cut(rest, side, only)

    def open_only(self, number: int, port: int) -> None:
        """Puts a host behind a firewall that lets only one TCP port through."""
        # As sets, since nft would merge two plain comparisons into one that means something else.
        self.part([number], f"tcp sport != {{ 0, {port} }} tcp dport != {{ 0, {port} }}")

    def vanish(self, number: int) -> None:
        """Cuts a host off from everything, with no reset."""
        self.part([number])
        self._drop("input", f"ip saddr {self.hosts[number].address}")
        self._drop("output", f"ip daddr {self.hosts[number].address}")

    def shape(self, number: int, qdisc: str) -> None:
        """Gives the link to a host a queueing discipline of tc's, such as `netem delay 50ms`."""
        self.switch.run(f"tc qdisc replace dev {self.hosts[number].name} root {qdisc}")

    def lower_mtu(self, number: int) -> None:
        """Has the switch silently drop a host's larger packets."""
        self.switch.run(f"ip link set dev {self.hosts[number].name} mtu 1000")

    def resolve_own_name(self, number: int, address: str) -> None:
        """Has a host find its own name at that address, as Debian's do at 127.0.1.1."""
        own = self.hosts[number]
        lines = (f"{address if host == own else host.address} {host.name}\n" for host in self.hosts)
        (self._folder / own.name).write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def add_dead_end(self, number: int) -> None:
        """Gives a host an interface that leads nowhere, and has its name resolve to that."""
        self.hosts[number].run(
            '[ -n "$(ip link show type bridge)" ] || ip link add name docker0 type bridge; '
            "ip address replace 172.17.0.1/16 dev docker0; ip link set dev docker0 up"
        )
        self.resolve_own_name(number, "172.17.0.1")

    def heal(self) -> None:
        """Undoes every fault, except that a dead end stays unused."""
        steps = ["nft flush ruleset", "nft add table bridge faults"]
        for hook in ("forward", "input", "output"):
            steps += [
                f"nft 'add chain bridge faults {hook} {{ type filter hook {hook} priority 0; }}'"
            ]
        for number, host in enumerate(self.hosts):
            steps += [f"ip link set dev {host.name} mtu 1500"]
            steps += [f"tc qdisc replace dev {host.name} root pfifo limit 10000"]
            self.resolve_own_name(number, host.address)
        self.switch.run("; ".join(steps))

    def close(self) -> None:
        """Lets go of the namespaces."""
        for holder in self._holders:
            with holder:
                holder.kill()

    def _drop(self, hook: str, condition: str) -> None:
        self.switch.run(f"nft 'add rule bridge faults {hook} {condition} drop'")

    def _host(self, name: str, address: str, prefix: list[str]) -> Host:
        """`cat` holds its namespaces, and ends when this process does."""
        script = f"hostname {name}; ip link set dev lo up; echo; exec cat"
        pipe = subprocess.PIPE
        holder = subprocess.Popen(
            [*prefix, "sh", "-ec", script], stdin=pipe, stdout=pipe, env={"PATH": _PATH}
        )
        self._holders.append(holder)
        if not (holder.stdout and holder.stdout.readline()):
            raise OSError(f"Cannot make the namespaces of {name}.")
        return Host(name, address, holder.pid)
