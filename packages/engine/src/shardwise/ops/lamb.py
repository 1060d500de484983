"""The fused LAMB."""

from shardwise_precision import FusedLamb

__all__ = ["FusedLamb"]
