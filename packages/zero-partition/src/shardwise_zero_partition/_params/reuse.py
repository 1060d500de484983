"""Which blocks are used again so soon that they stay gathered. The last micro-batch is the guide to this one."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._layout.policy import Release
from shardwise_zero_partition._params.block import Block

_TRACED_USES = 64  # Per block and backward pass, so that forwards alone cannot grow the trace without end.


@dataclass
class _Uses:
    """Of one block in one micro-batch. A distance is how many elements were used between two uses of it."""

    first: int = 0  # The clock before its first use.
    last: int = 0  # The clock after its latest use, or 0.
    is_in_backward: bool = False  # Whether that was.
    distances: list[int] = field(default_factory=list)
    across: float = math.inf  # From its last use, if that was in backward, to its first in the next micro-batch.


class Reuse:
    def __init__(self, options: Options) -> None:
        self.more_passes_come = False  # Whether this is a backward pass, and not the last before the step.
        self.spans_micro_batches = True  # Whether a use in the next one counts.
        self.clock = 0  # The elements used so far in this micro-batch.
        self._options = options
        self._uses: dict[Block, _Uses] = {}
        self._earlier: dict[Block, _Uses] = {}
        self._room = options.max_live  # Beside the block in use and those on their way.
        self._total = 0

    def add(self, block: Block) -> None:
        self._total += block.numel
        self._room = min(self._room, self._options.max_live - 2 * block.numel - self._options.prefetch)

    def note_use(self, block: Block, *, is_in_backward: bool) -> None:
        uses = self._uses.get(block)
        if uses is None:
            uses = self._uses[block] = _Uses(first=self.clock)
        elif len(uses.distances) < _TRACED_USES:
            uses.distances.append(self.clock - uses.last)
        self.clock += block.numel
        uses.last = self.clock
        uses.is_in_backward = is_in_backward

    def end_micro_batch(self) -> None:
        for block, uses in self._uses.items():
            if self.spans_micro_batches and uses.is_in_backward and _travels(block):
                uses.across = self.clock - uses.last + uses.first
        self._earlier, self._uses = self._uses, {}
        self.clock = 0

    def stays(self, block: Block, live: Iterable[Block], *, is_done: bool = False) -> bool:
        """Among the `live` ones, which include it. With `is_done`, this micro-batch will not use it again."""
        uses, earlier = self._uses.get(block), self._earlier.get(block)
        if uses is None or earlier is None:
            return False
        use = len(uses.distances)
        distance: float = math.inf
        if use < len(earlier.distances) and not is_done:
            distance = earlier.distances[use]
        elif self.more_passes_come:
            distance = earlier.across
        if distance >= self._options.max_reuse_distance:
            return False
        if self._total <= self._room:
            return True
        return sum(other.numel for other in live if other.policy.release is not Release.AFTER_UPDATE) <= self._room

    def gathers_per_step(self, block: Block, passes: int) -> int:
        """How often a step of so many micro-batches like the last gathers it. Where `max_live` binds, an estimate."""
        earlier = self._earlier.get(block)
        if earlier is None:
            return 0
        limit = self._options.max_reuse_distance
        if self._total > self._room:
            limit = min(limit, 2 * (self._room - block.numel))  # What lies between is used on the way there and back.
        each = 1 + sum(distance >= limit for distance in earlier.distances)
        return passes * each - (passes - 1) * (earlier.across < limit)


def _travels(block: Block) -> bool:
    return any(unit.storage.shared is None and unit.transport.world_size > 1 for unit in block.units)
