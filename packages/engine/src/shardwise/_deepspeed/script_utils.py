"""Small calls that training scripts take from DeepSpeed: seeds, memory reports, dotted names, profiler ranges."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import random
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import psutil
import torch
import torch.distributed as dist

from shardwise._deepspeed.accelerator import get_accelerator

_P = ParamSpec("_P")
_R = TypeVar("_R")
_GIB = 2**30


def set_random_seed(seed: int) -> None:
    """Seed Python, torch on every device, and NumPy if it is installed. Each gets as many low bits as it takes."""
    random.seed(seed)
    torch.manual_seed(seed % 2**63)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("numpy").random.seed(seed % 2**32)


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
