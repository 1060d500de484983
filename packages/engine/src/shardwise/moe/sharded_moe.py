"""The parts of a mixture-of-experts layer."""

from shardwise._deepspeed.moe_layer.gates import TopKGate, top1gating, top2gating, topkgating
from shardwise._deepspeed.moe_layer.layer import MOELayer

__all__ = ["MOELayer", "TopKGate", "top1gating", "top2gating", "topkgating"]
