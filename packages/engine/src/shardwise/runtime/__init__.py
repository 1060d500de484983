"""Names that scripts import from under `deepspeed.runtime`."""

from shardwise.runtime import (
    base_optimizer,
    bf16_optimizer,
    dataloader,
    engine,
    fp16,
    lr_schedules,
    sparse_tensor,
    zero,
)

__all__ = ["base_optimizer", "bf16_optimizer", "dataloader", "engine", "fp16", "lr_schedules", "sparse_tensor", "zero"]
