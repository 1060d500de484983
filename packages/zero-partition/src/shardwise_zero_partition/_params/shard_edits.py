"""Edits of this rank's shards, which weights that stay gathered between passes do not follow.

Hazard: other ranks. A rank that reaches for a shard releases the block, but cannot tell the others before their next
pass. If they did not reach for theirs, they go on with the old values until the step, whose audit says so.
"""

from __future__ import annotations

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.block import Block


class ShardEdits:
    def __init__(self) -> None:
        self.lent: dict[Block, None] = {}  # Other code has their shards' memory, as a NumPy view does.
        self.has_lent_shared = False  # The same of shared memory, whose viewers cannot be counted.
        self.of_step: dict[Block, bool] = {}  # Reached before a pass. True if kept until then, and perhaps edited.
        self._reached: dict[Block, list[tuple[int, int]] | None] = {}  # Since the last pass. Versions, if it was kept.

    def note_reached(self, block: Block, *, was_kept: bool) -> None:
        if block not in self._reached:
            self._reached[block] = _versions(block) if was_kept else None

    def note_all_released(self) -> None:
        self._reached.clear()

    def note_pass(self) -> None:
        """One begins, and the lent blocks have been reached for."""
        for block, versions in self._reached.items():
            is_edited = versions is not None and (block in self.lent or versions != _versions(block))
            self.of_step[block] = is_edited or self.of_step.get(block, False)
        self._reached.clear()
        if self.lent:
            self.lent = {block: None for block in self.lent if _is_viewed(block)}


def _versions(block: Block) -> list[tuple[int, int]]:
    return [(id(unit.storage.shard), _torch_private.version(unit.storage.shard)) for unit in block.units]


def _is_viewed(block: Block) -> bool:
    return any(_torch_private.has_other_users(unit.storage.shard) for unit in block.units)
