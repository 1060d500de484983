"""A torch optimizer at work on a model's shards."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Iterator
from typing import Any

from torch import optim
from torch.optim import Optimizer

import shardwise_kernels as kernels
from shardwise._core._torch_private import note_stepped, step_hooks
from shardwise._core.logging import logger
from shardwise._core.offload.stores import ConfiguredStores
from shardwise._core.settings import LossScale, OptimizerStateForm, Precision, Settings
from shardwise._core.wording import Wording
from shardwise_precision import FusedLamb, FusedOptimizer, LossScaler, Muon, StepGuard, Verdict
from shardwise_zero_partition import EarlyUpdate, FusedUpdate, ShardedModule, TorchUpdate, Update


class Updater:
    """Holds the optimizer's sharded state, the loss scale and the limit of the gradient norm."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: ShardedModule,
        settings: Settings,
        *,
        fused: bool,
        wording: Wording,
    ) -> None:
        everyone = model.mesh.everyone
        step = settings.step
        precision = settings.precision
        loss_scale = precision.loss_scale
        self.optimizer = optimizer
        self.wording = wording
        self.guard = StepGuard(_loss_scaler(loss_scale), max_norm=step.max_norm)
        self.norm_order = 2.0
        self._skips = step.skip_non_finite or loss_scale is not None
        self._model = model
        self._everyone = everyone
        self._state = state_form(optimizer, precision, fused=fused)
        self._update: Update | None
        obstacle: str | None
        is_early = settings.offload.update_in_backward
        if is_early and (obstacle := _early_obstacle(optimizer, model, settings, fused)) is not None:
            is_early = False
            if everyone.rank == 0:
                logger.warning("%s has no effect: %s.", wording.update_in_backward, obstacle)
        if fused:
            forms: dict[str, Any] = {"graphs": step.cuda_graph, "masters": precision.master_weights}
            if is_early:
                scaler = self.guard.scaler
                forms |= {
                    "expected_scale": lambda: 1.0 / scaler.scale,
                    "threads": settings.offload.update_threads,
                    "host_is_device": isinstance(model.stores, ConfiguredStores) and model.stores.host_is_device,
                    "name": wording.update_in_backward,
                }
            self._update = (EarlyUpdate if is_early else FusedUpdate)(model, optimizer, state=self._state, **forms)
            obstacle = self._update.graph_obstacle
        else:
            self._update = TorchUpdate(model, optimizer, element_wise=step.element_wise, how_to_vouch=wording.vouch)
            obstacle = f"{type(optimizer).__name__} is not a fused optimizer"
        if step.cuda_graph and obstacle is not None and everyone.rank == 0:
            logger.warning("%s has no effect: %s.", wording.cuda_graph, obstacle)
        for note in self._idle_forms(precision, fused) if everyone.rank == 0 else ():
            logger.warning("%s", note)

    @property
    def update(self) -> Update:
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

    def judge(self, sumsq: float, scale: float) -> Verdict:
        """Judge gradients of this sum of squares times `scale`, and advance the loss scale. All ranks must call it."""
        sumsq *= scale * scale
        if not self._skips and not math.isfinite(sumsq):
            return Verdict(skip=False, norm=sumsq, grad_scale=1.0, message=None)
        if self.norm_order != 2 and math.isfinite(sumsq):
            sumsq = (self._model.gradient_norm(self.update.segments(), self.norm_order) * scale) ** 2
        verdict = self.guard.judge(sumsq)
        if verdict.skip and self._everyone.rank == 0:
            logger.warning("%s", verdict.message)
        return verdict

    def apply(self, grad_scale: float) -> None:
        """Update the weights from the finished gradients times `grad_scale`. Every rank must call it."""
        with step_hooks(self.optimizer) if isinstance(self.update, FusedUpdate) else contextlib.nullcontext():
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
        for unit in {s.unit for s in self.update.segments() if s.param.requires_grad and s.unit.state_is_offloaded}:
            gradient = (self._model.options.accumulate_dtype or unit.dtype).itemsize if unit.policy.shards_state else 0
            precise = max(unit.dtype.itemsize, 4)
            master = precise * unit.masters.are_kept  # Remainders are made whole for an edit.
            length = len(unit.weights) if self.update.has_flat_state else unit.numel
            total += len(unit.weights) * (gradient + master) + moments * _state_bytes(length, precise, self._state)
            total += mmap.PAGESIZE * (2 + moments * len(unit.segments))  # Each tensor has whole pages.
        return total

    def close(self) -> None:
        """Free the state. The optimizer is left without parameters."""
        self._update = None
        vars(self.optimizer).pop("zero_grad", None)  # `TorchUpdate` sets it.
        self.optimizer.state.clear()
        for group in self.optimizer.param_groups:
            group["params"] = []

    def _idle_forms(self, precision: Precision, fused: bool) -> Iterator[str]:
        """Why a smaller form that was asked for is not in use."""
        name = type(self.optimizer).__name__
        unfused = f"{name} runs its own step, on fp32. Only a fused optimizer, such as AdamW, has other forms"
        sizes = {segment.unit.dtype.itemsize for segment in self.update.segments()}
        if self._state != precision.optimizer_state:
            reason = "Muon keeps its state in fp32" if fused else unfused
            yield f"{self.wording.optimizer_state} has no effect: {reason}."
        elif self._state != "fp32" and sizes == {8}:
            yield f"{self.wording.optimizer_state} has no effect: float64 weights have float64 state."
        if precision.master_weights == "none" and not (fused and 2 in sizes):
            yield f"{self.wording.without_masters} has no effect: {unfused if 2 in sizes else 'no weight has 16 bits'}."


