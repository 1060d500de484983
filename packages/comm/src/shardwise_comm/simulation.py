"""One rank of a group of any size, alone in its process. Its tensors are on the meta device, and have no values."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise_comm._collectives.butterfly import depth
from shardwise_comm._collectives.gloo import WORTH_SENDING
from shardwise_comm._collectives.transport import Transport
from shardwise_comm._events import Event, Events
from shardwise_comm._memory import Pool
from shardwise_comm._mesh.group import Group
from shardwise_comm._mesh.process import Process
from shardwise_comm._mesh.world import simulated_world
from shardwise_comm._streams import HostStreams, Work
from shardwise_comm._watchdog.watchdog import Watchdog

__all__ = ["Route", "SimulatedGroup"]

T = TypeVar("T")
_META = torch.device("meta")
_RING_PASSES = {"all_gather": 1, "reduce_scatter": 1, "all_to_all": 1, "all_reduce_mean": 2}


class Route(NamedTuple):
    """Evenly spaced ranks that communicate, and what for."""

    axis: str
    size: int
    step: int  # From one's global rank to the next one's.
    is_ring: bool = True  # Whether each sends only to a neighbour. Otherwise it sends equally much to all.

    @classmethod
    def among(cls, ranks: Sequence[int], axis: str) -> Route:
        """The route of these ascending global ranks."""
        return cls(axis, len(ranks), ranks[1] - ranks[0] if len(ranks) > 1 else 1)


class SimulatedGroup(Group):
    """The other ranks always do as this one does. It needs no process group, and touches none.

    Args:
        world: How many ranks there are.
        track: It is shown every buffer that the pool or a transport sees.
        on_host: Whether buffers live as long as they would with gloo, not with NCCL.
        parent: The group of which this is a part. They share a pool, and the parent's events include this one's.
        rank: This rank's place in the group.
        ranks: The members' global ranks, if they are not the first of the job.
        ranks_per_host: How many consecutive ranks share a host. By default all do.

    Attributes:
        traffic: The bytes that this rank has sent on each route. All groups of a job share it.
        route: Where this group's own collectives are counted. Its axis is "data" until it is given another.
    """

    def __init__(
        self,
        world: int,
        track: Callable[[Tensor], object],
        *,
        on_host: bool = False,
        parent: SimulatedGroup | None = None,
        rank: int = 0,
        ranks: tuple[int, ...] = (),
        ranks_per_host: int = 0,
    ) -> None:
        events = Events(_META)
        pool = parent.pool if parent else _TrackedPool(track, on_host)
        process = Process(_META, events, HostStreams(events), pool, Watchdog(0, 1, 0.0, events))
        size = ranks_per_host or world
        hosts = [range(first, min(first + size, world)) for first in range(0, world, size)]
        process.hosts = parent.hosts if parent else hosts
        transport = _SimulatedTransport(rank, world, events, pool, track, on_host)
        transport.has_backend |= on_host and parent is not None  # At the most, as when gloo is forced.
        super().__init__(process, ranks or tuple(range(world)), transport, None, parent.everyone if parent else None)
        self.traffic: Counter[Route] = parent.traffic if parent else Counter()
        self.route = Route.among(self.ranks, "data")
        self._track = track
        self._on_host = on_host
        self._parent = parent
        self._bytes_sent = self._hops = 0
        events.subscribe(self._count_hops, ("vote", "all_reduce_item"), timed=False)
        events.subscribe(self._count_sent, _RING_PASSES, timed=False)
        if parent:
            events.subscribe(parent.events.begin, timed=False)

    @property
    def bytes_sent(self) -> int:
        """By this rank so far, here and in `parts`, with ring collectives. It receives as many."""
        return self._bytes_sent

    @property
    def hops(self) -> int:
        """The network's latencies that this rank has waited out so far, in votes and sums of one number."""
        return self._hops

    @contextlib.contextmanager
    def as_job(self) -> Iterator[None]:
        """Inside, and on this thread alone, `connect` gives this group."""
        token = simulated_world.set(self)
        try:
            yield
        finally:
            simulated_world.reset(token)

    def parts(self, wanted: Sequence[Sequence[int]]) -> list[Group]:
        """A simulated group for each list. The same ranks always give the same object."""
        if self._parent:
            return self._parent.parts(wanted)
        keys = [tuple(sorted(ranks)) for ranks in wanted]
        for ranks in keys:
            if ranks not in self._parts:
                place = ranks.index(self.rank)
                part = SimulatedGroup(
                    len(ranks), self._track, on_host=self._on_host, parent=self, rank=place, ranks=ranks
                )
                self._parts[ranks] = part
        return [self._parts[ranks] for ranks in keys]

    def new_model_group(self, lines: Sequence[Sequence[int]]) -> None:
        """There are no process groups."""

    def all_gather_object(self, value: T) -> list[T]:
        """This rank's value, once for each rank."""
        return [value] * self.world_size

    def _count_hops(self, event: Event) -> None:
        self._hops += depth(event.world_size)

    def _count_sent(self, event: Event) -> None:
        sent = _RING_PASSES[event.kind] * event.bytes * (event.world_size - 1) // event.world_size
        self._bytes_sent += sent
        if event.world_size == self.world_size:  # Otherwise it is a part's, which has counted it.
            self.traffic[self.route._replace(is_ring=False) if event.kind == "all_to_all" else self.route] += sent


