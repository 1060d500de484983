"""While a model is built, each rank keeps its own whole copy of the latest blocks. One meeting settles them all."""

from __future__ import annotations

from collections.abc import Sequence

from shardwise_comm import Group
from shardwise_zero_partition._params.block import Block

_LEAST_BATCH = 4 << 20  # Bytes.
_SHARDS_PER_BATCH = 16


def batch_limit(shard_bytes: int) -> int:
    """The bytes that a rank with so many of shards may hold whole, to save votes while it builds or loads."""
    return max(_LEAST_BATCH, shard_bytes // _SHARDS_PER_BATCH)


class Unsettled:
    """Hazard: ranks may have built different blocks. None may be in a collective before they have been compared."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._unchecked: list[object] = []
        self._first = ""  # The name of the first of those.
        self._held_bytes = self._shard_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._held_bytes >= batch_limit(self._shard_bytes)

    def note_built(self, block: Block) -> None:
        self._first = self._first or block.name
        self._unchecked.append(_describe(block))
        self._shard_bytes += sum(unit.storage.shard.nbytes for unit in block.units)
        self.note_gathered(block)

    def note_gathered(self, block: Block) -> None:
        self._held_bytes += sum(unit.numel * unit.dtype.itemsize for unit in block.units)

    def check(self) -> None:
        """Compare the new blocks, if there are any."""
        if self._unchecked:
            self._meet(())

    def settle(self, blocks: Sequence[Block]) -> None:
        """Give these copies the first rank's values."""
        self._held_bytes = 0
        if blocks or self._unchecked:
            self._meet(blocks)
        for block in blocks:
            block.follow_first_rank()

    def _meet(self, blocks: Sequence[Block]) -> None:
        label = f"the sharding of {self._first}" if self._unchecked else f"the initialisation of {blocks[0].name}"
        if more := len(self._unchecked or blocks) - 1:
            label += f" and {more} more"
        detail = self._unchecked, [_describe(block) for block in blocks]
        self._unchecked, self._first = [], ""
        self._group.sequencer.meet(label, detail)


def _describe(block: Block) -> object:
    segments = (segment for unit in block.units for segment in unit.segments)
    return block.name, [(each.serial, each.slot.codec.shape, each.slot.codec.dtype) for each in segments]
