"""The fused Adam, under both of DeepSpeed's signatures."""

from shardwise._deepspeed.cpu_optimizers import DeepSpeedCPUAdam
from shardwise_precision import FusedAdam

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]
