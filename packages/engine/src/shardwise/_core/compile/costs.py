"""What a plan may spend: the memory budget, and the time that collectives take."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._core.settings import USABLE
from shardwise._core.telemetry.timer import EventTimer
from shardwise_comm import Group, Work
from shardwise_compile_passes import MemoryProbe

_FEWEST_ELEMENTS = 16  # Of one rank's shard, in a measured collective.
_MOST_ELEMENTS = 1 << 23  # Of all shards together.
_REPEATS = 3

CostTable = tuple[tuple[int, float], ...]  # (bytes, seconds), by rising size.


class CollectiveCosts(NamedTuple):
    all_gather: CostTable
    reduce_scatter: CostTable


def default_budget(group: Group, probe: MemoryProbe) -> int:
    """Most of what this rank has and could have. CPU ranks on one host share its memory."""
    available = probe.available()
    if group.device.type == "cpu":
        available //= group.local_world_size
    return int(USABLE * (probe.current() + available))


def measure_collectives(group: Group, largest_unit: int) -> CollectiveCosts:
    """Time collectives on buffers no larger than a step's own. All ranks must have met."""
    transport = group.transport
    timer = EventTimer(group.events, "calibration")
    sumsq = torch.zeros(1, dtype=torch.float64, device=group.device)

    def reduce_scatter(unsharded: Tensor, shard: Tensor) -> Work:
        return transport.reduce_scatter(shard, unsharded, accumulate=False, sumsq=sumsq)

    largest_everywhere = -transport.vote([-largest_unit])[0]
    largest_shard = min(largest_everywhere // 2, _MOST_ELEMENTS) // transport.world_size
    all_gathers: list[tuple[int, float]] = []
    reduce_scatters: list[tuple[int, float]] = []
    for size in sorted({max(largest_shard >> shift, _FEWEST_ELEMENTS) for shift in (0, 3, 6, 9, 30)}):
        unsharded = group.pool.take(size * transport.world_size, torch.float32).zero_()
        shard = group.pool.take(size, torch.float32).zero_()
        for start, table in ((transport.all_gather, all_gathers), (reduce_scatter, reduce_scatters)):
            seconds = _least_seconds(start, unsharded, shard, timer)
            smaller_took = table[-1][1] if table else 0.0
            table.append((unsharded.nbytes, max(seconds, smaller_took)))
    return CollectiveCosts(tuple(all_gathers), tuple(reduce_scatters))


def _least_seconds(
    start: Callable[[Tensor, Tensor], Work], unsharded: Tensor, shard: Tensor, timer: EventTimer
) -> float:
    seconds: list[float] = []
    for _ in range(_REPEATS):
        with timer.span(f"{unsharded.nbytes} bytes", seconds.append):
            start(unsharded, shard).wait()
        timer.flush()  # The next one then finds the device idle, so the host's time to launch it counts too.
    return min(seconds)
