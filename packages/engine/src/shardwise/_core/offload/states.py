"""Hand the device's memory back between phases of a run, and take it again."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from shardwise._core.offload.stores import ConfiguredStores, on_every_rank
from shardwise._core.offload.tensors import StateKind, StateTensors, storage_address, storage_bytes
from shardwise._core.settings import Offload
from shardwise_comm import allocate
from shardwise_offload import Store, Transfer, evict, is_parked, park, place_of, unpark
from shardwise_zero_partition import ShardedModule


class OffloadedStates:
    """The kinds of state that a caller has offloaded for now. Their tensors stay readable where they are.

    A call returns once the device has waited for its copies. The host has then waited for those of exposed tensors.
    It reaches the others only through units and optimizers, which wait when they hand one out.
    """

    def __init__(self, model: ShardedModule, stores: ConfiguredStores, tensors: StateTensors) -> None:
        self.kinds: dict[StateKind, str] = {}  # Each with the caller's name for it.
        self._reload_call = ""
        self._model = model
        self._stores = stores
        self._tensors = tensors
        self._pinned: Store | None = None
        self._most_pinned = 0

    def open(self, target: Offload) -> Store | None:
        """The store for `offload`, or None if the target is the device itself. Every rank must call it."""
        with on_every_rank(self._model.group):
            if target.device != "cpu" or not target.pin_memory:
                return self._stores.open(target)
            # Pinned memory is kept from one call to the next, since pinning takes longer than the copies.
            self._pinned = self._pinned or self._stores.open(target)
            return self._pinned

    def offload(
        self, kinds: Mapping[StateKind, str], store: Store | None, *, reload_call: str, non_blocking: bool = False
    ) -> None:
        """Move state into the store until `reload`. All ranks must have met, and agree on the kinds.

        The values of `kinds`, and `reload_call`, are the words in which `require_loaded` speaks to the user.
        """
        model = self._model
        self.kinds.update(kinds)  # First, so that a move that fails halfway can be undone or tried again.
        self._reload_call = reload_call
        self._tensors.settle()
        model.write_back()
        if StateKind.GRADIENTS in kinds or StateKind.GRADIENT_BUFFERS in kinds:
            model.free_gradient_buffers()
        if store is not None:
            if StateKind.WEIGHTS in kinds:
                model.unshare_weights()
            self._move_out(kinds, store, non_blocking)
        self._free_memory(non_blocking)

    def reload(self, only: StateKind | None = None, *, non_blocking: bool = False) -> None:
        """Bring back everything, or `only` one kind. All ranks must have met."""
        staying = {kind: name for kind, name in self.kinds.items() if only not in (None, kind)}
        views = self._tensors.all() if only is None else self._views_of(self._tensors.of_kind(only))
        self._move_back(views, non_blocking)
        if StateKind.WEIGHTS in self.kinds.keys() - staying.keys():
            self._model.share_weights()
        self.kinds = staying
        self._free_memory(non_blocking)

    def require_loaded(self, call: str) -> None:
        if self.kinds:
            names = ", ".join(sorted(self.kinds.values()))
            raise RuntimeError(f"State is offloaded ({names}). Call {self._reload_call} before {call}.")

    def close(self) -> None:
        """The module outlives its sharded model, so its weights return."""
        if self.kinds:
            weights = filter(is_parked, self._tensors.of_kind(StateKind.WEIGHTS))
            self._move_back(self._views_of(weights), non_blocking=False)
        self.kinds = {}
        self._pinned = None
        self._most_pinned = 0

    def _move_out(self, kinds: Iterable[StateKind], store: Store, non_blocking: bool) -> None:
        candidates = [tensor for kind in kinds for tensor in self._tensors.of_kind(kind) if tensor.numel()]
        leaving = [tensor for tensor in candidates if place_of(tensor) not in (store.name, "nvme")]
        with on_every_rank(self._model.group):
            self._reserve(store, storage_bytes(leaving))
            # The exposed ones go first, so that the host waits for no others.
            exposed = set(map(storage_address, self._tensors.exposed()))
            first = [tensor for tensor in leaving if storage_address(tensor) in exposed]
            later = [tensor for tensor in leaving if storage_address(tensor) not in exposed]
            self._park(first, store, non_blocking).wait()
            self._park(later, store, non_blocking).wait_on_device()

    def _park(self, tensors: list[Tensor], store: Store, non_blocking: bool) -> Transfer:
        return park(self._views_of(tensors), store, self._stores.mover, non_blocking=non_blocking)

    def _move_back(self, views: list[Tensor], non_blocking: bool) -> None:
        parked = list(filter(is_parked, views))
        unpark(parked, self._stores.mover, non_blocking=non_blocking, allocate=allocate).wait_on_device()

    def _views_of(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """All that share a storage with one of these, empty views too."""
        storages = set(map(storage_address, tensors))
        if not storages:
            return []
        return [tensor for tensor in self._tensors.all() if storage_address(tensor) in storages]

    def _reserve(self, store: Store, nbytes: int) -> None:
        """The system counts the idle memory of an earlier call as taken."""
        if store is self._pinned:
            store.reserve(max(nbytes - self._most_pinned, 0))
            self._most_pinned = max(self._most_pinned, nbytes)
        else:
            store.reserve(nbytes)

    def _free_memory(self, non_blocking: bool) -> None:
        group = self._model.group
        for tensor in self._tensors.all():
            evict(tensor)
        self._stores.mover.close()  # That frees its staging buffers. It makes new ones when it needs them.
        group.pool.clear()
        if group.device.type == "cuda" and not non_blocking:  # Freeing device memory waits for the device.
            torch.cuda.empty_cache()
