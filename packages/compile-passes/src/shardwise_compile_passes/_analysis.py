"""Facts about a graph of ATen operations whose nodes carry example values, as `make_fx` and AOTAutograd give them."""

from __future__ import annotations

import csv
import io
import operator
from collections import Counter
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from . import _torch_private


class NodeBytes(NamedTuple):
    name: str
    allocated: int  # By this node.
    in_flight: int  # While it runs, with its inputs and its result.


def viewed(node: Node) -> Node | None:
    """The node whose memory this one's value shares, if it is a view."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, Node):
        return None
    if node.target is operator.getitem:
        return source if viewed(source) is not None else None
    return source if _torch_private.returns_alias(node.target) else None


def base(node: Node) -> Node:
    """The node that made the memory behind this one's value."""
    while (source := viewed(node)) is not None:
        node = source
    return node


def real_uses(graph: Graph) -> dict[Node, list[Node]]:
    """Find who reads each value, directly or through a view. Taking a view is not a use.

    Args:
        graph: Of ATen operations.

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
        graph: Of ATen operations.

    Returns:
        For each node, its last reader, or itself if it has none.
    """
    return {node: users[-1] if users else node for node, users in real_uses(graph).items()}


def value_bytes(node: Node) -> int:
    """The size of a node's tensor. A dynamic dimension counts with the size that it was traced with."""
    value = node.meta.get("val")
    return _torch_private.example_size(value.numel()) * value.element_size() if isinstance(value, Tensor) else 0


def bytes_in_flight(graph: Graph, *, inputs: bool = True) -> list[NodeBytes]:
    """Count the memory at each node if every value is freed after its last use.

    Args:
        graph: Of ATen operations, with example values.
        inputs: Whether the graph's inputs count too.

    Returns:
        A row for each node, in order.
    """
    last = last_uses(graph)
    rows = []
    live = 0
    freed: Counter[Node] = Counter()
    for node in graph.nodes:
        parts = [user for user in node.users if user.target is operator.getitem] or [node]
        counts = viewed(node) is None and node.target is not operator.getitem and (inputs or node.op != "placeholder")
        sizes = {part: value_bytes(part) for part in parts} if counts else {}
        for part, size in sizes.items():
            freed[last[part]] += size
        live += sum(sizes.values())
        rows.append(NodeBytes(node.name, sum(sizes.values()), live))
        live -= freed[node]
    return rows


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
