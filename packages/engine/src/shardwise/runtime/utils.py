"""The helpers that scripts import from `deepspeed.runtime.utils`."""

from shardwise._deepspeed.script_utils import see_memory_usage, set_random_seed
from shardwise._deepspeed.state_offload import offload_adam_states, reload_adam_states

__all__ = ["offload_adam_states", "reload_adam_states", "see_memory_usage", "set_random_seed"]
