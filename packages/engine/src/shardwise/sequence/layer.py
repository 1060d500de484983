"""Attention over a sequence whose tokens are shared out among ranks."""

from shardwise._deepspeed.distributed_attention import DistributedAttention

__all__ = ["DistributedAttention"]
