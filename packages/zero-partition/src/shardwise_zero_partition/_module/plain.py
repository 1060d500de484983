"""Keep all that is ours out of a model's copies, pickles and state dicts, and take it off the model in the end.

`nn.Module` gets a `__reduce_ex__`, which changes nothing for a module that we have not marked. A method in the module's
own `__dict__` would not do: code that clones that dict would get a module whose copies are those of the original.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.loading import unshard
from shardwise_zero_partition._storage.compact import compact, users_attributes
from shardwise_zero_partition._storage.unit import Unit, segment_of

_MARK = "_shardwise_plain_copies"


def keep_copies_plain(model: nn.Module) -> None:
    """Call it once the parameters have their classes."""
    nn.Module.__reduce_ex__ = _reduce_module  # type: ignore[method-assign, assignment]
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule) or _MARK in vars(module):
            continue
        vars(module)[_MARK] = True
        if _torch_private.own_parameters(module):
            module.register_state_dict_post_hook(_compact_entries)
    for param in model.parameters():
        vars(param).pop("__reduce_ex__", None)
        if segment_of(param) is not None and _pickles_as_torch_does(type(param)):
            vars(param)["__reduce_ex__"] = functools.partial(_reduce_parameter, param)


def restore(model: nn.Module, units: Iterable[Unit]) -> None:
    """Give the parameters of these units, which are whole, memory of their own. Then unpatch what is no longer ours."""
    for unit in units:
        for segment in list(unit.segments):
            unshard(segment)
    for module in model.modules():
        if _MARK in vars(module) and not any(map(segment_of, module.parameters())):
            state = _without_ours(vars(module))
            vars(module).clear()
            vars(module).update(state)


def _reduce_module(module: nn.Module, protocol: int) -> Any:
    recipe = super(nn.Module, module).__reduce_ex__(protocol)
    if _MARK in vars(module) and len(recipe) > 2 and isinstance(state := recipe[2], dict):
        return *recipe[:2], _without_ours(state), *recipe[3:]
    return recipe


def _without_ours(state: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in state.items() if not _is_patch(name, value)}
    return kept | _torch_private.hook_tables_without(kept, _is_ours)


def _is_patch(name: str, value: object) -> bool:
    is_method = name in ("zero_grad", _torch_private.CONVERT)
    return name in (_MARK, "_shardwise_binding") or (is_method and _is_ours(getattr(value, "func", None)))


def _is_ours(value: object) -> bool:
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return package in ("shardwise", "shardwise_zero_partition")


def _compact_entries(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        entry = state.get(prefix + name)
        if type(entry) is Tensor and entry is not param and segment_of(param) is not None:
            state[prefix + name] = compact(entry)


def _pickles_as_torch_does(kind: type) -> bool:
    """A class with methods of its own for this may hand its `__dict__` on to copies."""
    names = ("__reduce_ex__", "__getstate__")
    return all(getattr(kind, name, None) is getattr(nn.Parameter, name, None) for name in names)


def _reduce_parameter(param: nn.Parameter, protocol: int) -> Any:
    twin = nn.Parameter(compact(param), param.requires_grad)
    vars(twin).update(users_attributes(param))
    return twin.__reduce_ex__(protocol)
