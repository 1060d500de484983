"""Hold split parameters whole."""

from shardwise._deepspeed.whole_slices import GatherReplacedLayerParams

__all__ = ["GatherReplacedLayerParams"]
