"""The one all-gather of weights: before their use at stage 3, and after their update at stages 1 and 2."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardwise_comm import Work
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._storage import wire
from shardwise_zero_partition._storage.stores import Transfer
from shardwise_zero_partition._storage.unit import Unit


@dataclass
class AllGatherResult:
    """Buffers that hold the unsharded weights after `wait`. It also serves as the sequencer's ticket."""

    buffers: dict[Unit, Tensor] = field(default_factory=dict)
    works: list[Work] = field(default_factory=list)
    rounded: dict[Unit, wire.RoundedShard] = field(default_factory=dict)  # For the units that travelled quantised.
    useful = False

    def wait(self) -> None:
        for work in self.works:
            work.wait()

    def discard(self) -> None:
        self.wait()

    def only(self, units: Sequence[Unit]) -> AllGatherResult:
        rounded = {unit: self.rounded[unit] for unit in units if unit in self.rounded}
        return AllGatherResult({unit: self.buffers[unit] for unit in units}, self.works, rounded)

    def joined(self, other: AllGatherResult) -> AllGatherResult:
        return AllGatherResult(self.buffers | other.buffers, self.works + other.works, self.rounded | other.rounded)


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

    def prepare_for_pass(self, unit: Unit, result: AllGatherResult) -> Callable[[], tuple[Tensor, Work]]:
        """As `prepare`, but in the unit's wire format, of which `result` learns, and through any secondary copy."""
        bits = unit.storage.wire.weights
        if not bits and unit.storage.secondary is None:
            return self.prepare(unit)
        into = unit.storage.group.pool.take(unit.numel, unit.dtype)
        if not bits:
            return self._prepare_encoded(unit, into)
        rounded = result.rounded[unit] = wire.RoundedShard(unit)
        issue = self._prepare_encoded(unit, None)

        def issue_and_decode() -> tuple[Tensor, Work]:
            received, work = issue()

            def decode() -> None:
                work.wait()
                wire.decode_weights(unit, into, received, rounded)

            return into, Work(decode)

        return issue_and_decode

    def start(self, unit: Unit, into: Tensor | None = None) -> tuple[Tensor, Work]:
        """Fill `into`, or a new buffer, with every rank's shard."""
        return self.prepare(unit, into)()

    def start_coalesced(self, units: Sequence[Unit]) -> AllGatherResult:
        """One collective for several units of one transport, at the price of copying them in and out."""
        transport = units[0].transport
        pool = units[0].storage.group.pool
        rounded = {unit: wire.RoundedShard(unit) for unit in units if unit.storage.wire.weights}
        sizes = [(rounded[unit].values if unit in rounded else unit.storage.shard).nbytes for unit in units]
        received = pool.take(sum(sizes) * transport.world_size, torch.uint8)
        sent = pool.take(sum(sizes), torch.uint8)
        for unit, part in zip(units, sent.split(sizes), strict=True):
            part.copy_(self._encoded_shard(unit).view(torch.uint8))
        buffers = {unit: pool.take(unit.numel, unit.dtype) for unit in units}
        work = transport.all_gather(received, sent)

        def copy_out() -> None:
            work.wait()
            columns = received.view(transport.world_size, -1).split(sizes, dim=1)
            for unit, shards in zip(units, columns, strict=True):
                if unit in rounded:
                    wire.decode_weights(unit, buffers[unit], shards.flatten(), rounded[unit])
                else:
                    buffers[unit].view(torch.uint8).view(transport.world_size, -1).copy_(shards)

        return AllGatherResult(buffers, [Work(copy_out)], rounded)

    def cancel_read_ahead(self) -> None:
        """Call it before shards change."""
        self.read_ahead.cancel()

    def _prepare_encoded(self, unit: Unit, into: Tensor | None) -> Callable[[], tuple[Tensor, Work]]:
        """Gather the shards in the form that travels. Without `into`, that is a quantised one."""
        secondary = unit.storage.secondary
        received = wire.new_bytes(unit, unit.numel, unit.storage.wire.weights) if into is None else into
        if secondary is None:
            issue: Callable[[], Work] = functools.partial(
                unit.transport.all_gather, received, self._encoded_shard(unit)
            )
        else:
            issue = secondary.prepare(received, lambda: self._encoded_shard(unit))
        return lambda: (received, issue())

    def _encoded_shard(self, unit: Unit) -> Tensor:
        shard = self._shard_on_device(unit)
        if unit.storage.wire.weights:
            unit.storage.group.companion(wire.Notices).note_sent(unit, shard)
        return wire.encode_weights(unit, shard)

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
