"""The callable that we register on a user's modules, and which therefore ends up in copies and pickles of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.tracing import is_capturing, refuse_export


class Hook:
    """Calls with the module alone. A copy of the model holds ordinary parameters, so its hooks do nothing."""

    def __init__(self, function: Callable[[nn.Module], None] | None = None) -> None:
        self._function = function

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if self._function is None:
            return
        if torch.compiler.is_dynamo_compiling():
            refuse_export()
            if is_capturing():  # The graph gathers.
                return
        self._run(module)

    @_torch_private.untraced
    def _run(self, module: nn.Module) -> None:
        if self._function is not None:
            self._function(module)

    @property
    def __name__(self) -> NoReturn:
        """TorchScript asks for it, to compile the hook."""
        raise AttributeError(
            "This model is sharded at stage 3, so torch.jit.script cannot take its weights. "
            "Script copy.deepcopy(model), which is whole."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()
