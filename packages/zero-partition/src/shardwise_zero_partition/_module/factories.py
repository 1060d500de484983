"""While a model is built, new tensors are made where its weights are, and in their dtype."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardwise_zero_partition import _torch_private

_CONSTANTS = (torch.zeros, torch.ones, torch.full, torch.eye)
# Not `tensor`, `arange` or `linspace`: they give positions and frequencies, which 16 bits would make wrong.
_FACTORIES = (*_CONSTANTS, torch.empty, torch.rand, torch.randn)
_CURE = (
    "To have new tensors made as usual, use shardwise.zero.Init(tensor_overrides=[]) or "
    "sharded_construction(default_dtype=False)."
)


@contextlib.contextmanager
def building_on(device: torch.device | None, dtype: torch.dtype | None) -> Iterator[None]:
    """Inside, these are the defaults of torch's factories. None leaves a default as it is."""
    if device is not None and (device.type == "cpu" or torch.get_default_device().type != "cpu"):
        device = None  # The caller's own choice, such as the meta device, stands.
    if dtype is torch.get_default_dtype():
        dtype = None
    if device is None and dtype is None:
        yield
        return
    mode = _Defaults(device, dtype)
    with (
        device or contextlib.nullcontext(),
        mode,
        nn.modules.module.register_module_buffer_registration_hook(mode.on_buffer),
    ):
        yield


class _Defaults(TorchFunctionMode):
    """An operation that fails only because of the defaults is tried again, so that plain constructors go on working."""

    def __init__(self, device: torch.device | None, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._device = device
        self._dtype = dtype
        self._as_asked = WeakIdKeyDictionary()  # For each constant that got our dtype, the call without it.
        self._warned = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._takes_our_dtype(func, args, kwargs):
            return self._make(func, args, kwargs)
        generator = kwargs.get("generator")
        if self._device is not None and generator is not None and generator.device.type == "cpu":
            return _call_on_host(func, args, kwargs)
        try:
            return func(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            return self._try_again(func, args, kwargs, error)

    def on_buffer(self, module: nn.Module, name: str, buffer: Tensor | None) -> None:
        """A constant keeps its precision: it may be about to count, or to hold a running mean."""
        if buffer is None or buffer.is_meta:
            return
        if (make := self._as_asked.pop(buffer, None)) is not None:
            exact = make()
            if torch.equal(exact.to(buffer), buffer) and not _torch_private.has_other_users(buffer):
                buffer.data = exact
        if buffer.dtype is self._dtype and buffer.itemsize < 4 and not self._warned:
            self._warned = True
            message = "Sharded construction: the buffer %s.%s is %s, and may have been computed in it. %s"
            logging.getLogger("shardwise").warning(message, type(module).__name__, name, buffer.dtype, _CURE)
        if self._device is not None and buffer.is_cpu:
            buffer.data = buffer.data.to(self._device)

    def _takes_our_dtype(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._dtype is None or func not in _FACTORIES:
            return False
        if kwargs.get("dtype") is not None or kwargs.get("out") is not None:
            return False
        if func is not torch.full:
            return True
        value = args[1] if len(args) > 1 else kwargs.get("fill_value")
        return isinstance(value, float) and not torch.finfo(self._dtype).max < abs(value) < torch.inf

    def _make(self, factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        def make(dtype: torch.dtype | None) -> Tensor:
            made: Tensor = self.__torch_function__(factory, (), args, {**kwargs, "dtype": dtype})
            return made

        tensor = make(self._dtype)
        if factory in _CONSTANTS:
            self._as_asked[tensor] = functools.partial(make, torch.get_default_dtype())
        return tensor

    def _try_again(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> Any:
        """In fp32 and on one device: for mixed operands, a value out of range, or a kernel that 16 bits lack."""
        tensors = _torch_private.tensors_in((args, kwargs))
        if not any(tensor.dtype is self._dtype or tensor.device == self._device for tensor in tensors):
            raise error

        def widen(tensor: Tensor) -> Tensor:
            return tensor.to(self._device, torch.float32 if tensor.dtype is self._dtype else tensor.dtype)

        # What a collective or NumPy, whose refusal is a TypeError, wrote into a copy would go unnoticed.
        module = getattr(func, "__module__", None) or ""
        if isinstance(error, RuntimeError) and "distributed" not in module and "c10d" not in module:
            with contextlib.suppress(RuntimeError):
                return _call_on_copies(func, args, kwargs, widen)
        error.args = (f"{error}\n{_CURE}",)
        raise error


def _call_on_host(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = _torch_private.tensors_in((args, kwargs))
    device = kwargs.get("device") or (tensors[0].device if tensors else torch.get_default_device())
    if torch.device(device).type in ("cpu", "meta"):
        return func(*args, **kwargs)
    if not tensors:
        kwargs = {**kwargs, "device": "cpu"}
    result = _call_on_copies(func, args, kwargs, Tensor.cpu)
    return _torch_private.map_tensors(lambda tensor: tensor.to(device), result)


def _call_on_copies(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], convert: Callable[[Tensor], Tensor]
) -> Any:
    """Call with converted tensors. What the call writes into them reaches the originals."""
    copies: dict[int, tuple[Tensor, int, Tensor]] = {}  # By the copy's id: the copy, its version and its original.

    def copy(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        if converted is not tensor:
            copies[id(converted)] = (converted, _torch_private.version(converted), tensor)
        return converted

    args, kwargs = _torch_private.map_tensors(copy, (args, kwargs))
    result = func(*args, **kwargs)
    storages = {_torch_private.storage_id(converted) for converted, _, _ in copies.values()}
    for tensor in _torch_private.tensors_in(result):
        is_view = id(tensor) not in copies and _torch_private.storage_id(tensor) in storages
        if is_view and func is not torch.meshgrid:  # Its views are expanded, and so only to be read.
            raise RuntimeError("A view of a copy would not show the original.")
    for converted, version, original in copies.values():
        if _torch_private.version(converted) != version:
            _write_back(original, converted.detach())
    return copies[id(result)][2] if id(result) in copies else result


def _write_back(original: Tensor, values: Tensor) -> None:
    narrow = values.to(original.dtype)
    if not torch.equal(narrow.isfinite(), values.isfinite()):
        raise RuntimeError(f"A value is out of the range of {original.dtype}.")
    with torch.no_grad():
        original.copy_(narrow)
