"""Whole copies of many weights, one after another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.block import Block
from shardwise_zero_partition._params.cache import block_of
from shardwise_zero_partition._params.fetch import Fetch
from shardwise_zero_partition._storage.unit import Segment, segment_of


def whole_copies(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Copy each tensor when it is asked for, with one block gathered at a time. The model sees nothing of it.

    As with any read of a sharded weight, other ranks serve it from their next call of ours.

    Args:
        tensors: Parameters, sharded or not, and other tensors. A block is gathered again each time the order comes
            back to it.

    Yields:
        A plain tensor on the same device, which the caller may keep and edit.

    Raises:
        RuntimeError: The weights were updated between two of them.
    """
    reader = _Reader(tensors)
    for tensor in tensors:
        yield reader.copy(tensor)


class _Reader:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._reads = Counter(segment for segment in map(segment_of, tensors) if segment is not None)
        self._generations = {segment.unit: segment.unit.storage.generation for segment in self._reads}
        self._gathered: dict[Block, Fetch] = {}  # At most one.

    def copy(self, tensor: Tensor) -> Tensor:
        segment = segment_of(tensor)
        if segment is not None and segment.unit.storage.generation != self._generations.get(segment.unit):
            raise RuntimeError(
                f"{segment.name} was updated while the weights were being read, so they would mix two versions. "
                "Read them all before the next step."
            )
        if segment is not None and segment.is_sharded:
            return self._copy_sharded(segment)
        with _torch_private.bookkeeping():
            return Tensor.detach(tensor).clone()

    def _copy_sharded(self, segment: Segment) -> Tensor:
        cache, block = block_of(segment.unit)
        if block not in self._gathered:
            self._gathered.clear()
            self._gathered[block] = cache.fetch(block)
        values = self._gathered[block].values(segment)
        # A weight that is most of its buffer gets the buffer itself, and so is never there twice.
        if self._reads[segment] == 1 and 2 * segment.slot.numel > segment.unit.numel:
            return values
        with _torch_private.bookkeeping():
            return values.clone()
