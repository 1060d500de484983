"""Names that scripts import from under `deepspeed.runtime`."""

from shardwise.runtime import lr_schedules, zero

__all__ = ["lr_schedules", "zero"]
