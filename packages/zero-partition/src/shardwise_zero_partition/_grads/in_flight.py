"""Bounds on the reductions, and on the copies of their results, that one model has under way."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable

from torch import Tensor

from shardwise_comm import Work
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._storage.stores import Transfer
from shardwise_zero_partition._storage.unit import Unit

_WRITES = 2
# Hears of a unit's result: its place, the accumulator's `revision`, and the copy that brings it there.
Listener = Callable[[Unit, Tensor, int, Transfer], None]


class InFlight:
    """Each holds a whole gradient or a shard on the device, so their number and their size bound the memory."""

    def __init__(self, options: Options) -> None:
        self.limit = 2  # Reductions: one runs while the next is filled.
        self.listener: weakref.WeakMethod[Listener] | None = None
        self._options = options
        self._reductions: deque[tuple[int, Work]] = deque()
        self._writes: deque[Transfer] = deque()

    def make_room(self, numel: int) -> None:
        """Wait for the oldest reductions until one of this size fits."""
        while self._reductions:
            total = numel + sum(size for size, _ in self._reductions)
            if len(self._reductions) < self.limit and total <= self._options.reduce_bucket:
                return
            self._reductions.popleft()[1].wait()

    def add(self, numel: int, work: Work) -> None:
        self._reductions.append((numel, work))
        if not self._options.overlap:
            self.wait()

    def wait(self) -> None:
        while self._reductions:
            self._reductions.popleft()[1].wait()

    def make_room_to_write(self) -> None:
        """Wait for the oldest copies of results to their offloaded places."""
        while len(self._writes) >= _WRITES:
            self._writes.popleft().wait()

    def add_write(self, transfer: Transfer) -> None:
        self._writes.append(transfer)
