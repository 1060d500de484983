"""Names that scripts import from under `deepspeed.runtime.fp16`."""

from shardwise.runtime.fp16 import fused_optimizer

__all__ = ["fused_optimizer"]
