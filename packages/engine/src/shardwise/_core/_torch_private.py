"""Every use of a private torch name in the engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree


def note_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Torch's schedulers warn if they are stepped while their optimizer's own `step` has never run."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], structure: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, structure)
