"""Optimizer state and saved activations that a plan keeps on the host for a while.

On a CPU the host is the device. There is no store then, and nothing moves.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise._core.model import ShardedModel
from shardwise._core.offload.states import exposed
from shardwise._deepspeed.config.models import Offload
from shardwise_comm import allocate
from shardwise_offload import Transfer, place_of, relocate


class ParkedStates:
    """Each unit's state moves as one. It stays readable on the host, so checkpoints need not know."""

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._store = model, model.stores.open(Offload(device="cpu", pin_memory=True))
        self._away: dict[str, int] = {}
        self._moving: dict[str, Transfer] = {}

    def sizes(self) -> dict[str, int]:
        return {name: size for name, tensors in self._groups().items() if (size := _bytes(tensors))}

    def freed_bytes(self) -> int:
        return sum(size for name, size in self._away.items() if name not in self._moving)

    def offload(self, names: Iterable[str]) -> None:
        store, wanted = self._store, [name for name in names if name not in self._away]
        if store is None or not wanted:
            return
        groups = self._groups()
        for name in wanted:
            self.settle([name])
            self._away[name] = _bytes(groups[name])
            self._moving[name] = relocate(
                groups[name], lambda nbytes: store.borrow(nbytes, torch.uint8), self._model.mover, non_blocking=True
            )

    def settle(self, names: Iterable[str] | None = None) -> None:
        """The device waits for these copies. With no names it waits for all, and then any code may read the state."""
        for name in list(self._moving) if names is None else names:
            if name in self._moving:
                self._moving.pop(name).wait_on_device()
        if names is None and self._away:
            self._model.stores.wait_for_copies(*exposed(self._model))

    def reload(self, names: Iterable[str] | None = None) -> None:
        wanted, device = [name for name in names or self._away if name in self._away], self._model.group.device
        groups = self._groups() if wanted else {}
        for name in wanted:
            self.settle([name])
            del self._away[name]
            self._moving[name] = relocate(
                groups[name], lambda nbytes: allocate(nbytes, torch.uint8, device), self._model.mover, non_blocking=True
            )

    def _groups(self) -> dict[str, list[Tensor]]:
        """Without what the config has put in a store for good, and without the step counts that torch keeps apart."""
        model, groups = self._model, {}
        optimizer = model.optimizer() if model.optimizer else None
        for index, tensors in enumerate(optimizer._state_groups() if optimizer else ()):
            name = f"state {index}"
            groups[name] = [t for t in tensors if t.ndim and (name in self._away or place_of(t) is None)]
        return groups


@dataclass
class _Activation:
    host: Tensor  # Flat, like `device`.
    transfer: Transfer | None
    device: Tensor | None = None


class ParkedActivations:
    """Autograd saves the host's copy. Hooks may hand it back as another object, so it is found by its address."""

    def __init__(self, model: ShardedModel, pin_memory: bool) -> None:
        self._model, self._store = model, model.stores.open(Offload(device="cpu", pin_memory=pin_memory))
        self._parked: dict[int, _Activation] = {}
        self._named: weakref.WeakValueDictionary[str, _Activation] = weakref.WeakValueDictionary()

    def freed_bytes(self) -> int:
        return sum(a.host.nbytes for a in self._parked.values() if a.transfer is None and a.device is None)

    def offload(self, name: str, tensor: Tensor) -> Tensor:
        if self._store is None or not tensor.numel() or tensor.device != self._model.group.device:
            return tensor
        host = self._store.borrow(tensor.numel(), tensor.dtype)
        parked = _Activation(host, self._model.mover.copy(host, _flat(tensor)))
        self._parked[host.data_ptr()] = self._named[name] = parked
        return host.as_strided(tensor.shape, tensor.stride())

    def settle(self, names: Collection[str] | None = None) -> None:
        for parked in list(self._parked.values()) if names is None else map(self._named.get, names):
            if parked is not None:
                _wait(parked)

    def reload(self, names: Iterable[str]) -> None:
        for parked in map(self._named.get, names):
            if parked is not None:
                self._start_back(parked)

    def restore(self, saved: Tensor) -> Tensor:
        if not saved.numel() or place_of(saved) is None:
            return saved
        parked = self._parked.pop(saved.data_ptr(), None) or _Activation(_flat(saved), None)
        values = self._start_back(parked)
        _wait(parked)
        return values.as_strided(saved.shape, saved.stride())

    def forget(self) -> None:
        """Drop what no graph has asked for yet. If one still does, it is read from the host's copy."""
        self.settle()
        self._parked.clear()

    def _start_back(self, parked: _Activation) -> Tensor:
        if parked.device is None:
            _wait(parked)
            parked.device = torch.empty_like(parked.host, device=self._model.group.device)
            parked.transfer = self._model.mover.copy(parked.device, parked.host)
        return parked.device


def _wait(parked: _Activation) -> None:
    if parked.transfer is not None:
        parked.transfer.wait_on_device()
        parked.transfer = None


def _flat(dense: Tensor) -> Tensor:
    return dense.detach().as_strided((dense.numel(),), (1,))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())
