"""The helpers that scripts import from `deepspeed.runtime.utils`."""

from shardwise._deepspeed.script_utils import see_memory_usage, set_random_seed

__all__ = ["see_memory_usage", "set_random_seed"]
