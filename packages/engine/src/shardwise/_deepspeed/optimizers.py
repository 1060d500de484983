"""Which optimizer a config's name builds, and which optimizers take the fused path."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise._core.settings import Precision
from shardwise._core.updater import is_torch_muon
from shardwise._deepspeed.config import Config, ConfigError
from shardwise._deepspeed.cpu_optimizers import DeepSpeedCPUAdagrad, DeepSpeedCPUAdam, DeepSpeedCPULion
from shardwise_precision import FusedAdagrad, FusedAdam, FusedLamb, FusedLion, FusedSGD, Muon
from shardwise_zero_partition import FusedUpdate

_BY_NAME: Mapping[str, Callable[..., Optimizer]] = {
    "Adam": FusedAdam,
    "AdamW": FusedAdam,
    "Lamb": FusedLamb,
    "Lion": FusedLion,
    "Adagrad": FusedAdagrad,
    "SGD": FusedSGD,
}
# By exact type: a subclass may have a step of its own, which the fused path would skip.
_LABELS: Mapping[type, str] = {
    **dict.fromkeys((FusedAdam, DeepSpeedCPUAdam), "fused Adam"),
    **dict.fromkeys((FusedLion, DeepSpeedCPULion), "fused Lion"),
    **dict.fromkeys((FusedAdagrad, DeepSpeedCPUAdagrad), "fused Adagrad"),
    FusedLamb: "fused LAMB",
    FusedSGD: "fused SGD",
    Muon: "Muon with fused Adam",
}


def build_optimizer(
    given: Optimizer | Callable[..., Optimizer] | None, parameters: list[Any], config: Config, model: nn.Module
) -> Optimizer | None:
    """The caller's optimizer, or else the config's, on the model's own parameters."""
    if isinstance(given, Optimizer):
        return given
    if given is not None:
        built = given(parameters) if callable(given) else given
        if not isinstance(built, Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer or return one; this is a {type(built).__name__}.")
        return built
    return None if config.optimizer is None else build_configured(config, parameters, model)


def build_configured(config: Config, parameters: list[Any], model: nn.Module) -> Optimizer:
    """The optimizer that the config names, on `parameters`: tensors of `model`, or groups of them."""
    assert config.optimizer is not None
    name, arguments = config.optimizer
    try:
        if name == "Muon":
            return Muon(parameters, model, **arguments)
        kind: Callable[..., Optimizer] = _BY_NAME.get(name) or getattr(torch.optim, name.removeprefix("torch."))
        return kind(parameters, **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The config's optimizer, {name}, cannot be built on model_parameters: {error}") from error


def is_fused(optimizer: Optimizer, precision: Precision) -> bool:
    """Torch's Adam runs its own step, unless the settings ask for what only the kernels do.

    Torch's Muon does not, since its own step would need all state on every rank.
    """
    is_needed = precision.needs_kernels or is_torch_muon(optimizer)
    return type(optimizer) in _LABELS or (is_needed and FusedUpdate.accepts(optimizer))


def describe(optimizer: Optimizer) -> str:
    """For the start-up line."""
    if type(optimizer) not in _LABELS:
        return type(optimizer).__name__
    decoupled = any(group.get("adam_w_mode") for group in optimizer.param_groups)
    label = _LABELS[type(optimizer)]
    return f"{label}W" if decoupled else label
