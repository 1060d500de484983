"""Facts about an FX graph. They are exact for ATen operations; elsewhere, what may be a view counts as one."""

from __future__ import annotations

import csv
import io
import math
import operator
import re
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import Graph, Node, map_arg

from . import _torch_private

# Methods and attributes of a tensor that may give its own memory, and have no operator of their name.
_MAY_VIEW = frozenset(
    {"T", "H", "data", "cpu", "cuda", "type", "float", "double", "half", "bfloat16", "long", "int", "bool"}
)
# Calls that may give the memory of their first argument, or of every one, though no schema says so.
_MAY_PASS_ON = frozenset({"type_as", "sum_to_size", "unsafe_chunk", "as_tensor", "asarray", "pos", "positive"})
_MAY_PASS_ON_ALL = frozenset({"broadcast_tensors", "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d"})
_VIEWING_MODULES = (nn.Identity, nn.Flatten, nn.Unflatten)
_DROPOUT = re.compile(r"(feature_?)?(alpha_?)?dropout(\dd)?", re.IGNORECASE)  # As a function or as a module.
_IN_PLACE = frozenset(
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
)


class NodeBytes(NamedTuple):
    name: str
    allocated: int  # By this node.
    in_flight: int  # While it runs, with its inputs and its result.


def example_value(node: Node) -> Any:
    """What `make_fx`, AOTAutograd or Dynamo has noted of its value, or None."""
    return node.meta.get("val", node.meta.get("example_value"))


def viewed(node: Node) -> Node | None:
    """The node whose memory this one's value shares, if it is a view or the result of an edit in place."""
    return next(iter(_sources(node)), None)


def _sources(node: Node) -> list[Node]:
    """All whose memory it shares. Only a call with several results has more than one."""
    if not node.op.startswith("call_"):
        return []
    is_operator = _torch_private.is_operator(node.target)
    if is_operator and (stated := _torch_private.aliased_arguments(node)):
        return _nodes_in(stated)
    if written := _nodes_in(node.kwargs.get("out")):
        return written
    first = _nodes_in(node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("self")))[:1]
    if first and node.target is operator.getitem and not isinstance(given := example_value(first[0]), Tensor):
        kind = first[0].meta.get("type", Tensor)  # ShapeProp notes it.
        is_tuple = given is not None or not issubclass(kind, Tensor) or _torch_private.is_operator(first[0].target)
        return [] if is_tuple and viewed(first[0]) is None else first
    if _is_idle_dropout(node):  # Its example is a copy, though its value is none.
        return first
    name = _name(node)
    if name in _MAY_PASS_ON_ALL or (name == "einsum" and len(node.all_input_nodes) == 1):
        likely = node.all_input_nodes
    else:
        likely = first if name in _MAY_PASS_ON or (not is_operator and _may_view(node)) else []
    if not (results := _example_tensors(node)):
        return likely
    return [
        source
        for source in (likely if is_operator else node.all_input_nodes)
        if (_share_memory(results, given) if (given := _example_tensors(source)) else source in likely)
    ]


def _may_view(node: Node) -> bool:
    """For a call in Python's terms, as `symbolic_trace` and Dynamo record it."""
    if node.op == "call_module":
        module = _module(node)
        return isinstance(module, _VIEWING_MODULES) or bool(getattr(module, "inplace", False))
    if node.target is operator.getitem or node.target in _IN_PLACE or node.kwargs.get("inplace"):
        return True
    return _name(node) in _MAY_VIEW or _torch_private.may_return_alias(_name(node))


def _is_idle_dropout(node: Node) -> bool:
    if not _DROPOUT.fullmatch(_name(node)):
        return False
    if (module := _module(node)) is not None:
        return not module.training or vars(module).get("p") == 0
    given = dict(zip(("input", "p", "train"), node.args, strict=False)) | node.kwargs
    training = given.get("train", given.get("training", "alpha" not in _name(node)))
    return training is not True or bool(given.get("p") == 0)


def _module(node: Node) -> nn.Module | None:
    owner = node.graph.owning_module
    return owner.get_submodule(str(node.target)) if owner is not None and node.op == "call_module" else None


def _name(node: Node) -> str:
    """Of the function, operator, method or attribute, or of the module's class."""
    if node.op == "call_module":
        return type(_module(node)).__name__
    name = node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target)
    return str(name).partition(".")[0]


def _nodes_in(argument: Any) -> list[Node]:
    nodes: list[Node] = []
    map_arg(argument, nodes.append)
    return nodes


def _example_tensors(node: Node) -> list[Tensor]:
    value = example_value(node)
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor)]


def _share_memory(some: list[Tensor], others: list[Tensor]) -> bool:
    return any(_torch_private.share_memory(one, other) for one in some for other in others)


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
    sources = {node: _sources(node) for node in graph.nodes}
    for node in graph.nodes:
        read = [argument for argument in node.all_input_nodes if argument not in sources[node]]
        while read:
            if node not in uses[value := read.pop()]:
                uses[value][node] = None
                read += sources[value]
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
        ends = (last[user] if node in _sources(user) else user for user in node.users)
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
