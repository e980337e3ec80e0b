"""This host's network interfaces, addresses and ports."""

import ipaddress
import socket

import psutil

VIRTUAL_INTERFACES = ("docker", "br-", "virbr", "veth", "cni", "flannel", "cali", "tun")


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up and has any."""
    states, families = psutil.net_if_stats(), (socket.AF_INET, socket.AF_INET6)
    found = {
        name: [own.address for own in addresses if own.family in families]
        for name, addresses in psutil.net_if_addrs().items()
    }
    return {
        name: own for name, own in found.items() if own and name in states and states[name].isup
    }


def is_hidden(address: str) -> bool:
    """Whether an address of this host's is one that other hosts do not reach it by."""
    virtual = (own for name, own in interfaces().items() if name.startswith(VIRTUAL_INTERFACES))
    return ipaddress.ip_address(address).is_loopback or any(address in own for own in virtual)


def free_port(address: str) -> int:
    """A port on which nothing listens now, at that address of this host's."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as placeholder:
        return int(placeholder.getsockname()[1])


def join_address(host: str, port: int) -> str:
    """`HOST:PORT`, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
