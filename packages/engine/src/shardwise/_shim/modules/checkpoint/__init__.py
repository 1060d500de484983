"""`deepspeed.checkpoint`."""

from shardwise._shim.modules.checkpoint import utils

__all__ = ["utils"]
