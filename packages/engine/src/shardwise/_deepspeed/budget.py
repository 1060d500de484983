"""`shardwise.memory_budget`: describe the run to the planner, which then keeps the budget."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise._core.trainer import Trainer
from shardwise._deepspeed.config import Config
from shardwise._deepspeed.layout_mpu import LayoutMpu
from shardwise._deepspeed.planned_sizes import splitting_of
from shardwise._deepspeed.planning import to_planned_optimizer
from shardwise._planner.budget import Budget, as_built
from shardwise._planner.layouts import Splitting
from shardwise._planner.workload import Workload


def prepare_budget(model: nn.Module, config: Config, optimizer: Optimizer | None, mpu: Any) -> Callable[[Trainer], Any]:
    """Call it before the model is split, and give the trainer to the result. `optimizer` is None for the config's."""
    if config.shardwise.memory_budget is None:
        return lambda trainer: None
    layout = mpu.layout if isinstance(mpu, LayoutMpu) else None
    splitting = Splitting() if layout is None else splitting_of(config)
    if layout is not None and mpu.is_sliced:  # A rank's own tokens take as much as a whole sequence of that length.
        splitting = dataclasses.replace(splitting, sizes=splitting.sizes._replace(sequence=1))
    workload = Workload(
        model,
        optimizer=to_planned_optimizer(config, optimizer),
        micro_batches=config.gradient_accumulation_steps,
        splitting=splitting,
    )
    workload = as_built(workload)
    return lambda trainer: Budget(trainer, workload, layout)
