"""Gather from the host."""

from shardwise_compile_passes import offload_parameters as offload_parameter_fwd

__all__ = ["offload_parameter_fwd"]
