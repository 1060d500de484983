"""Operators that torch decomposes for meta tensors in a way that keeps more than a real device's kernel would."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._planner import _torch_private

_CONVOLUTIONS = ("aten::convolution", "aten::convolution_backward")


def device_kernels(on_host: bool, count_flops: Callable[[int], None]) -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {
        "scaled_dot_product_attention": functools.partial(_attention, on_host, count_flops)
    }
    if not on_host:
        kernels["dropout"] = _dropout
    return kernels


def workspace(op: Any, tensors: list[Tensor]) -> int:
    """Bytes that a kernel holds while it runs. A convolution copies its arguments and one result to another layout."""
    return sum(tensor.nbytes for tensor in tensors) if op.name() in _CONVOLUTIONS else 0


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
    is_grouped = options.get("enable_gqa") and query.shape[-3] != key.shape[-3]
    if on_host:
        is_fused = not (dropout_p or learnt_mask) and key.shape[-1] == value.shape[-1]
    else:
        is_fused = query.dtype != torch.float64 and not (is_grouped and (query.itemsize > 2 or attn_mask is not None))
    if query.ndim != 4 or not is_fused:
        return _torch_private.plain_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    flops = 4 * query.numel() * key.shape[-2] // (2 if is_causal else 1)
    return _FusedAttention.apply(query, key, value, attn_mask, flops, count_flops, on_host)  # type: ignore[no-untyped-call]


class _FusedAttention(torch.autograd.Function):
    """Keeps its inputs, its output and one number for each row, but never the matrix of scores."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, flops: int, count: Any, on_host: bool
    ) -> Tensor:
        batch, heads, length, _ = query.shape
        result = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2).detach()
        ctx.save_for_backward(query, key, value, mask, result, query.new_empty(query.shape[:3], dtype=torch.float32))
        ctx.flops = flops
        ctx.count = count
        ctx.on_host = on_host
        count(flops)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.count(5 * ctx.flops // 2)
        query, key, value, *_ = ctx.saved_tensors
        # The kernel makes all three, whichever are needed.
        gradients = [torch.empty_like(tensor) for tensor in (query, key, value)]
        of_mask = query.new_empty(*query.shape[:3], key.shape[2]) if ctx.needs_input_grad[3] else None
        if not ctx.on_host:  # It sums the query's in fp32, and has the others for each head of the query first.
            for_each_head = 2 * query.shape[1] * key[:, 0].nbytes if key.shape[1] != query.shape[1] else 0
            query.new_empty(4 * query.numel() + for_each_head, dtype=torch.uint8)
        return (*gradients, of_mask, None, None, None)
