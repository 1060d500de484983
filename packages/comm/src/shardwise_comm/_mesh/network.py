"""Choose the network interface for host traffic, and make room for its sockets."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import resource
import socket
from pathlib import Path

import psutil

_VARIABLE = "GLOO_SOCKET_IFNAME"
_SPARE_FILES = 32


def choose_interface(master: str | None, world_size: int) -> str:
    """Set GLOO_SOCKET_IFNAME unless the user has, and return this host's address on that interface.

    Left alone, gloo takes the address of the host's name, which in containers and on Debian is often loopback. The
    variable stays set, for the gloo groups that the script makes.
    """
    interfaces = _interfaces()
    if not os.environ.get(_VARIABLE):
        os.environ[_VARIABLE] = _best(interfaces, master, world_size)
    names = os.environ[_VARIABLE].split(",")
    if any(name not in interfaces for name in names):
        raise ValueError(
            f"{_VARIABLE} is '{os.environ[_VARIABLE]}', but gloo takes only whole names of interfaces, without NCCL's "
            f"^, = and prefixes. This host has {', '.join(interfaces)}. Name one, or unset the variable to use the one "
            "that reaches MASTER_ADDR."
        )
    return interfaces[names[0]][0]


def reserve_sockets(count: int) -> None:
    """Raise the soft limit of open files by `count`, so that the script keeps the room that it had."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    needed = psutil.Process().num_fds() + count + _SPARE_FILES
    wanted = max(soft + count, needed)
    if hard != resource.RLIM_INFINITY:
        if needed > hard:
            raise RuntimeError(
                f"This rank needs {needed} open files to connect to the others, and the hard limit is {hard}. "
                "Raise it: see `ulimit -Hn`, or Docker's `--ulimit nofile`."
            )
        wanted = min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _interfaces() -> dict[str, list[str]]:
    """Each interface's addresses, with the one that gloo takes first."""
    found = {}
    for name, entries in psutil.net_if_addrs().items():
        addresses = [e.address for family in (socket.AF_INET, socket.AF_INET6) for e in entries if e.family == family]
        if addresses:
            found[name] = addresses
    return found


def _best(interfaces: dict[str, list[str]], master: str | None, world_size: int) -> str:
    loopback = [name for name, addresses in interfaces.items() if ipaddress.ip_address(addresses[0]).is_loopback]
    to_master = _interface_towards(master, interfaces)
    if to_master in loopback and os.environ.get("LOCAL_WORLD_SIZE") == str(world_size):
        return to_master
    # On the master's own node its name may mean loopback, which the other nodes cannot reach.
    ranked = [to_master]
    if to_master is None or to_master in loopback:
        ranked += [_interface_towards(socket.gethostname(), interfaces), _default_route()]
    states = psutil.net_if_stats()
    up = [name for name in interfaces if name in states and states[name].isup]
    ranked += sorted(up, key=lambda name: name.startswith(("docker", "virbr", "br-", "veth")))
    usable = [name for name in ranked if name is not None and name in interfaces and name not in loopback]
    return [*filter(_suits_nccl, usable), *usable, *loopback, "lo"][0]


def _interface_towards(host: str | None, interfaces: dict[str, list[str]]) -> str | None:
    try:
        targets = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else []
    except (OSError, UnicodeError):
        return None
    for family, kind, _, _, target in targets:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)  # This only looks up the route. Nothing is sent.
            source = probe.getsockname()[0]
            return next((name for name, addresses in interfaces.items() if source in addresses), None)
    return None


def _default_route() -> str | None:
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/route").read_text().splitlines():
            name, destination, *_ = line.split()
            if destination == "00000000":
                return name
    return None


def _suits_nccl(name: str) -> bool:
    """Whether NCCL_SOCKET_IFNAME allows it: a list of prefixes, which ^ excludes and = makes whole names."""
    rule = os.environ.get("NCCL_SOCKET_IFNAME", "")
    listed = tuple(filter(None, rule.lstrip("^=").split(",")))
    if not listed:
        return True
    matches = name in listed if rule.removeprefix("^").startswith("=") else name.startswith(listed)
    return matches != rule.startswith("^")
