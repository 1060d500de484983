"""Small collectives on the host, in a number of hops that grows with the logarithm of the number of ranks.

gloo's own all-reduce and all-gather are rings of 2(N - 1) and N - 1 hops, so these are built from sends and receives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise_comm._collectives.courier import Courier
from shardwise_comm._watchdog.watchdog import Watchdog

_TAG = 0x7FFFFFFE  # Users of `Group.host_group` have the low ones.
_GATHER_TAG = 0x7FFFFFFC

Combine = Callable[[Tensor, Tensor], Tensor]


class Round(NamedTuple):
    """What one rank does in one hop."""

    peer: int
    sends: bool
    receives: bool


def rounds_among(members: Sequence[int], rank: int) -> list[Round]:
    """Those of one of these ranks, if no others take part."""
    return [each._replace(peer=members[each.peer]) for each in rounds_of(members.index(rank), len(members))]


def rounds_of(rank: int, world_size: int) -> list[Round]:
    """Recursive doubling. Each rank beyond a power of two first hands its values to a partner, and gets the result."""
    core = 1 << world_size.bit_length() - 1
    if rank >= core:
        return [Round(rank - core, sends=True, receives=False), Round(rank - core, sends=False, receives=True)]
    rounds = [Round(rank ^ 1 << bit, sends=True, receives=True) for bit in range(core.bit_length() - 1)]
    if rank + core >= world_size:
        return rounds
    return [Round(rank + core, sends=False, receives=True), *rounds, Round(rank + core, sends=True, receives=False)]


def depth(world_size: int) -> int:
    """The most hops that lie between one rank's values and another's result."""
    return len(rounds_of(0, world_size))


class Butterfly:
    """The all-reduces of one gloo group. They run in the order of their calls."""

    def __init__(self, group: Any, watchdog: Watchdog) -> None:
        self._rounds = rounds_of(group.rank(), group.size())
        self._group = group
        self._courier = Courier("shardwise votes", watchdog)

    def all_reduce(self, values: Tensor, combine: Combine) -> Tensor:
        """Every rank's values, combined. `combine` must be commutative, and then all ranks get the same bits."""
        return self._courier.run(functools.partial(exchange, self._group, self._rounds, values, combine))


def exchange(group: Any, rounds: list[Round], values: Tensor, combine: Combine) -> Tensor:
    """A courier's job: the all-reduce."""
    # gloo sends only once the receiver has asked, so asking for all at once saves a hop in each later round.
    inbox = {each: torch.empty_like(values) for each in rounds if each.receives}
    arrivals = {each: group.recv([buffer], each.peer, _TAG) for each, buffer in inbox.items()}
    is_outside_core = bool(rounds) and not rounds[0].receives
    sends = []
    for each in rounds:
        if each.sends:
            sends.append(group.send([values], each.peer, _TAG))
        if each.receives:
            arrivals[each].wait()
            values = inbox[each] if is_outside_core else combine(values, inbox[each])
    for send in sends:
        send.wait()
    return values


def gather_bytes(group: Any, own: bytes) -> list[memoryview]:
    """A courier's job: every rank's bytes, of which all have equally many. It is Bruck's all-gather."""
    rank, world_size, size = group.rank(), group.size(), len(own)
    known = memoryview(bytearray(own).ljust(world_size * size, b"\0"))  # This rank's, the next one's, and so on.
    rows = torch.frombuffer(known, dtype=torch.uint8).view(world_size, size)
    distances = [1 << bit for bit in range((world_size - 1).bit_length())]
    arrivals = [group.recv([rows[far : 2 * far]], (rank + far) % world_size, _GATHER_TAG) for far in distances]
    sends = []
    for far, arrival in zip(distances, arrivals, strict=True):
        sends.append(group.send([rows[: min(far, world_size - far)]], (rank - far) % world_size, _GATHER_TAG))
        arrival.wait()
    for send in sends:
        send.wait()
    return [known[(other - rank) % world_size * size :][:size] for other in range(world_size)]
