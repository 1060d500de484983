"""Small calls that training scripts take from DeepSpeed: seeds, memory reports, dotted names, profiler ranges."""

from __future__ import annotations

import functools
import gc
import random
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._deepspeed.accelerator import get_accelerator
from shardwise._deepspeed.tensor_access import safe_get_full_grad, safe_set_full_grad
from shardwise_zero_partition import segment_of

_P = ParamSpec("_P")
_R = TypeVar("_R")
_GIB = 2**30


def set_random_seed(seed: int) -> None:
    """Seed Python, NumPy, and torch on every device. Each gets as many low bits as it takes."""
    random.seed(seed)
    torch.manual_seed(seed % 2**63)
    np.random.seed(seed % 2**32)


def see_memory_usage(message: object, force: bool = False) -> None:
    """With `force`, rank 0 collects garbage, prints `message` and the memory in use, and begins a new peak.

    The labels are DeepSpeed's, which tools search logs for: MA is allocated, and CA is reserved by the allocator.
    """
    if not force or (dist.is_initialized() and dist.get_rank() != 0):
        return
    gc.collect()
    accelerator = get_accelerator()
    figures = {
        "MA": accelerator.memory_allocated(),
        "Max_MA": accelerator.max_memory_allocated(),
        "CA": accelerator.memory_reserved(),
        "Max_CA": accelerator.max_memory_reserved(),
    }
    host = psutil.virtual_memory()
    print(message)
    print("  ".join(f"{label} {size / _GIB:.2f} GB" for label, size in figures.items()))
    print(f"CPU Virtual Memory:  used = {(host.total - host.available) / _GIB:.2f} GB, percent = {host.percent}%")
    accelerator.reset_peak_memory_stats()


def recursive_getattr(model: object, module_name: str) -> Any:
    """The attribute at a dotted path, such as "layers.0.mlp"."""
    return functools.reduce(getattr, module_name.split("."), model)


def recursive_setattr(model: object, module_name: str, module: object) -> None:
    """Put `module` at a dotted path, all but the last part of which must exist."""
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent) if parent else model, name, module)


def instrument_w_nvtx(func: Callable[_P, _R]) -> Callable[_P, _R]:
    """A decorator: on a GPU each call is an NVTX range with the function's name, except while it is being compiled."""

    @functools.wraps(func)
    def in_range(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        accelerator = get_accelerator()
        accelerator.range_push(getattr(func, "__qualname__", type(func).__name__))
        try:
            return func(*args, **kwargs)
        finally:
            accelerator.range_pop()

    return in_range


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Replace gradients, between backward and the step. Every rank must call it.

    Args:
        param_list: Those without a gradient are passed over. Only one gradient is whole at a time.
        update_func: Gives the new gradient, as `update_func(whole_gradient, param)`.
    """
    for param in param_list:
        if (gradient := safe_get_full_grad(param)) is None:
            continue
        updated = update_func(gradient, param)
        if segment_of(param) is None:
            gradient.copy_(updated)
        else:
            safe_set_full_grad(param, updated)
