"""A mixture-of-experts layer."""

from shardwise._deepspeed.moe_layer.layer import MoE

__all__ = ["MoE"]
