"""Ask where an engine's state is."""

from shardwise._deepspeed.offload_calls import get_state_devices

__all__ = ["get_state_devices"]
