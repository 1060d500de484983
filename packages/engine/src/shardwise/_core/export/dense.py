"""The floating-point values of a quantised weight."""

from __future__ import annotations

import copy
import sys
from typing import Any, cast

import torch
from torch import Tensor, nn

_INT8_RANGE = 127


def is_quantised(weight: Tensor) -> bool:
    return _is_wrapper(weight) or _is_4bit(weight) or _is_8bit(weight)


@torch.no_grad()
def dequantised(name: str, module: nn.Module, weight: Any) -> Tensor:
    """A new tensor with what `module` computes with. Raises ValueError if the weight's class cannot tell."""
    if _is_4bit(weight):
        whole = copy.deepcopy(weight)
        return cast(Tensor, sys.modules["bitsandbytes"].functional.dequantize_4bit(whole.data, whole.quant_state))
    if _is_8bit(weight):
        layer: Any = module
        scales = layer.state.SCB if weight.SCB is None else weight.SCB  # The first forward moves them.
        values: Tensor = weight.data.to(torch.float32).as_subclass(Tensor)
        return values.mul_(scales.unsqueeze(1) / _INT8_RANGE)
    refusal = f"{name} is a {type(weight).__name__}, whose dequantize() gives no plain tensor. Use a dense weight."
    try:
        # The `dequantize` of torchao's NF4 is a helper for single codes.
        dense = weight.get_original_weight() if hasattr(weight, "get_original_weight") else weight.dequantize()
    except (NotImplementedError, AssertionError) as error:
        raise ValueError(refusal) from error
    if _is_wrapper(dense):
        raise ValueError(refusal)
    return cast(Tensor, dense)


def _is_wrapper(weight: Tensor) -> bool:
    return type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _is_4bit(weight: Tensor) -> bool:
    return getattr(weight, "quant_state", None) is not None


def _is_8bit(weight: Tensor) -> bool:
    return hasattr(weight, "SCB") and weight.dtype == torch.int8
