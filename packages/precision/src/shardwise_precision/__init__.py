"""Mixed-precision training: a fused Adam with float32 masters, loss scaling, clipping and skipping of bad steps."""

from shardwise_precision._adam import FusedAdam, adam_row
from shardwise_precision._guard import StepGuard, Verdict
from shardwise_precision._scaler import LossScaler, NonFiniteGradients

__all__ = ["FusedAdam", "LossScaler", "NonFiniteGradients", "StepGuard", "Verdict", "adam_row"]
