"""A gradient of few rows."""

from shardwise._deepspeed.sparse_tensor import SparseTensor

__all__ = ["SparseTensor"]
