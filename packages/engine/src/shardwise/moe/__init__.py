"""A mixture-of-experts layer, and helpers for models that bring their own."""

from shardwise.moe import utils

__all__ = ["utils"]
