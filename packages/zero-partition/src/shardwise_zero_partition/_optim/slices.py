"""LAMB and Muon on parameters that are slices.

Hazard: slices may differ in size, so the ranks of an axis need not have the same units, nor own the same ranges.
Whatever crosses an axis therefore goes in the order of the optimizer's parameters, and never in that of the units.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from shardwise_zero_partition._layout.cut import Cut
from shardwise_zero_partition._module.sharded_module import ShardedModule
from shardwise_zero_partition._storage.unit import Segment


def complete_gradients(sharding: ShardedModule, segments: Iterable[Segment]) -> None:
    """A tensor has a gradient if any of its slices has. The others get zeros, and so take part in its step."""
    for cut, some in _by_axis(sharding.cuts, segments):
        got = {segment for unit in {s.unit for s in some} for segment in unit.with_gradient()}
        flags = torch.tensor([segment in got for segment in some], dtype=torch.int32, device=sharding.group.device)
        counts = [0] * len(some) if flags.is_meta else cut.sum(flags).tolist()  # A plan's ranks all do alike.
        for segment, count in zip(some, counts, strict=True):
            if count and segment not in got:
                sharding.stores.evict(sharding.restore_gradient(segment).zero_())


def sum_over_slices(cuts: Mapping[Tensor, Cut], rows: Mapping[Segment, int], values: Tensor) -> None:
    """Sum each slice's row of `values` over its axis, in place. `rows` is in the optimizer's order."""
    for cut, some in _by_axis(cuts, rows):
        index = torch.tensor([rows[segment] for segment in some], device="cpu").to(values.device, non_blocking=True)
        values.index_copy_(0, index, cut.sum(values.index_select(0, index)))


def _by_axis(cuts: Mapping[Tensor, Cut], segments: Iterable[Segment]) -> Iterator[tuple[Cut, list[Segment]]]:
    found: dict[Hashable, list[Segment]] = {}
    for segment in segments:
        if (cut := cuts.get(segment.param)) is not None:
            found.setdefault(cut.axis, []).append(segment)
    return ((cuts[some[0].param], some) for some in found.values())
