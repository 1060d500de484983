"""Parameters that a script has gathered with `param.all_gather()`. They stay whole until `partition()` or a step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from torch import Tensor

from shardwise_zero_partition import Segment, gathered, segment_of

_held: dict[Segment, contextlib.ExitStack] = {}


def hold(params: Iterable[Tensor]) -> None:
    """Every rank must call it."""
    for segment in _in_order(params):
        if segment not in _held:
            stack = contextlib.ExitStack()
            stack.enter_context(gathered([segment.param]))
            _held[segment] = stack


def release(params: Iterable[Tensor]) -> None:
    """Every rank must call it, if any of these is held."""
    if _held:
        for segment in _in_order(params):
            if segment in _held:
                _held.pop(segment).close()


def forget(params: Iterable[Tensor]) -> None:
    """`release` that waits for no other rank, for a model that is closing."""
    if _held:
        for segment in _in_order(params):
            _held.pop(segment, None)  # Python closes the dropped block.


def _in_order(params: Iterable[Tensor]) -> list[Segment]:
    """Which is the same on all ranks."""
    return sorted(filter(None, map(segment_of, params)), key=lambda segment: segment.serial)
