"""Collectives through shared memory, for CPU ranks on one host."""

from __future__ import annotations

import functools
import itertools
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise_comm._collectives.ring import Ring
from shardwise_comm._collectives.shared_memory import common_file, page_aligned
from shardwise_comm._collectives.transport import SharedRange, Transport
from shardwise_comm._events import Events, Span
from shardwise_comm._streams import Work, work_until


class SharedTransport(Transport):
    name = "shared memory"
    takes_pieces = True

    def __init__(self, ring: Ring, events: Events) -> None:
        super().__init__(ring.rank, ring.world_size, events)
        self._ring = ring

    def all_gather(self, output: Tensor, shard: Tensor) -> Work:
        span = self.events.begin(self._new_event("all_gather", output.nbytes))
        ranges = dict(enumerate(output.data.view(torch.uint8).view(self.world_size, -1).unbind()))
        source = shard.view(torch.uint8)
        self._ring.gather(ranges | {self.rank: source})
        if ranges[self.rank].data_ptr() != source.data_ptr():
            ranges[self.rank].copy_(source)
        return self._work(span)

    def reduce_scatter(
        self, shard: Tensor, input: Tensor, *, accumulate: bool, sumsq: Tensor, scale: float = 1.0
    ) -> Work:
        return self._reduce_scatter(shard, [input], accumulate, sumsq, scale)

    def reduce_scatter_pieces(
        self, shard: Tensor, pieces: Sequence[Tensor], *, accumulate: bool, sumsq: Tensor
    ) -> Work:
        return self._reduce_scatter(shard, pieces, accumulate, sumsq, 1.0)

    def all_to_all(self, output: Tensor, input: Tensor, sizes: Sequence[Sequence[int]] | None = None) -> Work:
        span = self.events.begin(self._all_to_all_event(input, sizes))
        table = self._size_table(input, sizes)
        received, sent = split_bytes(output, input, table, self.rank)
        self._ring.trade(received, sent, longest_between(range(self.world_size), table) * input.itemsize)
        return self._work(span)

    def all_reduce_mean(self, tensor: Tensor) -> Work:
        flat = tensor.view(-1)
        even, rest = flat.tensor_split([len(flat) - len(flat) % self.world_size])
        if len(rest):  # Too few elements to give each rank one.
            padded = torch.cat([rest, rest.new_zeros(self.world_size - len(rest))])
            self.all_reduce_mean(padded).wait()
            rest.copy_(padded[: len(rest)])
        if not len(even):
            return Work()
        shard = self.shard_of(even)
        self._reduce_scatter(shard, [even], False, None, 1.0).wait()
        return self.all_gather(even, shard)

    def broadcast(self, buffer: Tensor, source: int) -> None:
        if buffer.numel():
            self._ring.gather({source: buffer.view(torch.uint8)})
        self._ring.finish()

    def vote(self, values: Sequence[int]) -> list[int]:
        with self.events.begin(self._new_event("vote", 8 * len(values))):
            return self._ring.vote(values)

    def fence(self) -> None:
        self._ring.vote([0])

    def all_reduce_sum(self, values: Tensor) -> None:
        with self.events.begin(self._new_event("all_reduce_sum", values.nbytes)):
            self._ring.sum(values)

    def share(self, buffers: Sequence[tuple[int, torch.dtype]]) -> list[SharedRange] | None:
        sizes = [page_aligned(numel * dtype.itemsize) for numel, dtype in buffers]
        with common_file(sum(sizes), self.rank, self.vote) as descriptor:
            if descriptor is None:
                return None
            common = mmap.mmap(descriptor, 0)
            # Copy on write: on Linux a private page shows the file's current contents until this rank writes to it.
            private = mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE)
        return [
            SharedRange(
                self.shard_of(torch.frombuffer(common, dtype=dtype, count=numel, offset=offset)),
                torch.frombuffer(private, dtype=dtype, count=numel, offset=offset),
                functools.partial(private.madvise, mmap.MADV_DONTNEED, offset, size),
                functools.partial(common.madvise, mmap.MADV_REMOVE, offset, size),
            )
            for (numel, dtype), size, offset in zip(buffers, sizes, itertools.accumulate([0, *sizes]), strict=False)
        ]

    def _reduce_scatter(
        self, shard: Tensor, pieces: Sequence[Tensor], accumulate: bool, sumsq: Tensor | None, scale: float
    ) -> Work:
        span = self.events.begin(self._new_event("reduce_scatter", sum(piece.nbytes for piece in pieces)))
        firsts = [rank * len(shard) for rank in range(self.world_size)]
        self._ring.reduce(shard, pieces, firsts, scale=scale / self.world_size, accumulate=accumulate, sumsq=sumsq)
        return self._work(span)

    def _work(self, span: Span) -> Work:
        return work_until(functools.partial(self._ring.finish, self._ring.posted), span)


def split_bytes(
    output: Tensor, input: Tensor, table: Sequence[Sequence[int]], rank: int
) -> tuple[list[Tensor], list[Tensor]]:
    """What an all-to-all receives from each rank, and what it sends to each."""
    received = [part.view(torch.uint8) for part in output.data.split([row[rank] for row in table])]
    return received, [part.view(torch.uint8) for part in input.split(list(table[rank]))]


def longest_between(ranks: Sequence[int], table: Sequence[Sequence[int]]) -> int:
    """The most elements that an all-to-all passes from one of these ranks to another."""
    return max((table[sender][receiver] for sender, receiver in itertools.permutations(ranks, 2)), default=0)
