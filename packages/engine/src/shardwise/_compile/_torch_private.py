"""The private torch names that compiling uses."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Forward with its hooks."""
    return module._call_impl(*args, **kwargs)


def route_calls(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """As `Module.compile` does. `forward` and the names of weights stay as they are, and a copy is not compiled."""
    module._compiled_call_impl = None if call is None else torch.compiler.disable(call)  # type: ignore[no-untyped-call]


def guarding_hooks() -> Any:
    """Layers share graphs, so a hook that only one of them has must be noticed."""
    return importlib.import_module("torch._dynamo.config").patch(skip_nnmodule_hook_guards=False)


def inductor_options(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    chosen = importlib.import_module("torch._inductor").list_mode_options(mode) if mode else {}
    return {name.replace("-", "_"): value for name, value in {**chosen, **(options or {})}.items()}
