"""Move an optimizer's state off the device and back: a plain optimizer's, or one that a trainer has sharded."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._core import trainers
from shardwise._core.offload.tensors import StateKind, storage_address
from shardwise._core.settings import Offload
from shardwise._core.trainer import Trainer, trained_parameters
from shardwise_offload import HostStore, Mover, is_parked, park, relocate

Device = torch.device | str | int


def offload_adam_states(optimizer: Any, device: Device, pin_memory: bool = False, non_blocking: bool = False) -> None:
    """Move the state of any optimizer to the host, but for its scalars. The tensor objects stay; their memory is freed.

    Args:
        optimizer: If it is sharded, every rank must call this, and a step is refused until the state is reloaded.
        device: "cpu".
        pin_memory: Whether the host's memory is pinned.
        non_blocking: Start all copies at once. Wait for the device before reading the state.

    Raises:
        ValueError: The device is not the host.
    """
    _offload(optimizer, device, pin_memory, non_blocking, scalars=False)


def offload_optimizer_states(
    optimizer: Any, device: Device, pin_memory: bool = False, non_blocking: bool = False
) -> None:
    """As `offload_adam_states`, with the scalars that a plain optimizer keeps on the device."""
    _offload(optimizer, device, pin_memory, non_blocking, scalars=True)


def reload_adam_states(optimizer: Any, device: Device, non_blocking: bool = False) -> None:
    """Bring the state to `device`. Scalars that the optimizer keeps on the host stay there.

    Args:
        optimizer: If it is sharded, every rank must call this, and the state returns to where its config keeps it.
        device: Where the optimizer steps.
        non_blocking: Start all copies at once, and let the host go on while they run.

    Raises:
        ValueError: A sharded optimizer does not step on that device.
    """
    reload_optimizer_states(optimizer, device, non_blocking)


def reload_optimizer_states(optimizer: Any, device: Device, non_blocking: bool = False) -> list[Tensor]:
    """As `reload_adam_states`. It returns a plain optimizer's tensors as they were on the host; you may drop them."""
    target = _device(device)
    if (trainer := _trainer_of(optimizer)) is not None:
        on_host = target.type == "cpu" and trainer.settings.offload.optimizer is not None
        if target != trainer.mesh.device and not on_host:
            raise ValueError(f"This optimizer steps on {trainer.mesh.device}, not on {target}. Reload it there.")
        trainer.reload_states(StateKind.OPTIMIZER, non_blocking=non_blocking)
        return []
    _move_sparse(optimizer, target)
    tensors = [t for t in _state_tensors(optimizer) if is_parked(t) or (t.ndim and t.device != target)]
    before = [tensor.detach() for tensor in tensors]
    with contextlib.closing(Mover(target)) as mover:
        relocate(
            tensors,
            lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=target),
            mover,
            non_blocking=non_blocking,
        ).wait_on_device()
    return before


def _offload(optimizer: Any, device: Device, pin_memory: bool, non_blocking: bool, *, scalars: bool) -> None:
    host = _device(device)
    if host.type != "cpu":
        raise ValueError(f"State is offloaded to 'cpu', not to {host}. To bring it to a device, reload it.")
    if (trainer := _trainer_of(optimizer)) is not None:
        trainer.offload_states(
            {StateKind.OPTIMIZER: "optim_states"},
            Offload(device="cpu", pin_memory=pin_memory),
            non_blocking=non_blocking,
            reload_call="reload_adam_states(optimizer, device)",
        )
        return
    _move_sparse(optimizer, host)
    tensors = [tensor for tensor in _state_tensors(optimizer) if tensor.ndim or (scalars and not tensor.is_cpu)]
    store = HostStore(pin_memory=pin_memory)
    for place in dict.fromkeys(tensor.device for tensor in tensors):
        with contextlib.closing(Mover(place)) as mover:
            there = [tensor for tensor in tensors if tensor.device == place]
            park(there, store, mover, non_blocking=non_blocking).wait_on_device()


def _trainer_of(optimizer: Any) -> Trainer | None:
    """Libraries wrap an optimizer in one that has it as `optimizer`."""
    while optimizer is not None:
        if (trainer := trainers.find(optimizer)) is not None:
            return trainer
        optimizer = vars(optimizer).get("optimizer")
    return None


def _device(device: Device) -> torch.device:
    name = getattr(device, "value", device)
    if name in ("nvme", "none"):
        raise ValueError(f"{name!r} is no torch device. Pass 'cpu', or for a disk call engine.offload_states.")
    found = torch.device(name)
    return torch.device("cpu") if found.type == "cpu" else torch.empty(0, device=found).device  # With its index.


def _state_tensors(optimizer: Any) -> list[Tensor]:
    """Without those that share a parameter's memory, which must stay where it is."""
    params = trained_parameters(optimizer) if hasattr(optimizer, "param_groups") else []
    weights = {storage_address(tensor) for tensor in _dense_tensors(params)}
    state = list(optimizer.state.values())
    return [tensor for tensor in _dense_tensors(state) if tensor.numel() and storage_address(tensor) not in weights]


def _dense_tensors(value: object) -> Iterator[Tensor]:
    """At any depth of containers, and of tensor subclasses around other tensors."""
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        value = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    elif isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, Tensor) and value.layout == torch.strided:
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _dense_tensors(item)


def _move_sparse(optimizer: Any, device: torch.device) -> None:
    """They have no one storage, so they are replaced."""
    for state in optimizer.state.values():
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, Tensor) and value.layout != torch.strided:
                state[key] = value.to(device)
