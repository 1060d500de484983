"""Pin a module's blocks while its forward runs. The outermost hooked call is a forward pass."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise_comm import Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params import saved, state_dict
from shardwise_zero_partition._params.block import Block
from shardwise_zero_partition._params.cache import Cache, CachedBlock, find_block
from shardwise_zero_partition._params.hook import Hook
from shardwise_zero_partition._params.patches import patches_for
from shardwise_zero_partition._params.tracing import refuse_tracers
from shardwise_zero_partition._storage.parts import with_parts
from shardwise_zero_partition._storage.unit import segment_of

_EXTERNAL = "_shardwise_external"


def gather_with(module: nn.Module, param: nn.Parameter) -> None:
    """Hold another module's parameter whole during this module's forward.

    Only code that bypasses torch's dispatch, such as a C++ extension, needs this: any other read gathers by itself.

    Args:
        module: The module that reads the parameter.
        param: A parameter that is sharded already, or will be.
    """
    known = module.__dict__.setdefault(_EXTERNAL, [])
    if not any(other is param for other in known):
        known.append(param)
    for cache, block in blocks_of([param]):
        if cache.pinner is not None:
            cache.pinner.attach(module, [block])


def blocks_of(params: Iterable[torch.Tensor]) -> list[CachedBlock]:
    """Each block that has one of these, once."""
    found = (find_block(segment.unit) for segment in map(segment_of, with_parts(params)) if segment is not None)
    return list(dict.fromkeys(cached for cached in found if cached is not None))


@dataclass
class _Call:
    module: nn.Module
    began_pass: bool
    handled: BaseException | None  # The exception being handled at entry. Another one at exit means failure.
    pushed_hooks: bool = False
    pinned: list[Block] = field(default_factory=list)


class ModuleHooks:
    """`roots` gives, for each module that is a layer, the block of all that is inside it."""

    def __init__(self, model: nn.Module, cache: Cache, roots: dict[nn.Module, Block]) -> None:
        self._cache = cache
        self._calls: list[_Call] = []
        self._blocks: dict[nn.Module, dict[Block, None]] = {}
        self._handles: dict[nn.Module, list[RemovableHandle]] = {}
        self._patches = patches_for(cache) if cache.blocks else []
        cache.pinner = self
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            own = _torch_private.own_parameters(module)
            blocks = [roots[module]] if module in roots else []
            blocks += [cached.block for cached in blocks_of([*own, *module.__dict__.get(_EXTERNAL, ())])]
            if blocks or blocks_of(module.parameters()):
                self.attach(module, blocks)
                state_dict.watch(module)

    def attach(self, module: nn.Module, blocks: Sequence[Block]) -> None:
        if module not in self._handles:
            self._handles[module] = [
                module.register_forward_pre_hook(Hook(self._enter), prepend=True),
                module.register_forward_hook(Hook(self._leave), always_call=True),
            ]
        self._blocks.setdefault(module, {}).update(dict.fromkeys(blocks))

    def suspend(self, modules: Iterable[nn.Module]) -> None:
        """Leave these modules to compiled graphs, which layers could not share if each had hooks of its own."""
        for module in modules:
            if _EXTERNAL not in module.__dict__:
                for handle in self._handles.pop(module, ()):
                    handle.remove()

    def resume(self) -> None:
        for module in self._blocks:
            self.attach(module, ())

    def remove(self) -> None:
        for handles in self._handles.values():
            for handle in handles:
                handle.remove()
        self._cache.pinner = None
        self._cache.registration.is_retired = True
        self._patches = []

    def unwind(self) -> None:
        """Close calls that ended without their hook, as they do on KeyboardInterrupt."""
        while self._calls and self._cache.passes.thread.is_current():
            self._close(self._calls.pop(), failed=True)

    def _enter(self, module: nn.Module) -> None:
        blocks = self._blocks[module]
        passes = self._cache.passes
        passes.thread.require_for_forward(module, in_pass=passes.is_running)
        if self._is_covered(module):
            for block in blocks:
                block.readers.admit_current_stream()
            return
        call = _Call(module, passes.phase() == Phase.OUTSIDE, sys.exc_info()[1])
        if call.began_pass:
            refuse_tracers()
            passes.begin(Phase.FORWARD)
        self._calls.append(call)
        passes.serve |= self._cache.may_be_asked  # Even if this rank needs nothing, another may.
        call.pushed_hooks = saved.push_hooks(self._cache.group)
        # Where our hooks are not allowed, autograd would save the parameter objects. Sharded, they lend out tensors.
        if _torch_private.saved_hooks_allowed():
            for block in blocks:
                _cache_of(block).pin(block)
                call.pinned.append(block)

    def _is_covered(self, module: nn.Module) -> bool:
        """Most hooked modules lie inside a layer whose own call has pinned their blocks and pushed our hooks."""
        if not self._calls or self._calls[-1].module is module:
            return False
        pinned = self._calls[-1].pinned
        return all(map(pinned.__contains__, self._blocks[module])) and (
            saved.hooks_on_top() or not torch.is_grad_enabled()
        )

    def _leave(self, module: nn.Module) -> None:
        if not self._cache.passes.thread.is_current():  # It was refused.
            return
        if self._calls and self._calls[-1].module is module:  # Not so if an earlier hook raised before ours ran.
            call = self._calls.pop()
            self._close(call, failed=sys.exc_info()[1] is not call.handled)

    def _close(self, call: _Call, failed: bool) -> None:
        if call.pushed_hooks:
            saved.pop_hooks()
        for block in call.pinned:
            _cache_of(block).unpin(block)
        if call.began_pass:
            self._cache.passes.end(failed)


def _cache_of(block: Block) -> Cache:
    """An external parameter may belong to another model."""
    cached = find_block(block.units[0])
    assert cached is not None
    return cached.cache
