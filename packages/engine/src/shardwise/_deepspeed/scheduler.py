"""Which learning-rate scheduler an engine has, and how it is stepped."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from shardwise._deepspeed.config import Config, ConfigError
from shardwise._deepspeed.optimizer import ShardedOptimizer
from shardwise._deepspeed.schedules import VALID_LR_SCHEDULES, scheduler_classes


def choose_scheduler(
    given: Any, config: Config, optimizer: ShardedOptimizer | None, warn: Callable[[str], None]
) -> Any:
    """The caller's scheduler, or else the config's, or None."""
    configured = config.scheduler
    if given is not None and configured is not None:
        warn("The config's scheduler is not used, because a scheduler was passed to initialize.")
    if optimizer is None:
        if given is not None or configured is not None:
            warn("The scheduler is not used, because there is no optimizer.")
        return None
    if given is not None:
        return given(optimizer.optimizer) if callable(given) else given
    return build_scheduler(configured.type, configured.params, optimizer) if configured else None


def build_scheduler(name: str, params: Mapping[str, Any], optimizer: Optimizer) -> Any:
    """One of DeepSpeed's schedules, or a class of `torch.optim.lr_scheduler`, by its name in any letter case."""
    classes = {known.lower(): schedule for known, schedule in scheduler_classes().items()}
    if name.lower() not in classes:
        raise ConfigError(
            f"scheduler.type: unknown scheduler {name!r}; use {', '.join(VALID_LR_SCHEDULES)} "
            "or a class of torch.optim.lr_scheduler"
        )
    try:
        return classes[name.lower()](optimizer, **params)
    except (TypeError, ValueError, LookupError, ZeroDivisionError) as error:
        raise ConfigError(f"scheduler.params do not fit {name}: {error}") from error


def step_arguments(scheduler: Any, batch_size: int) -> tuple[int, ...]:
    """Megatron's schedulers count samples, and must be told how many the step had."""
    if scheduler is None:
        return ()
    parameters = inspect.signature(scheduler.step).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if "metrics" in needed:
        raise ValueError('This scheduler needs a metric. Call engine.step(lr_kwargs={"metrics": value}).')
    return (batch_size,) if needed else ()
