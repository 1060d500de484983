"""Bounds on the reductions, and on the copies of their results, that one model has under way."""

from __future__ import annotations

from collections import deque

from torch import Tensor

from shardwise_comm import Work
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._storage.stores import Stores, Transfer

_WRITES = 2


class InFlight:
    """Each holds a whole gradient or a shard on the device, so their number and their size bound the memory."""

    def __init__(self, options: Options) -> None:
        self.limit = 2  # Reductions: one runs while the next is filled.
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

    def write_behind(self, stores: Stores, target: Tensor, source: Tensor) -> Transfer:
        """Start copying a result to its offloaded place."""
        while len(self._writes) >= _WRITES:
            self._writes.popleft().wait()
        self._writes.append(stores.copy(target, source))
        return self._writes[-1]
