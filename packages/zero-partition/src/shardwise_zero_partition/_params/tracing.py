"""What tracers see of a sharded parameter. Only a backend that gathers inside the graph may record one."""

from __future__ import annotations

from contextvars import ContextVar

import torch
from torch import Tensor

from shardwise_zero_partition import _torch_private

# Tracing happens inside the call that sets this. Any other backend must not be given a sharded parameter.
CAPTURING = ContextVar("shardwise_capturing", default=False)


def is_capturing() -> bool:
    return CAPTURING.get()


def refuse_export() -> None:
    if _torch_private.is_exporting():
        raise RuntimeError(
            "This model is sharded at stage 3, so torch.export cannot record its weights. "
            "Export copy.deepcopy(model), which is whole."
        )


def refuse_tracers() -> None:
    """They would record a gather's buffer as a constant, or no values at all."""
    refuse_export()
    if _torch_private.is_jit_tracing():
        raise RuntimeError(
            "This model is sharded at stage 3, so torch.jit.trace cannot record its weights. "
            "Trace copy.deepcopy(model), which is whole."
        )


def sharded_weight(param: Tensor) -> Tensor:
    """Stands in a traced graph for the values of a sharded parameter. The backend removes it."""
    return param.clone(memory_format=torch.contiguous_format)
