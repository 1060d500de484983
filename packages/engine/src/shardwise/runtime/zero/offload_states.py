"""Move an optimizer's state off the device, and ask where an engine's state is."""

from shardwise._deepspeed.offload_calls import get_state_devices
from shardwise._deepspeed.state_offload import (
    offload_adam_states,
    offload_optimizer_states,
    reload_adam_states,
    reload_optimizer_states,
)

__all__ = [
    "get_state_devices",
    "offload_adam_states",
    "offload_optimizer_states",
    "reload_adam_states",
    "reload_optimizer_states",
]
