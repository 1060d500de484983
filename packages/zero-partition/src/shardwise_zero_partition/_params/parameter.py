"""How a parameter of a block behaves in its two classes.

While its block is pinned it is an `UnshardedParameter`, and computes at full speed. Otherwise it is a
`ShardedParameter`: it holds a placeholder, and any use that needs its values gathers the block first.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from shardwise_comm import Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params import host_copy, saved, state_dict
from shardwise_zero_partition._params.block import BlockState
from shardwise_zero_partition._params.cache import block_of, find_block
from shardwise_zero_partition._params.classes import (
    ParameterClasses,
    Resident,
    Sharded,
    Unsharded,
    current_segment,
    new_entry,
)
from shardwise_zero_partition._params.loading import leave_unit
from shardwise_zero_partition._params.subclasses import in_own_class
from shardwise_zero_partition._params.ties import Ties
from shardwise_zero_partition._params.tracing import is_capturing, sharded_weight
from shardwise_zero_partition._storage.compact import compact, users_attributes, warn_when_shared
from shardwise_zero_partition._storage.unit import check_replacement, segment_of

# What needs no values, by name. Properties are among these unless `_VALUE_PROPERTIES` lists them.
_METADATA = frozenset(
    """size dim ndimension numel nelement element_size get_device is_floating_point is_complex is_signed is_conj is_neg
    is_inference is_shared is_pinned is_same_size has_names requires_grad_ retain_grad register_hook __len__ __dir__
    __hash__ register_post_accumulate_grad_hook result_type new_empty new_zeros new_ones new_full empty_like
    zeros_like ones_like full_like rand_like randn_like _is_view""".split()  # noqa: SIM905
)
_VALUE_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"})
_LAYOUT = frozenset({"stride", "is_contiguous", "dim_order", "storage_offset"})
_ADDRESSES = frozenset({"data_ptr", "untyped_storage", "storage", "_typed_storage"})
_CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "half", "bfloat16", "double", "type"})


class InBlock:
    """What both classes do alike."""

    @property
    def data(self: Any) -> Tensor:
        if issubclass(type(self), Unsharded) and block_of(current_segment(self).unit).block.data_was_assigned:
            return _torch_private.get_data(self)
        # Unlike torch's own `.data`, this shares the buffer's version counter, so edits through it are noticed.
        return _values(self)

    @data.setter
    def data(self: Any, value: Tensor) -> None:
        if value is self:
            return
        segment = current_segment(self)
        cache, block = block_of(segment.unit)
        value = value.detach()
        if isinstance(self, ShardedEntry):
            _assign_to_entry(self, value)
            return
        same_kind = (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device)
        if cache.adopt is not None and not same_kind:
            with _torch_private.bookkeeping():
                leave_unit(segment)
                self.data = value
            cache.adopt(self)
            return
        check_replacement(segment, value, self.dtype)
        with _torch_private.bookkeeping():
            cache.group.companion(Ties).before_assignment(segment, value)
        cache.read(block)
        if (entries := state_dict.entries_of(segment)) and value.data_ptr() != _values(self).data_ptr():
            for entry in entries:  # An earlier state dict keeps the old values, and may be their only backup.
                _make_ordinary(entry, _values(self))
        with _torch_private.bookkeeping():
            if block.is_copy:
                cache.views.before_assignment(block.name, segment, value)
            if segment.unit.owner is not None:
                cache.donors.before_assignment(block, segment, value)
        if block.state is BlockState.UNSHARDED:
            _torch_private.set_data(self, value)
            block.data_was_assigned = True
        else:
            with _torch_private.bookkeeping():
                block.spare_views()
            _values(self).copy_(value)

    def __copy__(self: Any) -> Tensor:
        values = shared_values(self)
        copy = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        vars(copy).update(users_attributes(self))
        return copy

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        copy = _plain_copy(self)
        if isinstance(self, nn.Parameter) and (adopt := block_of(current_segment(self).unit).cache.adopt):
            adopt(copy)
        memo[id(self)] = copy
        return copy

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        copy = _plain_copy(self)
        vars(copy).update(users_attributes(self))
        warn_when_shared(copy.untyped_storage())
        return copy.__reduce_ex__(protocol)


class GathersOnUse(InBlock, Sharded):
    def numel(self: Any) -> int:
        return int(self.shape.numel())

    nelement = numel

    def set_(self: Any, source: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Torch does not route this one through `__torch_function__`."""
        if not isinstance(source, Tensor) or args or kwargs:
            raise RuntimeError(f"{current_segment(self).name} is sharded, so set_ can only give it another tensor.")
        self.data = source
        return self

    def __repr__(self: Any) -> str:
        return f"Sharded parameter {current_segment(self).name}, shape {tuple(self.shape)}, {self.dtype}"

    @classmethod
    @_torch_private.never_compile
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() and is_capturing():
            return func(*_replace(args, _traced), **_replace(kwargs, _traced))
        name = getattr(func, "__name__", "")
        if func is torch.autograd.grad or func is torch.autograd.backward:
            return _differentiate(func, args, kwargs)
        if name in ("__get__", "__set__", "__delete__"):
            needs_values = getattr(func.__self__, "__name__", "") in _VALUE_PROPERTIES
        else:
            needs_values = name not in _METADATA and func is not _torch_private.SHALLOW_COPY_CHECK
        # The compiler's guards compare the placeholder's layout, so that is the one it must be told.
        if not needs_values or (is_capturing() and _torch_private.is_compiling()):
            with _torch_private.unintercepted():
                return func(*args, **kwargs)
        if args and isinstance(first := args[0], Sharded) and isinstance(first, Tensor):
            answer = _answer_without_values(func, name, first, args[1:], kwargs)
            if answer is not None:
                return answer
        return _call_gathered(func, args, kwargs)


