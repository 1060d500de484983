"""The fused Adagrad, under DeepSpeed's signature."""

from shardwise._deepspeed.cpu_optimizers import DeepSpeedCPUAdagrad

__all__ = ["DeepSpeedCPUAdagrad"]
