"""Every change of a parameter's class, and its undoing. The object stays the same, since user code holds it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._storage.compact import compact, users_attributes
from shardwise_zero_partition._storage.internals import GradAttribute
from shardwise_zero_partition._storage.unit import ATTRIBUTE, Segment, segment_of

_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")
_KEEP_VALUES = ("requires_grad_", "detach_", "share_memory_")


class Managed:
    """The base of all our classes. Gradients are kept in units, so `.grad` leads there."""

    @property
    @_torch_private.never_compile
    def grad(self: Any) -> Tensor | None:
        if (attribute := _grad_attribute(self)) is not None:
            return attribute.get(self)
        with _torch_private.unintercepted():
            return _torch_private.get_grad(self)

    @grad.setter
    @_torch_private.never_compile
    def grad(self: Any, value: Tensor | None) -> None:
        if (attribute := _grad_attribute(self)) is not None:
            attribute.set(self, value)
            return
        with _torch_private.unintercepted():
            _torch_private.set_grad(self, value)

    @grad.deleter
    def grad(self: Any) -> None:
        self.grad = None


class Resident(Managed, nn.Parameter):
    """A parameter that always holds its values. Its copies are ordinary parameters."""

    @property
    @_torch_private.never_compile
    def data(self) -> Tensor:
        view = _torch_private.get_data(self)
        if not torch.compiler.is_compiling() and (segment := segment_of(self)) is not None:
            segment.unit.masters.expect_edit()
            segment.unit.storage.data_views.add(segment.slot.index, view)
        return view

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, Sharded):
            value = value.data
        if (segment := segment_of(self)) is not None and isinstance(value, Tensor):
            segment.unit.storage.data_views.note_edit()
            if value.shape != self.shape:  # Autograd then forgets the old shape, and our error can name the parameter.
                _torch_private.set_data(self, torch.empty(0, dtype=torch.complex128, device="cpu"))
        _torch_private.set_data(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        memo[id(self)] = nn.Parameter(self.detach().clone(), self.requires_grad)
        return memo[id(self)]


class Watched(Resident):
    """For a parameter that needs a class of ours only so that its masters hear of edits."""

    grad = nn.Parameter.grad


def is_in_place(name: str) -> bool:
    """Whether a method or function of this name changes the values of a tensor."""
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES)


def _announcing(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(Tensor, name))
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (segment := segment_of(self)) is not None:
            segment.unit.masters.expect_edit()
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


for _name in dir(Tensor):
    if is_in_place(_name) and (_name in _IN_PLACE_OPERATORS or not _name.startswith("_")):
        setattr(Resident, _name, _announcing(_name))


class Unsharded(Managed):
    """Marks a parameter of a block that holds its values for now."""


class Sharded(Managed):
    """Marks a tensor that holds a placeholder, and stands for a parameter of a block."""


@dataclass(frozen=True)
class ParameterClasses:
    """The classes that one model's parameters take. They decide what the user's code sees of sharding."""

    resident: type[Resident]
    unsharded: type[Tensor]
    sharded: type[Tensor]
    entry: type[Tensor]  # Of a state dict, for a sharded parameter.
    shows_gradients: bool  # Whether `.grad` is the mean gradient at every stage, or only at stage 0.


class Foreign(Managed):
    """Put before a class that is not ours, which keeps all else of its behaviour."""

    original_class: type[Tensor]

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        return self._as_original().__deepcopy__(memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return self._as_original().__reduce_ex__(protocol)

    def _as_original(self: Any) -> Any:
        with _torch_private.unintercepted():
            twin = compact(self).as_subclass(self.original_class).requires_grad_(self.requires_grad)
        for kind in self.original_class.__mro__:
            for name, member in vars(kind).items() if vars(kind).get("__slots__") else ():
                if inspect.ismemberdescriptor(member) and hasattr(self, name):
                    setattr(twin, name, getattr(self, name))
        twin.__dict__.update(users_attributes(self))
        return twin


def can_shard(param: nn.Parameter) -> bool:
    """Torch also takes other tensors for parameters. Our classes cannot be combined with theirs, or with slots."""
    kinds = type(param).__mro__
    return nn.Parameter in kinds and not any(vars(kind).get("__slots__") for kind in kinds)


def to_resident(segment: Segment, classes: ParameterClasses) -> None:
    param: Tensor = segment.param
    if type(param) is nn.Parameter:
        param.__class__ = classes.resident
    elif not isinstance(param, Managed):
        param.__class__ = _managed_form(type(param))


def watch_edits(segment: Segment) -> None:
    param: Tensor = segment.param
    if type(param) is nn.Parameter:
        param.__class__ = Watched


def to_unsharded(segment: Segment, unsharded: Tensor, classes: ParameterClasses) -> None:
    param: Tensor = segment.param
    _torch_private.set_data(param, segment.view(unsharded))
    param.__class__ = classes.unsharded


def to_sharded(segment: Segment, placeholder: Tensor, classes: ParameterClasses) -> None:
    param: Tensor = segment.param
    _torch_private.set_data(param, placeholder)
    param.__class__ = classes.sharded


def new_entry(segment: Segment, placeholder: Tensor, classes: ParameterClasses) -> Tensor:
    entry = placeholder.detach()
    entry.__class__ = classes.entry
    entry.__dict__[ATTRIBUTE] = segment
    return entry


def restore_class(param: Any) -> None:
    if issubclass(kind := type(param), Foreign):
        param.__class__ = kind.original_class
    elif issubclass(kind, Managed):
        param.__class__ = nn.Parameter


def current_segment(tensor: Tensor) -> Segment:
    """Of a parameter, or of a state dict's entry for one, which may be older than the latest sharding."""
    segment: Segment = tensor.__dict__[ATTRIBUTE]
    return segment_of(segment.param) or segment


def _grad_attribute(tensor: Tensor) -> GradAttribute | None:
    segment = segment_of(tensor)
    if segment is None or segment.param is not tensor:  # An entry of a state dict has no gradient.
        return None
    return segment.unit.storage.grad_attribute


@functools.cache
def _managed_form(original: type[Tensor]) -> type[Tensor]:
    members: dict[str, Any] = {"original_class": original, "__module__": original.__module__}
    if original is Tensor:  # Or every result would take the new class.
        members["__torch_function__"] = _torch_private.NO_TORCH_FUNCTION
    return type(original.__name__, (Foreign, original), members)
