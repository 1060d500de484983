"""Hand the device's memory back between phases of a run, and take it again."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from shardwise._core.offload.stores import on_every_rank
from shardwise._deepspeed.config.models import Offload
from shardwise_comm import allocate
from shardwise_offload import HostStore, Store, Transfer, evict, place_of, relocate
from shardwise_zero_partition import segment_of

if TYPE_CHECKING:
    from shardwise._core.model import ShardedModel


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


class _Origin(NamedTuple):
    place: str | None
    is_pinned: bool


class Parked:
    """The state that is offloaded for now. Its tensors stay readable where they are.

    A call returns once the device has waited for its copies. The host has then waited for those of `exposed` tensors.
    It reaches the others only through units and optimizers, which wait when they hand one out.
    """

    def __init__(self) -> None:
        self.kinds: set[Kind] = set()
        self.warned = False
        # Noted before anything moves, so that a move that fails halfway can be undone or tried again.
        self._origins: dict[int, tuple[Tensor, _Origin]] = {}
        self._pinned: Store | None = None
        self._most_pinned = 0

    def open(self, model: ShardedModel, target: Offload) -> Store | None:
        """Pinned memory is kept from one call to the next, since pinning takes longer than the copies."""
        if target.device != "cpu" or not target.pin_memory:
            return model.stores.open(target)
        self._pinned = self._pinned or model.stores.open(target)
        return self._pinned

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
            self._origins = {id(t): (t, _origin(model, t)) for t in chosen} | self._origins
            with on_every_rank(model.group):
                self._reserve(store, sum(tensor.untyped_storage().nbytes() for tensor in chosen))
                make = functools.partial(store.borrow, dtype=torch.uint8)
                # The exposed ones go first, so that the host waits for no others.
                first = set(map(_storage, exposed(model)))
                later = [tensor for tensor in chosen if _storage(tensor) not in first]
                _move(model, [tensor for tensor in chosen if _storage(tensor) in first], make, at_once).wait()
                _move(model, later, make, at_once).wait_on_device()
        _tidy(model, at_once)

    def reload(self, model: ShardedModel, at_once: bool) -> None:
        """All ranks must have met."""
        self._bring_back(model, at_once, lambda tensor: True)
        if Kind.lp_params in self.kinds:
            model.share_weights()
        self.kinds, self._origins = set(), {}
        _tidy(model, at_once)

    def close(self, model: ShardedModel) -> None:
        """The model outlives its engine, so its weights return."""
        weights = {_storage(tensor) for tensor in holders(model, Kind.lp_params)} if self._origins else set()
        self._bring_back(model, False, lambda tensor: _storage(tensor) in weights)
        self.kinds, self._origins = set(), {}
        self._pinned, self._most_pinned = None, 0

    def _reserve(self, store: Store, nbytes: int) -> None:
        """The system counts the idle memory of an earlier call as taken."""
        if store is self._pinned:
            store.reserve(max(nbytes - self._most_pinned, 0))
            self._most_pinned = max(self._most_pinned, nbytes)
        else:
            store.reserve(nbytes)

    def _bring_back(self, model: ShardedModel, at_once: bool, wanted: Callable[[Tensor], bool]) -> None:
        away: dict[_Origin, list[Tensor]] = {}
        for tensor, origin in self._origins.values():
            if origin.place != place_of(tensor) and wanted(tensor):
                away.setdefault(origin, []).append(tensor)
        for origin, tensors in away.items():
            _move(model, tensors, functools.partial(_allocate_at, origin, model.group.device), at_once).wait_on_device()


def _origin(model: ShardedModel, tensor: Tensor) -> _Origin:
    place = place_of(tensor)
    return _Origin(place, place == "cpu" and model.group.device.type == "cuda" and tensor.is_pinned())


def _allocate_at(origin: _Origin, device: torch.device, nbytes: int) -> Tensor:
    if origin.place is None:
        return allocate(nbytes, torch.uint8, device)
    return HostStore(pin_memory=origin.is_pinned).allocate(nbytes, torch.uint8)


def _move(model: ShardedModel, chosen: Iterable[Tensor], make: Callable[[int], Tensor], at_once: bool) -> Transfer:
    if not (storages := set(map(_storage, chosen))):
        return Transfer()
    tensors = [tensor for tensor in _all_views(model) if _storage(tensor) in storages]  # Empty views too.
    return relocate(tensors, make, model.mover, non_blocking=at_once)


def _tidy(model: ShardedModel, non_blocking: bool) -> None:
    for tensor in _all_views(model):
        evict(tensor)
    model.mover.close()  # That frees its staging buffers. It makes new ones when it needs them.
    model.group.pool.clear()
    if model.group.device.type == "cuda" and not non_blocking:  # Freeing device memory waits for the device.
        torch.cuda.empty_cache()


def holders(model: ShardedModel, kind: Kind) -> list[Tensor]:
    """The tensors that hold this kind of state."""
    if kind == Kind.optim_states:
        optimizer = model.optimizer() if model.optimizer else None
        return [tensor for group in optimizer._state_groups() for tensor in group] if optimizer else []
    names = {Kind.lp_params: "weights", Kind.hp_params: "masters", Kind.lp_grads: "gradients"}
    return [tensor for unit in model.units for tensor in unit.tensors().get(names.get(kind, "buffers"), ())]


def exposed(model: ShardedModel) -> list[Tensor]:
    """What a script can read with no call of ours: whole parameters, `.grad`, and all that a torch optimizer holds."""
    found = _stand_ins(model)
    for unit in model.units:
        tensors = unit.tensors()
        if unit.stage < 3:
            found += tensors["weights"]
        if unit.stage == 0:
            found += tensors.get("gradients", ())
    if model.optimizer and (optimizer := model.optimizer()):
        found += [value for state in optimizer.state.values() for value in state.values() if _is_dense(value)]
    return found


def _is_dense(value: object) -> bool:
    return type(value) is Tensor and value.layout == torch.strided


def _stand_ins(model: ShardedModel) -> list[Tensor]:
    optimizer = model.optimizer() if model.optimizer else None
    params = [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []
    return [param for param in params if segment_of(param) is None]


def _all_views(model: ShardedModel) -> list[Tensor]:
    found = [tensor for kind in Kind for tensor in holders(model, kind)]
    return list({id(t): t for t in (*found, *_stand_ins(model))}.values())


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
