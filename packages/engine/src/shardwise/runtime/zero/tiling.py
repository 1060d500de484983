"""A linear layer of which stage 3 gathers one tile at a time."""

from shardwise._deepspeed.tiling import TiledLinear, TiledLinearReturnBias

__all__ = ["TiledLinear", "TiledLinearReturnBias"]
