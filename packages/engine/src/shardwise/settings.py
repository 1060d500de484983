"""The groups of settings that keywords of `shardwise.shard` take."""

from __future__ import annotations

from shardwise._core.settings import Checkpoints, Compile, LossScale, Offload, Offloading, Telemetry, Wandb
from shardwise_zero_partition import Quantise

__all__ = ["Checkpoints", "Compile", "LossScale", "Offload", "Offloading", "Quantise", "Telemetry", "Wandb"]
