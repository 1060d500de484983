"""Prove from its operators that a module gives the same on tiles of tokens as on all of them. Names would not."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._core.savings.moment import Moment
from shardwise._planner import _torch_private

_SHAPES = ((2, 3), (1, 7))  # Of the tokens. Nothing may depend on which it is.
# Each keeps the rows apart, provided that its results have as many.
_RESHAPING = frozenset({"view", "_unsafe_view", "alias", "detach", "_to_copy", "slice", "split", "split_with_sizes"})
_ACTIVATIONS = frozenset({"gelu", "silu", "relu", "mish", "hardswish", "leaky_relu", "elu", "softplus"})
_DIMENSION_AT = {"cat": 1, "mean": 1, "sum": 1, "var": 1, "glu": 1, "slice": 1, "split": 2, "split_with_sizes": 2}


class _Mixes(Exception):
    pass


def is_token_wise(module: nn.Module) -> bool:
    """For a module without values. It must take one tensor and leave it be, draw no numbers, and remember nothing."""
    first = next(param for param in module.parameters() if param.ndim == 2)
    stated = next((each.in_features for each in module.modules() if hasattr(each, "in_features")), None)
    dtype = first.dtype if first.is_floating_point() else torch.float32
    for width in dict.fromkeys([stated] if isinstance(stated, int) else first.shape):
        try:
            traces = [_trace(module, torch.empty(*shape, width, dtype=dtype, device="meta")) for shape in _SHAPES]
        except Exception:  # It is no function of one tensor, or not of this width.
            continue
        return traces[0] == traces[1]
    return False


def _trace(module: nn.Module, hidden: Tensor) -> list[Any]:
    with Moment(module).again(), torch.no_grad():
        for each in module.modules():
            each.training = True
        before = _attributes(module)
        watch = _Watch(hidden)
        with watch:
            output = module.forward(hidden)
        if _attributes(module) != before:
            raise _Mixes
    if not isinstance(output, Tensor) or output.shape[:-1] != hidden.shape[:-1]:
        raise _Mixes
    return watch.trace


def _attributes(module: nn.Module) -> list[Any]:
    def mark(value: object) -> object:
        if isinstance(value, list | dict):
            return [mark(each) for each in (value.values() if isinstance(value, dict) else value)]
        return value if isinstance(value, int | float) else id(value)

    return [mark(vars(each)) for each in module.modules()]


class _Watch(_torch_private.DispatchMode):
    """Every tensor that comes of the input must keep one row for each token, in order."""

    def __init__(self, hidden: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace: list[Any] = []
        self._tokens = math.prod(hidden.shape[:-1])
        self._input = hidden.untyped_storage()
        self._derived = {hidden.untyped_storage()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = _torch_private.leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        derived = [tensor.untyped_storage() in self._derived for tensor in tensors]
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise _Mixes
        if _torch_private.schema(func).is_mutable and (not derived[0] or tensors[0].untyped_storage() is self._input):
            raise _Mixes
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        if not any(derived):
            self.trace.append((func, [leaf for leaf in leaves if not isinstance(leaf, Tensor)]))
            return result
        if not _keeps_rows(name, func, args, tensors, derived):
            raise _Mixes
        if name not in ("view", "_unsafe_view"):
            self.trace.append((func, [leaf for leaf in leaves if not isinstance(leaf, Tensor)]))
        for output in _torch_private.leaves(result):
            if math.prod(output.shape[:-1]) != self._tokens:
                raise _Mixes
            self._derived.add(output.untyped_storage())
        return result


def _keeps_rows(name: str, func: Any, args: Any, tensors: list[Tensor], derived: list[bool]) -> bool:
    if name in ("mm", "addmm"):
        return not derived[-1]
    if name == "native_layer_norm":
        return len(args[1]) == 1 and not any(derived[1:])
    if name in _DIMENSION_AT:
        given = args[_DIMENSION_AT[name]] if len(args) > _DIMENSION_AT[name] else (-1 if name == "glu" else 0)
        return all(derived) and _torch_private.leaves(given) in ([-1], [tensors[0].ndim - 1])
    if torch.Tag.pointwise in func.tags or name in _ACTIVATIONS:
        others = [tensor for tensor, is_derived in zip(tensors, derived, strict=True) if not is_derived]
        return all(math.prod(tensor.shape[:-1]) == 1 for tensor in others)
    return name in _RESHAPING
