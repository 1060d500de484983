"""Give every rank inputs of one shape, so that all run the same graphs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def pad_tensors(specs: Sequence[tuple[Tensor, int, float]]) -> list[Tensor]:
    """Pad tensors at the end, to the largest size on any rank, with one collective. Every rank must call it.

    Args:
        specs: (tensor, dimension, value to pad with), as many on every rank.

    Returns:
        New and contiguous tensors, since another stride would need another graph.
    """
    sizes = [tensor.size(dim) for tensor, dim, _ in specs]
    if specs and dist.is_initialized():
        on_host = "cpu" in dist.get_backend_config()
        largest = torch.tensor(sizes, device="cpu" if on_host else torch.accelerator.current_accelerator())
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        sizes = largest.tolist()
    padded = []
    for (tensor, dim, value), size in zip(specs, sizes, strict=True):
        shape = list(tensor.shape)
        shape[dim] = size
        padded.append(tensor.new_full(shape, value))
        padded[-1].narrow(dim, 0, tensor.size(dim)).copy_(tensor)
    return padded
