"""Find out which ranks are on one host, and give CPU ranks a transport that uses it.

Ranks are on one host if they can open each other's memory. Names and addresses do not tell: containers may have one
name and no memory in common, or the reverse.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import mmap
import os
import socket
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

import shardwise_kernels as kernels
from shardwise_comm._collectives.hierarchical import HierarchicalTransport
from shardwise_comm._collectives.ring import RANK_BYTES, Ring
from shardwise_comm._collectives.shared import SharedTransport
from shardwise_comm._collectives.shared_memory import is_running, listed_pid, new_offer, open_offer
from shardwise_comm._collectives.transport import Transport
from shardwise_comm._watchdog.watchdog import Watchdog

_log = logging.getLogger("shardwise")
_NAMED_HOSTS = 4
_NAME_BYTES = 32
_NO_KERNELS = -1  # Beside errno's codes.


def find_hosts(transport: Transport) -> list[list[int]]:
    """Each host's ranks, by two votes. The answer is the same for any transport and device."""
    with contextlib.ExitStack() as files:
        return _find_hosts(transport, files)[0]


def open_shared_memory(gloo: Transport, group: Any, watchdog: Watchdog) -> Transport | None:
    """Set up with the help of the gloo group's transport. Every rank gets None if that one should stay.

    It takes a few votes, and opens no process group or socket.
    """
    with contextlib.ExitStack() as files:
        hosts, pids, descriptor = _find_hosts(gloo, files)
        if len(hosts) == gloo.world_size:
            return None
        local = next(host for host in hosts if gloo.rank in host)
        local_pids = [pids[rank] for rank in local]
        memory = _map(descriptor, local_pids)
    codes = [code for (code,) in _exchange(gloo, [0 if isinstance(memory, mmap.mmap) else memory])]
    if any(codes) or not isinstance(memory, mmap.mmap):
        if gloo.rank == 0 and set(codes) != {_NO_KERNELS}:  # Kernels that all lack are reported elsewhere.
            _warn(codes, group)
        return None
    new_ring = functools.partial(
        Ring, memory, local.index(gloo.rank), local_pids, watchdog, in_background=len(hosts) > 1
    )
    if len(hosts) == 1:
        return SharedTransport(new_ring(), watchdog.events)
    return HierarchicalTransport(group, hosts, new_ring, watchdog, _describe(hosts, gloo))


def _find_hosts(gloo: Transport, files: contextlib.ExitStack) -> tuple[list[list[int]], list[int], int | None]:
    """Each host's ranks, every rank's pid, and this host's file. All offer one, and take the first that they can."""
    answers = _exchange(gloo, [listed_pid(), *new_offer(0, files)])
    opened = ((rank, open_offer(offer, files)) for rank, (_, *offer) in enumerate(answers))
    first, descriptor = next((pair for pair in opened if pair[1] is not None), (gloo.rank, None))
    hosts: dict[int, list[int]] = {}
    for rank, (key,) in enumerate(_exchange(gloo, [first])):  # Only after this may a rank withdraw its offer.
        hosts.setdefault(key, []).append(rank)
    return list(hosts.values()), [pid for pid, *_ in answers], descriptor


def _map(descriptor: int | None, pids: Sequence[int]) -> mmap.mmap | int:
    """The rings of these processes, or a code for why not."""
    if not kernels.can_signal():
        return _NO_KERNELS
    if not all(map(is_running, pids)):  # Then a death could not be noticed.
        return errno.ESRCH
    nbytes = len(pids) * RANK_BYTES
    try:
        if descriptor is None:
            return mmap.mmap(-1, nbytes) if len(pids) == 1 else errno.EACCES
        os.ftruncate(descriptor, nbytes)
        return mmap.mmap(descriptor, nbytes)
    except OSError as error:
        return error.errno or errno.ENOMEM


def _warn(codes: list[int], group: Any) -> None:
    place, code = next((place, code) for place, code in enumerate(codes) if code)
    if code == _NO_KERNELS:
        cause = "it lacks the native CPU kernels. Run `shardwise report` there"
    else:
        cause = (
            f"{os.strerror(code)}. A host needs {RANK_BYTES >> 20} MiB for each of its ranks, within `ulimit -f` and "
            "`ulimit -v`, and its ranks must see each other in /proc"
        )
    message = "All ranks use gloo alone, which is slower, because rank %d cannot use shared memory: %s."
    _log.warning(message, dist.get_global_rank(group, place), cause)


def _describe(hosts: list[list[int]], gloo: Transport) -> str:
    named = hosts[:_NAMED_HOSTS]
    own_name = socket.gethostname().encode()[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0")
    names = bytes(gloo.vote([byte * (host[0] == gloo.rank) for host in named for byte in own_name]))
    shown = []
    for index, host in enumerate(named):
        name = names[index * _NAME_BYTES : (index + 1) * _NAME_BYTES].rstrip(b"\0").decode(errors="ignore")
        shown.append(f"{len(host)} on {name}")
    if len(hosts) > len(named):
        shown.append("...")
    return f"shared memory within {len(hosts)} hosts (ranks: {', '.join(shown)}) and gloo between them"


def _exchange(gloo: Transport, values: Sequence[int]) -> list[list[int]]:
    """Every rank's values, by one vote."""
    count = len(values)
    ballot = [-(1 << 63)] * (count * gloo.world_size)
    ballot[count * gloo.rank : count * (gloo.rank + 1)] = values
    result = gloo.vote(ballot)
    return [result[first : first + count] for first in range(0, len(result), count)]
