"""Hand the device's memory back between phases of a run, and take it again."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardwise_comm import allocate
from shardwise_offload import HostStore, Store, evict, place_of, relocate
from shardwise_zero_partition import segment_of
from shardwise_zero_partition.stores import Transfer

if TYPE_CHECKING:
    from shardwise._model import ShardedModel


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, enum.Enum):
    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


Kind = OffloadStateTypeEnum


class Parked:
    """The state that is offloaded for now. Its tensors stay readable where they are."""

    def __init__(self) -> None:
        self.kinds: set[Kind] = set()
        self._returns: dict[int, str | None] = {}  # For each storage that was moved, the place that it came from.
        self._transfers: list[Transfer] = []

    def offload(self, model: ShardedModel, kinds: set[Kind], store: Store | None, non_blocking: bool) -> None:
        """All ranks must have met. With no store, the target is the device itself."""
        self.wait()
        self.kinds |= kinds
        model.settle()
        if kinds & {Kind.lp_grads, Kind.contiguous_grad_buffer}:
            model.free_gradient_buffers()
        if store is not None:
            if Kind.lp_params in kinds:
                model.unshare_weights()
            chosen = {_storage(t): t for kind in kinds for t in holders(model, kind) if t.numel()}
            chosen = {key: t for key, t in chosen.items() if place_of(t) not in (store.name, "nvme")}
            origins = [(tensor, self._returns.get(key, place_of(tensor))) for key, tensor in chosen.items()]
            store.reserve(sum(tensor.untyped_storage().nbytes() for tensor in chosen.values()))
            self._move(model, chosen, lambda nbytes: store.allocate(nbytes, torch.uint8), non_blocking)
            self._returns = {key: place for key, place in self._returns.items() if key not in chosen}
            self._returns |= {_storage(tensor): place for tensor, place in origins}
        self._tidy(model, non_blocking)

    def reload(self, model: ShardedModel, non_blocking: bool) -> None:
        self.wait()
        device, pin = model.group.device, model.pins_state
        places: dict[str | None, Callable[[int], Tensor]] = {
            None: lambda nbytes: allocate(nbytes, torch.uint8, device),
            "cpu": lambda nbytes: HostStore(pin_memory=pin).allocate(nbytes, torch.uint8),
        }
        returns, self._returns = self._returns, {}
        for place, make in places.items():
            self._move(model, [key for key, origin in returns.items() if origin == place], make, non_blocking)
        if Kind.lp_params in self.kinds:
            self.wait()
            model.share_weights()
        self.kinds = set()
        self._tidy(model, non_blocking)

    def wait(self) -> None:
        while self._transfers:
            self._transfers.pop().wait()

    def _move(
        self, model: ShardedModel, keys: Iterable[int], make: Callable[[int], Tensor], non_blocking: bool
    ) -> None:
        wanted = set(keys)
        if tensors := [tensor for tensor in _all_views(model) if _storage(tensor) in wanted]:  # Empty views too.
            self._transfers.append(relocate(tensors, make, model.mover, non_blocking=non_blocking))

    def _tidy(self, model: ShardedModel, non_blocking: bool) -> None:
        # Only a GPU orders later work after a copy without holding up the host.
        if not non_blocking or model.group.device.type != "cuda":
            self.wait()
            for tensor in _all_views(model):
                evict(tensor)
            model.mover.close()  # That frees its staging buffers. It makes new ones when it needs them.
        model.group.pool.clear()
        if model.group.device.type == "cuda" and self.kinds:
            torch.cuda.empty_cache()


def holders(model: ShardedModel, kind: Kind) -> list[Tensor]:
    """The tensors that hold this kind of state."""
    if kind == Kind.optim_states:
        optimizer = model.optimizer() if model.optimizer else None
        return [tensor for group in optimizer._state_groups() for tensor in group] if optimizer else []
    names = {Kind.lp_params: "weights", Kind.hp_params: "masters", Kind.lp_grads: "gradients"}
    return [tensor for unit in model.units for tensor in unit.tensors().get(names.get(kind, "buffers"), ())]


def _all_views(model: ShardedModel) -> list[Tensor]:
    optimizer = model.optimizer() if model.optimizer else None
    stand_ins = [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []
    found = [tensor for kind in Kind for tensor in holders(model, kind)]
    return list({id(t): t for t in (*found, *(p for p in stand_ins if segment_of(p) is None))}.values())


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
