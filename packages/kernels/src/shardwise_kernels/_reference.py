"""The kernels in plain torch operators, for any device and dtype. They are also the tests' oracle.

Each operation rounds where the native code does. Work goes in chunks, so temporaries stay small.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from shardwise_kernels._rows import Factors, Row, Rule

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
    out = flat(out)
    sources = [flat(source) for source in sources]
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
    values = flat(values)
    out = flat(out)
    for chunk in _chunks(values, 0, values.numel()):
        wide = values[chunk].double()
        out.add_(torch.dot(wide, wide))


def update(
    rule: Rule,
    weights: Tensor,
    grad: Tensor,
    state: Sequence[Tensor],
    rows: Sequence[Row],
    factors: Sequence[Factors],
    master: Tensor | None,
    norms: Tensor | None,
) -> None:
    weights = flat(weights)
    grad = flat(grad)
    state = [flat(tensor) for tensor in state]
    precise = weights if master is None else flat(master)
    for index, (row, k) in enumerate(zip(rows, factors, strict=True)):
        squares = None if norms is None else flat(norms)[2 * index : 2 * index + 2]
        for chunk in _chunks(weights, row.start, row.stop):
            weight = precise[chunk]
            parts = [tensor[chunk] for tensor in state]
            if master is not None:
                refresh_master(weight, weights[chunk])
            if rule is Rule.LAMB:
                assert squares is not None
                step_size = trust_ratio(k, squares.to(weight.dtype)) * k.step_size
                weight.sub_(_lamb_direction(k, weight, *parts).mul_(step_size))
            else:
                _RULES[rule](k, grad[chunk].to(weight.dtype) * k.grad_scale, weight, *parts)
            if rule is Rule.LAMB_MOMENTS:
                assert squares is not None
                sum_of_squares(weight, squares[0])
                sum_of_squares(_lamb_direction(k, weight, *parts), squares[1])
            elif master is not None:
                weights[chunk].copy_(weight)


# These mirror csrc/common/rules.h. `grad` is a scaled temporary.
# lerp_, addcmul_ and add_(alpha=) are avoided: they fuse roundings on some machines.


def _adam(k: Factors, grad: Tensor, weight: Tensor, first: Tensor, second: Tensor) -> None:
    _decay(k, grad, weight)
    gap = grad - first
    if k.blend1 < 0.5:
        first.add_(gap.mul_(k.blend1))
    else:
        torch.sub(grad, gap.mul_(k.beta1), out=first)
    second.mul_(k.beta2).add_(torch.mul(grad, k.blend2, out=gap).mul_(grad))
    denominator = torch.sqrt(second, out=gap).div_(k.root_correction2).add_(k.eps)
    weight.sub_(torch.mul(first, k.step_size, out=grad).div_(denominator))


def _lamb_moments(k: Factors, grad: Tensor, weight: Tensor, first: Tensor, second: Tensor) -> None:
    first.mul_(k.beta1).add_(grad * k.blend1)
    second.mul_(k.beta2).add_((grad * k.blend2).mul_(grad))


def _lamb_direction(k: Factors, weight: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return (first / (second + k.inner_eps).sqrt_().add_(k.eps)).add_(weight * k.l2)


def trust_ratio(k: Factors, squares: Tensor) -> Tensor:
    """LAMB's ratio for each pair of sums along the last dimension."""
    weight, direction = squares.sqrt().unbind(-1)
    ratio = (weight / direction).clamp(max=k.max_trust).clamp(min=k.min_trust)
    return torch.where(squares.all(-1), ratio, 1.0)


def _lion(k: Factors, grad: Tensor, weight: Tensor, first: Tensor) -> None:
    _decay(k, grad, weight)
    weight.sub_((first * k.beta1).add_(grad * k.blend1).sign_().mul_(k.step_size))
    first.mul_(k.beta2).add_(grad.mul_(k.blend2))


def _adagrad(k: Factors, grad: Tensor, weight: Tensor, first: Tensor) -> None:
    _decay(k, grad, weight)
    first.add_(grad * grad)
    weight.sub_(grad.mul_(k.step_size).div_(first.sqrt().add_(k.eps)))


def _sgd(k: Factors, grad: Tensor, weight: Tensor, first: Tensor | None = None) -> None:
    _decay(k, grad, weight)
    if first is not None:
        first.mul_(k.beta1).add_(grad * k.blend1)
        grad.mul_(k.blend2).add_(first * k.beta2)
    weight.sub_(grad.mul_(k.step_size))


def _decay(k: Factors, grad: Tensor, weight: Tensor) -> None:
    if k.l2 != 0.0:
        grad.add_(weight * k.l2)
    if k.shrink != 1.0:
        weight.mul_(k.shrink)


_RULES: Mapping[Rule, Callable[..., None]] = {
    Rule.ADAM: _adam,
    Rule.LAMB_MOMENTS: _lamb_moments,
    Rule.LION: _lion,
    Rule.ADAGRAD: _adagrad,
    Rule.SGD: _sgd,
}


def refresh_master(master: Tensor, weights: Tensor) -> None:
    master = flat(master)
    weights = flat(weights)
    for chunk in _chunks(weights, 0, weights.numel()):
        refreshed(master[chunk], weights[chunk], out=master[chunk])


def refreshed(master: Tensor, weights: Tensor, out: Tensor | None = None) -> Tensor:
    """The master where it still rounds to the weight, and the weight elsewhere."""
    return torch.where(master.to(weights.dtype) == weights, master, weights.to(master.dtype), out=out)


def flat(tensor: Tensor) -> Tensor:
    # Through .data, autograd sees the writes no more than it sees the native ones.
    return tensor.data.view(-1)


def chunk_length(like: Tensor) -> int:
    return _CPU_CHUNK if like.is_cpu else _DEVICE_CHUNK


def _chunks(like: Tensor, start: int, stop: int) -> Iterator[slice]:
    if like.is_meta:  # It has no values to work on.
        return iter(())
    length = chunk_length(like)
    return (slice(index, min(index + length, stop)) for index in range(start, stop, length))
