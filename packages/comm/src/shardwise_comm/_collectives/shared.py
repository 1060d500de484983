"""Collectives through shared memory, for CPU ranks on one host.

Each rank has a ring of slots that it fills and all others read, and counters that say how far it is. A transfer is cut
into rounds of one slot. A rank posts its part of a round at once and reads the others' parts later, so ranks may drift
apart by a whole ring before one has to wait.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import mmap
import os
import struct
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_comm._collectives.shared_memory import common_file, is_running, page_aligned
from shardwise_comm._collectives.transport import SharedRange, Transport
from shardwise_comm._events import Span
from shardwise_comm._streams import Work, work_until
from shardwise_comm._watchdog.watchdog import Watchdog

_SLOTS = 8
_SLOT_BYTES = 1 << 21
_BALLOT = 512  # Values in one round of a vote.
# Offsets in a rank's header. Each counter has its own cache line.
_POSTED, _READ, _VOTED, _BALLOTS = 0, 128, 256, 384
_HEADER_BYTES = page_aligned(_BALLOTS + 2 * 8 * _BALLOT)
_RANK_BYTES = _HEADER_BYTES + _SLOTS * _SLOT_BYTES


class SharedTransport(Transport):
    name = "shared memory"
    takes_pieces = True

    @classmethod
    def open(cls, other: Transport, watchdog: Watchdog) -> SharedTransport | None:
        """Set up with the help of another transport. Either every rank succeeds or every rank gets None."""
        if other.vote([int(sys.platform != "linux" or not kernels.can_signal())])[0]:
            return None
        pids = other.vote([os.getpid() * (rank == other.rank) for rank in range(other.world_size)])
        with common_file(other.world_size * _RANK_BYTES, other.rank, other.vote) as descriptor:
            if descriptor is None or other.vote([int(not all(map(is_running, pids)))])[0]:
                return None
            return cls(mmap.mmap(descriptor, 0), other.rank, pids, watchdog)

    def __init__(self, memory: mmap.mmap, rank: int, pids: list[int], watchdog: Watchdog) -> None:
        super().__init__(rank, len(pids), watchdog.events)
        self._memory = memory
        self._pids = pids
        self._watchdog = watchdog
        everything = torch.frombuffer(memory, dtype=torch.uint8)
        self._address = everything.data_ptr()
        self._slots = [area[_HEADER_BYTES:].chunk(_SLOTS) for area in everything.chunk(self.world_size)]
        self._peers = [peer for peer in range(self.world_size) if peer != rank]
        self._posted = self._read = self._voted = 0
        self._unread: deque[Callable[[list[Tensor]], None]] = deque()

    def all_gather(self, output: Tensor, shard: Tensor) -> Work:
        span = self.events.begin(self._new_event("all_gather", output.nbytes))
        ranges = output.data.view(torch.uint8).view(self.world_size, -1)
        source = shard.view(torch.uint8)

        def collect(start: int, slots: list[Tensor]) -> None:
            for peer in self._peers:
                target = ranges[peer, start : start + _SLOT_BYTES]
                target.copy_(slots[peer][: len(target)])

        for start in range(0, len(source), _SLOT_BYTES):
            self._post([(0, source[start : start + _SLOT_BYTES])], functools.partial(collect, start))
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
        sent = [part.view(torch.uint8) for part in input.split(list(table[self.rank]))]
        received = [part.view(torch.uint8) for part in output.data.split([row[self.rank] for row in table])]
        longest = max(size for sender, row in enumerate(table) for peer, size in enumerate(row) if peer != sender)
        cell = self._cell_bytes

        def collect(start: int, slots: list[Tensor]) -> None:
            for peer in self._peers:
                target = received[peer][start : start + cell]
                target.copy_(slots[peer].narrow(0, self._cell_start(peer, self.rank), len(target)))

        for start in range(0, longest * input.itemsize, cell):
            cells = [(self._cell_start(self.rank, peer), sent[peer][start : start + cell]) for peer in self._peers]
            self._post(cells, functools.partial(collect, start))
        received[self.rank].copy_(sent[self.rank])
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
        def collect(part: Tensor, slots: list[Tensor]) -> None:
            if source != self.rank:
                part.copy_(slots[source][: len(part)])

        if not buffer.numel():
            self._read_until(self._posted)
            return
        for part in buffer.view(torch.uint8).split(_SLOT_BYTES):
            self._post([(0, part)] if source == self.rank else [], functools.partial(collect, part))
        self._read_until(self._posted)

    def vote(self, values: Sequence[int]) -> list[int]:
        greatest: list[int] = []
        with self.events.begin(self._new_event("vote", 8 * len(values))):
            for start in range(0, len(values), _BALLOT):
                ballots = self._exchange("q", values[start : start + _BALLOT])
                greatest += map(max, zip(*ballots, strict=True))
        return greatest

    def all_reduce_sum(self, values: Tensor) -> None:
        with self.events.begin(self._new_event("all_reduce_sum", values.nbytes)):
            for part in values.view(-1).split(_BALLOT):
                ballots = self._exchange("d", part.tolist())
                part.copy_(part.new_tensor([sum(column) for column in zip(*ballots, strict=True)]))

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
        size = len(shard)
        itemsize = pieces[0].itemsize
        step = self._cell_bytes // itemsize
        bounds = list(itertools.accumulate(map(len, pieces), initial=0))

        def parts(owner: int, start: int) -> Iterator[tuple[int, Tensor]]:
            """What one round takes of an owner's range, with each part's offset in the round."""
            first = owner * size + start
            last = first + min(step, size - start)
            for index in range(bisect.bisect_right(bounds, first) - 1, bisect.bisect_left(bounds, last)):
                low = max(first, bounds[index])
                yield low - first, pieces[index][low - bounds[index] : last - bounds[index]]

        def place(sender: int, owner: int, offset: int) -> int:
            return self._cell_start(sender, owner) + offset * itemsize

        def add(start: int, slots: list[Tensor]) -> None:
            for offset, mine in parts(self.rank, start):
                sources = [
                    mine
                    if rank == self.rank
                    else slot.narrow(0, place(rank, self.rank, offset), mine.nbytes).view(mine.dtype)
                    for rank, slot in enumerate(slots)
                ]
                target = shard.narrow(0, start + offset, len(mine))
                kernels.reduce(target, sources, scale=scale / self.world_size, accumulate=accumulate, sumsq=sumsq)

        for start in range(0, size, step):
            cells = [
                (place(self.rank, peer, offset), part.view(torch.uint8))
                for peer in self._peers
                for offset, part in parts(peer, start)
            ]
            self._post(cells, functools.partial(add, start))
        return self._work(span)

    @property
    def _cell_bytes(self) -> int:
        """Where each other rank gets something else, a slot holds one cell for each."""
        return _SLOT_BYTES // len(self._peers) // 64 * 64

    def _cell_start(self, sender: int, receiver: int) -> int:
        return (receiver - (receiver > sender)) * self._cell_bytes

    def _post(self, cells: Sequence[tuple[int, Tensor]], collect: Callable[[list[Tensor]], None]) -> None:
        # Read before waiting for a free slot, or two ranks could each wait for the other to read.
        self._read_until(self._posted - _SLOTS + 1)
        self._await(_READ, self._posted - _SLOTS + 1)
        slot = self._slots[self.rank][self._posted % _SLOTS]
        for offset, data in cells:
            slot[offset : offset + len(data)].copy_(data)
        self._posted += 1
        self._unread.append(collect)
        self._signal(_POSTED, self._posted)
        while self._unread and self._reached(_POSTED, self._read + 1):
            self._read_until(self._read + 1)

    def _work(self, span: Span) -> Work:
        return work_until(functools.partial(self._read_until, self._posted), span)

    def _read_until(self, count: int) -> None:
        while self._read < count:
            self._await(_POSTED, self._read + 1)
            self._unread.popleft()([slots[self._read % _SLOTS] for slots in self._slots])
            self._read += 1
            self._signal(_READ, self._read)

    def _exchange(self, code: str, values: Sequence[float]) -> list[tuple[int, ...]]:
        self._read_until(self._posted)  # A peer may need a free slot before it can come to vote.
        # Two ballots take turns: a peer can be one vote ahead of this rank, but not two.
        layout = f"{len(values)}{code}"
        offset = _BALLOTS + self._voted % 2 * 8 * _BALLOT
        struct.pack_into(layout, self._memory, self.rank * _RANK_BYTES + offset, *values)
        self._voted += 1
        self._signal(_VOTED, self._voted)
        self._await(_VOTED, self._voted)
        return [
            struct.unpack_from(layout, self._memory, rank * _RANK_BYTES + offset) for rank in range(self.world_size)
        ]

    def _signal(self, counter: int, value: int) -> None:
        kernels.signal(self._address + self.rank * _RANK_BYTES + counter, value & 0xFFFFFFFF)

    def _wait(self, peer: int, counter: int, value: int, seconds: float) -> bool:
        return kernels.wait(self._address + peer * _RANK_BYTES + counter, value & 0xFFFFFFFF, seconds)

    def _reached(self, counter: int, value: int) -> bool:
        return all(self._wait(peer, counter, value, 0) for peer in self._peers)

    def _await(self, counter: int, value: int) -> None:
        if value <= 0 or self._reached(counter, value):
            return
        deadline = time.monotonic() + self._watchdog.timeout
        with self._watchdog.waiting():
            for peer in self._peers:
                while not self._wait(peer, counter, value, 0.25):
                    for other in self._peers:
                        if not is_running(self._pids[other]) and not self._wait(other, counter, value, 0):
                            raise RuntimeError(f"process {self._pids[other]} has ended")
                    self._watchdog.check()
                    if time.monotonic() > deadline:
                        raise RuntimeError("no progress within the time limit")
