"""What torch.compile sees of a sharded parameter, while it traces for a backend that gathers inside the graph."""

from __future__ import annotations

from contextvars import ContextVar

import torch
from torch import Tensor

# Tracing happens inside the call that sets this. Any other backend must not be given a sharded parameter.
CAPTURING = ContextVar("shardwise_capturing", default=False)


def is_capturing() -> bool:
    return CAPTURING.get()


def sharded_weight(param: Tensor) -> Tensor:
    """Stands in a traced graph for the values of a sharded parameter. The backend removes it."""
    return param.clone(memory_format=torch.contiguous_format)
