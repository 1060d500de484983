"""Ask where an engine's state is."""

from shardwise._offload.calls import get_state_devices

__all__ = ["get_state_devices"]
