"""Which modules are compiled. Each layer is a region of its own, so that layers of one kind share their graphs."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise._compile import _torch_private
from shardwise_zero_partition import GraphAccess


def compile_regions(model: nn.Module, access: GraphAccess, **options: Any) -> list[nn.Module]:
    """Have each region's calls go through `torch.compile(**options)`."""
    compiled: dict[object, Callable[..., Any]] = {}
    regions = list(dict.fromkeys(_regions(model)))
    for module in regions:
        kind = (type(module), *((name, p.shape, p.dtype, p.requires_grad) for name, p in module.named_parameters()))
        if kind not in compiled:
            # torch.compile limits the graphs of one code object, so each kind of region gets its own.
            code = _torch_private.call_module.__code__.replace(co_name=f"{type(module).__name__}_{len(compiled)}")
            compiled[kind] = torch.compile(types.FunctionType(code, vars(_torch_private)), **options)
        _torch_private.route_calls(module, _entry(module, compiled[kind], access))
        access.take_over(module.modules())
    return regions


def _entry(module: nn.Module, compiled: Callable[..., Any], access: GraphAccess) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not access.is_current:
            return _torch_private.call_module(module, *args, **kwargs)
        with access.capturing(), _torch_private.guarding_hooks():
            return compiled(module, *args, **kwargs)

    return call


def _regions(module: nn.Module, is_layer: bool = False) -> Iterator[nn.Module]:
    """The layers of the outermost stacks, and the modules with weights around them."""
    if next(module.parameters(), None) is None or isinstance(module, torch.jit.ScriptModule):
        return
    can_be_called = getattr(module.forward, "__func__", None) is not nn.Module.forward
    if can_be_called and (is_layer or not any(map(_is_stack, module.modules()))):
        yield module
    else:
        for child in module.children():
            yield from _regions(child, _is_stack(module))


def _is_stack(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
