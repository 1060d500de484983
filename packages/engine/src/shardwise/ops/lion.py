"""The fused Lion, under both of DeepSpeed's signatures."""

from shardwise._deepspeed.cpu_optimizers import DeepSpeedCPULion
from shardwise_precision import FusedLion

__all__ = ["DeepSpeedCPULion", "FusedLion"]
