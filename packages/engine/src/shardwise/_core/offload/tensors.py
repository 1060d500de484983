"""Which tensors hold each kind of a sharded model's state."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise_zero_partition import EarlyUpdate, ShardedModule, Unit, segment_of


class StateKind(enum.Enum):
    """The values are the keys of `Unit.tensors`, but for the optimizer's."""

    OPTIMIZER = "optimizer"
    MASTERS = "masters"
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    GRADIENT_BUFFERS = "buffers"  # Those that hold no gradient now.


class OptimizerState(Protocol):
    def state_tensors(self, unit: Unit) -> list[Tensor]:
        """Every tensor object that holds optimizer state of this unit."""


class StateTensors:
    """Looks the tensors up at each call, since they are made and dropped as training goes on."""

    def __init__(self, model: ShardedModule) -> None:
        self._model = model
        self._optimizer: weakref.ref[Optimizer] | None = None
        self._update: weakref.ref[OptimizerState] | None = None

    def track_optimizer(self, optimizer: Optimizer, update: OptimizerState) -> None:
        """Include a torch optimizer's state, which `update` lays out by unit. Neither is kept alive."""
        self._optimizer = weakref.ref(optimizer)
        self._update = weakref.ref(update)

    def forget_optimizer(self) -> None:
        self._optimizer = None
        self._update = None

    def settle(self) -> None:
        """No other thread works on them afterwards."""
        if self._update and isinstance(update := self._update(), EarlyUpdate):
            update.cancel()

    def of_kind(self, kind: StateKind) -> list[Tensor]:
        units = self._model.units
        if kind is StateKind.OPTIMIZER:
            return [tensor for unit in units for tensor in self.optimizer_state(unit)]
        return [tensor for unit in units for tensor in unit.tensors().get(kind.value, ())]

    def optimizer_state(self, unit: Unit) -> list[Tensor]:
        update = self._update() if self._update else None
        return [] if update is None else update.state_tensors(unit)

    def all(self) -> list[Tensor]:
        """Every tensor object over the state's memory. To move a storage, all its views here must be repointed."""
        found = [tensor for kind in StateKind for tensor in self.of_kind(kind)]
        found += self._stand_ins()
        return list({id(tensor): tensor for tensor in found}.values())

    def exposed(self) -> list[Tensor]:
        """What a script can read with no call of ours: unsharded parameters, `.grad`, a torch optimizer's tensors."""
        found = self._stand_ins()
        for unit in self._model.units:
            tensors = unit.tensors()
            if not unit.policy.shards_parameters:
                found += tensors["weights"]
            if not unit.policy.shards_state:
                found += tensors.get("gradients", ())
        optimizer = self._live_optimizer()
        if optimizer is not None and isinstance(optimizer.state, dict):  # A fused one has a view, which is ours.
            found += [value for state in optimizer.state.values() for value in state.values() if _is_dense(value)]
        return found

    def _stand_ins(self) -> list[Tensor]:
        """The tensors that a torch optimizer updates in the parameters' place."""
        optimizer = self._live_optimizer()
        if optimizer is None:
            return []
        return [param for group in optimizer.param_groups for param in group["params"] if segment_of(param) is None]

    def _live_optimizer(self) -> Optimizer | None:
        return self._optimizer() if self._optimizer else None


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    """Each storage counts once."""
    return sum({storage_address(tensor): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def _is_dense(value: object) -> bool:
    return type(value) is Tensor and value.layout == torch.strided
