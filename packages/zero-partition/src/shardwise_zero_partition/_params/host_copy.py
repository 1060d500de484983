"""Memory for an entry of a state dict, since writers of files ask where a tensor lies and then read from there.

The copy is on the host, because a writer holds all entries at once and the device may have no room for them.
"""

from __future__ import annotations

import logging

import torch
from torch import Tensor

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params import state_dict
from shardwise_zero_partition._params.cache import block_of
from shardwise_zero_partition._params.classes import current_segment
from shardwise_zero_partition._storage.unit import Segment

_ATTRIBUTE = "_shardwise_host_copy"


class HostCopy:
    """A parameter's values as of some moment. Its address never changes."""

    def __init__(self, name: str, memory: Tensor) -> None:
        self.values = memory
        self._name = name
        self._version = _torch_private.version(self.values)
        self._stamp: tuple[int, ...] = ()

    def is_current(self, segment: Segment) -> bool:
        return segment.is_sharded and self._stamp == _stamp(segment)

    def fill(self, segment: Segment, values: Tensor) -> None:
        self.values.data.copy_(values)  # Not through our version counter, which counts the user's edits.
        self._stamp = _stamp(segment)

    def take_edit(self) -> bool:
        """Whether it has been edited since this was last asked."""
        before = self._version
        self._version = _torch_private.version(self.values)
        return before != self._version

    def warn_of_lost_edit(self) -> None:
        if self.take_edit():
            self._stamp = ()
            logging.getLogger("shardwise").warning(
                "A view of the state dict's %s was edited after that state dict had been written to a file, so the "
                "edit did not reach the model. Take a new state dict to edit.",
                self._name,
            )

    __del__ = warn_of_lost_edit


def find_copy(entry: Tensor) -> HostCopy | None:
    copy: HostCopy | None = entry.__dict__.get(_ATTRIBUTE)
    return copy


def current_copy(entry: Tensor) -> HostCopy:
    """Gathers the entry's block, unless its copy is up to date. The block's other entries get theirs in passing."""
    segment = current_segment(entry)
    with _torch_private.bookkeeping():
        copy = find_copy(entry)
        if copy is not None:
            copy.warn_of_lost_edit()
            if copy.is_current(segment):
                return copy
        cache, block = block_of(segment.unit)
        entries = {other: state_dict.latest_entry(other) for unit in block.units for other in unit.segments}
        wanted = {other: found for other, found in entries.items() if found is not None and find_copy(found) is None}
        wanted[segment] = entry
        fetch = cache.fetch(block)
        for other, found in wanted.items():
            values = fetch.values(other)
            copy = find_copy(found) or HostCopy(other.name, torch.empty_like(values, device="cpu"))
            copy.fill(other, values)
            found.__dict__[_ATTRIBUTE] = copy
    result: HostCopy = entry.__dict__[_ATTRIBUTE]
    return result


def _stamp(segment: Segment) -> tuple[int, ...]:
    """It changes whenever the weights may have."""
    storage = segment.unit.storage
    tensors = [storage.shard] if storage.unsharded is None else [storage.shard, storage.unsharded]
    return id(segment), storage.generation, *map(id, tensors), *map(_torch_private.version, tensors)
