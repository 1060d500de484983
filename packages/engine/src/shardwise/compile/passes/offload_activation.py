"""Move saved activations to the host."""

from shardwise_compile_passes import offload_activations as offload_activation
from shardwise_compile_passes import offload_all_activations as offload_activation_floor

__all__ = ["offload_activation", "offload_activation_floor"]
