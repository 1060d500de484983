"""A layout for one rank that is alone in its process. The real code splits and runs a model on the meta device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise_comm.simulation import Route, SimulatedGroup
from shardwise_parallel._layout import Axis, Layout, Peers
from shardwise_parallel._messages import Message, Outline, pack
from shardwise_parallel._stage_plan import plan_stages

__all__ = ["SimulatedLayout", "plan_stages"]

_AXES = ("tensor", "data", "sequence", "batches", "experts", "expert_data", "pipeline")
_FAVOURED = 1.25  # No router is even. This rank's experts get this many times their share of the tokens.


class SimulatedLayout(Layout):
    """Its collectives only add to the group's `traffic`. Make it and use it inside the group's `as_job`.

    Args:
        group: All ranks.
        sizes: As for `Layout`.

    Attributes:
        received: What the stage before sends for each micro-batch. Set it to the `sent` of that stage's layout.
        sent: What this stage has last sent to the next.
    """

    def __init__(self, group: SimulatedGroup, **sizes: int) -> None:
        super().__init__(**sizes)
        self.received: Outline | None = None
        self.sent: Outline | None = None
        for name in _AXES:
            axis: Axis = getattr(self, name)
            setattr(self, name, Axis(axis.ranks, axis.rank, _Peers(self, group, name, axis)))


class _Peers(Peers):
    """Those of a stage do as this rank does."""

    def __init__(self, layout: SimulatedLayout, group: SimulatedGroup, name: str, axis: Axis) -> None:
        self._layout = layout
        self._traffic = group.traffic
        self._route = Route.among(axis.ranks, name)
        self._rank = axis.rank

    def run(self, collective: Callable[..., object], *args: Any) -> None:
        size = self._route.size
        if collective is dist.all_reduce:
            self._traffic[self._route] += 2 * args[0].nbytes * (size - 1) // size
        elif collective is dist.all_gather:
            own: Tensor = args[1]
            own.new_empty(size, *own.shape)  # Both backends gather into one buffer, and copy the parts out.
            self._traffic[self._route] += own.nbytes * (size - 1)
        else:
            self._all_to_all(*args)

    def _all_to_all(self, received: Tensor, x: Tensor, receives: list[int], sends: list[int]) -> None:
        own = torch.split(x, sends)[self._rank]
        sent = x.nbytes - own.nbytes
        if self._route.axis == "experts":  # The traffic is that of an even router.
            sent = min(sent, received.nbytes - torch.split(received, receives)[self._rank].nbytes)
        self._traffic[self._route._replace(is_ring=False)] += sent
        if not x.is_floating_point():  # Counts, from which shapes follow.
            counts = torch.cat([own] * len(sends))
            received.copy_((counts * _FAVOURED).long() if self._route.axis == "experts" else counts)

    def trade(self, peer: int, message: Message | None, *, receives: bool) -> Message | None:
        layout = self._layout
        is_next = peer > self._rank
        if message is not None:
            self._traffic[self._route] += sum(tensor.nbytes for tensor in message.tensors)
            if is_next:
                layout.sent = message.outline
        if not receives:
            return None
        outline = layout.sent if is_next else layout.received
        assert outline is not None
        specs = [spec for spec in outline.specs if spec.requires_grad or not is_next]
        tensors = [torch.empty(spec.shape, dtype=spec.dtype, device=spec.device) for spec in specs]
        return pack(tensors) if is_next else Message(outline, tensors)
