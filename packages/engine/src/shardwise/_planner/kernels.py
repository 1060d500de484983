"""Operators that torch decomposes for meta tensors in a way that keeps more than a real device's kernel would."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._planner import _torch_private


def device_kernels(on_host: bool, count_flops: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
    kernels: dict[str, Callable[..., Any]] = {
        "scaled_dot_product_attention": functools.partial(_attention, on_host, count_flops)
    }
    if not on_host:
        kernels["dropout"] = _dropout
    return _torch_private.meta_kernels(kernels)


def _dropout(values: Tensor, p: float, train: bool) -> Tensor:
    """A GPU keeps a mask of one byte for each element."""
    return torch.native_dropout(values, p, True)[0] if train and p else values


def _attention(
    on_host: bool,
    count_flops: Callable[[int], None],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if attn_mask is not None and attn_mask.dtype == torch.bool:  # Every kernel takes it as numbers to add.
        attn_mask = attn_mask.to(query.dtype)
    learnt_mask = attn_mask is not None and attn_mask.requires_grad
    if query.ndim != 4 or (on_host and (dropout_p or learnt_mask)):  # No fused kernel takes these.
        return _torch_private.plain_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    flops = 4 * query.numel() * key.shape[-2] // (2 if is_causal else 1)
    return _FusedAttention.apply(query, key, value, attn_mask, flops, count_flops)  # type: ignore[no-untyped-call]


class _FusedAttention(torch.autograd.Function):
    """Keeps its inputs, its output and one number for each row, but never the matrix of scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, flops: int, count: Any) -> Tensor:
        batch, heads, length, _ = query.shape
        result = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2).detach()
        ctx.save_for_backward(query, key, value, mask, result, query.new_empty(query.shape[:3], dtype=torch.float32))
        ctx.flops = flops
        ctx.count = count
        count(flops)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.count(5 * ctx.flops // 2)
        inputs = zip(ctx.saved_tensors[:4], ctx.needs_input_grad, strict=False)
        return (*(torch.empty_like(tensor) if needed else None for tensor, needed in inputs), None, None)
