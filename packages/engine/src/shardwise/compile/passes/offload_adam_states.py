"""Move optimizer state to the host."""

from shardwise_compile_passes import offload_all_states as offload_adam_states_for_init
from shardwise_compile_passes import offload_states as move_opt_states
from shardwise_compile_passes import offload_states_sync as move_opt_states_sync

__all__ = ["move_opt_states", "move_opt_states_sync", "offload_adam_states_for_init"]
