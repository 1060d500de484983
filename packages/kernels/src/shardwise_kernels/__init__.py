"""Fused kernels for sharded training on flat buffers: native on CPU and CUDA, with a torch fallback for each."""

from shardwise_kernels._counters import can_signal, signal, wait
from shardwise_kernels._ops import adam, lamb_moments, pack_factors, reduce, refresh_master, sum_of_squares, update
from shardwise_kernels._rows import AdagradRow, AdamRow, LambRow, LionRow, Row, SgdRow
from shardwise_kernels._status import Status, status

__all__ = [
    "AdagradRow",
    "AdamRow",
    "LambRow",
    "LionRow",
    "Row",
    "SgdRow",
    "Status",
    "adam",
    "can_signal",
    "lamb_moments",
    "pack_factors",
    "reduce",
    "refresh_master",
    "signal",
    "status",
    "sum_of_squares",
    "update",
    "wait",
]
