"""A module's state dict with the parameters themselves in it, whatever its author has made of `state_dict`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_zero_partition import parts_of, segment_of


def own_state(module: nn.Module) -> dict[str, Any]:
    """What the module's own method gives. An override may rename and leave out, and may know nothing of `keep_vars`."""
    if not any(map(_overrides_state_dict, module.modules())):
        return module.state_dict(keep_vars=True)
    accepted = inspect.signature(module.state_dict).parameters.values()
    takes_flag = any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in accepted)
    state: dict[str, Any] = module.state_dict(keep_vars=True) if takes_flag else module.state_dict()
    named = dict(module.named_parameters(remove_duplicate=False))
    stored = [tensor for param in named.values() for tensor in (param, *parts_of(param).values())]
    params = {_place(param): param for param in stored if _has_memory(param)}
    for name, value in state.items():
        if name in named and is_only_parts(named[name]):
            state[name] = named[name]
        elif isinstance(value, Tensor) and (segment := segment_of(value)) is not None:
            state[name] = segment.param
        elif isinstance(value, Tensor) and _has_memory(value):
            state[name] = params.get(_place(value), value)
    return state


def complete_state(module: nn.Module) -> dict[str, Any]:
    """What torch's method gives: every parameter, under its path. Hooks and extra state count, and overrides do not."""
    with contextlib.ExitStack() as stack:
        for each in filter(_overrides_state_dict, module.modules()):
            stack.enter_context(_without_override(each))
        return module.state_dict(keep_vars=True)


def is_only_parts(tensor: Tensor) -> bool:
    """Whether it is a quantised parameter with no memory of its own, as torchao's are."""
    return segment_of(tensor) is None and bool(parts_of(tensor))


def _overrides_state_dict(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    return "state_dict" in vars(module) or type(module).state_dict is not nn.Module.state_dict


@contextlib.contextmanager
def _without_override(module: nn.Module) -> Iterator[None]:
    own = vars(module).get("state_dict")
    vars(module)["state_dict"] = functools.partial(nn.Module.state_dict, module)
    try:
        yield
    finally:
        del vars(module)["state_dict"]
        if own is not None:
            vars(module)["state_dict"] = own


def _has_memory(tensor: Tensor) -> bool:
    segment = segment_of(tensor)
    if (segment and segment.is_sharded) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return tensor.layout == torch.strided and tensor.data_ptr() != 0


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
