"""Get and replace a submodule by its dotted name."""

from shardwise._deepspeed.script_utils import recursive_getattr, recursive_setattr

__all__ = ["recursive_getattr", "recursive_setattr"]
