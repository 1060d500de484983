"""`get_accelerator()`: one set of device calls for scripts that run on a GPU and on the CPU."""

from shardwise._deepspeed.accelerator import get_accelerator

__all__ = ["get_accelerator"]
