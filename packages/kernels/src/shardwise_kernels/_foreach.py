"""The kernels on a GPU that our CUDA library does not serve, from torch's fused and foreach operators.

Buffers are walked in windows, which bounds the temporaries at 9 bytes for each element of one window. In a window, all
rows with the same settings share their launches. Arithmetic is float32, and nothing waits for the device.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise_kernels import _foreach_rules
from shardwise_kernels._foreach_rules import Batch
from shardwise_kernels._reference import flat, refreshed
from shardwise_kernels._rows import Row, Rule
from shardwise_kernels._torch_private import foreach_copy_, foreach_powsum

# torch gives a thread block 65,536 elements, so a smaller window would leave part of a large GPU idle.
WINDOW = 1 << 24


class Piece(NamedTuple):
    """Elements [start, stop) of one window, which `row`'s settings update. `number` is that row's place in the call."""

    start: int
    stop: int
    row: Row
    number: int


def reduce(out: Tensor, sources: Sequence[Tensor], *, scale: float, accumulate: bool, sumsq: Tensor | None) -> None:
    """Rounds where the native kernel does. There is at least one source."""
    factor = _factor(scale, out)
    for target, *parts in zip(*(flat(tensor).split(WINDOW) for tensor in (out, *sources)), strict=True):
        _reduce_window(target, parts, factor, accumulate)
    if sumsq is not None:
        sum_of_squares(out, sumsq)


def _reduce_window(target: Tensor, parts: Sequence[Tensor], factor: Tensor | None, accumulate: bool) -> None:
    total = parts[0]
    if len(parts) > 1:
        total = total.to(torch.float32, copy=True)
        for part in parts[1:]:
            total.add_(part)
    if accumulate:
        target.add_(total if factor is None else total * factor)
    elif factor is None:
        target.copy_(total)
    else:
        torch.mul(total, factor, out=target)


def sum_of_squares(values: Tensor, out: Tensor) -> None:
    (total,) = foreach_powsum([flat(values)], 2, dtype=torch.float64)
    flat(out).add_(total)


def update(
    rule: Rule,
    weights: Tensor,
    grad: Tensor,
    state: Sequence[Tensor],
    rows: Sequence[Row],
    master: Tensor | None,
    grad_scale: float,
    norms: Tensor | None,
) -> None:
    """Agrees with the native kernel up to float32 rounding. `grad` is only read."""
    factor = None if rule is Rule.LAMB else _factor(grad_scale, weights)
    for window, pieces in windows(rows, WINDOW):
        if norms is None:  # LAMB has sums for each row, so its rows stay apart.
            pieces = _merged(pieces)
        _update_window(
            rule,
            pieces,
            weights=flat(weights)[window],
            grad=flat(grad)[window],
            state=[flat(tensor)[window] for tensor in state],
            master=None if master is None else flat(master)[window],
            factor=factor,
            norms=None if norms is None else flat(norms).view(-1, 2),
        )


def _update_window(
    rule: Rule,
    pieces: Sequence[Piece],
    *,
    weights: Tensor,
    grad: Tensor,
    state: Sequence[Tensor],
    master: Tensor | None,
    factor: Tensor | None,
    norms: Tensor | None,
) -> None:
    if master is not None:
        _refresh(master, weights, pieces)
    if rule is not Rule.LAMB:  # Its second pass reads no gradient.
        grad = grad.float() if factor is None else grad * factor
    precise = weights if master is None else master
    for alike in _by_settings(pieces):
        batch = Batch(
            weights=_views(precise, alike),
            grads=_views(grad, alike),
            state=[_views(tensor, alike) for tensor in state],
            row_numbers=[piece.number for piece in alike],
        )
        _foreach_rules.apply(rule, alike[0].row, batch, norms)
    if master is not None and rule is not Rule.LAMB_MOMENTS:
        foreach_copy_(_views(weights, pieces), _views(master, pieces))


def _refresh(master: Tensor, weights: Tensor, pieces: Sequence[Piece]) -> None:
    """Let edited weights replace their masters, within the pieces only."""
    if sum(piece.stop - piece.start for piece in pieces) == len(master):
        refreshed(master, weights, out=master)
    else:
        foreach_copy_(_views(master, pieces), _views(refreshed(master, weights), pieces))


def _factor(scale: float, like: Tensor) -> Tensor | None:
    """A multiplier that makes the product float32, which a number or a 0-dim tensor would not. None stands for 1."""
    if scale == 1.0:
        return None
    return torch.full((1,), scale, dtype=torch.float32, device=like.device)


def windows(rows: Sequence[Row], length: int) -> Iterator[tuple[slice, list[Piece]]]:
    """Cut the rows into windows that begin and end with a piece. Pieces ascend, and count from their window's start."""
    origin = 0
    pieces: list[Piece] = []
    for number, row in sorted(enumerate(rows), key=lambda pair: pair[1].start):
        start = row.start
        while start < row.stop:
            if pieces and start >= origin + length:
                yield slice(origin, origin + pieces[-1].stop), pieces
                pieces = []
            if not pieces:
                origin = start
            stop = min(row.stop, origin + length)
            pieces.append(Piece(start - origin, stop - origin, row, number))
            start = stop
    if pieces:
        yield slice(origin, origin + pieces[-1].stop), pieces


def _merged(pieces: Sequence[Piece]) -> list[Piece]:
    """Join pieces that touch and have the same settings."""
    merged = [pieces[0]]
    for piece in pieces[1:]:
        last = merged[-1]
        if last.stop == piece.start and _settings(last) == _settings(piece):
            merged[-1] = last._replace(stop=piece.stop)
        else:
            merged.append(piece)
    return merged


def _by_settings(pieces: Sequence[Piece]) -> Iterable[list[Piece]]:
    groups: dict[tuple[object, ...], list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(_settings(piece), []).append(piece)
    return groups.values()


def _settings(piece: Piece) -> tuple[object, ...]:
    """All of the row but its range."""
    return piece.row[2:]


def _views(window: Tensor, pieces: Sequence[Piece]) -> list[Tensor]:
    return [window[piece.start : piece.stop] for piece in pieces]
