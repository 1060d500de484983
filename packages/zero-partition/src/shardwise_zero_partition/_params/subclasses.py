"""The classes that a parameter of a block takes if its own is a subclass of `nn.Parameter`.

They derive from both ours and its own, under its own name, so its methods, its attributes and checks of its type work.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.classes import Foreign, ParameterClasses
from shardwise_zero_partition._params.weight_view import WeightView, weight_view
from shardwise_zero_partition._storage.compact import users_attributes
from shardwise_zero_partition._storage.parts import is_bitsandbytes
from shardwise_zero_partition._storage.unit import ATTRIBUTE, Segment

_CONVERSIONS = ("to", "cpu", "cuda", "xpu", "float", "half", "bfloat16", "double")


def classes_for(param: Tensor, classes: ParameterClasses) -> ParameterClasses:
    """For a parameter that has its own class now."""
    if type(param) is nn.Parameter:
        return classes
    return _combined(type(param), classes, is_bitsandbytes(param))


def in_own_class(param: Tensor, values: Tensor) -> Tensor:
    """Make `values`, which stand in for a sharded parameter in a call, behave in it as the parameter would."""
    if isinstance(param, _Subclassed) and _torch_private.overrides_functions(param.original_class):
        return _dress(values, param)
    return values


class _Subclassed(Foreign):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.original_class(*args, **kwargs)  # What its methods build from `type(self)` is in no block.

    @property
    def data(self: Any) -> Tensor:
        return super().data  # type: ignore[misc, no-any-return]

    @data.setter
    def data(self: Any, value: Tensor) -> None:
        if isinstance(value, WeightView):
            if value.is_all_of(self):
                return
            value = value.clone()
        super(_Subclassed, type(self)).data.__set__(self, value)  # type: ignore[misc]

    def __copy__(self: Any) -> Any:
        return _dress(super().__copy__(), self) if self.requires_grad else self._as_original()  # type: ignore[misc]

    def _as_original(self: Any) -> Any:
        with torch.no_grad():
            values = super().data.clone()  # type: ignore[misc]
        return _dress(values.requires_grad_(self.requires_grad), self)


class _WithOwnFunctions(_Subclassed):
    """For the unsharded form. The class's own `__torch_function__` must not make results of our class."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        types = tuple(getattr(kind, "original_class", kind) for kind in types)
        return cls.original_class.__torch_function__(func, types, args, kwargs or {})


class _LendsViews(_WithOwnFunctions):
    """For the unsharded form. bitsandbytes keeps a view of the codes until backward, so that view holds no memory."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if type(result) is not Tensor or not torch.is_grad_enabled() or not args or not isinstance(args[0], cls):
            return result
        param: Any = args[0]
        segment: Segment = param.__dict__[ATTRIBUTE]
        buffer = segment.unit.storage.unsharded
        gatherer: Any = segment.unit.storage.gatherer
        if buffer is None or gatherer.block.is_copy:
            return result
        is_view = _torch_private.storage_id(result) == _torch_private.storage_id(buffer)
        return weight_view(param, result) if is_view else result


def _dress(values: Tensor, param: Any) -> Tensor:
    values.__class__ = param.original_class
    values.__dict__.update(users_attributes(param))
    return values


def _conversion(name: str) -> Callable[..., Tensor]:
    """The class's own may build a new parameter in ways that bypass dispatch, and so of the placeholder."""

    def convert(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        if not kwargs.get("memory_format") and getattr(probe, name)(*args, **kwargs) is probe:
            return self  # type: ignore[no-any-return]
        if self.requires_grad and torch.is_grad_enabled():
            return getattr(self.original_class, name)(self, *args, **kwargs)  # type: ignore[no-any-return]
        return getattr(self._as_original(), name)(*args, **kwargs)  # type: ignore[no-any-return]

    return convert


@functools.cache
def _combined(original: type[Tensor], classes: ParameterClasses, lends_views: bool) -> ParameterClasses:
    members: dict[str, Any] = {"original_class": original, "__module__": original.__module__}
    members |= {
        name: _conversion(name) for name in _CONVERSIONS if getattr(original, name) is not getattr(Tensor, name)
    }
    when_unsharded: type = _Subclassed
    if lends_views:
        when_unsharded = _LendsViews
    elif _torch_private.overrides_functions(original):
        when_unsharded = _WithOwnFunctions
    return dataclasses.replace(
        classes,
        unsharded=type(original.__name__, (when_unsharded, classes.unsharded, original), members),
        sharded=type(original.__name__, (_Subclassed, classes.sharded, original), members),
    )
