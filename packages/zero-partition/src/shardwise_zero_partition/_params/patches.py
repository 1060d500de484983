"""The places where torch has no hook for us, so that we wrap one of its functions while a stage 3 model lives.

Each wrapper only passes the call on unless a stage 3 weight, or one of our saved-tensor hooks, is involved.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params import saved
from shardwise_zero_partition._params.cache import Cache, CachedBlock, find_block
from shardwise_zero_partition._params.classes import Sharded, current_segment
from shardwise_zero_partition._params.tracing import is_capturing

# A function that is given more than this runs whole layers, as a reversible stack does. They are gathered one by one.
_BLOCKS_OF_ONE_FUNCTION = 4


class Patch:
    """In force from its making until nobody refers to it."""

    def __init__(self, patch: contextlib.AbstractContextManager[None]) -> None:
        patch.__enter__()
        weakref.finalize(self, patch.__exit__, None, None, None)


_in_force: weakref.WeakValueDictionary[object, Patch] = weakref.WeakValueDictionary()
_caches_with_streams: weakref.WeakSet[Cache] = weakref.WeakSet()


def patches_for(cache: Cache) -> list[Patch]:
    """To be kept as long as the cache's model is sharded."""
    patches = [
        _shared(_torch_private.around_custom_functions, _apply_function),
        _shared(_torch_private.around_forbidding_saved_hooks, saved.lift_hooks, saved.restore_hooks),
    ]
    if cache.group.device.type == "cuda":
        _caches_with_streams.add(cache)
        patches.append(_shared(_torch_private.after_switching_streams, _admit_current_stream))
    return patches


def _shared(patching: Callable[..., contextlib.AbstractContextManager[None]], *callbacks: object) -> Patch:
    patch = _in_force.get(patching)
    if patch is None:
        patch = _in_force[patching] = Patch(patching(*callbacks))
    return patch


def _apply_function(apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A custom `autograd.Function` is where kernels take pointers and compile, so it gets weights as a layer does."""
    for argument in args:
        if isinstance(argument, Sharded):
            with _pinned(args):
                return apply(*args, **kwargs)
    return apply(*args, **kwargs)


@contextlib.contextmanager
def _pinned(values: Iterable[object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for cache, block in _blocks_to_pin(values):
            cache.pin(block)
            stack.callback(cache.unpin, block)
            stack.enter_context(saved.saving_addresses(cache.group))
        yield


def _blocks_to_pin(values: Iterable[Any]) -> list[CachedBlock]:
    if not _torch_private.functions_are_intercepted() or is_capturing() or _torch_private.is_jit_tracing():
        return []
    params = [value for value in values if isinstance(value, Sharded) and isinstance(value, torch.nn.Parameter)]
    found = dict.fromkeys(find_block(current_segment(param).unit) for param in params)
    blocks = [cached for cached in found if cached is not None and not cached.cache.constructing]
    return blocks if len(blocks) <= _BLOCKS_OF_ONE_FUNCTION else []


@_torch_private.never_compile
def _admit_current_stream() -> None:
    """The streams of our own gathers and copies read no weights, and must not wait for them."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "contextlib")):
        frame = frame.f_back
    if frame is not None and frame.f_globals.get("__name__", "").startswith(("shardwise_", "shardwise.")):
        return
    for cache in _caches_with_streams:
        for block in cache.blocks:
            block.readers.admit_current_stream()
