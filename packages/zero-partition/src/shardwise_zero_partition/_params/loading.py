"""Move parameters into a new unit, and out of the one that they were in."""

from __future__ import annotations

import torch
from torch import Tensor

from shardwise_comm import SharedRange, allocate
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.classes import restore_class
from shardwise_zero_partition._storage.unit import ATTRIBUTE, Segment, Unit, segment_of


def load_unit(unit: Unit, shared: SharedRange | None = None, *, own_values: bool = False) -> Tensor:
    """Give the unit its memory, with the first holder's values. Every rank must call it, after a meeting.

    With `own_values` nothing is communicated. Returns the unsharded buffer, of which the parameters are plain views.
    """
    storage = unit.storage
    unsharded = allocate(unit.numel, unit.dtype, unit.device)
    for segment in unit.segments:
        segment.view(unsharded).copy_(_values(segment.param))
    if not own_values:
        storage.mesh_info.holders.transport.broadcast(unsharded, 0)

    shard = unit.transport.shard_of(unsharded) if unit.policy.shards_state else unsharded
    if not unit.policy.shards_parameters:
        storage.unsharded = unsharded
        storage.shard = shard
    elif shared is not None:
        storage.shared = shared
        storage.shard = shared.shard.copy_(shard)
    elif (store := unit.stores.for_weights(len(shard))) is not None:
        storage.shard = store(len(shard), unit.dtype)
        unit.stores.copy(storage.shard, shard).wait()
    elif unit.transport.world_size == 1:
        storage.shard = unsharded
    else:
        storage.shard = allocate(len(shard), unit.dtype, unit.device).copy_(shard)

    for segment in unit.segments:
        if previous := segment_of(segment.param):
            leave_unit(previous)
        segment.param.grad = None
        segment.param.data = segment.view(unsharded)
        segment.param.__dict__[ATTRIBUTE] = segment
    storage.group.pool.trim(unsharded.nbytes)
    return unsharded


def leave_unit(segment: Segment) -> None:
    """Make the parameter an ordinary one, which the caller must give values. The last to leave frees the unit."""
    unit = segment.unit
    restore_class(segment.param)
    del segment.param.__dict__[ATTRIBUTE]
    unit.segments.remove(segment)
    if not unit.segments:
        unit.storage.shard = torch.empty(0, dtype=unit.dtype, device=unit.device)
        unit.storage.secondary = None
        unit.storage.unsharded = None
        unit.masters.tensor = None
        unit.storage.shared = None
        unit.storage.suspended_shared = None


def unshard(segment: Segment) -> None:
    """Make the parameter an ordinary one with its whole values. Every rank must call it, after a meeting."""
    param = segment.param
    with _torch_private.bookkeeping():
        values = _values(param).clone()
    leave_unit(segment)
    _torch_private.set_data(param, values)
    vars(param).pop("__reduce_ex__", None)


def _values(param: Tensor) -> Tensor:
    previous = segment_of(param)
    if previous is not None and previous.unit.policy.shards_parameters:
        return previous.assemble(previous.unit.weights[previous.start : previous.stop])
    with _torch_private.unintercepted():
        return param.detach()
