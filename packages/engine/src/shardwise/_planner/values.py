"""The values of small tensors that do not depend on the weights: positions, masks, counts.

Models branch on these and take shapes from them. A choice that does depend on the weights, as a router's, is taken to
be spread evenly. Inputs that are too large to follow are taken to be regular, with no padding and no packing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise._planner import _torch_private

_KEY = "_shardwise_values"
_MOST_INTEGERS = 1 << 22
_MOST_FLOATS = 1 << 17
_CPU = torch.device("cpu")


def is_known(tensor: Tensor) -> bool:
    return not tensor.is_meta or tensor.untyped_storage().__dict__.get(_KEY) is not None


def is_independent(tensor: Tensor) -> bool:
    """Of the weights: it is known, or would be if it and its sources were small."""
    return not tensor.is_meta or _KEY in tensor.untyped_storage().__dict__


def is_small(tensor: Tensor) -> bool:
    """Floats with a number for each token may be masks. Wider ones seldom decide anything."""
    return tensor.numel() <= (_MOST_FLOATS if tensor.is_floating_point() and tensor.ndim > 2 else _MOST_INTEGERS)


def fills(target: Tensor, source: Tensor) -> bool:
    """Whether a copy gives known whole numbers to all of a small tensor's memory."""
    is_all = target.is_meta and target.nbytes == target.untyped_storage().nbytes()
    return is_all and not target.is_floating_point() and is_small(target) and is_known(source)


def remember(tensor: Tensor, values: Tensor) -> Tensor:
    """Give a new meta tensor these values."""
    storage = tensor.untyped_storage()
    storage.__dict__[_KEY] = torch.zeros(storage.nbytes(), dtype=torch.uint8, device=_CPU)
    real(tensor).copy_(values)
    return tensor


def pass_over(tensor: Tensor) -> Tensor:
    """Mark a meta tensor as independent, but not followed."""
    tensor.untyped_storage().__dict__[_KEY] = None
    return tensor


def assume_regular(name: str, args: Sequence[Any], results: Sequence[Tensor]) -> None:
    """If this operator checked flags that were passed over, give its result the value of a check that passes."""
    if name in ("all", "any") and is_small(results[0]):
        remember(results[0], torch.tensor(name == "all", device=_CPU))
    elif name == "sum" and args[0].dtype == torch.bool and not results[0].ndim:  # As in `mask.sum() == mask.numel()`.
        remember(results[0], torch.tensor(args[0].numel(), device=_CPU))


def forget(tensor: Tensor) -> None:
    tensor.untyped_storage().__dict__.pop(_KEY, None)


def real(tensor: Tensor) -> Tensor:
    """A CPU view of a known tensor's values."""
    if not tensor.is_meta:
        return tensor
    flat: Tensor = tensor.untyped_storage().__dict__[_KEY]
    return flat.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def stand_in(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A meta tensor like this one, with its values if they are few and at hand."""
    copy = torch.empty_like(tensor, device="meta", dtype=dtype)
    if is_known(tensor) and is_small(tensor):
        return remember(copy, real(tensor).detach())
    return pass_over(copy) if is_independent(tensor) else copy


class Literals(TorchFunctionMode):
    """Keeps the values of Python lists and numbers that become meta tensors, which no operator gets to see."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].is_meta:
            parts = args[1] if type(args[1]) is tuple else (args[1],)
            if any(map(_is_positions, parts)):
                args = args[0], tuple(torch.tensor(p, device=_CPU) if _is_positions(p) else p for p in parts)
        result = func(*args, **(kwargs or {}))
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and args and result.is_meta and is_small(result):
            data = args[-1]
            if all(isinstance(leaf, int | float) for leaf in _torch_private.leaves(data)):
                remember(result, torch.tensor(data, dtype=result.dtype, device=_CPU))
        return result


@contextlib.contextmanager
def in_strings() -> Iterator[None]:
    """Inside, a known meta tensor is formatted as its value, as in `experts[f"expert_{index}"]`.

    `Literals` would not do, since it is off in backward, where layers are recomputed.
    """
    original = Tensor.__format__

    def with_values(tensor: Tensor, spec: str) -> Any:
        return original(real(tensor) if type(tensor) is Tensor and is_known(tensor) else tensor, spec)  # type: ignore[no-untyped-call]

    Tensor.__format__ = with_values  # type: ignore[method-assign]
    try:
        yield
    finally:
        Tensor.__format__ = original  # type: ignore[method-assign]


def _is_positions(index: Any) -> bool:
    return isinstance(index, list) and bool(index) and all(type(item) is int for item in index)


def compute(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator on the values of its arguments."""
    args, kwargs = _torch_private.map_only(Tensor, real, (args, kwargs))
    return op(*args, **({**kwargs, "device": _CPU} if "device" in kwargs else kwargs))


def spread_choice(name: str, args: Sequence[Any], kwargs: Any, results: Sequence[Tensor]) -> None:
    """Give the indices that `topk`, `argmax` or `max` chose along a dimension values that take turns."""
    indices = results[-1]
    source = args[0]
    position = 2 if name == "topk" else 1
    default = -1 if name == "topk" else None
    dim = args[position] if len(args) > position else kwargs.get("dim", default)
    if indices.dtype == torch.int64 and is_small(indices) and isinstance(dim, int) and source.ndim:
        turns = torch.arange(indices.numel(), device=_CPU) % max(source.shape[dim], 1)
        remember(indices, turns.view(indices.shape))
