"""The settings' stores, with nothing behind them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from shardwise._core.offload.stores import ConfiguredStores
from shardwise._core.settings import Offload, Offloading
from shardwise._planner.ledger import DEVICE, Ledger, place_of
from shardwise_comm import Work
from shardwise_offload import Store
from shardwise_zero_partition.stores import Allocate, Job, Stores, Transfer

STATE = "state"
WEIGHTS = "weights"
_ENDLESS = 1 << 62
_SLOTS = 3  # A walk reads one window, computes one and writes one.


class SimulatedStores(ConfiguredStores):
    """The host and the disk are alike to the device, so a place here is named after what it holds."""

    def __init__(self, offloading: Offloading, ledger: Ledger, on_host: bool, *, is_lamb: bool) -> None:
        self._ledger = ledger
        self._on_host = on_host
        super().__init__(offloading, torch.device("meta"))
        # One job stands for all the windows of a unit. LAMB has no windows.
        self._real_window = _ENDLESS if is_lamb else self.window
        self.window = _ENDLESS
        self._room_in_memory = 0
        self.copied: Counter[str] = Counter()  # Bytes between each place and the device.
        self.walked: Counter[str] = Counter()  # Bytes of each place that were read and written by updates on the host.
        self.staged: Counter[str] = Counter()  # The most bytes of each place in the windows of such an update.
        self.unpinned = 0  # Bytes of state that only the host works on.

    def open(self, target: Offload) -> Store | None:
        return self._open(target, WEIGHTS)

    def _open_for_state(self, target: Offload) -> Store | None:
        return self._open(target, STATE)

    def _open(self, target: Offload, place: str) -> Store | None:
        return None if target.device == "cpu" and self._on_host else _Store(self._ledger, place)

    def for_construction(self) -> Stores:
        return self

    def for_host_update(self) -> Allocate | None:
        def allocate(numel: int, dtype: torch.dtype) -> Tensor:
            assert self._state is not None
            self.unpinned += numel * dtype.itemsize
            return self._state.allocate(numel, dtype)

        return allocate

    def is_away(self, tensor: Tensor) -> bool:
        return place_of(tensor) != DEVICE

    def copy(self, target: Tensor, source: Tensor) -> Transfer:
        for tensor in (held := [target, source]):
            self.copied[place_of(tensor)] += tensor.nbytes
        return Work(held.clear)

    def evict(self, *tensors: Tensor | None) -> None:
        return None

    def walk(self, jobs: Iterable[Job], on_host: bool) -> None:
        for job in jobs:
            window: Counter[str] = Counter()
            for tensor in [*job.reads, *job.updates, *job.updates]:
                (self.walked if on_host else self.copied)[place_of(tensor)] += tensor.nbytes
            for tensor in [*job.reads, *job.updates]:
                window[place_of(tensor)] += _SLOTS * min(len(tensor), self._real_window) * tensor.itemsize
            if on_host:
                self.staged |= window
            else:
                self._ledger.borrow(DEVICE, window[STATE] + window[WEIGHTS])


class _Store(Store):
    def __init__(self, ledger: Ledger, place: str) -> None:
        self._ledger = ledger
        self.name = place

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._ledger.track(torch.empty(numel, dtype=dtype, device="meta"), self.name)

    def reserve(self, nbytes: int) -> None:
        return None
