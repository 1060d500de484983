"""Operators in which a GPU does more than a CPU build would do for it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    _library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
    _library.impl("histc", _histc, "AutogradCUDA")


def _histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """It takes integers too, as when a router's choices are counted."""
    counts = values.new_empty(bins, dtype=torch.float64)
    return torch.histc(values.detach().double(), bins, min, max, out=counts).to(values.dtype)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """It keeps no scores, where a GPU's does not."""
    operators = torch.ops.aten
    if dropout_p or not _is_fused(query, key, value, attn_mask):
        return operators.scaled_dot_product_attention.default.decompose(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    fused = operators._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]


def _is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether both a GPU and the CPU, whose kernel does the work, have one."""
    if any(each.ndim != 4 or each.stride(-1) != 1 or not each.numel() for each in (query, key, value)):
        return False
    if query.dtype == torch.float64 or key.shape != value.shape or query.shape[0] != key.shape[0]:
        return False
    if mask is not None and (mask.requires_grad or mask.ndim not in (2, 4)):
        return False
    return query.shape[1] == key.shape[1] or (query.itemsize == 2 and mask is None)
