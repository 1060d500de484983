"""Let autograd save the address of a gathered weight instead of its memory, and gather it again when it is read.

This is what makes backward independent of a model's inputs, outputs and control flow: the gather happens exactly where
a weight is used.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise_comm import Group
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.block import GatherBuffers
from shardwise_zero_partition._params.cache import block_of, find_block
from shardwise_zero_partition._params.classes import Sharded, Unsharded, current_segment
from shardwise_zero_partition._params.weight_view import WeightView
from shardwise_zero_partition._storage.unit import Unit


class _Address(NamedTuple):
    unit: Unit
    generation: int
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Lifted(threading.local):
    def __init__(self) -> None:
        self.hooks: list[_torch_private.SavedHooks] = []


_lifted = _Lifted()


def push_hooks(group: Group) -> bool:
    """Put our hooks on top of autograd's stack. True if the caller has to call `pop_hooks`."""
    if not torch.is_grad_enabled() or hooks_on_top():
        return False
    hooks = _Hooks(group.companion(GatherBuffers), _torch_private.top_saved_hooks())
    return _torch_private.push_saved_hooks(hooks.pack, hooks.unpack)


def pop_hooks() -> None:
    if hooks_on_top():  # Not so if an exception has left others above them.
        _torch_private.pop_saved_hooks()


@contextlib.contextmanager
def saving_addresses(group: Group) -> Iterator[None]:
    pushed = push_hooks(group)
    try:
        yield
    finally:
        if pushed:
            pop_hooks()


def lift_hooks() -> None:
    """Take ours off the stack, for `torch.func.grad` and its like, which refuse to run under any.

    Until `restore_hooks`, autograd keeps the weights themselves. The user's own hooks stay, and are refused as ever.
    """
    while (top := _torch_private.top_saved_hooks_even_if_tracing()) is not None and _are_ours(top):
        _lifted.hooks.append(top)
        _torch_private.pop_saved_hooks()
    if top is not None:
        restore_hooks()


def restore_hooks() -> None:
    while _lifted.hooks:
        _torch_private.push_saved_hooks(*_lifted.hooks.pop())


def hooks_on_top() -> bool:
    top = _torch_private.top_saved_hooks()
    return top is not None and _are_ours(top)


def _are_ours(hooks: _torch_private.SavedHooks) -> bool:
    return isinstance(getattr(hooks[0], "__self__", None), _Hooks)


def is_checkpointing() -> bool:
    """Whether what forward saves now is dropped, or was recomputed."""
    if _torch_private.in_backward():
        return True
    top = _torch_private.top_saved_hooks()
    if top is None:
        return False
    hooks = getattr(top[0], "__self__", None)
    return hooks.covers_checkpoint if isinstance(hooks, _Hooks) else _torch_private.is_checkpoint_hook(top[0])


class _Hooks:
    """Only the top hooks run, so these hand everything but weights on to the hooks that they cover."""

    def __init__(self, buffers: GatherBuffers, outer: _torch_private.SavedHooks | None) -> None:
        self._buffers = buffers
        self._outer = outer
        # Checkpointing gets the weights too. It counts what is saved, and keeps it only from recomputation to its use.
        self.covers_checkpoint = outer is not None and _torch_private.is_checkpoint_hook(outer[0])

    def pack(self, tensor: Tensor) -> Any:
        if type(tensor) is WeightView:
            tensor = tensor.to_save()
        address = self._address(tensor)
        if address is not None and (cached := find_block(address.unit)) is not None:
            cached.block.readers.admit_current_stream()  # An operator's inputs are saved before it is launched.
        if self.covers_checkpoint:
            if isinstance(tensor, Unsharded | Sharded):  # The parameter object itself is about to lose its values.
                with _torch_private.bookkeeping():
                    tensor = _read(address) if address else tensor.detach()
        elif address is not None:
            return address
        if self._outer is not None:
            return (self._outer[0](tensor),)
        return tensor.detach(), _torch_private.version(tensor)  # Detached, or an output would keep itself alive.

    @_torch_private.never_compile
    def unpack(self, packed: Any) -> Tensor:
        if type(packed) is _Address:
            return _read(packed)
        if self._outer is not None:
            return self._outer[1](packed[0])
        tensor: Tensor = packed[0]
        if _torch_private.version(tensor) != packed[1]:  # Autograd leaves this check to the hooks.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is at version "
                f"{_torch_private.version(tensor)}; expected version {packed[1]}. Use the out-of-place form."
            )
        return tensor

    def _address(self, tensor: Tensor) -> _Address | None:
        """None unless the tensor is a weight, or a view of one. Every saved tensor comes here."""
        if isinstance(tensor, Sharded):
            segment = current_segment(tensor)
            codec = segment.slot.codec
            offset = segment.slot.offset // codec.width
            return _Address(
                segment.unit, segment.unit.storage.generation, tensor.dtype, codec.shape, codec.stride, offset
            )
        if type(tensor) is not Tensor and not isinstance(tensor, Unsharded):
            return None
        unit = self._buffers.find(tensor)
        if unit is None or unit.storage.unsharded is None or tensor.is_conj() or tensor.is_neg():
            return None
        offset = int(tensor.storage_offset())
        return _Address(unit, unit.storage.generation, tensor.dtype, tensor.shape, tensor.stride(), offset)


def _read(address: _Address) -> Tensor:
    unit = address.unit
    cached = block_of(unit)
    if unit.storage.generation != address.generation or not unit.segments:
        raise RuntimeError(
            f"The weights of {cached.block.name} were modified by an inplace operation, the optimizer's step, after "
            "the forward pass that this backward pass belongs to. Run backward before the step, or forward again "
            "after it."
        )
    buffer = cached.read(unit)
    with _torch_private.bookkeeping():
        if buffer.dtype is not address.dtype:
            buffer = buffer.view(address.dtype)
        return buffer.as_strided(address.shape, address.stride, address.offset)
