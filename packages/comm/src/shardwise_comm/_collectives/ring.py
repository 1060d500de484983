"""How the ranks of one host pass data through shared memory.

Each rank has a ring of slots that it fills and all others read, and counters that say how far it is. A transfer is cut
into rounds of one slot. A rank posts its part of a round at once and reads the others' parts later, so ranks may drift
apart by a whole ring before one has to wait.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import mmap
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_comm._collectives.shared_memory import is_running, page_aligned
from shardwise_comm._watchdog.watchdog import Watchdog

_SLOTS = 8
_SLOT_BYTES = 1 << 21
_BALLOT = 512  # Values in one round of a vote.
# Offsets in a rank's header. Each counter has its own cache line.
_POSTED, _READ, _VOTED, _BALLOTS = 0, 128, 256, 384
_HEADER_BYTES = page_aligned(_BALLOTS + 2 * 8 * _BALLOT)
RANK_BYTES = _HEADER_BYTES + _SLOTS * _SLOT_BYTES


class Ring:
    """One thread's access to the rings. A rank here is a place on the host, and all must make the same calls.

    `gather`, `reduce` and `trade` only post. Their results are complete after `finish`.

    Votes and transfers use separate memory, so one thread may vote on a `Ring` while another transfers on a second.

    Args:
        memory: `RANK_BYTES` for each rank, zeroed at first.
        rank: This rank's place.
        pids: Every rank's process.
        watchdog: It ends a wait that is in vain.
        in_background: Whether the thread is not the one whose waits the watchdog times and reports.
    """

    def __init__(
        self, memory: mmap.mmap, rank: int, pids: list[int], watchdog: Watchdog, *, in_background: bool = False
    ) -> None:
        self.rank = rank
        self.world_size = len(pids)
        self.posted = 0
        self._memory = memory
        self._pids = pids
        self._watchdog = watchdog
        self._waiting = contextlib.nullcontext if in_background else watchdog.waiting
        everything = torch.frombuffer(memory, dtype=torch.uint8)
        self._address = everything.data_ptr()
        self._slots = [area[_HEADER_BYTES:].chunk(_SLOTS) for area in everything.chunk(self.world_size)]
        self._peers = [peer for peer in range(self.world_size) if peer != rank]
        # Where each other rank gets something else, a slot holds one cell for each.
        self._cell_bytes = _SLOT_BYTES // max(1, len(self._peers)) // 64 * 64
        self._read = self._voted = 0
        self._unread: deque[Callable[[list[Tensor]], None]] = deque()

    def gather(self, ranges: Mapping[int, Tensor]) -> None:
        """Fill each of these equally long ranges of bytes from the rank that is its key."""
        own = ranges.get(self.rank)

        def collect(start: int, slots: list[Tensor]) -> None:
            for rank, whole in ranges.items():
                if rank != self.rank:
                    target = whole[start : start + _SLOT_BYTES]
                    target.copy_(slots[rank][: len(target)])

        if not self._peers:
            return
        for start in range(0, len(next(iter(ranges.values()))), _SLOT_BYTES):
            cells = [] if own is None else [(0, own[start : start + _SLOT_BYTES])]
            self._post(cells, functools.partial(collect, start))

    def reduce(
        self,
        total: Tensor,
        pieces: Sequence[Tensor],
        firsts: Sequence[int],
        *,
        scale: float,
        accumulate: bool = False,
        sumsq: Tensor | None = None,
    ) -> None:
        """Rank i sums over ranks, into `total`, the range from `firsts[i]` on of the buffer that the pieces make.

        A rank beyond `firsts` only gives its values, and its `total` only tells the length of a range.
        """
        size = len(total)
        itemsize = pieces[0].itemsize
        step = self._cell_bytes // itemsize
        bounds = list(itertools.accumulate(map(len, pieces), initial=0))

        def parts(owner: int, start: int) -> Iterator[tuple[int, Tensor]]:
            """What one round takes of an owner's range, with each part's offset in the round."""
            if owner >= len(firsts):
                return
            first = firsts[owner] + start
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
                target = total.narrow(0, start + offset, len(mine))
                kernels.reduce(target, sources, scale=scale, accumulate=accumulate, sumsq=sumsq)

        for start in range(0, size, step):
            cells = [
                (place(self.rank, peer, offset), part.view(torch.uint8))
                for peer in self._peers
                for offset, part in parts(peer, start)
            ]
            self._post(cells, functools.partial(add, start))

    def trade(self, received: Sequence[Tensor], sent: Sequence[Tensor], longest: int) -> None:
        """Send bytes to each rank, and receive from each. No two ranks pass more than `longest`, which all know."""
        cell = self._cell_bytes

        def collect(start: int, slots: list[Tensor]) -> None:
            for peer in self._peers:
                target = received[peer][start : start + cell]
                target.copy_(slots[peer].narrow(0, self._cell_start(peer, self.rank), len(target)))

        for start in range(0, longest, cell):
            cells = [(self._cell_start(self.rank, peer), sent[peer][start : start + cell]) for peer in self._peers]
            self._post(cells, functools.partial(collect, start))
        received[self.rank].copy_(sent[self.rank])

    def finish(self, count: int | None = None) -> None:
        """Read what has been posted, or the rounds up to an earlier value of `posted`."""
        while self._read < (self.posted if count is None else count):
            self._await(_POSTED, self._read + 1)
            self._unread.popleft()([slots[self._read % _SLOTS] for slots in self._slots])
            self._read += 1
            self._signal(_READ, self._read)

    def vote(self, values: Sequence[int]) -> list[int]:
        """The greatest of each value over ranks."""
        greatest: list[int] = []
        for start in range(0, len(values), _BALLOT):
            greatest += map(max, zip(*self._exchange("q", values[start : start + _BALLOT]), strict=True))
        return greatest

    def sum(self, values: Tensor) -> None:
        """Replace a few float64 values by their sums over ranks."""
        for part in values.view(-1).split(_BALLOT):
            ballots = self._exchange("d", part.tolist())
            part.copy_(part.new_tensor([sum(column) for column in zip(*ballots, strict=True)]))

    def _cell_start(self, sender: int, receiver: int) -> int:
        return (receiver - (receiver > sender)) * self._cell_bytes

    def _post(self, cells: Sequence[tuple[int, Tensor]], collect: Callable[[list[Tensor]], None]) -> None:
        # Read before waiting for a free slot, or two ranks could each wait for the other to read.
        self.finish(self.posted - _SLOTS + 1)
        self._await(_READ, self.posted - _SLOTS + 1)
        slot = self._slots[self.rank][self.posted % _SLOTS]
        for offset, data in cells:
            slot[offset : offset + len(data)].copy_(data)
        self.posted += 1
        self._unread.append(collect)
        self._signal(_POSTED, self.posted)
        while self._unread and self._reached(_POSTED, self._read + 1):
            self.finish(self._read + 1)

    def _exchange(self, code: str, values: Sequence[float]) -> list[tuple[int, ...]]:
        self.finish()  # A peer may need a free slot before it can come to vote.
        # Two ballots take turns: a peer can be one vote ahead of this rank, but not two.
        layout = f"{len(values)}{code}"
        offset = _BALLOTS + self._voted % 2 * 8 * _BALLOT
        struct.pack_into(layout, self._memory, self.rank * RANK_BYTES + offset, *values)
        self._voted += 1
        self._signal(_VOTED, self._voted)
        self._await(_VOTED, self._voted)
        return [struct.unpack_from(layout, self._memory, rank * RANK_BYTES + offset) for rank in range(self.world_size)]

    def _signal(self, counter: int, value: int) -> None:
        kernels.signal(self._address + self.rank * RANK_BYTES + counter, value & 0xFFFFFFFF)

    def _wait(self, peer: int, counter: int, value: int, seconds: float) -> bool:
        return kernels.wait(self._address + peer * RANK_BYTES + counter, value & 0xFFFFFFFF, seconds)

    def _reached(self, counter: int, value: int) -> bool:
        return all(self._wait(peer, counter, value, 0) for peer in self._peers)

    def _await(self, counter: int, value: int) -> None:
        if value <= 0 or self._reached(counter, value):
            return
        deadline = time.monotonic() + self._watchdog.timeout
        with self._waiting():
            for peer in self._peers:
                while not self._wait(peer, counter, value, 0.25):
                    for other in self._peers:
                        if not is_running(self._pids[other]) and not self._wait(other, counter, value, 0):
                            raise RuntimeError(f"process {self._pids[other]} has ended")
                    self._watchdog.check()
                    if time.monotonic() > deadline:
                        raise RuntimeError("no progress within the time limit")
