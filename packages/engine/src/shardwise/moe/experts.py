"""One rank's experts of a layer."""

from shardwise._deepspeed.moe_layer.layer import Experts

__all__ = ["Experts"]
