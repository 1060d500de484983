"""Facts about an FX graph. They are exact for ATen operations; elsewhere, what may be a view counts as one."""

from __future__ import annotations

import csv
import io
import math
import operator
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import Graph, Node

from . import _torch_private

# Methods and attributes of a tensor that may give its own memory, and have no operator of their name.
_MAY_VIEW = frozenset(
    {"T", "data", "cpu", "cuda", "type", "float", "double", "half", "bfloat16", "long", "int", "bool"}
)
# Operators that may give their argument itself, though their schemas do not say so.
_MAY_PASS_ON = frozenset({"type_as", "dropout", "einsum", "atleast_1d", "atleast_2d", "atleast_3d"})
_VIEWING_MODULES = (nn.Identity, nn.Flatten, nn.Unflatten, nn.Dropout)
_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv)


class NodeBytes(NamedTuple):
    name: str
    allocated: int  # By this node.
    in_flight: int  # While it runs, with its inputs and its result.


def example_value(node: Node) -> Any:
    """What `make_fx`, AOTAutograd or Dynamo has noted of its value, or None."""
    return node.meta.get("val", node.meta.get("example_value"))


def viewed(node: Node) -> Node | None:
    """The node whose memory this one's value shares, if it is a view or the result of an edit in place."""
    if not node.op.startswith("call_"):
        return None
    if isinstance(out := node.kwargs.get("out"), Node):
        return out
    source = node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("self"))
    if not isinstance(source, Node):
        return None
    if _torch_private.is_operator(node.target):
        return source if _torch_private.returns_alias(node.target) else None
    given = example_value(source)
    if node.target is operator.getitem and not isinstance(given, Tensor):
        kind = source.meta.get("type", Tensor)  # ShapeProp notes it.
        is_tuple = given is not None or not issubclass(kind, Tensor) or _torch_private.is_operator(source.target)
        return None if is_tuple and viewed(source) is None else source
    return source if _may_view(node) and not _are_apart(example_value(node), given) else None


def _may_view(node: Node) -> bool:
    """For a call in Python's terms, as `symbolic_trace` and Dynamo record it."""
    if node.op == "call_module":
        owner = node.graph.owning_module
        module = owner and owner.get_submodule(str(node.target))
        return isinstance(module, _VIEWING_MODULES) or bool(getattr(module, "inplace", False))
    if node.target is operator.getitem or node.target in _IN_PLACE or node.kwargs.get("inplace"):
        return True
    name = str(node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target))
    return name in _MAY_VIEW or name in _MAY_PASS_ON or _torch_private.may_return_alias(name)


def _are_apart(value: Any, source: Any) -> bool:
    """Whether examples show that they share no memory."""
    if not (isinstance(value, Tensor) and isinstance(source, Tensor)):
        return False
    return not _torch_private.share_memory(value, source)


def base(node: Node) -> Node:
    """The node that made the memory behind this one's value."""
    while (source := viewed(node)) is not None:
        node = source
    return node


def real_uses(graph: Graph) -> dict[Node, list[Node]]:
    """Find who reads each value, directly or through a view. Taking a view is not a use.

    Args:
        graph: Any.

    Returns:
        For each node, its readers in order.
    """
    uses: dict[Node, dict[Node, None]] = {node: {} for node in graph.nodes}
    for node in graph.nodes:
        for argument in node.all_input_nodes:
            value = None if argument is viewed(node) else argument
            while value is not None:
                uses[value][node] = None
                value = viewed(value)
    return {node: list(users) for node, users in uses.items()}


def last_uses(graph: Graph) -> dict[Node, Node]:
    """Find where each value is no longer needed.

    Args:
        graph: Any.

    Returns:
        For each node, the last that takes it or a view of it, or itself if there is none.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    last: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        ends = (last[user] if viewed(user) is node else user for user in node.users)
        last[node] = max(ends, key=position.__getitem__, default=node)
    return {node: last[node] for node in graph.nodes}


def tensor_bytes(tensor: Any) -> int:
    """Of anything with a shape and a dtype. A dynamic dimension counts with the size that it was traced with."""
    return int(math.prod(map(_torch_private.example_size, tensor.shape)) * tensor.dtype.itemsize)


def value_bytes(node: Node) -> int:
    """The size of a node's tensor, from its example or from `ShapeProp`. Any other value counts as 0."""
    value = example_value(node)
    if value is None:
        value = node.meta.get("tensor_meta")
    return tensor_bytes(value) if hasattr(value, "dtype") and hasattr(value, "shape") else 0


def bytes_in_flight(graph: Graph, *, inputs: bool = True) -> list[NodeBytes]:
    """Count the memory at each node if every value is freed after its last use.

    Args:
        graph: With example values.
        inputs: Whether the graph's inputs count too.

    Returns:
        A row for each node, in order.
    """
    last = last_uses(graph)
    rows = []
    live = 0
    freed: Counter[Node] = Counter()
    for node in graph.nodes:
        parts = [user for user in node.users if _is_part(user)] or [node]
        counts = viewed(node) is None and not _is_part(node) and (inputs or node.op != "placeholder")
        sizes = {part: value_bytes(part) for part in parts} if counts else {}
        for part, size in sizes.items():
            freed[last[part]] += size
        live += sum(sizes.values())
        rows.append(NodeBytes(node.name, sum(sizes.values()), live))
        live -= freed[node]
    return rows


def _is_part(node: Node) -> bool:
    """Whether it takes one of several results that are no views."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, Node) and not value_bytes(source) and viewed(source) is None


def bytes_in_flight_csv(graph: Graph) -> str:
    """The rows of `bytes_in_flight` as CSV, under a header."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([NodeBytes._fields, *bytes_in_flight(graph)])
    return text.getvalue()


def saved_activations(forward: Graph, results: int) -> list[Node]:
    """Find the tensors that a forward graph keeps only for backward.

    Args:
        forward: Of ATen operations, with example values.
        results: How many of its outputs are the model's results. The others are saved for backward.

    Returns:
        The saved tensors, without inputs, results and their views, which live on anyway.
    """
    outputs = outputs_of(forward)
    returned = {base(node) for node in outputs[:results] if node is not None}
    return [
        node
        for node in dict.fromkeys(outputs[results:])
        if node is not None
        and isinstance(node.meta.get("val"), Tensor)
        and base(node).op == "call_function"
        and base(node) not in returned
    ]


def outputs_of(graph: Graph) -> list[Node | None]:
    """None stands for a constant."""
    values = graph.output_node().args[0]
    outputs = values if isinstance(values, list | tuple) else [values]
    return [output if isinstance(output, Node) else None for output in outputs]
