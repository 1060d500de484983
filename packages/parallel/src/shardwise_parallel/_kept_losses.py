"""Find the terms of a loss that would leave out the layers of earlier stages, with nothing to show for it."""

from __future__ import annotations

import gc
import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from shardwise_parallel._stage_plan import refuse
from shardwise_parallel._torch_private import number_of_node, tensors_in


def require_no_kept_loss(
    layers: Mapping[str, nn.Module], sent: list[Tensor], output: object, tied: Collection[Tensor], first_node: int
) -> None:
    """After a call, whose graph begins with the node of this number. It reads all objects, so it is for one call."""
    used = _graph_of(sent)
    # A kept value is harmless if it also travels on. One that the last layer merely returns may be dropped there.
    passed_on = used - {tensor.grad_fn for tensor in tensors_in(output)}
    for prefix, layer in layers.items():
        for name, module in layer.named_modules(prefix=prefix):
            for key, value in vars(module).items():
                if isinstance(value, Tensor) and not value.ndim and value.grad_fn and value.grad_fn not in passed_on:
                    refuse(name, f"it keeps a loss in {key}, where no other stage can read it", "Return it instead.")

    def is_lost(value: Tensor) -> bool:
        node = value.grad_fn
        if node is None or value.numel() != 1 or node in used or number_of_node(node) < first_node:
            return False
        if value.is_meta != any(each.is_meta for each in sent):  # A simulation's thread numbers its nodes anew.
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


def warn_of_direct_reads(
    loss: Tensor, layers: Mapping[str, nn.Module], ends: Collection[Any], tied: Collection[Tensor]
) -> None:
    """On the last stage. `ends` are the nodes of what its layers give in ways by which the earlier ones' come too."""
    reached = {node.variable for node in _graph_of([loss], ends) if hasattr(node, "variable")}
    named = (each for prefix, layer in layers.items() for each in layer.named_parameters(prefix))
    if name := next((name for name, param in named if param in reached and param not in tied), None):
        logging.getLogger("shardwise").warning(
            "The loss depends on %s by another way than the last layer's output. If it sums over all parameters, or "
            "over what all layers give or keep, it lacks those of the pipeline's earlier stages. Use the optimizer's "
            "weight decay, or have the layers put their terms in an empty list that they are given.",
            name,
        )


def _graph_of(tensors: Iterable[Tensor], ends: Collection[Any] = ()) -> set[Any]:
    seen = set(ends)
    waiting = [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen
