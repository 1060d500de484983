"""Hand the device's memory back between phases of a run, and take it again."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardwise._offload.stores import on_every_rank
from shardwise_comm import allocate
from shardwise_offload import HostStore, Store, evict, place_of, relocate
from shardwise_zero_partition import segment_of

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
    """The state that is offloaded for now. Its tensors stay readable where they are.

    Every copy ends before its call returns, since any code may read these tensors afterwards.
    """

    def __init__(self) -> None:
        self.kinds: set[Kind] = set()
        self.warned = False
        # Noted before anything moves, so that a move that fails halfway can be undone or tried again.
        self._origins: dict[int, tuple[Tensor, str | None]] = {}

    def offload(self, model: ShardedModel, kinds: set[Kind], store: Store | None, at_once: bool) -> None:
        """All ranks must have met. With no store, the target is the device itself."""
        self.kinds |= kinds
        model.settle()
        if kinds & {Kind.lp_grads, Kind.contiguous_grad_buffer}:
            model.free_gradient_buffers()
        if store is not None:
            if Kind.lp_params in kinds:
                model.unshare_weights()
            found = (t for kind in kinds for t in holders(model, kind) if place_of(t) not in (store.name, "nvme"))
            chosen = list({_storage(t): t for t in found if t.numel()}.values())
            self._origins = {id(t): (t, place_of(t)) for t in chosen} | self._origins
            with on_every_rank(model.group):
                store.reserve(sum(tensor.untyped_storage().nbytes() for tensor in chosen))
                _move(model, chosen, lambda nbytes: store.allocate(nbytes, torch.uint8), at_once)
        _tidy(model)

    def reload(self, model: ShardedModel, at_once: bool) -> None:
        """All ranks must have met."""
        self._bring_back(model, at_once, lambda tensor: True)
        if Kind.lp_params in self.kinds:
            model.share_weights()
        self.kinds, self._origins = set(), {}
        _tidy(model)

    def close(self, model: ShardedModel) -> None:
        """The model outlives its engine, so its weights return."""
        weights = {_storage(tensor) for tensor in holders(model, Kind.lp_params)} if self._origins else set()
        self._bring_back(model, False, lambda tensor: _storage(tensor) in weights)
        self.kinds, self._origins = set(), {}

    def _bring_back(self, model: ShardedModel, at_once: bool, wanted: Callable[[Tensor], bool]) -> None:
        pinned = model.config.zero_optimization.offload_optimizer.pin_memory
        makers: dict[str | None, Callable[[int], Tensor]] = {
            None: lambda nbytes: allocate(nbytes, torch.uint8, model.group.device),
            "cpu": lambda nbytes: HostStore(pin_memory=pinned).allocate(nbytes, torch.uint8),
        }
        for place, make in makers.items():
            away = [t for t, origin in self._origins.values() if origin == place != place_of(t) and wanted(t)]
            _move(model, away, make, at_once)


def _move(model: ShardedModel, chosen: Iterable[Tensor], make: Callable[[int], Tensor], at_once: bool) -> None:
    if storages := set(map(_storage, chosen)):
        tensors = [tensor for tensor in _all_views(model) if _storage(tensor) in storages]  # Empty views too.
        relocate(tensors, make, model.mover, non_blocking=at_once).wait()


def _tidy(model: ShardedModel) -> None:
    for tensor in _all_views(model):
        evict(tensor)
    model.mover.close()  # That frees its staging buffers. It makes new ones when it needs them.
    model.group.pool.clear()
    if model.group.device.type == "cuda":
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
