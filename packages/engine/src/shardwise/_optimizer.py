"""The optimizer that `initialize` returns, and the one optimizer step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

import shardwise_kernels as kernels
from shardwise._config import Config, ConfigError
from shardwise._fused_update import FusedUpdate
from shardwise._logging import logger
from shardwise._model import ShardedModel
from shardwise._torch_private import note_stepped
from shardwise_precision import FusedAdam, LossScaler, StepGuard
from shardwise_zero_partition import TorchUpdate


def build_optimizer(
    given: Optimizer | Callable[..., Optimizer] | None, parameters: Iterable[Any], config: Config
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
    if config.optimizer is None:
        return None
    name = config.optimizer.type
    kind = FusedAdam if name in ("Adam", "AdamW") else getattr(torch.optim, name.removeprefix("torch."))
    try:
        optimizer: Optimizer = kind(parameters, **config.optimizer.params)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The config's optimizer, {name}, cannot be built on model_parameters: {error}") from error
    return optimizer


class ShardedOptimizer(Optimizer):
    """Shares `param_groups` with the optimizer that it wraps, so an edit to either reaches the update."""

    def __init__(self, optimizer: Optimizer, model: ShardedModel, config: Config) -> None:
        # The base class would make groups of its own; this sets up its hooks alone.
        self.optimizer = optimizer
        self.__setstate__({"defaults": optimizer.defaults})
        self.overflow = False
        self._model = model
        self._norm: float | None = None
        self._guard = StepGuard(_loss_scaler(config), max_norm=config.gradient_clipping)
        self._update: FusedUpdate | TorchUpdate | None
        if type(optimizer) is FusedAdam:
            self._update = FusedUpdate(model, optimizer)
            optimizer.zero_grad = _weakly(self.zero_grad)  # type: ignore[method-assign]
        else:
            self._update = TorchUpdate(model, optimizer)
        self._stepping = False
        self._direct_step = optimizer.register_step_pre_hook(_weakly(self._refuse_direct_step))
        model.optimizer = weakref.ref(self)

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
    def dynamic_loss_scale(self) -> bool:
        return self._guard.scaler.dynamic

    def add_param_group(self, param_group: dict[str, Any]) -> None:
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
            verdict = self._guard.judge(model.group.transport.total(self._sum_of_squares()))
            self.overflow, self._norm = verdict.skip, verdict.norm
            if not verdict.skip:
                self._stepping = True
                update.apply(verdict.grad_scale)
                note_stepped(self.optimizer)
            elif model.group.rank == 0:
                logger.warning("%s", verdict.message)
        finally:
            self._stepping = False
            model.clear_gradients()
        return loss

    def state_dict(self) -> NoReturn:
        raise NotImplementedError(
            "The sharded optimizer has no state dict yet. Read its state with utils.safe_get_full_optimizer_state."
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise NotImplementedError(
            "The sharded optimizer cannot load a state dict yet. Load it into your optimizer before initialize."
        )

    def _live_update(self) -> FusedUpdate | TorchUpdate:
        if self._update is None:
            raise RuntimeError("This optimizer's engine was destroyed. Call initialize again.")
        return self._update

    def _destroy(self) -> None:
        self._update = None
        self._direct_step.remove()
        self.optimizer.__dict__.pop("zero_grad", None)
        self.optimizer.state.clear()
        for group in self.param_groups:
            group["params"] = []

    def _sum_of_squares(self) -> Tensor:
        """This rank's share, over the parameters that the optimizer trains."""
        model, trained = self._model, set(self._live_update().segments())
        total = torch.zeros(1, dtype=torch.float64, device=model.group.device)
        known = [total]
        for unit in model.units:
            if not (segments := unit.with_gradient()) or (gradient := unit.gradient) is None:
                continue
            if not trained.issuperset(segments):
                for segment in segments if unit.stage or model.group.rank == 0 else ():
                    if segment in trained:
                        kernels.sum_of_squares(gradient[segment.start : segment.stop], total)
            elif (value := model.known_sum_of_squares(unit)) is not None:
                known.append(value)
            else:
                kernels.sum_of_squares(gradient if unit.stage else model.group.transport.own(gradient), total)
        return torch.cat(known).sum(0, keepdim=True)

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self._stepping:
            raise RuntimeError("The engine holds this optimizer's gradients. Call engine.step(), not optimizer.step().")


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """So that the caller's optimizer does not keep a dropped engine's state alive."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any, **kwargs: Any) -> None:
        if (target := reference()) is not None:
            target(*args, **kwargs)

    return call


def _loss_scaler(config: Config) -> LossScaler:
    fp16 = config.fp16
    if not fp16.enabled or fp16.loss_scale:
        return LossScaler(fp16.loss_scale if fp16.enabled else 1.0)
    return LossScaler(
        2.0**fp16.initial_scale_power,
        dynamic=True,
        window=fp16.loss_scale_window,
        hysteresis=fp16.hysteresis,
        consecutive_hysteresis=fp16.consecutive_hysteresis,
        min_scale=fp16.min_loss_scale,
    )
