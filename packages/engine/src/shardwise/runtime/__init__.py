"""Names that scripts import from under `deepspeed.runtime`."""

from shardwise.runtime import base_optimizer, dataloader, engine, lr_schedules, sparse_tensor, zero

__all__ = ["base_optimizer", "dataloader", "engine", "lr_schedules", "sparse_tensor", "zero"]
