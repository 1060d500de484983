"""Build a model straight on a device, and in a dtype."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise._core import _torch_private
from shardwise._deepspeed.zero import Reusable

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full)


class OnDevice(Reusable):
    """Inside the block, `torch.empty`, `zeros`, `ones`, `full` and `torch.Tensor(*sizes)` use this device and dtype.

    Layers make their weights with those. As in DeepSpeed, other calls such as `torch.arange` are left alone, so a
    model on "meta" still has the tables that it computes.

    Args:
        dtype: For every floating-point tensor, also one that asks for another.
        device: For every tensor that names none.
        enabled: If not, the block does nothing.

    Raises:
        TypeError: `dtype` is no floating-point dtype of torch.
    """

    def __init__(self, dtype: torch.dtype, device: str | int | torch.device = "meta", enabled: bool = True) -> None:
        super().__init__(enabled)
        if enabled and not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
            raise TypeError(f"OnDevice: dtype is {dtype!r}. Give a floating-point one, such as torch.bfloat16.")
        self.dtype = dtype
        self.device = device
        self.enabled = enabled

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        # Building a model often imports it, and that import fails unless `Tensor.__new__` is torch's own.
        _torch_private.import_dynamo()
        with _Factories(self.dtype, self.device), _sized_constructor_as_empty():
            yield


class _Factories(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype, device: str | int | torch.device) -> None:
        super().__init__()
        self._dtype = dtype
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        # The innermost block is asked first, and must not be overruled by those around it.
        if func in _FACTORIES and kwargs.get("out") is None and not isinstance(kwargs.get("device"), _Chosen):
            would_be = func(*args, **kwargs | {"device": _Chosen("meta"), "pin_memory": False}).dtype
            if would_be.is_floating_point and self._dtype is not None:
                kwargs["dtype"] = self._dtype
            given = kwargs.get("device")
            kwargs["device"] = _Chosen(torch.device(self._device if given is None else given))
        return func(*args, **kwargs)


class _Chosen(str):
    """The name of a device that a block has chosen."""


@contextlib.contextmanager
def _sized_constructor_as_empty() -> Iterator[None]:
    """Older layers call `torch.Tensor(rows, columns)`, which no mode of torch sees."""
    if "__new__" in vars(Tensor):  # An outer block has done it.
        yield
        return
    inherited = Tensor.__new__

    def new(cls: type[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        sizes = args[0] if len(args) == 1 and isinstance(args[0], torch.Size) else args
        if cls is Tensor and sizes and all(isinstance(size, int) for size in sizes):
            return torch.empty(sizes, **kwargs)
        return inherited(cls, *args, **kwargs)

    Tensor.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del Tensor.__new__
