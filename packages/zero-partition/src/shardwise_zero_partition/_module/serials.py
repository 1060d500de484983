"""Number parameters in the order of their creation. Addresses and hashes differ among ranks, but these do not."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from shardwise_comm import Group
from shardwise_zero_partition._storage.unit import segment_of

_next_serial = 0  # Of this process, so that no two of its models have a number in common.


def meet(group: Group, label: str) -> None:
    """A meeting that agrees on the next serial, since a rank may have sharded a model that others have not."""
    global _next_serial
    (_next_serial,) = group.sequencer.meet(label, ballot=lambda: [_next_serial])


def number(params: Iterable[Tensor], group: Group | None = None) -> None:
    """Give a serial to each that is in a unit for the first time. Every rank must call it, after a meeting.

    Unless that was `meet`, pass the group.
    """
    global _next_serial  # noqa: PLW0603
    if group is not None:
        (_next_serial,) = group.transport.vote([_next_serial])
    for segment in map(segment_of, params):
        if segment is not None and segment.serial < 0:
            segment.serial = _next_serial
            _next_serial += 1
