"""Another path from which scripts import `get_accelerator`."""

from shardwise._deepspeed.accelerator import get_accelerator

__all__ = ["get_accelerator"]
