"""Let a torch optimizer step on state that is offloaded."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, optim

from shardwise_zero_partition._optim.leaves import from_leaves, to_leaves
from shardwise_zero_partition._storage.stores import Staged
from shardwise_zero_partition._storage.unit import Segment


class OffloadedState:
    """The state of these stand-ins. What the optimizer makes during a step is offloaded after it."""

    def __init__(self, stand_ins: Mapping[Segment, Tensor], optimizer: optim.Optimizer) -> None:
        self._stand_ins = stand_ins
        self._state = optimizer.state
        self._kept = {
            (segment, key): (value, _flat(value))
            for segment, stand_in in stand_ins.items()
            for key, value in to_leaves(self._state.get(stand_in, {})).items()
            if _is_bulk(value)
        }
        self.tensors = [flat for _, flat in self._kept.values()]

    @contextlib.contextmanager
    def staged(self, staged: Staged) -> Iterator[None]:
        lent = {
            place: staged(flat).as_strided(value.shape, value.stride()) for place, (value, flat) in self._kept.items()
        }
        for segment, stand_in in self._stand_ins.items():
            state = self._state.get(stand_in, {})
            leaves = {key: lent.get((segment, key), value) for key, value in to_leaves(state).items()}
            state.update(from_leaves(leaves, stand_in.shape))
        try:
            yield
        finally:
            for segment, stand_in in self._stand_ins.items():
                stores = segment.unit.stores
                state = self._state.get(stand_in, {})
                leaves = to_leaves(state)
                for key, value in leaves.items():
                    if value is lent.get((segment, key)) and stores.is_away(self._kept[segment, key][0]):
                        leaves[key] = self._kept[segment, key][0]
                    elif _is_bulk(value):
                        place = segment.unit.allocate_state(value.numel(), value.dtype)
                        stores.copy(place, _flat(value)).wait()
                        stores.wait_for_copies(place)  # Any code may read `optimizer.state`.
                        leaves[key] = place.as_strided(value.shape, value.stride())
                state.update(from_leaves(leaves, stand_in.shape))


def _is_bulk(value: object) -> bool:
    """A plain tensor with no gaps. Anything else is the optimizer's own business."""
    if type(value) is not Tensor or not value.ndim or value.layout != torch.strided:
        return False
    return value.is_contiguous() or value.stride() == torch.empty_like(value, device="meta").stride()


def _flat(value: Tensor) -> Tensor:
    return value.detach().as_strided((value.numel(),), (1,))