def state_form(optimizer: Optimizer, precision: Precision, *, fused: bool) -> OptimizerStateForm:
    """The one that this optimizer will have."""
    is_muon = isinstance(optimizer, Muon) or is_torch_muon(optimizer)
    return precision.optimizer_state if fused and not is_muon else "fp32"


def is_torch_muon(optimizer: Optimizer) -> bool:
    return type(optimizer) is getattr(optim, "Muon", None)


def _early_obstacle(optimizer: Optimizer, model: ShardedModule, settings: Settings, fused: bool) -> str | None:
    """Why the host cannot update during backward."""
    offload = settings.offload
    name = type(optimizer).__name__
    if offload.optimizer is None or not offload.optimizer_ratio:
        return "the optimizer's state is not offloaded"
    if any(place is not None and place.device == "nvme" for place in (offload.optimizer, offload.parameters)):
        return "it needs a second copy of the state and the weights in memory, and some of these are on disk"
    if not fused:
        return f"{name} runs its own step. Only a fused optimizer, such as AdamW, can update during backward"
    if isinstance(optimizer, FusedLamb | Muon):
        return f"{name} updates on the device, and communicates as it does"
    if not model.policy.shards_state:
        return "at stage 0 the gradients stay on the device until the step"
    if all(unit.storage.mesh_info.replicate is not None for unit in model.units):
        return "the replicas of a shard average their gradients only after backward"
    if not any(unit.policy.reduces_in_backward for unit in model.units):
        return "the gradients are reduced only after backward"
    if (stage := getattr(model, "stage", None)) is not None and not stage.is_first:
        return "only a pipeline's first stage reduces its gradients during backward"
    return None


def _state_bytes(length: int, precise: int, form: OptimizerStateForm) -> int:
    if form == "fp32" or precise > 4:
        return length * precise
    return length * 2 if form == "bf16" else kernels.packed_size(length)


def optimizer_lines(optimizer: Optimizer | None) -> list[str]:
    """Its class and its groups' settings, for the ranks to compare."""
    lines = [f"the optimizer {type(optimizer).__name__}"]
    if optimizer is None:
        return lines
    for index, group in enumerate(optimizer.param_groups):
        lines.append(f"{len(group['params'])} parameters in optimizer group {index}")
        plain = {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
        lines += [f"{key}={value} in optimizer group {index}" for key, value in plain.items()]
    return lines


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
