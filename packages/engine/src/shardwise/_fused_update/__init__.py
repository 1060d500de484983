"""The optimizers that run as fused kernels on sharded units."""

from shardwise._fused_update.choice import build_configured, describe, is_fused
from shardwise._fused_update.update import FusedUpdate

__all__ = ["FusedUpdate", "build_configured", "describe", "is_fused"]
