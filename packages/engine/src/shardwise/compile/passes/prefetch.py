"""Gather early."""

from shardwise_compile_passes import prefetch as schedule_prefetch

__all__ = ["schedule_prefetch"]
