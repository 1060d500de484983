"""Find a loss that a stage's modules have put aside. The last stage would leave it out, and nothing would show."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from shardwise_parallel._stage_plan import refuse
from shardwise_parallel._torch_private import number_of_node


def require_no_kept_loss(
    layers: Mapping[str, nn.Module], sent: list[Tensor], tied: Collection[Tensor], first_node: int
) -> None:
    """After a call, whose graph begins with the node of this number. It reads all objects, so it is for one call."""
    for prefix, layer in layers.items():
        for name, module in layer.named_modules(prefix=prefix):
            for key, value in vars(module).items():
                if isinstance(value, Tensor) and not value.ndim and value.grad_fn is not None:
                    refuse(name, f"it keeps a loss in {key}, where no other stage can read it", "Return it instead.")
    used = _graph_of(sent)

    def is_lost(value: Tensor) -> bool:
        node = value.grad_fn
        if node is None or value.numel() != 1 or node in used or number_of_node(node) < first_node:
            return False
        # Every stage can compute what comes from tied parameters alone.
        return any(each.variable not in tied for each in _graph_of([value]) if hasattr(each, "variable"))

    def has_any() -> bool:
        return any(map(is_lost, [each for each in gc.get_objects() if type(each) is Tensor]))

    if has_any():
        gc.collect()
        if has_any():
            refuse(
                "The model",
                "it keeps a loss in an object or a global variable, where no other stage can read it",
                "Have the layers put it in an empty list that they are given. If it is only for a log, detach it.",
            )


def _graph_of(tensors: Iterable[Tensor]) -> set[Any]:
    seen = set()
    waiting = [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen
