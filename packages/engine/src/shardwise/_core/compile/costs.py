"""What a plan may spend: the memory budget, and the time that collectives take."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise_comm import Group, Work
from shardwise_compile_passes import MemoryProbe

_SHARE = 0.9  # Of the device's memory. The rest is for fragmentation and for longer inputs.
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
        available //= int(os.environ.get("LOCAL_WORLD_SIZE", group.world_size))
    return int(_SHARE * (probe.current() + available))


def measure_collectives(group: Group, probe: MemoryProbe, largest_unit: int) -> CollectiveCosts:
    """Time collectives on buffers no larger than a step's own. All ranks must have met."""
    transport = group.transport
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
            seconds = min(_seconds(start, unsharded, shard, probe) for _ in range(_REPEATS))
            smaller_took = table[-1][1] if table else 0.0
            table.append((unsharded.nbytes, max(seconds, smaller_took)))
    return CollectiveCosts(tuple(all_gathers), tuple(reduce_scatters))


def _seconds(start: Callable[[Tensor, Tensor], Work], unsharded: Tensor, shard: Tensor, probe: MemoryProbe) -> float:
    began = probe.clock()
    start(unsharded, shard).wait()
    return probe.clock() - began
