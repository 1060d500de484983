"""Views of stage 3 weights that the user's code keeps, such as a list of `p.detach()` that is made once.

They lie in a copy that was gathered outside a pass. In plain PyTorch they follow the training, so such a copy is
brought up to date for as long as it is viewed. That costs one all-gather of its block in each step.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

from torch import Tensor

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._storage.unit import Segment, Unit


@dataclass(eq=False)
class _Copy:
    name: str  # Of its block.
    buffer: Tensor
    version: int
    assigned: set[Segment] = field(default_factory=set)  # These have other memory by now, as after `p.data = x`.


class KeptViews:
    def __init__(self) -> None:
        self._copies: dict[Unit, list[_Copy]] = {}
        self._lost_edit: str | None = None

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._copies

    def has_copy_at(self, unit: Unit, address: int) -> bool:
        return any(copy.buffer.data_ptr() == address for copy in self._copies.get(unit, ()))

    def reuse(self, unit: Unit, gathered: Tensor) -> Tensor:
        """The buffer to use for a new copy. It is one that is still viewed if possible, so that views show edits."""
        self.follow(unit, gathered)
        return next((copy.buffer for copy in self._copies.get(unit, ()) if not copy.assigned), gathered)

    def before_assignment(self, name: str, segment: Segment, value: Tensor) -> None:
        """Views of the parameter keep its old values, until one of them is assigned back."""
        unit = segment.unit
        assert unit.storage.unsharded is not None
        self._track(name, unit, unit.storage.unsharded)
        for copy in self._copies[unit]:
            if value.data_ptr() == segment.view(copy.buffer).data_ptr():
                copy.assigned.discard(segment)
            else:
                copy.assigned.add(segment)

    def before_release(self, name: str, unit: Unit, buffer: Tensor) -> None:
        self._track(name, unit, buffer).assigned.clear()
        self.follow(unit, buffer)

    def follow(self, unit: Unit, values: Tensor) -> None:
        """Bring these values of the whole unit into the copies that are still viewed."""
        self._prune(unit)
        for copy in self._copies.get(unit, ()):
            if copy.buffer is values:
                continue
            target = copy.buffer.data  # The version counts only the user's edits.
            for segment in unit.segments:
                if segment not in copy.assigned:
                    segment.view(target).copy_(segment.view(values))

    def prune(self) -> None:
        """Let go of the copies that nobody views."""
        for unit in list(self._copies):
            self._prune(unit)

    def warn_of_lost_edits(self) -> None:
        self.prune()
        if self._lost_edit is not None:
            logging.getLogger("shardwise").warning(
                "A view of the weights of %s was edited after they had been released, so the edit does not reach the "
                "model. If it should, take the view (p.data) afresh each time.",
                self._lost_edit,
            )
            self._lost_edit = None

    def _track(self, name: str, unit: Unit, buffer: Tensor) -> _Copy:
        """The unit's buffer of the moment, whose edits so far do reach the model."""
        copies = self._copies.setdefault(unit, [])
        copy = next((copy for copy in copies if copy.buffer is buffer), None)
        if copy is None:
            copies.append(copy := _Copy(name, buffer, 0))
        copy.version = _torch_private.version(buffer)
        return copy

    def _prune(self, unit: Unit) -> None:
        viewed = []
        for copy in self._copies.pop(unit, ()):
            version = _torch_private.version(copy.buffer)
            is_released = copy.buffer is not unit.storage.unsharded
            if version != copy.version and is_released and not copy.assigned:
                self._lost_edit = copy.name
            copy.version = version
            if _torch_private.has_other_users(copy.buffer):
                viewed.append(copy)
        if viewed:
            self._copies[unit] = viewed
