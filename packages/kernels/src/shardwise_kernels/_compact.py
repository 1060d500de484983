"""The fallbacks' update with smaller masters or moments: widen a window to float32, update that, and narrow it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise_kernels import _formats
from shardwise_kernels._foreach import Piece, windows
from shardwise_kernels._reference import chunk_length, flat, refreshed
from shardwise_kernels._rows import Job, Rule
from shardwise_kernels._torch_private import foreach_copy_


def update(job: Job, plain: Callable[[Job], None]) -> None:
    """`plain` runs a job that has only float32 weights and state."""
    if job.weights.is_meta:
        return
    for window, pieces in windows(job.rows, chunk_length(job.weights)):
        weights = flat(job.weights)[window]
        master = None if job.master is None else flat(job.master)[window]
        state = [_formats.state_range(flat(tensor), window.start, window.stop) for tensor in job.state]
        wide_state = [_formats.unpack_state(each) if each.dtype is torch.uint8 else each.float() for each in state]
        norms = _lines(job.norms, len(job.rows), pieces)
        factors = _lines(job.factors, len(job.rows), pieces)
        wide = Job(
            rule=job.rule,
            weights=_widened(weights, master),
            grad=flat(job.grad)[window],
            state=[each[: len(weights)] for each in wide_state],
            rows=[piece.row._replace(start=piece.start, stop=piece.stop) for piece in pieces],
            grad_scale=job.grad_scale,
            norms=torch.stack(norms) if norms else None,
            factors=torch.stack(factors) if factors else None,
        )
        plain(wide)

        counters = _counters(job, window, pieces) if job.is_stochastic else None
        if job.rule is not Rule.LAMB:
            for target, values, multiplier in zip(state, wide_state, _formats.NOISES[1:], strict=False):
                if target.dtype is not torch.float32:
                    _write(target, _rounded(values, target.dtype, counters, multiplier), pieces)
        if job.rule is Rule.LAMB_MOMENTS:
            assert wide.norms is not None
            foreach_copy_(norms, list(wide.norms))
        elif master is not None:
            _write(weights, wide.weights, pieces)
            _write(master, _narrowed(wide.weights, master.dtype, job.splittable), pieces)
        elif weights.dtype is not torch.float32:
            _write(weights, _rounded(wide.weights, weights.dtype, counters, _formats.NOISES[0]), pieces)


def _widened(weights: Tensor, master: Tensor | None) -> Tensor:
    if master is None:
        return weights.float()
    return _formats.join_master(weights, master) if master.dtype is torch.int16 else refreshed(master, weights)


def _narrowed(values: Tensor, dtype: torch.dtype, splittable: bool) -> Tensor:
    if dtype is torch.int16:
        return _formats.split_master(values)
    return _formats.make_splittable(values) if splittable else values


def _rounded(values: Tensor, dtype: torch.dtype, counters: Tensor | None, multiplier: int) -> Tensor:
    assert counters is not None
    words = counters[: len(values)] * _formats.signed(multiplier)
    return _formats.to_blocks(values, words) if dtype is torch.uint8 else _formats.dithered(values, words, dtype)


def _counters(job: Job, window: slice, pieces: Sequence[Piece]) -> Tensor:
    """For whole blocks. With 8-bit state, a row has all of its last one."""
    assert job.seeds is not None
    unit = _formats.BLOCK if job.state and job.state[0].dtype is torch.uint8 else 1
    length = window.stop - window.start
    counters = torch.arange(length + -length % _formats.BLOCK, dtype=torch.int32, device=job.weights.device)
    for piece in pieces:
        stop = piece.stop + -piece.stop % unit
        counters[piece.start : stop].add_(_formats.signed(job.seeds[piece.number] + window.start))
    return counters


def _lines(table: Tensor | None, count: int, pieces: Sequence[Piece]) -> list[Tensor]:
    """Of a table with a line for each row, those of the pieces."""
    return [] if table is None else [flat(table).view(count, -1)[piece.number] for piece in pieces]


def _write(target: Tensor, values: Tensor, pieces: Sequence[Piece]) -> None:
    def views(tensor: Tensor) -> list[Tensor]:
        return [_formats.state_range(tensor, piece.start, piece.stop) for piece in pieces]

    foreach_copy_(views(target), views(values))
