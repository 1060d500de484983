"""Helpers for models that bring their own mixture-of-experts layers."""

from shardwise.moe import utils

__all__ = ["utils"]
