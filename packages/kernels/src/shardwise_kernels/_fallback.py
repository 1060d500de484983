"""The kernels in plain torch: the path for float64, other devices and missing libraries, and the tests' oracle.

Each operation rounds where the native code does. Work goes in chunks, so temporaries stay small.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwise_kernels._rows import AdamRow

# On the CPU a chunk's temporaries should stay in cache; on an accelerator a chunk must outweigh its launches.
_CPU_CHUNK = 1 << 17
_DEVICE_CHUNK = 1 << 22


def reduce(
    out: Tensor,
    sources: Sequence[Tensor],
    *,
    scale: float = 1.0,
    accumulate: bool = False,
    sumsq: Tensor | None = None,
) -> None:
    out, sources = _flat(out), [_flat(source) for source in sources]
    precise = torch.float64 if any(t.dtype is torch.float64 for t in (out, *sources[:1])) else torch.float32
    for chunk in _chunks(out, 0, out.numel()):
        target = out[chunk]
        total = sources[0][chunk].to(precise, copy=True) if sources else torch.zeros_like(target, dtype=precise)
        for source in sources[1:]:
            total.add_(source[chunk])
        if scale != 1.0:
            total.mul_(scale)
        if accumulate:
            total.add_(target)
        target.copy_(total)
        if sumsq is not None:
            sum_of_squares(target, sumsq)


def sum_of_squares(values: Tensor, out: Tensor) -> None:
    values, out = _flat(values), _flat(out)
    for chunk in _chunks(values, 0, values.numel()):
        wide = values[chunk].double()
        out.add_(torch.dot(wide, wide))


def adam(
    weights: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    rows: Sequence[AdamRow],
    *,
    master: Tensor | None = None,
    grad_scale: float = 1.0,
) -> None:
    weights, grad, exp_avg, exp_avg_sq = _flat(weights), _flat(grad), _flat(exp_avg), _flat(exp_avg_sq)
    precise = weights if master is None else _flat(master)
    for row in rows:
        for chunk in _chunks(weights, row.start, row.stop):
            if master is not None:
                refresh_master(precise[chunk], weights[chunk])
            _update(row, precise[chunk], grad[chunk].to(precise.dtype) * grad_scale, exp_avg[chunk], exp_avg_sq[chunk])
            if master is not None:
                weights[chunk].copy_(precise[chunk])


def _update(row: AdamRow, weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
    """`grad` is a temporary. lerp_, addcmul_ and add_(alpha=) are avoided: they fuse roundings on some machines."""
    if row.weight_decay != 0.0:
        if row.decoupled:
            weight.mul_(1.0 - row.lr * row.weight_decay)
        else:
            grad.add_(weight * row.weight_decay)
    gap = grad - exp_avg
    if row.beta1 > 0.5:
        exp_avg.add_(gap.mul_(1.0 - row.beta1))
    else:
        torch.sub(grad, gap.mul_(row.beta1), out=exp_avg)
    exp_avg_sq.mul_(row.beta2).add_(torch.mul(grad, 1.0 - row.beta2, out=gap).mul_(grad))
    correction1 = 1.0 - row.beta1**row.step if row.bias_correction else 1.0
    correction2 = 1.0 - row.beta2**row.step if row.bias_correction else 1.0
    denominator = torch.sqrt(exp_avg_sq, out=gap).div_(math.sqrt(correction2)).add_(row.eps)
    weight.sub_(torch.mul(exp_avg, row.lr / correction1, out=grad).div_(denominator))


def refresh_master(master: Tensor, weights: Tensor) -> None:
    master, weights = _flat(master), _flat(weights)
    for chunk in _chunks(weights, 0, weights.numel()):
        precise, truth = master[chunk], weights[chunk]
        torch.where(precise.to(truth.dtype) == truth, precise, truth.to(precise.dtype), out=precise)


def _flat(tensor: Tensor) -> Tensor:
    # Through .data, autograd sees the writes no more than it sees the native ones.
    return tensor.data.view(-1)


def _chunks(like: Tensor, start: int, stop: int) -> Iterator[slice]:
    length = _CPU_CHUNK if like.is_cpu else _DEVICE_CHUNK
    return (slice(index, min(index + length, stop)) for index in range(start, stop, length))
