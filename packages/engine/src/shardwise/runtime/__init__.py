"""Names that scripts import from under `deepspeed.runtime`."""

from shardwise.runtime import base_optimizer, engine, lr_schedules, zero

__all__ = ["base_optimizer", "engine", "lr_schedules", "zero"]
