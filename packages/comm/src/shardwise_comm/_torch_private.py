"""Every use of a private torch name in this package."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def timeout_seconds(group: Any, device: torch.device) -> float | None:
    """The time limit that the group was made with, if its backend tells."""
    try:
        return float(group._get_backend(device).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return None


def labelled(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range in the profiler's trace, at no cost while nobody profiles."""
    if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        return torch.profiler.record_function(f"shardwise: {name}")
    return contextlib.nullcontext()


def users(storage: torch.UntypedStorage) -> int:
    """How many tensors use the storage."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # The Python object counts as one.
