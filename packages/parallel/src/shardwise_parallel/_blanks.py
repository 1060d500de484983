"""What a stage computes with in place of a tensor that only another stage has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise_parallel._bridges import Gradients, attached
from shardwise_parallel._messages import Message, Outline
from shardwise_parallel._torch_private import as_plain_tensors

_LIKE_THE_SECOND = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class Blank(Tensor):
    """Whatever is computed from its values is one too. NaN alone would get lost in a comparison, as for a mask."""

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name.startswith("new") or name.endswith("_like"):
            return result
        if name not in _LIKE_THE_SECOND or isinstance(args[0], cls):
            for each in result if isinstance(result, tuple | list) else [args[0] if name == "__setitem__" else result]:
                if type(each) is Tensor:
                    each.__class__ = cls
        return result


def blanks(outline: Outline, on_gradients: Callable[[Gradients], object]) -> list[Tensor]:
    tensors = []
    specs = []
    for spec in outline.specs:
        is_float = spec.dtype.is_floating_point or spec.dtype.is_complex
        value = torch.nan if is_float else 0 if spec.dtype == torch.bool else torch.iinfo(spec.dtype).max
        tensors.append(torch.full(spec.shape, value, dtype=spec.dtype, device=spec.device))
        specs.append(spec._replace(requires_grad=is_float))
    tensors = attached(Message(outline._replace(specs=specs), tensors), on_gradients)
    for tensor in tensors:
        if type(tensor) is Tensor:
            tensor.__class__ = Blank
    return tensors
