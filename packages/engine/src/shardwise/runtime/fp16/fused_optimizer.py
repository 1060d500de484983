"""The optimizer for 16-bit weights with fp32 masters and a loss scale."""

from shardwise._deepspeed.fp16_optimizer import FP16_Optimizer

__all__ = ["FP16_Optimizer"]
