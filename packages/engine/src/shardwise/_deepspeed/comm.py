"""The calls of `deepspeed.comm` that torch.distributed lacks, or whose arguments it names otherwise."""

from __future__ import annotations

import os
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from shardwise._deepspeed.shim import _accelerate

# Newer versions of torch have renamed these two, and warn at the old names.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def is_initialized() -> bool:
    if running := dist.is_initialized():
        _accelerate.adapt()  # Accelerate asks this, and calls init_distributed only if the answer is no.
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
    return dist.all_to_all_single(output, tensor, output_split_sizes, input_split_sizes, group, async_op)


def get_local_rank() -> int:
    """This rank's number on its machine."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def get_world_group() -> Any:
    if not is_initialized():
        raise RuntimeError("torch.distributed is not running. Call init_distributed() or initialize() first.")
    return dist.group.WORLD


def get_global_rank(group: Any = None, group_rank: int = 0) -> int:
    return dist.get_global_rank(get_world_group() if group is None else group, group_rank)
