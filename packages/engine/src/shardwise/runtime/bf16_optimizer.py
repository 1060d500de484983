"""The optimizer for bf16 weights with fp32 masters and gradient sums."""

from shardwise._deepspeed.bf16_optimizer import BF16_Optimizer

__all__ = ["BF16_Optimizer"]
