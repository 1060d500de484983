"""What a stage computes with in place of a tensor that only another stage has."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise_parallel._bridges import Gradients, attached
from shardwise_parallel._messages import Message, Outline
from shardwise_parallel._torch_private import as_plain_tensors

_LIKE_THE_SECOND = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_TO_PYTHON = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")


class Blank(Tensor):
    """Whatever is computed from its values is one too. NaN alone would get lost in a comparison, as for a mask."""

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _TO_PYTHON:
            _warn_of_python_value()
        if name.startswith("new") or name.endswith("_like"):
            return result
        if name not in _LIKE_THE_SECOND or isinstance(args[0], cls):
            for each in result if isinstance(result, tuple | list) else [args[0] if name == "__setitem__" else result]:
                if type(each) is Tensor:
                    each.__class__ = cls
        return result


@functools.cache
def _warn_of_python_value() -> None:
    logging.getLogger("shardwise").warning(
        "The model's forward has made a Python value, or a decision, from a tensor that only another stage of the "
        "pipeline has. Here it is NaN, so whatever depends on it is wrong. Move that code into a layer, or leave the "
        "module that gives the tensor out of the pp_plan."
    )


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
