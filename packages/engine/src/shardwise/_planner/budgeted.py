"""What a memory budget would choose for one candidate. It is the run's own ladder, so the run chooses the same."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shardwise._core.savings.choice import ALL, Savings, Sites
from shardwise._planner.ladder import Footprint, Ladder, Rung, rungs
from shardwise._planner.results import RowSavings
from shardwise._planner.simulation import Usage

T = TypeVar("T")


class Between(NamedTuple):
    """One stage of a pipeline, of which only some layers have the last saving."""

    without: Usage
    with_all: Usage
    share: float


class Climb:
    """`simulate` gives the usage of each stage under some savings. An anchor's number is that of `Rung.anchor`."""

    def __init__(self, simulate: Callable[[Savings], list[Usage]], sites: Sites, *, can_offload: bool) -> None:
        self._simulate = functools.cache(simulate)
        self._sites = sites
        self._can_offload = can_offload
        self._ladder = Ladder(self._footprints)
        self.anchors = rungs(min(len(sites.layers), 1), can_offload=can_offload)

    def peak(self, rung: Rung) -> float:
        return self._ladder.need(rung).peak

    def first_fit(self, usable: float, start: int, lowest: int) -> Rung:
        """Or the last rung, if none fits. It begins at the anchor `start`, and goes no lower than `lowest`."""
        anchors = self.anchors
        anchor = max(min(start, len(anchors) - 1), lowest)
        while self.peak(anchors[anchor]) > usable:
            if anchor == len(anchors) - 1:
                return anchors[anchor]
            anchor += 1
        while anchor > lowest and self.peak(anchors[anchor - 1]) <= usable:
            anchor -= 1
        ladder = rungs(self._layers(anchors[anchor]), can_offload=self._can_offload)
        return next((rung for rung in ladder if rung.anchor == anchor and self.peak(rung) <= usable), anchors[anchor])

    def stages(self, rung: Rung) -> list[Between]:
        with_all = self._simulate(self.anchors[rung.anchor].savings)
        if rung.layers == ALL:
            return [Between(usage, usage, 1.0) for usage in with_all]
        without = self._simulate(self.anchors[rung.anchor - 1].savings)
        return [Between(*pair, _share(*pair, rung.layers)) for pair in zip(without, with_all, strict=True)]

    def savings(self, rung: Rung) -> RowSavings:
        layers = self._layers(rung)
        tiled_loss, *counts = rung.savings
        mlps, recomputed, on_host = (min(count, layers) for count in counts)
        sites = self._sites
        return RowSavings(bool(tiled_loss and sites.heads), mlps if sites.mlps else 0, recomputed, on_host, layers)

    def _layers(self, rung: Rung) -> int:
        """Of the longest stage."""
        return max(len(footprint.by_layer) for footprint in self._footprints(self.anchors[rung.anchor].savings))

    def _footprints(self, savings: Savings) -> list[Footprint]:
        return [usage.footprint for usage in self._simulate(savings) if usage.footprint is not None]


def _share(without: Usage, with_all: Usage, layers: int) -> float:
    """That of the first so many layers: by their number, or by the bytes that they save if that is more."""
    assert without.footprint is not None
    assert with_all.footprint is not None
    saved = [max(a - b, 0) for a, b in zip(without.footprint.by_layer, with_all.footprint.by_layer, strict=True)]
    return min(max(layers / max(len(saved), 1), sum(saved[:layers]) / max(sum(saved), 1)), 1.0)


def blend(low: T, high: T, share: float) -> T:
    """Of two results that differ only in their numbers."""
    first: Any = low
    second: Any = high
    mixed: Any
    if first == second:
        return low
    if dataclasses.is_dataclass(low):
        mixed = type(first)(**blend(vars(first), vars(second), share))
    elif isinstance(first, dict):
        mixed = {key: blend(first[key], second[key], share) for key in first}
    else:
        mixed = first + share * (second - first)
        mixed = math.ceil(mixed) if isinstance(first + second, int) else mixed
    result: T = mixed
    return result
