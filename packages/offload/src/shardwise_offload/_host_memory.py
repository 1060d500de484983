"""How much host memory this process can have, within the limits of its container or batch job."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_UNLIMITED = sys.maxsize


class HostMemory(NamedTuple):
    """Bytes, which all processes of the job on this host share."""

    total: int
    available: int  # What can be had now without swapping.
    available_with_swap: int


def host_memory() -> HostMemory:
    """The least that the machine, this process's control group and every group above it allow.

    Only Linux says what is in use. Elsewhere all physical memory counts as available, and swap as unlimited.

    Returns:
        The bytes now, for all processes of the job on this host together.
    """
    return _measure(Path("/"))


def _measure(root: Path) -> HostMemory:
    machine = _counters(root / "proc/meminfo")
    if "MemAvailable" not in machine:
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else _UNLIMITED
        return HostMemory(physical, physical, _UNLIMITED)
    total = 1024 * machine["MemTotal"]
    available = 1024 * machine["MemAvailable"]
    swap = 1024 * machine.get("SwapFree", 0)
    with_swap = _UNLIMITED
    for group in _control_groups(root):
        counters = _counters(group / "memory.stat")
        # Cached files count as used, but give way. Version 1 prefixes the figures that include the groups below.
        cache = sum(counters.get(f"total_{name}", counters.get(name, 0)) for name in ("active_file", "inactive_file"))
        # Version 1 also tells the limit of ancestors that a container cannot see.
        inherited = counters.get("hierarchical_memory_limit", _UNLIMITED)
        limit = min(_limit(group, "max"), _limit(group, "limit_in_bytes"), inherited)
        used = _usage(group, "current") or _usage(group, "usage_in_bytes")
        total = min(total, limit)
        available = min(available, limit - used + cache)
        # Version 2 limits swap, and version 1 the sum of memory and swap.
        swap = min(swap, _limit(group, "swap.max") - _usage(group, "swap.current"))
        room = _limit(group, "memsw.limit_in_bytes") - _usage(group, "memsw.usage_in_bytes") + cache
        with_swap = min(with_swap, room)
    available = max(min(available, total, with_swap), 0)
    return HostMemory(total, available, max(min(available + swap, with_swap), available))


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's memory group and of its ancestors, as far up as they are mounted."""
    own: dict[str, PurePosixPath] = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            own["cgroup"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind not in own or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        top, folder = (_unescape(field) for field in mount.split(" ")[3:5])
        # A container mounts a part of the tree, and may name its group from outside that part.
        inside = own[kind].is_relative_to(top) and ".." not in own[kind].parts
        below = own[kind].relative_to(top) if inside else PurePosixPath()
        for group in (below, *below.parents):
            yield root / folder.lstrip("/") / group


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _limit(group: Path, name: str) -> int:
    text = _read(group / f"memory.{name}").strip()
    return int(text) if text.isdigit() else _UNLIMITED


def _usage(group: Path, name: str) -> int:
    return int(_read(group / f"memory.{name}") or 0)


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", _read(path), re.MULTILINE)}


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
