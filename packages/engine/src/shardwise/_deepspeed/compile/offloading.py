"""The two helpers with which a pass keeps a graph's values on the host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from shardwise._core.compile._torch_private import is_view
from shardwise_compile_passes import is_fake, real_tensors
from shardwise_offload import HostStore, Mover, OffloadedActivation, park, unpark, wait_for_copies
from shardwise_zero_partition import segment_of


class _Away:
    """A tensor's copy on the host. It is no tuple, so that `map_aggregate` leaves it whole."""

    def __init__(self, tensor: Tensor, mover: Mover) -> None:
        dense = tensor.detach().resolve_conj().resolve_neg()
        if torch.empty_like(dense, device="meta").stride() != dense.stride():  # It has gaps, or overlaps itself.
            dense = dense.contiguous()
        self._layout = _Layout(dense.shape, dense.stride())
        self._activation = OffloadedActivation.send(dense.as_strided([dense.numel()], [1]), HostStore(), mover)
        self._activation.wait_on_device()

    def on_host(self) -> Tensor:
        wait_for_copies(self._activation.stored)
        return self._activation.stored.as_strided(*self._layout)

    def on_device(self) -> Tensor:
        return self._activation.fetch().as_strided(*self._layout)


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]


class NodeValueOffloadHelper:
    """Keeps the values of nodes by name, and on request on the host.

    Args:
        device: Where the graph runs. Each tensor goes back to the device that it came from.
    """

    def __init__(self, device: torch.device | str | int) -> None:
        self.device = device
        self._values: dict[str, Any] = {}
        self._movers: dict[torch.device, Mover] = {}

    def save(self, name: str, v: Any, offload: bool) -> None:
        """Keep a value. With `offload`, its tensors are detached, and copied to the host."""
        with real_tensors():
            self._values[name] = map_aggregate(v, self._send if offload else lambda each: each)

    def load(self, name: str) -> Any:
        """The value, with its tensors where they were."""
        with real_tensors():
            return map_aggregate(self._values[name], lambda each: each.on_device() if isinstance(each, _Away) else each)

    def get_offloaded_value(self, name: str) -> Any:
        """The value, with its tensors where they are kept."""
        with real_tensors():
            return map_aggregate(self._values[name], lambda each: each.on_host() if isinstance(each, _Away) else each)

    def has_value(self, name: str) -> bool:
        return name in self._values

    def clear(self) -> None:
        self._values.clear()
        while self._movers:
            self._movers.popitem()[1].close()

    def _send(self, value: Any) -> Any:
        if not _is_movable(value):
            return value.detach() if isinstance(value, Tensor) and segment_of(value) is None else value
        if value.device not in self._movers:
            self._movers[value.device] = Mover(value.device)
        return _Away(value, self._movers[value.device])


class TensorOffloadHelper:
    """Parks a call's arguments on the host, in place. An engine's parameters stay, and so does a view by itself."""

    def __init__(self) -> None:
        self._arguments: list[Any] = []
        self._homes: dict[int, torch.device] = {}  # Of the tensors that have moved, by their ids.

    def offload(self, argument: Iterable[Any]) -> None:
        """Move the tensors among these values. The same objects are then on the CPU."""
        values = list(argument)
        self._arguments += values
        tensors = [value for value in values if _is_movable(value)]
        owned = {tensor.untyped_storage() for tensor in tensors if not is_view(tensor)}
        moving = [tensor for tensor in tensors if tensor.untyped_storage() in owned]
        self._homes |= {id(tensor): tensor.device for tensor in moving}
        for mover, group in self._by_home(moving):
            park(group, HostStore(), mover)

    def reload(self, in_place: bool) -> list[Any]:
        """All values so far, on their devices: the same tensors if `in_place`, and otherwise copies."""
        if not in_place:
            with real_tensors():
                return [each.to(self._homes[id(each)]) if id(each) in self._homes else each for each in self._arguments]
        for mover, group in self._by_home([each for each in self._arguments if id(each) in self._homes]):
            unpark(group, mover)
        return list(self._arguments)

    def _by_home(self, tensors: list[Tensor]) -> Iterator[tuple[Mover, list[Tensor]]]:
        for device in {self._homes[id(tensor)] for tensor in tensors}:
            with real_tensors(), contextlib.closing(Mover(device)) as mover:
                yield mover, [tensor for tensor in tensors if self._homes[id(tensor)] == device]


def _is_movable(value: object) -> bool:
    if not isinstance(value, Tensor) or segment_of(value) is not None or is_fake(value):
        return False
    return value.is_cuda and value.layout == torch.strided
