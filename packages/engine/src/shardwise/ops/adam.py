"""The fused Adam, as an ordinary torch optimizer. Passed to `initialize`, it takes the fused path."""

from shardwise_precision import FusedAdam

__all__ = ["FusedAdam"]
