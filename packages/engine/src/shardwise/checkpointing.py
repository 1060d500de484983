"""DeepSpeed's activation checkpointing calls, on torch's non-reentrant checkpoint."""

from shardwise._deepspeed.checkpointing import checkpoint, configure, is_configured, non_reentrant_checkpoint, reset

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]
