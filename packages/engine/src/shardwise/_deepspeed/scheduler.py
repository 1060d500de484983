"""Which learning-rate scheduler an engine has, and how it is stepped."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from shardwise._deepspeed.config import Config
from shardwise._deepspeed.optimizer import ShardedOptimizer
from shardwise._deepspeed.schedules import build_scheduler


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


def step_arguments(scheduler: Any, batch_size: int) -> tuple[int, ...]:
    """Megatron's schedulers count samples, and must be told how many the step had."""
    if scheduler is None:
        return ()
    parameters = inspect.signature(scheduler.step).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if "metrics" in needed:
        raise ValueError('This scheduler needs a metric. Call engine.step(lr_kwargs={"metrics": value}).')
    return (batch_size,) if needed else ()
