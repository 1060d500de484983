"""What runs when no native kernel does: torch's multi-tensor kernels on a GPU, and plain operators elsewhere.

The CPU stays on plain operators. It has no launches to save, and torch's fused CPU kernels round differently in a
range's last elements, so a result would depend on how the ranks cut a tensor.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise_kernels import _compact, _foreach, _reference
from shardwise_kernels._reference import refresh_master
from shardwise_kernels._rows import Factors, Job, factors_of

__all__ = ["reduce", "refresh_master", "sum_of_squares", "update"]


def reduce(
    out: Tensor,
    sources: Sequence[Tensor],
    *,
    scale: float = 1.0,
    accumulate: bool = False,
    sumsq: Tensor | None = None,
) -> None:
    if sources and _suits_foreach(out, sources[0]):
        _foreach.reduce(out, sources, scale=scale, accumulate=accumulate, sumsq=sumsq)
    else:
        _reference.reduce(out, sources, scale=scale, accumulate=accumulate, sumsq=sumsq)


def sum_of_squares(values: Tensor, out: Tensor) -> None:
    if _suits_foreach(values):
        _foreach.sum_of_squares(values, out)
    else:
        _reference.sum_of_squares(values, out)


def update(job: Job) -> None:
    rule, weights, grad, state, rows, master, grad_scale, norms, factors, *_ = job
    values = factors_of(rows, grad_scale, Factors._make)  # This also refuses bad settings.
    if factors is not None and rows:
        # torch's fused kernels take hyperparameters, which cannot be recovered from their factors.
        table = factors.view(len(rows), -1).cpu()
        values = [Factors(*line) for line in table[:, :-1].tolist()]
        job = job._replace(seeds=table.view(torch.int32)[:, -1].tolist())
    if job.is_compact:
        _compact.update(job, update)
    elif factors is None and _suits_foreach(weights, grad):
        _foreach.update(rule, weights, grad, state, rows, master, grad_scale, norms)
    else:
        _reference.update(rule, weights, grad, state, rows, values, master, norms)


def _suits_foreach(*tensors: Tensor) -> bool:
    """Whether the tensors are on a CUDA or ROCm device, and their arithmetic is float32."""
    return all(tensor.is_cuda and tensor.dtype is not torch.float64 for tensor in tensors)
