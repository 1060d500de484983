"""The one all-gather of weights: before their use at stage 3, and after their update at stages 1 and 2."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardwise_comm import Work
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._storage.stores import Transfer
from shardwise_zero_partition._storage.unit import Unit


@dataclass
class AllGatherResult:
    """Buffers that hold the unsharded weights after `wait`. It also serves as the sequencer's ticket."""

    buffers: dict[Unit, Tensor] = field(default_factory=dict)
    works: list[Work] = field(default_factory=list)
    useful = False

    def wait(self) -> None:
        for work in self.works:
            work.wait()

    def discard(self) -> None:
        self.wait()

    def only(self, units: Sequence[Unit]) -> AllGatherResult:
        return AllGatherResult({unit: self.buffers[unit] for unit in units}, self.works)


class AllGather:
    """Starts all-gathers for one model. All ranks of the units' transports must start the same ones, in one order."""

    def __init__(self, *, reads_ahead: bool) -> None:
        self.symmetric = False  # Whether new buffers come from torch's symmetric memory.
        self.read_ahead = ReadAhead(guesses=reads_ahead)

    def prepare(self, unit: Unit, into: Tensor | None = None) -> Callable[[], tuple[Tensor, Work]]:
        """The part of `start` that allocates. The result issues the collective."""
        if into is None and not self.symmetric:
            into = unit.storage.group.pool.take(unit.numel, unit.dtype)
        shard = self._shard_on_device(unit)
        if into is None:
            return lambda: unit.transport.all_gather_symmetric(shard)
        return lambda: (into, unit.transport.all_gather(into, shard))

    def prepare_for_pass(self, unit: Unit) -> Callable[[], tuple[Tensor, Work]]:
        """As `prepare`, but through the unit's secondary copy if it has one."""
        secondary = unit.storage.secondary
        if secondary is None:
            return self.prepare(unit)
        into = unit.storage.group.pool.take(unit.numel, unit.dtype)
        issue = secondary.prepare(into, lambda: self._shard_on_device(unit))
        return lambda: (into, issue())

    def start(self, unit: Unit, into: Tensor | None = None) -> tuple[Tensor, Work]:
        """Fill `into`, or a new buffer, with every rank's shard."""
        return self.prepare(unit, into)()

    def start_coalesced(self, units: Sequence[Unit]) -> AllGatherResult:
        """One collective for several units of one transport, at the price of copying them in and out."""
        transport = units[0].transport
        pool = units[0].storage.group.pool
        sizes = [unit.storage.shard.nbytes for unit in units]
        received = pool.take(sum(sizes) * transport.world_size, torch.uint8)
        sent = pool.take(sum(sizes), torch.uint8)
        for unit, part in zip(units, sent.split(sizes), strict=True):
            part.copy_(self._shard_on_device(unit).view(torch.uint8))
        buffers = {unit: pool.take(unit.numel, unit.dtype) for unit in units}
        work = transport.all_gather(received, sent)

        def copy_out() -> None:
            work.wait()
            columns = received.view(transport.world_size, -1).split(sizes, dim=1)
            for unit, shards in zip(units, columns, strict=True):
                buffers[unit].view(torch.uint8).view(transport.world_size, -1).copy_(shards)

        return AllGatherResult(buffers, [Work(copy_out)])

    def cancel_read_ahead(self) -> None:
        """Call it before shards change."""
        self.read_ahead.cancel()

    def _shard_on_device(self, unit: Unit) -> Tensor:
        shard = unit.storage.shard
        if self.read_ahead.is_in_use and unit.policy.shards_parameters and unit.stores.is_away(shard):
            return self.read_ahead.take(unit)
        return unit.on_device(shard)


@dataclass
class _Fetch:
    version: tuple[int, int, int]
    buffer: Tensor
    transfer: Transfer


class ReadAhead:
    """An all-gather must wait for an offloaded shard, so that is fetched early.

    With `guesses`, it is the one that came next last time. Otherwise the caller says which, with `start`.
    """

    def __init__(self, *, guesses: bool) -> None:
        self.guesses = guesses
        # A unit has one successor in forward and another in backward. The unit before it tells which.
        self._successors: dict[tuple[int, int], weakref.ref[Unit]] = {}
        self._last_two = (0, 0)
        self._fetches: dict[int, _Fetch] = {}

    @property
    def is_in_use(self) -> bool:
        return self.guesses or bool(self._fetches)

    @property
    def nbytes(self) -> int:
        """Of the copies that no gather has taken yet."""
        return sum(fetch.buffer.nbytes for fetch in self._fetches.values())

    def start(self, unit: Unit) -> None:
        """Start to copy the unit's shard, unless that is on the device or on its way."""
        source = unit.storage.shard
        if id(unit) not in self._fetches and unit.stores.is_away(source):
            buffer = unit.storage.group.pool.take(len(source), unit.dtype)
            self._fetches[id(unit)] = _Fetch(_version(unit), buffer, unit.stores.copy(buffer, source))

    def take(self, unit: Unit) -> Tensor:
        """The unit's shard, on the device."""
        fetch = self._fetches.pop(id(unit), None)
        if fetch is not None:
            fetch.transfer.wait()
        if self.guesses:
            self.cancel()
        is_fetched = fetch is not None and fetch.version == _version(unit)
        shard = fetch.buffer if fetch is not None and is_fetched else unit.on_device(unit.storage.shard)
        if self.guesses:
            self._start_successor(unit)
        return shard

    def cancel(self) -> None:
        while self._fetches:
            self._fetches.popitem()[1].transfer.wait()

    def _start_successor(self, unit: Unit) -> None:
        self._successors[self._last_two] = weakref.ref(unit)
        self._last_two = (self._last_two[1], id(unit))
        reference = self._successors.get(self._last_two)
        successor = reference and reference()
        if successor and successor is not unit and successor.segments and successor.storage.unsharded is None:
            self.start(successor)


def _version(unit: Unit) -> tuple[int, int, int]:
    return id(unit), unit.storage.generation, _torch_private.version(unit.storage.shard)
