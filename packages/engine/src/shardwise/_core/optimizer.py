"""The optimizer that `initialize` returns, and the one optimizer step."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import shardwise_kernels as kernels
from shardwise._core._torch_private import note_stepped
from shardwise._core.checkpoint import state_dicts
from shardwise._core.fused_update import FusedUpdate
from shardwise._core.logging import logger
from shardwise._core.model import ShardedModel
from shardwise._core.offload.stores import on_every_rank
from shardwise._deepspeed.config import Config
from shardwise._deepspeed.offload_calls import OffloadCalls
from shardwise._deepspeed.optimizers import build_configured, is_fused
from shardwise.runtime.base_optimizer import DeepSpeedOptimizer
from shardwise_precision import FusedOptimizer, LossScaler, StepGuard
from shardwise_zero_partition import TorchUpdate


def build_optimizer(
    given: Optimizer | Callable[..., Optimizer] | None, parameters: list[Any], config: Config, model: torch.nn.Module
) -> Optimizer | None:
    """The caller's optimizer, or else the config's, on the model's own parameters."""
    if isinstance(given, ShardedOptimizer):
        raise TypeError("This optimizer belongs to another engine. Build a new one on the model's parameters.")
    if isinstance(given, Optimizer):
        return given
    if given is not None:
        built = given(parameters) if callable(given) else given
        if not isinstance(built, Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer or return one; this is a {type(built).__name__}.")
        return built
    return None if config.optimizer is None else build_configured(config, parameters, model)


class _Norm(float):
    """DeepSpeed gives a float at some stages and a tensor at others, so scripts may ask either way."""

    def item(self) -> float:
        return float(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


class ShardedOptimizer(OffloadCalls, DeepSpeedOptimizer):
    """Shares `param_groups` with the optimizer that it wraps, so an edit to either reaches the update."""

    def __init__(self, optimizer: Optimizer, model: ShardedModel, config: Config, uncounted: set[Tensor]) -> None:
        # The base class would make groups of its own; this sets up its hooks alone.
        self.optimizer = optimizer
        self.__setstate__({"defaults": optimizer.defaults})
        self.overflow = False
        self._model, self._uncounted = model, uncounted
        self._everyone = model.group.everyone.transport  # The norm spans the model-parallel ranks too.
        self._norm: float | None = None
        self._guard = StepGuard(_loss_scaler(config, model.group.device), max_norm=config.gradient_clipping)
        self._hooks = [optimizer.register_step_pre_hook(_weakly(self._refuse_direct_step))]
        self._update: FusedUpdate | TorchUpdate | None
        if is_fused(optimizer):
            self._update = FusedUpdate(model, optimizer, graphs=config.graph_harvesting)
            optimizer.zero_grad = _weakly(self.zero_grad)  # type: ignore[method-assign]
            # Its state is kept in flat shards now, so its own state dict would be empty.
            optimizer.state_dict = _weakly(self.state_dict)  # type: ignore[method-assign]
            optimizer.load_state_dict = _weakly(self.load_state_dict)  # type: ignore[method-assign]
        else:
            self._update = TorchUpdate(model, optimizer, element_wise=config.zero_allow_untested_optimizer)
            if config.graph_harvesting and self._everyone.rank == 0:
                logger.warning("graph_harvesting has no effect: %s is not a fused optimizer.", type(optimizer).__name__)
        self._stepping = False
        model.optimizer = weakref.ref(self)
        model.state_tensors.track_optimizer(optimizer, self._update)
        if config.zero_optimization.offload_optimizer.device == "nvme":
            with on_every_rank(model.group):
                model.stores.reserve_state(self._offloaded_bytes(config))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state

    @property
    def loss_scale(self) -> float:
        return self._guard.scaler.scale

    cur_scale = loss_scale

    @property
    def loss_scaler(self) -> ShardedOptimizer:
        """Scripts read `loss_scaler.cur_scale` and `loss_scaler.loss_scale`."""
        return self

    @property
    def dynamic_loss_scale(self) -> bool:
        return self._guard.scaler.dynamic

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group.get("moe") or param_group.get("process_group") is not None:
            given = param_group["params"]
            param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
            if not all(param in self._model.experts for param in param_group["params"]):
                raise ValueError(
                    "This group marks experts, but initialize has already made its parameters alike on all ranks. "
                    "Mark them before initialize, with allreduce = False and a group_name."
                )
        self.optimizer.add_param_group(param_group)
        self._live_update().segments()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._model.discard_gradients(self._live_update().segments())

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update from the gradients so far, unless any rank's are not finite. Scripts call `engine.step()` instead."""
        with torch.enable_grad():
            loss = closure() if closure else None
        model, update = self._model, self._live_update()
        model.finish_gradients()
        try:
            verdict = self._guard.judge(self._everyone.total(self._sum_of_squares()))
            self.overflow, self._norm = verdict.skip, _Norm(verdict.norm)
            if not verdict.skip:
                self._stepping = True
                update.apply(verdict.grad_scale)
                note_stepped(self.optimizer)
            elif self._everyone.rank == 0:
                logger.warning("%s", verdict.message)
        finally:
            self._stepping = False
            model.clear_gradients()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the state. It communicates nothing."""
        return state_dicts.state_dict(self)

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        load_optimizer_states: bool = True,
        load_from_fp32_weights: bool = True,
    ) -> None:
        """Load this rank's state dict, a list of all ranks' from any layout, or a plain torch optimizer's."""
        state_dicts.load_state_dict(self, state_dict, load_optimizer_states, load_from_fp32_weights)

    def _live_update(self) -> FusedUpdate | TorchUpdate:
        if self._update is None:
            raise RuntimeError("This optimizer's engine was destroyed. Call initialize again.")
        return self._update

    def _state_groups(self) -> list[list[Tensor]]:
        """For each unit, every tensor object that holds its optimizer state."""
        return [self._update.state_tensors(unit) for unit in self._model.units] if self._update else []

    def _offloaded_bytes(self, config: Config) -> int:
        """What the first step will put away. A torch optimizer has no state before it, and is taken to be like Adam."""
        optimizer, total = self.optimizer, 0
        moments = 2 + any(group.get("amsgrad") or group.get("centered") for group in optimizer.param_groups)
        if isinstance(optimizer, FusedOptimizer):
            moments = max(len(optimizer.initial_state(group)) for group in optimizer.param_groups)
        for unit in {s.unit for s in self._live_update().segments() if s.param.requires_grad and s.unit.state_is_away}:
            gradient = (config.data_types.grad_accum_dtype or unit.dtype).itemsize if unit.stage else 0
            precise = max(unit.dtype.itemsize, 4)
            length = len(unit.weights) if self._live_update().has_flat_state else unit.numel
            total += len(unit.weights) * (gradient + precise * (unit.dtype.itemsize < 4)) + length * precise * moments
            total += mmap.PAGESIZE * (2 + moments * len(unit.segments))  # Each tensor has whole pages.
        return total

    def _destroy(self) -> None:
        self._update = None
        for hook in self._hooks:
            hook.remove()
        for method in ("zero_grad", "state_dict", "load_state_dict"):
            self.optimizer.__dict__.pop(method, None)
        self.optimizer.state.clear()
        for group in self.param_groups:
            group["params"] = []

    def _sum_of_squares(self) -> Tensor:
        """This rank's share, over the parameters that the optimizer trains. Each element counts on one rank."""
        model, trained = self._model, set(self._live_update().segments())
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

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self._stepping:
            raise RuntimeError("The engine holds this optimizer's gradients. Call engine.step(), not optimizer.step().")


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """So that the caller's optimizer does not keep a dropped engine's state alive."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any, **kwargs: Any) -> Any:
        return None if (target := reference()) is None else target(*args, **kwargs)

    return call


def uses_loss_scale(config: Config, device: torch.device) -> bool:
    autocast = config.torch_autocast
    dtype = (autocast.dtype or torch.get_autocast_dtype(device.type)) if autocast.enabled else None
    return config.fp16.enabled or dtype == torch.float16


def _loss_scaler(config: Config, device: torch.device) -> LossScaler:
    fp16 = config.fp16
    if not uses_loss_scale(config, device):
        return LossScaler()
    if fp16.loss_scale:
        return LossScaler(fp16.loss_scale)
    return LossScaler(
        2.0**fp16.initial_scale_power,
        dynamic=True,
        window=fp16.loss_scale_window,
        hysteresis=fp16.hysteresis,
        consecutive_hysteresis=fp16.consecutive_hysteresis,
        min_scale=fp16.min_loss_scale,
    )
