"""Find out whether a method of an optimizer uses its tensors, before it has done anything to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, optim
from torch.overrides import TorchFunctionMode

from shardwise_zero_partition import _torch_private

NEEDS_TENSORS = object()


def call_unless_it_needs_tensors(optimizer: optim.Optimizer, method: Callable[[], Any]) -> Any:
    """The method's result, or else NEEDS_TENSORS, with the optimizer's attributes and groups as they were before."""
    before = [(settings, dict(settings)) for settings in (vars(optimizer), *optimizer.param_groups)]
    try:
        with _Watch(optimizer):
            return method()
    except _Used:
        for settings, values in before:
            for added in settings.keys() - values.keys():
                del settings[added]
            settings.update(values)
        return NEEDS_TENSORS


class _Used(BaseException):
    """The method's own handlers must not catch it."""


class _Watch(TorchFunctionMode):
    def __init__(self, optimizer: optim.Optimizer) -> None:
        super().__init__()
        self._optimizer = optimizer
        self._ids: set[int] | None = None  # Most calls use no tensor at all.

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        for tensor in _torch_private.tensors_in((args, kwargs)):
            if id(tensor) in self._watched():
                raise _Used
        return func(*args, **(kwargs or {}))

    def _watched(self) -> set[int]:
        if self._ids is None:
            values = [value for state in self._optimizer.state.values() for value in state.values()]
            self._ids = {id(value) for value in values if isinstance(value, Tensor) and value.ndim}
            self._ids.update(id(param) for group in self._optimizer.param_groups for param in group["params"])
        return self._ids
