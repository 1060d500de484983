"""The tensors that `.data` has handed out over a unit's lasting memory.

Torch gives each a version counter of its own, so an edit through one leaves no trace on the parameter.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from torch import Tensor

from shardwise_zero_partition import _torch_private

_FEWEST_BEFORE_PRUNING = 64


@dataclass
class _View:
    tensor: weakref.ref[Tensor]
    witness: Tensor  # It shares the version counter, and holds no memory.
    version: int


class DataViews:
    def __init__(self) -> None:
        self._views: dict[int, list[_View]] = {}  # By slot.
        self._count = 0
        self._limit = _FEWEST_BEFORE_PRUNING
        self._edited = False

    def add(self, slot: int, tensor: Tensor) -> None:
        with _torch_private.bookkeeping():
            if tensor.is_inference():
                return
            witness = tensor.detach()
            _torch_private.set_data(witness, witness.new_empty(0))
            view = _View(weakref.ref(tensor), witness, _torch_private.version(witness))
        self._views.setdefault(slot, []).append(view)
        self._count += 1
        if self._count > self._limit:
            self._prune()

    def note_edit(self) -> None:
        self._edited = True

    def take_edited(self) -> bool:
        """Whether there has been an edit since this was last asked."""
        if self._views:
            self._prune()
        edited = self._edited
        self._edited = False
        return edited

    def spare(self, slot: int, place: Tensor) -> None:
        """Give the views of `place` memory of their own, since `old = p.data; p.data = new` must leave `old` alone."""
        with _torch_private.bookkeeping():
            for view in self._views.pop(slot, ()):
                tensor = view.tensor()
                if tensor is not None and _torch_private.storage_id(tensor) == _torch_private.storage_id(place):
                    _torch_private.set_data(tensor, tensor.clone())
                    tensor.__class__ = Tensor

    def _prune(self) -> None:
        for slot, views in list(self._views.items()):
            for view in views:
                version = _torch_private.version(view.witness)
                self._edited |= version != view.version
                view.version = version
            views[:] = [view for view in views if view.tensor() is not None]
            if not views:
                del self._views[slot]
        self._count = sum(map(len, self._views.values()))
        self._limit = 2 * self._count + _FEWEST_BEFORE_PRUNING
