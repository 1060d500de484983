"""`a.data = b.data` ties two parameters in plain PyTorch. Sharded ones each have a place of their own."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Mapping, Sequence

from torch import Tensor

from shardwise_comm import Group
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.assigned import Visitors
from shardwise_zero_partition._params.block import GatherBuffers
from shardwise_zero_partition._storage.unit import Segment, Unit, assigned_segments, segment_of

_UNTIED = (
    "%s was given the memory of %s through .data after sharding, which copies the values but cannot tie the two. "
    "To tie them, assign the parameter itself (b.weight = a.weight) before sharding. To copy, assign a clone."
)
_BUILT_UNTIED = (
    "%s was given the memory of %s while the model was built in shards, which copies the values but cannot tie the "
    "two. To tie them, assign the parameter itself (b.weight = a.weight). To copy, assign a clone."
)


class Ties:
    """Those that involve a block, until the next step. They may be undone before it, as in a swap."""

    def __init__(self, group: Group) -> None:
        self._buffers = group.companion(GatherBuffers)
        self._sources: weakref.WeakKeyDictionary[Segment, weakref.ref[Segment]] = weakref.WeakKeyDictionary()

    def before_assignment(self, target: Segment, value: Tensor) -> None:
        for other, reference in list(self._sources.items()):
            if target in (other, reference()):
                del self._sources[other]
        source = self._segment_viewed_by(value)
        if source is not None and source is not target and (source.unit.owner or target.unit.owner is None):
            self._sources[target] = weakref.ref(source)

    def report(self, owner: object) -> None:
        """Before a step of this sharded module."""
        if not self._sources:
            return
        for target, reference in list(self._sources.items()):
            source = reference()
            if source is not None and owner in (target.unit.owner, source.unit.owner):
                _report(target, source)
                del self._sources[target]

    def report_from_construction(self, params: Mapping[str, Tensor]) -> None:
        """Before these are sharded as one model. Had it been built whole, they would be refused for sharing memory."""
        names = {segment_of(param): name for name, param in params.items()}
        for target, reference in list(self._sources.items()):
            source = reference()
            if source is not None and target.unit.owner is None and target in names and source in names:
                del self._sources[target]
                if target.param.requires_grad or source.param.requires_grad:
                    logging.getLogger("shardwise").warning(_BUILT_UNTIED, names[target], names[source])

    def _segment_viewed_by(self, value: Tensor) -> Segment | None:
        unit = self._buffers.find(value)
        if unit is None or (buffer := unit.storage.unsharded) is None:
            return None
        offset = (value.data_ptr() - buffer.data_ptr()) // buffer.itemsize
        found = next((each for each in unit.segments if each.slot.offset <= offset < each.slot.end), None)
        has_left = found is not None and not found.is_sharded and assigned_segments([found], buffer)
        return None if has_left else found


def rebind_residents(units: Sequence[Unit], visitors: Visitors) -> None:
    """`rebind` for all of a model's units that are always whole, whose parameters may have taken each other's place."""
    buffers = {
        unit: buffer
        for unit in units
        if not unit.policy.shards_parameters and (buffer := unit.storage.unsharded) is not None
    }
    assigned = {unit: found for unit in buffers if (found := assigned_segments(unit.segments, buffers[unit]))}
    if not assigned:
        return
    moved = dict.fromkeys(segment for segments in assigned.values() for segment in segments)
    stayed = [segment for unit in buffers for segment in unit.segments if segment not in moved and segment.slot.numel]
    by_address = {_address(segment.param): segment for segment in stayed}
    for segment in moved:
        source = by_address.setdefault(_address(segment.param), segment)
        if source is not segment and segment.param.shape.numel():
            _report(segment, source)
    storages = set(map(_torch_private.storage_id, buffers.values()))
    for segment in moved:
        if _torch_private.storage_id(segment.param) in storages:
            _torch_private.set_data(segment.param, _torch_private.get_data(segment.param).clone())
    for unit, segments in assigned.items():
        visitors.take_in(unit, segments, buffers[unit])


def _address(tensor: Tensor) -> tuple[int | None, int]:
    """In a plan, every storage starts at 0."""
    return _torch_private.storage_id(tensor) if tensor.is_meta else None, tensor.data_ptr()


def _report(target: Segment, source: Segment) -> None:
    """With only one of them trained, the line is often meant as a copy, as for a teacher's first weights."""
    trained = [target.param.requires_grad, source.param.requires_grad]
    if all(trained) and target.unit.owner is source.unit.owner:
        raise RuntimeError(_UNTIED % (target.name, source.name))
    if any(trained):
        logging.getLogger("shardwise").warning(_UNTIED, target.name, source.name)
