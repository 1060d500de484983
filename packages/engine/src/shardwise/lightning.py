"""A strategy for Lightning's Trainer, on GPUs and on CPUs. It needs neither DeepSpeed nor `shardwise run`."""

from shardwise._deepspeed.lightning import ShardwiseStrategy

__all__ = ["ShardwiseStrategy"]
