"""What this package needs of torch beyond its public API."""

from __future__ import annotations

import torch


def keeps_graph() -> bool:
    """Whether the running backward pass was asked to retain its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())
