"""Small all-reduces on the host, in a number of hops that grows with the logarithm of the number of ranks.

gloo's own all-reduce is a ring of 2(N - 1) hops, so this one is built from its sends and receives.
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

Combine = Callable[[Tensor, Tensor], Tensor]


class Round(NamedTuple):
    """What one rank does in one hop."""

    peer: int
    sends: bool
    receives: bool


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
    """The all-reduces of one gloo group, or of some of its `members`. They run in the order of their calls."""

    def __init__(self, group: Any, watchdog: Watchdog, members: Sequence[int] | None = None) -> None:
        members = members or range(group.size())
        rounds = rounds_of(members.index(group.rank()), len(members))
        self._rounds = [each._replace(peer=members[each.peer]) for each in rounds]
        self._group = group
        self._courier = Courier("shardwise votes", watchdog)

    def all_reduce(self, values: Tensor, combine: Combine) -> Tensor:
        """Every rank's values, combined. `combine` must be commutative, and then all ranks get the same bits."""
        job = functools.partial(_exchange, self._group, self._rounds, values, combine)
        return self._courier.wait(self._courier.start(job))


def _exchange(group: Any, rounds: list[Round], values: Tensor, combine: Combine) -> Tensor:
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
