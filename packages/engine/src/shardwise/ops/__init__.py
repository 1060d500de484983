"""Fused optimizers, under DeepSpeed's names."""

from shardwise.ops import adam

__all__ = ["adam"]
