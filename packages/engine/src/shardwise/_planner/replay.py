"""The model's own memory over one micro-batch, recorded once and replayed for each candidate.

Below stage 3 the trainer acts only when a gradient arrives, and leaves the model's memory as it is. So the peak between
two gradients and the level at each are all that another candidate needs to know of the model.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._planner.ledger import DEVICE, Ledger
from shardwise_comm.simulation import Route


class _GradientEvent(NamedTuple):
    param: int  # The index of the parameter that got its gradient.
    peak_before: int  # Bytes, since the event before.
    level: int  # Bytes that are live now.


class Recording:
    def __init__(self, params: Sequence[Tensor], ledger: Ledger) -> None:
        """Listens to the passes that follow. `ledger` must count the model's own memory alone."""
        self.events: list[_GradientEvent] = []
        self.flops = 0
        self.sent: Counter[Route] = Counter()  # By the split model itself.
        self.amounts: dict[Any, int] = {}  # As `Simulator.measure` gives them.
        for index, param in enumerate(params):
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(functools.partial(_note, self.events, ledger, index))

    def loss(self, params: Sequence[Tensor], ledger: Ledger) -> Tensor:
        """Its backward pass gives these parameters their gradients in the recorded order."""
        start = torch.empty((), device="meta", requires_grad=True)
        loss: Tensor = _Replay.apply(start, self.events, list(params), ledger)  # type: ignore[no-untyped-call]
        return loss


def _note(events: list[_GradientEvent], ledger: Ledger, index: int, param: Tensor) -> None:
    events.append(_GradientEvent(index, ledger.peak.pop(DEVICE, 0), ledger.live[DEVICE]))
    param.grad = None


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Tensor, *script: Any) -> Tensor:
        ctx.script = script
        return torch.empty_like(start)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        events, params, ledger = ctx.script
        for index, peak_before, level in events:
            ledger.borrow(DEVICE, peak_before)
            param = params[index]
            with ledger.holding(DEVICE, level):
                torch.autograd.backward(param, torch.empty(param.shape, dtype=param.dtype, device="meta"))
        return (None,) * 4
