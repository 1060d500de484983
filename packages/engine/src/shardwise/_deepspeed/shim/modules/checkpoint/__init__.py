"""`deepspeed.checkpoint`."""

from shardwise._deepspeed.shim.modules.checkpoint import utils

__all__ = ["utils"]
