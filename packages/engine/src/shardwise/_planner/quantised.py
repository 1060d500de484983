"""Copies without values of parameters that have a class of their own, as quantised ones do."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_zero_partition import map_parts

_DEPTH = 3  # Of attributes. bitsandbytes has scales in `weight.quant_state.state2.absmax`.


def copy_into(memo: dict[int, Any], model: nn.Module) -> None:
    """Replace the plain parameters that `memo` has for such ones, before the model is copied with it."""
    own = [param for param in model.parameters() if _own_class(param) is not nn.Parameter]
    for param in own:
        if hasattr(param, "__tensor_flatten__"):
            memo[id(param)] = nn.Parameter(map_parts(param, _empty), param.requires_grad)
        elif issubclass(kind := _own_class(param), nn.Parameter):
            memo[id(param)].__class__ = kind
            memo.update({id(tensor): _empty(tensor) for tensor in _held(param) if id(tensor) not in memo})
    for module in model.modules():
        if hasattr(state := vars(module).get("state"), "SCB"):  # Of an 8-bit layer of bitsandbytes.
            memo.update({id(tensor): _empty(tensor) for tensor in _held(state)})
            copy.deepcopy(state, memo).threshold = 0.0  # type: ignore[union-attr]  # Outliers would need values.
    for param in own:
        if issubclass(_own_class(param), nn.Parameter):
            vars(memo[id(param)]).update(copy.deepcopy(_attributes(param), memo))


def as_bytes(param: Tensor) -> nn.Parameter | None:
    """For a frozen parameter that holds other tensors: one of as many bytes as it has in all."""
    if param.requires_grad or _own_class(param) is nn.Parameter:
        return None
    held = [tensor for tensor in _held(param) if (tensor.shape, tensor.dtype) != (param.shape, param.dtype)]
    if not held:
        return None
    tensors = [param, *held] if issubclass(_own_class(param), nn.Parameter) else held
    nbytes = sum(tensor.shape.numel() * tensor.itemsize for tensor in tensors)
    return nn.Parameter(torch.empty(nbytes, dtype=torch.uint8, device="meta"), requires_grad=False)


def _own_class(param: Tensor) -> type:
    """The class that it had before any sharding."""
    classes = (getattr(type(param), "original_class", None), *type(param).__mro__)
    return next(kind for kind in classes if kind and not kind.__module__.startswith("shardwise"))


def _attributes(holder: object) -> dict[str, Any]:
    return {name: value for name, value in getattr(holder, "__dict__", {}).items() if not name.startswith("_shardwise")}


def _held(holder: object, depth: int = _DEPTH) -> Iterator[Tensor]:
    for value in _attributes(holder).values() if depth else ():
        if isinstance(value, Tensor) and not hasattr(value, "__tensor_flatten__"):
            yield value
        elif not isinstance(value, nn.Module | type):
            yield from _held(value, depth - 1)


def _empty(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
