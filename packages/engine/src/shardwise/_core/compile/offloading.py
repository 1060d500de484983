"""The optimizer state and the activations that a plan names, and which of them are on the host now.

On a CPU the host is the device. There is no store then, and nothing moves.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor

from shardwise._core.compile.homes import state_names
from shardwise._core.model import ShardedModel
from shardwise._core.offload.tensors import storage_bytes
from shardwise._core.settings import Offload
from shardwise_comm import allocate
from shardwise_offload import OffloadedActivation, Transfer, is_parked, park, place_of, unpark


class NamedStates:
    """Each unit's optimizer state has a name, and is parked as one. It stays readable, so checkpoints need not know."""

    def __init__(self, model: ShardedModel) -> None:
        self._stores = model.stores
        self._tensors = model.state_tensors
        self._units = state_names(model)
        self._store = model.stores.open(Offload(device="cpu", pin_memory=True))
        self._parked_bytes: dict[str, int] = {}
        self._transfers: dict[str, Transfer] = {}

    def sizes(self) -> dict[str, int]:
        """Of the state that is on the device, or that a plan has taken from there."""
        units = {name: unit for name, unit in self._units.items() if not unit.gradient_is_offloaded}
        sizes = {name: storage_bytes(self._tensors.optimizer_state(unit)) for name, unit in units.items()}
        return {name: size for name, size in sizes.items() if size}

    def freed_bytes(self) -> int:
        return sum(size for name, size in self._parked_bytes.items() if name not in self._transfers)

    def offload(self, names: Iterable[str]) -> None:
        if self._store is None:
            return
        for name in names:
            tensors = self._movable(name)
            if not all(map(is_parked, tensors)):
                self.wait_on_device([name])
                self._parked_bytes[name] = storage_bytes(tensors)
                self._transfers[name] = park(tensors, self._store, self._stores.mover, non_blocking=True)

    def reload(self, names: Iterable[str]) -> None:
        """Start the copies back. Names of anything but parked state are passed over."""
        for name in names:
            if name in self._parked_bytes:
                self.wait_on_device([name])
                del self._parked_bytes[name]
                tensors = self._movable(name)
                self._transfers[name] = unpark(tensors, self._stores.mover, non_blocking=True, allocate=allocate)

    def reload_all(self) -> None:
        self.reload(list(self._parked_bytes))

    def wait_on_device(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._transfers:
                self._transfers.pop(name).wait_on_device()

    def wait_for_all(self) -> None:
        """After this, any code may read the state."""
        self.wait_on_device(list(self._transfers))
        if self._parked_bytes:
            self._stores.wait_for_copies(*self._tensors.exposed())

    def _movable(self, name: str) -> list[Tensor]:
        """Without what is in a store for the whole run, and without the step counts that torch keeps apart."""
        tensors = self._tensors.optimizer_state(self._units[name])
        return [tensor for tensor in tensors if tensor.ndim and (place_of(tensor) is None or is_parked(tensor))]


class NamedActivations:
    """Autograd saves the host's copy. Hooks may hand it back as another object, so it is found by its address."""

    def __init__(self, model: ShardedModel, pin_memory: bool) -> None:
        self._stores = model.stores
        self._device = model.group.device
        self._store = model.stores.open(Offload(device="cpu", pin_memory=pin_memory))
        self._by_address: dict[int, OffloadedActivation] = {}
        self._by_name: weakref.WeakValueDictionary[str, OffloadedActivation] = weakref.WeakValueDictionary()

    def freed_bytes(self) -> int:
        return sum(activation.stored.nbytes for activation in self._by_address.values() if activation.is_off_device)

    def offload(self, name: str, tensor: Tensor) -> Tensor:
        """Start the copy of a dense tensor, and return what to save in its place."""
        if self._store is None or not tensor.numel() or tensor.device != self._device:
            return tensor
        activation = OffloadedActivation.send(_flat(tensor), self._store, self._stores.mover)
        self._by_address[activation.stored.data_ptr()] = activation
        self._by_name[name] = activation
        return activation.stored.as_strided(tensor.shape, tensor.stride())

    def wait_on_device(self, names: Iterable[str]) -> None:
        for activation in self._known(names):
            activation.wait_on_device()

    def reload(self, names: Iterable[str]) -> None:
        for activation in self._known(names):
            activation.prefetch()

    def restore(self, saved: Tensor) -> Tensor:
        """The tensor that `offload` returned `saved` for."""
        if not saved.numel() or place_of(saved) is None:
            return saved
        activation = self._by_address.pop(saved.data_ptr(), None)
        if activation is None:
            activation = OffloadedActivation(_flat(saved), self._stores.mover, self._device)
        return activation.fetch().as_strided(saved.shape, saved.stride())

    def forget(self) -> None:
        """Drop what no graph has asked for yet. If one still does, it is read from the host's copy."""
        for activation in list(self._by_address.values()):
            activation.wait_on_device()
        self._by_address.clear()

    def _known(self, names: Iterable[str]) -> list[OffloadedActivation]:
        return [activation for activation in map(self._by_name.get, names) if activation is not None]


def _flat(dense: Tensor) -> Tensor:
    return dense.detach().as_strided((dense.numel(),), (1,))
