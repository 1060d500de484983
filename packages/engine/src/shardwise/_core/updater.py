"""A torch optimizer at work on a model's shards."""

from __future__ import annotations

import math
import mmap
from collections.abc import Collection

import torch
from torch import Tensor
from torch.optim import Optimizer

import shardwise_kernels as kernels
from shardwise._core._torch_private import note_stepped
from shardwise._core.fused_update import FusedUpdate
from shardwise._core.logging import logger
from shardwise._core.settings import LossScale, Settings
from shardwise._core.wording import Wording
from shardwise_comm import Group
from shardwise_precision import FusedOptimizer, LossScaler, StepGuard, Verdict
from shardwise_zero_partition import Sharding, TorchUpdate


class Updater:
    """Holds the optimizer's sharded state, the loss scale and the limit of the gradient norm.

    `everyone` has the ranks that the norm spans, model-parallel ones included. `uncounted` are the parameters that
    another of them counts in it.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: Sharding,
        settings: Settings,
        everyone: Group,
        *,
        uncounted: Collection[Tensor],
        fused: bool,
        wording: Wording,
    ) -> None:
        step = settings.step
        loss_scale = settings.precision.loss_scale
        self.optimizer = optimizer
        self.wording = wording
        self.guard = StepGuard(_loss_scaler(loss_scale), max_norm=step.max_norm)
        self._skips = step.skip_non_finite or loss_scale is not None
        self._model = model
        self._everyone = everyone
        self._uncounted = set(uncounted)
        self._update: FusedUpdate | TorchUpdate | None
        if fused:
            self._update = FusedUpdate(model, optimizer, graphs=step.cuda_graph)
        else:
            self._update = TorchUpdate(model, optimizer, element_wise=step.element_wise)
            if step.cuda_graph and everyone.rank == 0:
                kind = type(optimizer).__name__
                logger.warning("%s has no effect: %s is not a fused optimizer.", wording.cuda_graph, kind)

    @property
    def update(self) -> FusedUpdate | TorchUpdate:
        """Raises RuntimeError after `close`."""
        if self._update is None:
            raise RuntimeError(self.wording.closed)
        return self._update

    @property
    def is_closed(self) -> bool:
        return self._update is None

    @property
    def loss_scale(self) -> float:
        return self.guard.scaler.scale

    @property
    def needs_norm(self) -> bool:
        """Whether a step may be clipped, unscaled or skipped."""
        return self._skips or self.guard.max_norm > 0

    def judge(self) -> Verdict:
        """Take the norm of the finished gradients, and advance the loss scale. Every rank must call it."""
        sumsq = self._everyone.transport.all_reduce_item(self._sum_of_squares())
        if not self._skips and not math.isfinite(sumsq):
            return Verdict(skip=False, norm=sumsq, grad_scale=1.0, message=None)
        verdict = self.guard.judge(sumsq)
        if verdict.skip and self._everyone.rank == 0:
            logger.warning("%s", verdict.message)
        return verdict

    def apply(self, grad_scale: float) -> None:
        """Update the weights from the finished gradients times `grad_scale`. Every rank must call it."""
        self.update.apply(grad_scale)
        note_stepped(self.optimizer)

    def zero_grad(self) -> None:
        """Throw away the gradients of the parameters that the optimizer trains."""
        self._model.discard_gradients(self.update.segments())

    def offloaded_bytes(self) -> int:
        """What the first step will offload. A torch optimizer has no state before it, and is taken to be like Adam."""
        groups = self.optimizer.param_groups
        if isinstance(self.optimizer, FusedOptimizer):
            moments = max(len(self.optimizer.initial_state(group)) for group in groups)
        else:
            moments = 2 + any(group.get("amsgrad") or group.get("centered") for group in groups)
        total = 0
        for unit in {s.unit for s in self.update.segments() if s.param.requires_grad and s.unit.state_is_away}:
            gradient = (self._model.options.accumulate_dtype or unit.dtype).itemsize if unit.stage else 0
            precise = max(unit.dtype.itemsize, 4)
            master = precise if unit.dtype.itemsize < 4 else 0
            length = len(unit.weights) if self.update.has_flat_state else unit.numel
            total += len(unit.weights) * (gradient + master) + length * precise * moments
            total += mmap.PAGESIZE * (2 + moments * len(unit.segments))  # Each tensor has whole pages.
        return total

    def close(self) -> None:
        """Free the state. The optimizer is left without parameters."""
        self._update = None
        vars(self.optimizer).pop("zero_grad", None)  # `TorchUpdate` sets it.
        self.optimizer.state.clear()
        for group in self.optimizer.param_groups:
            group["params"] = []

    def _sum_of_squares(self) -> Tensor:
        """This rank's share, over the parameters that the optimizer trains. Each element counts on one rank."""
        model, trained = self._model, set(self.update.segments())
        counted = {segment for segment in trained if segment.param not in self._uncounted}
        total, elsewhere = torch.zeros(2, 1, dtype=torch.float64, device=model.group.device)
        known = [total]
        for unit in model.units:
            if not unit.is_first_copy or not (segments := unit.with_gradient()) or (gradient := unit.gradient) is None:
                continue
            if not counted.issuperset(segments):
                for segment in segments if unit.stage or unit.transport.rank == 0 else ():
                    if segment in trained:
                        part = unit.on_device(gradient[segment.start : segment.stop])
                        kernels.sum_of_squares(part, total if segment in counted else elsewhere)
            elif (value := model.known_sum_of_squares(unit)) is not None:
                known.append(value)
            else:
                kernels.sum_of_squares(unit.on_device(gradient) if unit.stage else unit.transport.own(gradient), total)
        if self._uncounted:  # What is counted elsewhere must still stop the step if it overflowed here.
            known.append(elsewhere.masked_fill(elsewhere.isfinite(), 0))
        return torch.cat(known).sum(0, keepdim=True)


def _loss_scaler(settings: LossScale | None) -> LossScaler:
    if settings is None:
        return LossScaler()
    if not settings.dynamic:
        return LossScaler(settings.initial)
    return LossScaler(
        settings.initial,
        dynamic=True,
        window=settings.window,
        hysteresis=settings.hysteresis,
        consecutive_hysteresis=settings.consecutive_hysteresis,
        min_scale=settings.minimum,
    )
