"""After `p.data = x`, plain PyTorch trains `x`, and views from before keep the old values. We train in a flat buffer.

Nothing here costs anything unless a weight was assigned and someone still holds either memory.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from shardwise_comm import allocate
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.block import Block
from shardwise_zero_partition._storage.unit import Segment, Unit, rebind


class _Memory:
    """Where a tensor lies, without keeping that alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        self._is_writable = not tensor.is_inference() and 0 not in tensor.stride()

    def tensor(self, like: Tensor) -> Tensor | None:
        """None if nobody else has it any longer."""
        storage = self.storage()
        return like.new_empty(0).set_(storage, *self._layout) if storage is not None and self._is_writable else None


class _Visit(NamedTuple):
    home: _Memory
    old_values: Tensor | None  # Of its place in the buffer, if someone may be viewing that.


class Visitors:
    """Assigned weights that are always whole. While either memory is held, they are in the buffer only for a step."""

    def __init__(self) -> None:
        self._visits: dict[Segment, _Visit] = {}

    def take_in(self, unit: Unit, segments: Sequence[Segment], buffer: Tensor) -> None:
        """`rebind` these, which were assigned."""
        if len(segments) == sum(bool(segment.slot.numel) for segment in unit.segments) and _is_viewed(unit, buffer):
            _leave_memory_to_views(unit, buffer)
        for segment in segments:
            unit.storage.data_views.spare(segment.slot.index, buffer)
        is_viewed = _is_viewed(unit, buffer)
        for segment in segments:
            if not segment.aliases:
                old_values = segment.view(buffer).clone() if is_viewed else None
                self._visits[segment] = _Visit(_Memory(_torch_private.get_data(segment.param)), old_values)
        rebind(segments, buffer)

    def send_home(self) -> None:
        """Once the buffers have their new values."""
        while self._visits:
            segment, (memory, old_values) = self._visits.popitem()
            place = _torch_private.get_data(segment.param)
            if (home := memory.tensor(place)) is not None:
                _torch_private.set_data(segment.param, home.copy_(place))
            elif old_values is not None:
                _torch_private.set_data(segment.param, place.clone())
            if old_values is not None:
                place.copy_(old_values)


def _is_viewed(unit: Unit, buffer: Tensor) -> bool:
    storage = _torch_private.storage_id(buffer)
    ours = {id(tensor) for tensor in unit.tensors()["weights"] if _torch_private.storage_id(tensor) == storage}
    return _torch_private.has_other_users(buffer, known=len(ours) - 1)


def _leave_memory_to_views(unit: Unit, buffer: Tensor) -> None:
    """All its parameters have left the buffer, so they can have a new one and need not leave again."""
    shard = unit.storage.shard
    _torch_private.set_data(buffer, allocate(unit.numel, unit.dtype, unit.device))
    if shard is not buffer:
        _torch_private.set_data(shard, unit.transport.shard_of(buffer))


class Donors:
    """Tensors that were assigned to sharded weights. To follow the training, they would need a gather in each step.

    A weight that has been changed since the last step is taken to be getting its backup, which nobody reads again.
    """

    def __init__(self) -> None:
        self._donors: dict[Block, dict[Segment, _Memory | None]] = {}
        self._edited: set[Block] = set()
        self._has_warned = False

    def note_edit(self, block: Block) -> None:
        if block not in self._donors:  # An assignment looks like an edit too.
            self._edited.add(block)

    def before_assignment(self, block: Block, segment: Segment, value: Tensor) -> None:
        if block.is_edited:
            self.note_edit(block)
        donors = self._donors.setdefault(block, {})
        is_backup = block in self._edited or segment in donors
        is_followed = segment.param.requires_grad and not is_backup and type(value) is Tensor
        donors[segment] = _Memory(value) if is_followed else None

    def warn_if_alive(self, is_ours: Callable[[Unit, int], bool]) -> None:
        """Before a step. `is_ours` says whether an address is that of a gathered copy of a unit."""
        for segment, memory in (item for donors in self._donors.values() for item in donors.items()):
            storage = memory.storage() if memory else None
            if storage is not None and not self._has_warned and not is_ours(segment.unit, storage.data_ptr()):
                self._has_warned = True
                logging.getLogger("shardwise").warning(
                    "%s is sharded, so it took only the values of the tensor that was assigned to its .data. That "
                    "tensor will not follow the training. If it should, read p.data instead. If not, use "
                    "p.data.copy_().",
                    segment.name,
                )
        self._donors.clear()
        self._edited.clear()
