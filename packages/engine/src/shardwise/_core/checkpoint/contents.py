"""What one rank gives to a checkpoint, as the parts of a trainer add it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise._core.checkpoint.inventory import Inventory
from shardwise_checkpoint import Range, Ranks
from shardwise_offload import evict, place_of


class Contents:
    """The ranges are views of the live state."""

    def __init__(self, inventory: Inventory, ranks: Ranks, exclude_frozen: bool) -> None:
        self.inventory = inventory
        self.ranks = ranks
        self.exclude_frozen = exclude_frozen
        self.ranges: list[Range] = []
        self.aliases: dict[str, str] = {}
        self.counters: dict[str, float] = {}  # One object, to which several parts add.
        self.objects: dict[str, Any] = {"counters": self.counters}
        self._masters_on_disk = False

    def add_masters(self, masters: Range, weights: Tensor) -> None:
        """Add them as the next step would find them, with the edits of their weights.

        The live masters stay as they are: the edit may be undone before that step, as a swap for an average is.
        """
        live = masters.data
        assert isinstance(live, Tensor)

        def window(start: int, stop: int) -> Tensor:
            part = slice(start - masters.start, stop - masters.start)
            refreshed = live[part].clone()
            kernels.refresh_master(refreshed, weights[part].to(refreshed.device))
            evict(live)
            evict(weights)
            return refreshed

        self._masters_on_disk |= _is_on_disk(masters)
        self.ranges.append(dataclasses.replace(masters, data=window))

    @property
    def is_on_disk(self) -> bool:
        """Whether any of the state lies in a file."""
        return self._masters_on_disk or any(map(_is_on_disk, self.ranges))

    def windowed_ranges(self) -> list[Range]:
        """The ranges, of which those on disk pass through memory a window at a time."""
        windows = _Windows()
        return [windows.over(item) if _is_on_disk(item) else item for item in self.ranges]


class _Windows:
    """Reading a window evicts the one before."""

    def __init__(self) -> None:
        self._last = torch.empty(0, device="cpu")

    def over(self, item: Range) -> Range:
        def window(start: int, stop: int) -> Tensor:
            assert isinstance(item.data, Tensor)
            evict(self._last)
            self._last = item.data[start - item.start : stop - item.start]
            return self._last

        return dataclasses.replace(item, data=window)


def _is_on_disk(item: Range) -> bool:
    return isinstance(item.data, Tensor) and place_of(item.data) == "nvme"
