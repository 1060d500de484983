"""Reading a flat form whose dimensions are in another order than the stored one, a window at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ._memory import WINDOW
from ._types import Spec

Box = list[tuple[int, int]]  # Bounds in each dimension of the tensor.


def same_layout(spec: Spec, order: tuple[int, ...]) -> bool:
    def significant(order: tuple[int, ...]) -> list[int]:
        return [dim for dim in order or range(len(spec.shape)) if spec.shape[dim] > 1]

    return order == spec.order or significant(order) == significant(spec.order)


def read_reordered(
    out: Tensor, spec: Spec, start: int, order: tuple[int, ...], read: Callable[[Tensor, int], None]
) -> None:
    """`read(flat, start)` fills a tensor from the stored flat form.

    A range of either form is a few boxes of the tensor, and where two boxes meet is one strided copy.
    """
    shape = [*spec.shape, spec.length // math.prod(spec.shape)]  # The last is 2 for complex numbers.
    stored, wanted = ([*(dims or range(len(spec.shape))), len(spec.shape)] for dims in (spec.order, order))
    strides = _strides(shape, stored)
    wanted_strides = _strides(shape, wanted)
    targets = list(_boxes(shape, wanted, start, start + len(out)))
    first = min(_position([low for low, _ in box], strides) for box in targets)
    last = max(_position([high - 1 for _, high in box], strides) for box in targets) + 1
    step = WINDOW // spec.flat_dtype.itemsize
    window = torch.empty(min(step, last - first), dtype=spec.flat_dtype, device="cpu")
    for low in range(first, last, step):
        high = min(low + step, last)
        meetings = [met for box in _boxes(shape, stored, low, high) for other in targets if (met := _meet(box, other))]
        if meetings:
            read(window[: high - low], low)
        for box in meetings:
            _view(out, box, wanted_strides, start).copy_(_view(window, box, strides, low))


def _strides(shape: list[int], order: list[int]) -> list[int]:
    return [math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))]


def _position(index: Sequence[int], strides: list[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def _boxes(shape: list[int], order: list[int], start: int, stop: int) -> Iterator[Box]:
    strides = _strides(shape, order)
    while start < stop:
        # The outermost dimension along which whole steps fit from here.
        depth, dim = next((k, d) for k, d in enumerate(order) if not start % strides[d] and strides[d] <= stop - start)
        index = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        count = min(shape[dim] - index[dim], (stop - start) // strides[dim])
        box = [(0, shape[d]) if d in order[depth + 1 :] else (i, i + 1) for d, i in enumerate(index)]
        box[dim] = index[dim], index[dim] + count
        yield box
        start += count * strides[dim]


def _meet(one: Box, other: Box) -> Box | None:
    box = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True)]
    return box if all(low < high for low, high in box) else None


def _view(flat: Tensor, box: Box, strides: list[int], start: int) -> Tensor:
    """The box, within a flat tensor that begins at element `start`."""
    corner = flat[_position([low for low, _ in box], strides) - start :]
    return corner.as_strided([high - low for low, high in box], [stride * flat.stride(0) for stride in strides])