class UnshardedParameter(InBlock, Unsharded, nn.Parameter):
    pass


class ShardedParameter(GathersOnUse, nn.Parameter):  # type: ignore[misc]
    pass


class ShardedEntry(GathersOnUse, Tensor):  # type: ignore[misc]
    """What `state_dict()` holds for a sharded parameter, so that making one communicates nothing."""


class HostEntry(ShardedEntry):
    """An entry that was asked for its address. From then on it lies on the host, and still follows its parameter."""


class _GuardedEntry(ShardedEntry):
    def __create_write_items__(self, *_: Any) -> NoReturn:
        state_dict.refuse_torch_checkpoint(current_segment(self))

    __create_chunk_list__ = __create_write_items__


PYTORCH_CLASSES = ParameterClasses(Resident, UnshardedParameter, ShardedParameter, _GuardedEntry, shows_gradients=True)


class _Read(torch.autograd.Function):
    """The values of a parameter, with their gradient going to the parameter."""

    @staticmethod
    def forward(param: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

    generate_vmap_rule = True


def _values(tensor: Tensor) -> Tensor:
    segment = current_segment(tensor)
    cached = find_block(segment.unit)
    if segment_of(segment.param) is not segment or cached is None:
        return segment.param.detach()  # An entry of a state dict whose parameter is whole by now.
    if isinstance(tensor, HostEntry):
        return host_copy.current_copy(tensor).values.detach()
    buffer = cached.read(segment.unit)
    with _torch_private.bookkeeping():
        return segment.view(buffer).detach()


def shared_values(tensor: Tensor) -> Tensor:
    """For another parameter over the same memory. What a pass has gathered would not follow, and so is copied."""
    values = _values(tensor)
    cached = find_block(current_segment(tensor).unit)
    if cached is None or cached.cache.constructing:  # The view shows the builder that a tie was meant.
        return values
    return compact(values) if cached.block.is_copy else values.clone()


def _assign_to_entry(entry: Tensor, value: Tensor) -> None:
    """It leaves the parameter alone, unless this is the end of `entry.data *= x`."""
    copy = host_copy.find_copy(entry)
    own = copy.values if copy is not None and isinstance(entry, HostEntry) else _values(entry)
    if (value.data_ptr(), value.shape) != (own.data_ptr(), own.shape):
        _make_ordinary(entry, value)
    elif isinstance(entry, HostEntry):
        _pass_on_edit(entry)


def _make_ordinary(entry: Tensor, values: Tensor) -> None:
    """The entry of a state dict no longer stands for its parameter."""
    with _torch_private.bookkeeping():
        _torch_private.set_data(entry, values)
    entry.__class__ = Tensor
    entry.__dict__ = users_attributes(entry)


def _plain_copy(tensor: Tensor) -> Tensor:
    copy = _values(tensor).clone()
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


def _traced(tensor: Tensor) -> Tensor:
    with _torch_private.unintercepted():
        return sharded_weight(tensor)


def _answer_without_values(func: Any, name: str, tensor: Tensor, args: tuple[Any, ...], kwargs: Any) -> Any:
    """None if the call needs the values after all."""
    segment = current_segment(tensor)
    codec = segment.slot.codec
    if name in _LAYOUT:
        return func(torch.empty_strided(codec.shape, codec.stride, device="meta"), *args, **kwargs)
    if name == "new_tensor":  # Torch would take the placeholder's dispatch key for a device.
        return func(torch.empty(0, dtype=codec.dtype, device=tensor.device), *args, **kwargs)
    if name in _CONVERSIONS and "memory_format" not in kwargs:
        probe = torch.empty(0, dtype=codec.dtype, device=tensor.device)
        with _torch_private.unintercepted():
            return tensor if func(probe, *args, **kwargs) is probe else None
    if (cached := find_block(segment.unit)) is None:
        return None
    placeholder = cached.block.placeholders[segment]
    if name == "detach" and state_dict.takes_entry(tensor):
        return state_dict.entry_for(segment, lambda: new_entry(segment, placeholder, cached.block.classes))
    if name in _ADDRESSES and cached.cache.passes.phase() == Phase.OUTSIDE:
        if isinstance(tensor, ShardedEntry):
            return func(_move_to_host(tensor), *args, **kwargs)
        return func(placeholder, *args, **kwargs)  # It still tells one parameter from another.
    return None


def _move_to_host(entry: Tensor) -> Tensor:
    values = host_copy.current_copy(entry).values
    with _torch_private.bookkeeping():
        _torch_private.set_data(entry, values)
    entry.__class__ = HostEntry
    return values


def _pass_on_edit(entry: Tensor) -> None:
    copy = host_copy.find_copy(entry)
    if copy is not None and copy.take_edit():
        current_segment(entry).param.data.copy_(copy.values)


def _call_gathered(func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Call with an ordinary tensor in place of each sharded one."""
    originals: dict[int, Tensor] = {}
    with contextlib.ExitStack() as stack:

        def stand_in(tensor: Tensor) -> Tensor:
            values = _values(tensor)
            if torch.is_grad_enabled() and tensor.requires_grad:
                with _torch_private.unintercepted():
                    values = _Read.apply(tensor, [values])  # type: ignore[no-untyped-call]
            values = in_own_class(tensor, values)
            originals[id(values)] = tensor
            if isinstance(tensor, HostEntry):
                stack.callback(_pass_on_edit, tensor)
            elif (cached := find_block(current_segment(tensor).unit)) is not None:
                stack.enter_context(cached.cache.held_for_operator(cached.block))
                stack.enter_context(saved.saving_addresses(cached.cache.group))
            return values

        # This is how Horovod and Megatron find the node that accumulates the gradient, so none may lie between.
        if func in (Tensor.view_as, Tensor.expand_as) and len(args) == 2 and args[0] is args[1]:
            return stand_in(args[0])
        args, kwargs = _replace((args, kwargs), stand_in)
        result = func(*args, **kwargs)
    if getattr(func, "__name__", "") == "detach":
        return result
    return originals.get(id(result), result)  # An operator in place gives back the parameter itself.


def _differentiate(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Name the parameters by their place in the graph, so that backward can still gather them."""
    with _torch_private.unintercepted(), torch.enable_grad():
        edges, options = _replace((args, kwargs), get_gradient_edge)
    if not options.get("materialize_grads"):
        return func(*edges, **options)
    gradients = func(*edges, **{**options, "materialize_grads": False})
    return tuple(torch.zeros_like(p) if g is None else g for p, g in zip(args[1], gradients, strict=True))


def _replace(value: Any, replacement: Callable[[Any], Any]) -> Any:
    if isinstance(value, Sharded):
        return replacement(value)
    if type(value) in (list, tuple):
        return type(value)(_replace(item, replacement) for item in value)
    if isinstance(value, list | tuple) and any(isinstance(item, Sharded) for item in value):
        return [_replace(item, replacement) for item in value]
    if type(value) is dict:
        return {key: _replace(item, replacement) for key, item in value.items()}
    return value
