"""Reduce, below stage 3."""

from shardwise_compile_passes import reduce_gradients as add_z1_reduce
from shardwise_compile_passes import reduce_gradients as add_z2_reduce

__all__ = ["add_z1_reduce", "add_z2_reduce"]
