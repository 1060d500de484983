"""Turn DeepSpeed's resource flags into this node's part of a job."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

from shardwise._cli._machine import DEFAULT_CPU_RANKS
from shardwise._cli._usage import UsageError, count

# Host name to its number of slots; None is as many as the machine has.
Hosts = dict[str, int | None]


@dataclass(frozen=True)
class Placement:
    ranks: int
    gpus: tuple[str, ...] = ()
    nodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"


class NeedsRemoteLaunch(Exception):
    """The flags ask this node to start the ranks of other nodes."""

    def __init__(self, nodes: int, first_host: str | None) -> None:
        self.nodes, self.first_host = nodes, first_host


def read_hostfile(path: Path) -> Hosts:
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise UsageError(f"cannot read the hostfile {path} ({error.strerror}): correct --hostfile") from None
    hosts: Hosts = {}
    for number, line in enumerate(lines, 1):
        if entry := line.partition("#")[0].strip():
            match = re.fullmatch(r"(\S+)\s+slots=([1-9][0-9]*)", entry)
            if not match or match[1] in hosts:
                raise UsageError(f"{path}, line {number}: write each host once, as `NAME slots=COUNT`")
            hosts[match[1]] = int(match[2])
    if not hosts:
        raise UsageError(f"the hostfile {path} names no host: add lines like `NAME slots=COUNT`")
    return hosts


def place(options: argparse.Namespace, hostfile: Hosts | None, gpus: list[str]) -> Placement:
    """Decide what runs here, given the flags, the hostfile's hosts and this machine's GPUs."""
    if options.include and options.exclude:
        raise UsageError("--include and --exclude contradict each other: give one of them")
    if (options.include or options.exclude) and options.num_gpus > 0:
        raise UsageError("--num_gpus cannot be combined with --include or --exclude, which already fix the number")
    hosts = hostfile or {"localhost": None}
    included, excluded = _parse_filter("--include", options, hosts), _parse_filter("--exclude", options, hosts)
    names = [
        name for name in hosts if name in (included or hosts) and not _all_excluded(hosts[name], excluded.get(name))
    ]
    if not names:
        raise UsageError("--exclude leaves nothing to run on: exclude less")

    nodes = options.num_nodes if options.num_nodes > 0 else len(names)
    if hostfile and nodes > len(names):
        raise UsageError(f"--num_nodes is {nodes}, but the hostfile offers {count(len(names), 'host')}: lower it")
    first_host = options.master_addr or (names[0] if hostfile else None)
    if options.force_multi or (nodes > 1 and options.node_rank < 0 and not options.no_ssh):
        raise NeedsRemoteLaunch(nodes, first_host)
    node_rank = max(options.node_rank, 0) if nodes == 1 else options.node_rank
    if not 0 <= node_rank < nodes:
        raise UsageError(f"this job has {count(nodes, 'node')}: give each its own --node_rank, from 0 to {nodes - 1}")
    if nodes > 1 and not first_host:
        raise UsageError("the nodes cannot find each other: give each --master_addr with the address of node 0")

    name = names[node_rank if hostfile else 0]
    wanted = options.num_gpus if options.num_gpus > 0 else hosts[name]
    slots = _choose_slots(wanted, included.get(name, []), excluded.get(name, []), gpus)
    # As in DeepSpeed, a lone node meets on loopback whatever --master_addr says.
    address = str(first_host) if nodes > 1 else "127.0.0.1"
    return Placement(len(slots), tuple(slots) if gpus else (), nodes, node_rank, address)


def _parse_filter(flag: str, options: argparse.Namespace, hosts: Hosts) -> dict[str, list[str]]:
    """Each host that the flag names, with its slots; none means the whole host."""
    chosen: dict[str, list[str]] = {}
    for part in filter(None, getattr(options, flag.lstrip("-")).split("@")):
        match = re.fullmatch(r"([^:]+)(?::([0-9]+(?:,[0-9]+)*))?", part)
        if not match:
            raise UsageError(f"cannot read {flag} {part!r}: write it like localhost:0,1")
        if match[1] not in hosts:
            raise UsageError(
                f"{flag} names the host {match[1]!r}: choose from {', '.join(hosts)}, or give a --hostfile"
            )
        slots = chosen.get(match[1], []) + (match[2].split(",") if match[2] else [])
        chosen[match[1]] = list(dict.fromkeys(slots))
    return chosen


def _all_excluded(slots: int | None, excluded: list[str] | None) -> bool:
    if excluded is None:
        return False
    return not excluded or (slots is not None and set(map(str, range(slots))) <= set(excluded))


def _choose_slots(wanted: int | None, included: list[str], excluded: list[str], gpus: list[str]) -> list[str]:
    if gpus and not included and (wanted or 0) > len(gpus):
        raise UsageError(f"{wanted} ranks need a GPU each, and this node can use {len(gpus)}: ask for fewer")
    # CPU slots stand for no device, so any numbers will do.
    available = gpus or included or [str(slot) for slot in range(wanted or DEFAULT_CPU_RANKS)]
    for slot in included + excluded:
        if slot not in available:
            limit = " (CUDA_VISIBLE_DEVICES applies)" if gpus else ""
            raise UsageError(f"this node has no slot {slot}: choose from {','.join(available)}{limit}")
    slots = included or [slot for slot in available[:wanted] if slot not in excluded]
    if not slots:
        raise UsageError("--exclude leaves nothing to run on: exclude less")
    return slots
