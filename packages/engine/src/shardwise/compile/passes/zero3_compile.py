"""Gather, release and reduce."""

from shardwise_compile_passes import gather_and_release as add_z3_gather_release

__all__ = ["add_z3_gather_release"]
