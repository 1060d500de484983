"""The calls of `deepspeed.comm`. They are torch.distributed's, wrapped only where DeepSpeed's arguments differ."""

from __future__ import annotations

import os
from typing import Any

import torch.distributed as _dist
from torch import Tensor
from torch.distributed import (
    ReduceOp,
    all_gather,
    all_gather_object,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    broadcast_object_list,
    destroy_process_group,
    gather,
    get_backend,
    get_rank,
    get_world_size,
    irecv,
    is_available,
    isend,
    monitored_barrier,
    new_group,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
)

from shardwise._deepspeed.shim._accelerate import note_backend
from shardwise._deepspeed.start import init_distributed

__all__ = [
    "ReduceOp",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "destroy_process_group",
    "gather",
    "get_backend",
    "get_global_rank",
    "get_local_rank",
    "get_rank",
    "get_world_group",
    "get_world_size",
    "init_distributed",
    "irecv",
    "is_available",
    "is_initialized",
    "isend",
    "monitored_barrier",
    "new_group",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "scatter",
    "send",
]

# Newer versions of torch have renamed these two, and warn at the old names.
_all_gather: Any = getattr(_dist, "all_gather_single", None) or _dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(_dist, "reduce_scatter_single", None) or _dist.reduce_scatter_tensor


def is_initialized() -> bool:
    if running := _dist.is_initialized():
        note_backend()  # Accelerate asks this, and calls init_distributed only if the answer is no.
    return running


def all_gather_into_tensor(output_tensor: Tensor, tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    return _all_gather(output_tensor, tensor, group=group, async_op=async_op)


def reduce_scatter_tensor(
    output_tensor: Tensor, tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Any:
    return _reduce_scatter(output_tensor, tensor, op=op, group=group, async_op=async_op)


def all_to_all_single(
    output: Tensor,
    tensor: Tensor,
    output_split_sizes: list[int] | None = None,
    input_split_sizes: list[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    return _dist.all_to_all_single(output, tensor, output_split_sizes, input_split_sizes, group, async_op)


def get_local_rank() -> int:
    """This rank's number on its machine."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def get_world_group() -> Any:
    if not is_initialized():
        raise RuntimeError("torch.distributed is not running. Call init_distributed() or initialize() first.")
    return _dist.group.WORLD


def get_global_rank(group: Any = None, group_rank: int = 0) -> int:
    return _dist.get_global_rank(get_world_group() if group is None else group, group_rank)
