"""The private torch names that compiling uses."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Forward with its hooks."""
    return module._call_impl(*args, **kwargs)


def route_calls(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """As `Module.compile` does. `forward` and the names of weights stay as they are, and a copy is not compiled."""
    module._compiled_call_impl = None if call is None else torch.compiler.disable(call)


def backward_number() -> int:
    """Which call of autograd is running."""
    return torch._C._current_graph_task_id()


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def enable_symmetric_memory(group_name: str) -> None:
    """Newer versions of torch do this by themselves, and warn that the call is not needed."""
    try:
        importlib.import_module("torch.distributed.distributed_c10d")._resolve_process_group(group_name)
    except (RuntimeError, TypeError):
        raise ValueError(f"There is no process group named {group_name!r}. Pass a group's group_name.") from None
    enable = getattr(importlib.import_module("torch.distributed._symmetric_memory"), "enable_symm_mem_for_group", None)
    if enable is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            enable(group_name)


def sharing_graphs(layers: int) -> Any:
    """A hook that only one of the layers has must be noticed, and each may turn out to need a graph of its own."""
    config = importlib.import_module("torch._dynamo.config")
    changes = {"skip_nnmodule_hook_guards": False, "recompile_limit": config.recompile_limit + 2 * (layers - 1)}
    # Otherwise a checkpointed layer that sets any Python variable, as Transformers' do, is not compiled at all.
    if hasattr(config, once := "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        changes[once] = True
    return config.patch(changes)


def inductor_options(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    chosen = importlib.import_module("torch._inductor").list_mode_options(mode) if mode else {}
    return {name.replace("-", "_"): value for name, value in {**chosen, **(options or {})}.items()}
