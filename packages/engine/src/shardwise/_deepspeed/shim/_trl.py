"""TRL reaches inside DeepSpeed's stage 3. This is what it finds here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

_replacements: set[Callable[..., Any]] = set()


class NoHooks(nn.Module):
    """TRL takes the hooks off a gathered model while it generates. Ours can stay: there they release nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.forward_hooks: list[object] = []
        self.backward_hooks: list[object] = []

    @property
    def module(self) -> NoHooks:
        """TRL goes through its parameters only to clear the hooks' records."""
        return self

    def ds_external_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(())

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        """Nothing was taken off, so nothing is put back."""


def adapt() -> None:
    """Wrap the functions of TRL whose assumptions no attribute of ours can meet, wherever it has imported them."""
    wrappers: dict[str, Callable[[Any], Any]] = {
        "maybe_gather_lm_head_ctx": _only_sharded,
        "remove_hooks": _only_with_optimizer,
        "add_hooks": _only_with_optimizer,
    }
    for names in [vars(module) for name, module in list(sys.modules.items()) if name.startswith("trl.") and module]:
        for name, wrap in wrappers.items():
            if name in names and names[name] not in _replacements:
                names[name] = functools.wraps(names[name])(wrap(names[name]))
                _replacements.add(names[name])


def _only_sharded(gather: Callable[..., Any]) -> Callable[..., Any]:
    """In backward, TRL asks a saved weight for its `ds_status`. Here autograd gives a plain tensor, already whole."""
    return lambda *params: gather(*(param for param in params if hasattr(param, "ds_status")))


def _only_with_optimizer(change_hooks: Callable[[Any], None]) -> Callable[..., None]:
    """DeepSpeed keeps its hooks in `engine.optimizer` even if it does not train, and TRL raises if that is None."""
    return lambda model: None if getattr(model, "optimizer", None) is None else change_hooks(model)
