"""Fused kernels for sharded training on flat buffers: native on CPU and CUDA, with a torch fallback for each."""

from shardwise_kernels._counters import can_signal, signal, wait
from shardwise_kernels._ops import adam, reduce, refresh_master, sum_of_squares
from shardwise_kernels._rows import AdamRow
from shardwise_kernels._status import Status, status

__all__ = [
    "AdamRow",
    "Status",
    "adam",
    "can_signal",
    "reduce",
    "refresh_master",
    "signal",
    "status",
    "sum_of_squares",
    "wait",
]
