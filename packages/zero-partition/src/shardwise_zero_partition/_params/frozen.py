"""The gathered weights of frozen units, which a step leaves as they are and so need not travel again."""

from __future__ import annotations

from shardwise_zero_partition._params.all_gather import AllGatherResult
from shardwise_zero_partition._params.block import Block


class FrozenParts:
    """A part is held beside its block, whatever that one's state. The cache drops it wherever an edit may come."""

    def __init__(self) -> None:
        self._parts: dict[Block, tuple[AllGatherResult, int]] = {}

    def hold(self, block: Block, gathered: AllGatherResult) -> None:
        if block.frozen:
            self._parts[block] = gathered.only(block.frozen), _updates(block)

    def find(self, block: Block) -> AllGatherResult | None:
        """None also if a unit has been thawed and updated since."""
        part, updates = self._parts.get(block, (None, 0))
        if part is not None and updates != _updates(block):
            del self._parts[block]
            return None
        return part

    def drop(self, block: Block) -> None:
        self._parts.pop(block, None)


def _updates(block: Block) -> int:
    return sum(unit.storage.generation for unit in block.frozen)
