"""The engine's calls that hand memory back."""

from __future__ import annotations

import enum
import os
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

import torch

from shardwise._core.logging import logger
from shardwise._core.offload.tensors import StateKind
from shardwise._core.settings import Offload
from shardwise_offload import place_of

if TYPE_CHECKING:
    from shardwise._core.model import ShardedModel
    from shardwise._deepspeed.engine import DeepSpeedEngine

E = TypeVar("E", bound=enum.Enum)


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


_KINDS = {
    OffloadStateTypeEnum.optim_states: StateKind.OPTIMIZER,
    OffloadStateTypeEnum.hp_params: StateKind.MASTERS,
    OffloadStateTypeEnum.lp_params: StateKind.WEIGHTS,
    OffloadStateTypeEnum.lp_grads: StateKind.GRADIENTS,
    OffloadStateTypeEnum.contiguous_grad_buffer: StateKind.GRADIENT_BUFFERS,
}
_told_that_nothing_moves: weakref.WeakSet[ShardedModel] = weakref.WeakSet()


class OffloadCalls:
    """The engine has these, and so has its optimizer."""

    _model: ShardedModel

    def offload_states(
        self,
        include: Iterable[OffloadStateTypeEnum | str] | None = None,
        device: OffloadDeviceEnum | str = OffloadDeviceEnum.cpu,
        pin_memory: bool = True,
        non_blocking: bool = False,
        *,
        nvme_path: str | os.PathLike[str] | None = None,
    ) -> None:
        """Move these kinds of state, or all, off the device until `reload_states`. Every rank must call it.

        For "nvme" the folder is `nvme_path`, or else the config's. `non_blocking` starts all copies at once, and with
        pinned memory the host goes on while they run.
        """
        model = self._model
        given = OffloadStateTypeEnum if include is None else [include] if isinstance(include, str) else include
        kinds = {_member(OffloadStateTypeEnum, kind) for kind in given}
        place, zero = _member(OffloadDeviceEnum, device), model.config.zero_optimization
        folder = nvme_path or zero.offload_optimizer.nvme_path or zero.offload_param.nvme_path
        if place == OffloadDeviceEnum.none:
            _warn(model, 'offload_states does nothing with device "none".')
            return
        if place == OffloadDeviceEnum.nvme and not folder:
            raise ValueError("offload_states needs a folder on the disk. Pass nvme_path=, or set one in the config.")
        store = model.offloaded.open(Offload(device=place.value, path=os.fspath(folder or ""), pin_memory=pin_memory))
        if store is None and model not in _told_that_nothing_moves:
            _told_that_nothing_moves.add(model)
            _warn(model, 'offload_states moves nothing, since the device is the host. Use device="nvme".')
        model.group.sequencer.meet("offload_states()", sorted(kinds))
        named = {_KINDS[kind]: kind.value for kind in kinds}
        model.offloaded.offload(named, store, reload_call="engine.reload_states()", non_blocking=non_blocking)

    def reload_states(self, non_blocking: bool = False) -> None:
        """Bring back what `offload_states` moved. Every rank must call it."""
        model = self._model
        model.group.sequencer.meet("reload_states()")
        model.offloaded.reload(non_blocking=non_blocking)


def get_state_devices(
    model: DeepSpeedEngine, state: OffloadStateTypeEnum | str
) -> set[torch.device | OffloadDeviceEnum]:
    """Where an engine keeps this kind of state: torch devices, and `OffloadDeviceEnum.nvme` for the disk."""
    kind = _member(OffloadStateTypeEnum, state)
    tensors = model._model.state_tensors.of_kind(_KINDS[kind])
    if kind == OffloadStateTypeEnum.hp_params:  # An fp32 weight is its own master.
        tensors += [unit.weights for unit in model._model.units if unit.dtype.itemsize >= 4]
    return {OffloadDeviceEnum.nvme if place_of(t) == "nvme" else t.device for t in tensors if t.numel()}


def _warn(model: ShardedModel, message: str) -> None:
    if model.group.rank == 0:
        logger.warning("%s", message)


def _member(kind: type[E], value: object) -> E:
    try:
        return kind(str(value) if isinstance(value, torch.device) else value)
    except ValueError:
        raise ValueError(f"{value!r} is no {kind.__name__}. Choose from {', '.join(kind.__members__)}.") from None
