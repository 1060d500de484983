"""What this rank has made of a model's blocks, for the ranks to compare. Nothing here waits for the device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from shardwise_zero_partition._params.block import Block
from shardwise_zero_partition._storage.checksum import checksum


class Edit(NamedTuple):
    checksum: Tensor  # Of the block afterwards.
    outside_passes: bool


class Edits:
    def __init__(self) -> None:
        self.is_recording = False
        self.counted: dict[Block, Edit] = {}  # Those that torch's version counters showed.
        self.uncounted: dict[Block, Tensor] = {}  # How far the others, such as NumPy's, have moved the checksum.
        self._before: dict[Block, Tensor] = {}

    def note_gathered(self, block: Block) -> None:
        if self.is_recording and block.is_copy:
            self._before[block] = _checksum(block)

    def note_kept(self, block: Block, was_edited: bool) -> None:
        """After `Block.keep_edits`."""
        if not (self.is_recording and (was_edited or block.is_copy)):
            return
        after = _checksum(block)
        if was_edited:
            earlier = self.counted.get(block)
            self.counted[block] = Edit(after, block.is_copy or (earlier is not None and earlier.outside_passes))
        elif block in self._before:
            self.uncounted[block] = self.uncounted.get(block, 0) + (after - self._before[block])
        self._before[block] = after

    def excuse(self, block: Block) -> None:
        """This rank is about to write its own part of the block's buffers."""
        self._before.pop(block, None)

    def clear(self) -> None:
        self.counted.clear()
        self.uncounted.clear()


def _checksum(block: Block) -> Tensor:
    """A unit is a whole number of the widest words, which the host sums fastest.

    The holders of the first unit compare it, and so it leaves out experts that only some of them hold.
    """
    holders = block.units[0].holders
    alike = [buffer for unit, buffer in block.buffers() if unit.holders == holders]
    return torch.stack([checksum(buffer.view(torch.int64)) for buffer in alike]).sum()
