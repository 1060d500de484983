"""Autocast around a call of the model, and a warning for code that goes past that call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise._core._torch_private import in_backward
from shardwise._core.hooks import Hook
from shardwise._core.wording import Wording


class Autocast:
    """Watches the model's parts down to its layers. A step that follows no watched call tells of the rest."""

    def __init__(
        self, module: nn.Module, device: torch.device, dtype: torch.dtype, warn: Callable[[str], None], wording: Wording
    ) -> None:
        self._device_type = device.type
        self._dtype = dtype
        self._warn = warn
        self._wording = wording
        self._depth = 0
        self._was_used = False  # Since the last step.
        hook = Hook(self._check_call)
        self._handles = [part.register_forward_pre_hook(hook) for part in dict.fromkeys(_parts(module))]

    @contextlib.contextmanager
    def around_forward(self) -> Iterator[None]:
        self._was_used = True
        self._depth += 1
        try:
            with torch.autocast(self._device_type, self._dtype):
                yield
        finally:
            self._depth -= 1

    def check_step(self, *, has_gradients: bool) -> None:
        if has_gradients and not self._was_used:
            self._tell()
        self._was_used = False

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _check_call(self, *_: Any) -> None:
        if torch.compiler.is_compiling() or self._depth or in_backward():
            return
        if _in_any_autocast():
            self._was_used = True
        else:
            self._tell()

    def _tell(self) -> None:
        call = self._wording.model_call
        self._warn(
            f"{self._wording.autocast} applies only within {call}. The module's forward, or a part of the model, was "
            f"called directly, and ran in the precision of its weights. Call {call}, or put "
            f'`with torch.autocast("{self._device_type}", {self._dtype}):` around the direct call.'
        )


def _in_any_autocast() -> bool:
    """Also in one that is not enabled, since that is the user's choice too."""
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return depth > 1


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Those below `module` that have parameters, but not what is inside a layer."""
    for child in module.children():
        if isinstance(child, torch.jit.ScriptModule) or next(child.parameters(), None) is None:
            continue
        yield child
        if not isinstance(module, nn.ModuleList | nn.Sequential):
            yield from _parts(child)
