"""The groups of settings that keywords of `shardwise.shard` take."""

from __future__ import annotations

from shardwise._core.settings import Checkpoints, Compile, LossScale, Offload, Offloading, Telemetry, Wandb

__all__ = ["Checkpoints", "Compile", "LossScale", "Offload", "Offloading", "Telemetry", "Wandb"]
