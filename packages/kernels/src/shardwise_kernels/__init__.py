"""Fused kernels for sharded training on flat buffers: native on CPU and CUDA, with a torch fallback for each."""

from shardwise_kernels._counters import can_signal, signal, wait
from shardwise_kernels._formats import (
    BLOCK,
    join_master,
    pack_state,
    packed_size,
    split_master,
    state_range,
    unpack_state,
)
from shardwise_kernels._native import threads
from shardwise_kernels._ops import adam, lamb_moments, pack_factors, reduce, refresh_master, sum_of_squares, update
from shardwise_kernels._quantised import QUANTISED_BLOCK, dequantise, quantise, quantised_size
from shardwise_kernels._rows import AdagradRow, AdamRow, LambRow, LionRow, Row, SgdRow
from shardwise_kernels._status import Status, status

__all__ = [
    "BLOCK",
    "QUANTISED_BLOCK",
    "AdagradRow",
    "AdamRow",
    "LambRow",
    "LionRow",
    "Row",
    "SgdRow",
    "Status",
    "adam",
    "can_signal",
    "dequantise",
    "join_master",
    "lamb_moments",
    "pack_factors",
    "pack_state",
    "packed_size",
    "quantise",
    "quantised_size",
    "reduce",
    "refresh_master",
    "signal",
    "split_master",
    "state_range",
    "status",
    "sum_of_squares",
    "threads",
    "unpack_state",
    "update",
    "wait",
]
