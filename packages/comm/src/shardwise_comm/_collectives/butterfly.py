"""Small all-reduces on the host, in a number of hops that grows with the logarithm of the number of ranks.

gloo's own all-reduce is a ring of 2(N - 1) hops, so this one is built from its sends and receives.

Hazard: a wait for those can be neither polled nor interrupted, and one that times out closes the group. So a thread of
its own makes them. The caller then still sees Ctrl-C and the news of a lost rank, and an all-reduce that it leaves is
completed for the other ranks.
"""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


class _Job(NamedTuple):
    values: Tensor
    combine: Combine
    result: futures.Future[Tensor]


class Butterfly:
    """The all-reduces of one gloo group. They run in the order of their calls."""

    def __init__(self, group: Any, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        rounds = rounds_of(group.rank(), group.size())
        threading.Thread(target=_serve, args=(self._jobs, group, rounds), name="shardwise votes", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False  # A thread that ends during exit can abort it.

    def all_reduce(self, values: Tensor, combine: Combine) -> Tensor:
        """Every rank's values, combined. `combine` must be commutative, and then all ranks get the same bits."""
        job = _Job(values, combine, futures.Future())
        with self._watchdog.waiting():
            self._watchdog.process_groups.note_exchange(job.result)
            self._jobs.put(job)
            self._watchdog.wait_for_future(job.result)
            return job.result.result()


def _serve(jobs: queue.SimpleQueue[_Job | None], group: Any, rounds: list[Round]) -> None:
    while job := jobs.get():
        try:
            job.result.set_result(_exchange(group, rounds, job.values, job.combine))
        except Exception as error:
            job.result.set_exception(error)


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
