"""What this package needs of torch beyond its public API."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree


def keeps_graph() -> bool:
    """Whether the running backward pass was asked to retain its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def tensors_in(structure: object) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(structure) if isinstance(leaf, torch.Tensor)]


def as_plain_tensors() -> Any:
    """A context in which no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def number_of_node(node: Any = None) -> int:
    """A thread numbers the nodes of its graphs as it makes them. Without one, the number of the next."""
    return int(torch._C._autograd._get_sequence_nr() if node is None else node._sequence_nr())
