"""A parameter's optimizer state as plain tensors and values, which can be cut, moved and saved.

An entry that is a tensor subclass around other tensors, as torchao's low-bit moments are, becomes a description under
its own name, and one leaf for each inner tensor: "exp_avg.codes".
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_CLASS = "tensor_subclass"
_SHAPE = "its shape"  # In a description, which must serve the whole and any part.
_NESTED = "__bnb_optimizer_quant_state__"  # bitsandbytes' state dicts have the tensors one level down.


def to_leaves(state: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves are the live tensors. Leaves that are given stay as they are."""
    leaves = {}
    for name, value in state.items():
        if name == _NESTED:
            leaves.update(value)
        elif isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
            inner, context = value.__tensor_flatten__()
            kind = [type(value).__module__, type(value).__name__]
            leaves[name] = {_CLASS: kind, "inner": list(inner), "context": _replaced(context, value.shape, _SHAPE)}
            leaves.update({f"{name}.{attribute}": getattr(value, attribute) for attribute in inner})
        else:
            leaves[name] = value
    return leaves


def from_leaves(leaves: Mapping[str, Any], shape: Sequence[int]) -> dict[str, Any]:
    """The state of a tensor of this shape.

    Raises:
        ValueError: A class is not among those that the script has imported.
    """
    state = dict(leaves)
    for name, value in leaves.items():
        if isinstance(value, dict) and _CLASS in value:
            inner = {attribute: state.pop(f"{name}.{attribute}") for attribute in value["inner"]}
            size = torch.Size(shape)
            stride = torch.empty(size, device="meta").stride()
            context = _replaced(value["context"], _SHAPE, size)
            state[name] = _imported(*value[_CLASS]).__tensor_unflatten__(inner, context, size, stride)
    return state


def _imported(module: str, name: str) -> Any:
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not (isinstance(kind, type) and issubclass(kind, Tensor)):
        raise ValueError(f"The optimizer's state holds a {name}, which is unknown here. Import it from {module} first.")
    return kind


def _replaced(context: Any, old: object, new: object) -> Any:
    if type(context) not in (list, tuple):
        return context
    return type(context)(new if isinstance(item, tuple | str) and item == old else item for item in context)