class _TrackedPool(Pool):
    def __init__(self, track: Callable[[Tensor], object], reuse: bool) -> None:
        super().__init__(_META, reuse=reuse)
        self._track = track

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        self._track(buffer := super().take(numel, dtype))
        return buffer

    def trim(self, freed_bytes: int = 0) -> None:
        return None


class _SimulatedTransport(Transport):
    """Its events have no times: only untimed listeners get them."""

    name = "simulated"

    def __init__(
        self, rank: int, world_size: int, events: Events, pool: Pool, track: Callable[[Tensor], object], on_host: bool
    ) -> None:
        super().__init__(rank, world_size, events)
        self._pool = pool
        self._track = track
        self._on_host = on_host
        self.has_backend = world_size > 1  # Otherwise its collectives are plain copies.

    def all_gather(self, output: Tensor, shard: Tensor) -> Work:
        return self._start("all_gather", output, shard)

    def reduce_scatter(
        self, shard: Tensor, input: Tensor, *, accumulate: bool, sumsq: Tensor, scale: float = 1.0
    ) -> Work:
        if self._on_host and self.has_backend:
            return self.reduce_scatter_pieces(shard, [input], accumulate=accumulate, sumsq=sumsq)
        work = self._start("reduce_scatter", input, shard)
        if self.world_size > 1:  # The mean arrives in a buffer that the side stream has done with at once.
            self._pool.take(shard.numel(), input.dtype)
        return work

    def reduce_scatter_pieces(
        self, shard: Tensor, pieces: Sequence[Tensor], *, accumulate: bool, sumsq: Tensor
    ) -> Work:
        """As on gloo: every rank's part arrives, and is kept until the wait sums them."""
        inboxes = self._pool.take(len(shard) * self.world_size, pieces[0].dtype)
        return self._hold(self._new_event("reduce_scatter", inboxes.nbytes), [*pieces, shard, inboxes])

    def saves_copy_of_pieces(self, nbytes: int) -> bool:
        return self._on_host and self.has_backend and nbytes >= WORTH_SENDING * self.world_size

    def all_to_all(self, output: Tensor, input: Tensor, sizes: Sequence[Sequence[int]] | None = None) -> Work:
        return self._hold(self._all_to_all_event(input, sizes), [output, input])

    def all_reduce_mean(self, tensor: Tensor) -> Work:
        return self._start("all_reduce_mean", tensor)

    def all_reduce_sum(self, values: Tensor) -> None:
        return None

    def all_reduce_item(self, value: Tensor) -> float:
        self.events.begin(self._new_event("all_reduce_item", value.nbytes))
        return 1.0  # Any finite number: the simulated step is never skipped.

    def broadcast(self, buffer: Tensor, source: int) -> None:
        self._track(buffer)

    def vote(self, values: Sequence[int]) -> list[int]:
        self.events.begin(self._new_event("vote", 8 * len(values)))
        return list(values)

    def _start(self, kind: str, unsharded: Tensor, *others: Tensor) -> Work:
        return self._hold(self._new_event(kind, unsharded.nbytes), [unsharded, *others])

    def _hold(self, event: Event, held: list[Tensor]) -> Work:
        for buffer in held:
            self._track(buffer)
        self.events.begin(event)
        return Work(held.clear if self.has_backend else None)
