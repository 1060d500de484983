"""The optimizers that run as fused kernels on sharded units."""

from shardwise._core.fused_update.update import FusedUpdate

__all__ = ["FusedUpdate"]
