"""Helpers for scripts that compile."""

from shardwise_compile_passes import pad_tensors

__all__ = ["pad_tensors"]
