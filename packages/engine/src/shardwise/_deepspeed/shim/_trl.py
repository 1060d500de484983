"""TRL reaches inside DeepSpeed's stage 3, and many projects have copies of that code. This is what they find here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

_GATHER_HEAD = "maybe_gather_lm_head_ctx"
_replacements: set[Callable[..., Any]] = set()


class NoHooks:
    """Such code takes the hooks off a gathered model while it generates. Ours can stay: there they release nothing."""

    def __init__(self) -> None:
        self.forward_hooks: list[object] = []
        self.backward_hooks: list[object] = []

    @property
    def module(self) -> nn.Module:
        """The caller goes through its parameters only to clear the hooks' records, so it has none."""
        return _NoParameters()

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        """Nothing was taken off, so nothing is put back."""

    _register_hooks_recursively = _register_deepspeed_module  # Its name before DeepSpeed 0.16.4.


class _NoParameters(nn.Module):
    def ds_external_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(())


def adapt() -> None:
    """Wrap the one function of TRL whose assumption no attribute of ours can meet, wherever it has imported it."""
    for names in [vars(module) for name, module in list(sys.modules.items()) if name.startswith("trl.") and module]:
        if _GATHER_HEAD in names and names[_GATHER_HEAD] not in _replacements:
            names[_GATHER_HEAD] = functools.wraps(names[_GATHER_HEAD])(_only_sharded(names[_GATHER_HEAD]))
            _replacements.add(names[_GATHER_HEAD])


def adapt_to_tensor_groups() -> None:
    """Trainers that generate deal out prompts by `_tp_size`, which they do not take from a DeepSpeed config.

    They would train on some prompts several times, and never on the rest. Call this before one sets it.
    """
    size = property(lambda trainer: trainer.get_tp_size(), lambda trainer, _: None)
    for module, name in (("grpo", "GRPO"), ("rloo", "RLOO"), ("distillation", "Distillation")):
        trainer_class = getattr(sys.modules.get(f"trl.trainer.{module}_trainer"), f"{name}Trainer", None)
        if hasattr(trainer_class, "get_tp_size"):
            setattr(trainer_class, "_tp_size", size)  # noqa: B010


def _only_sharded(gather: Callable[..., Any]) -> Callable[..., Any]:
    """In backward, TRL asks a saved weight for its `ds_status`. Here autograd gives a plain tensor, already whole."""
    return lambda *params: gather(*(param for param in params if hasattr(param, "ds_status")))
