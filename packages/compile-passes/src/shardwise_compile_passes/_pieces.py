"""Cut a graph where communication may go: before a block's first use, after its last, and after a unit's gradients.

The pieces are compiled once. Gathers stay outside them, so the compiler can neither reorder a collective nor reuse a
gathered weight's memory, and a new plan needs no new kernels.
"""

from __future__ import annotations

import bisect
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ._analysis import base, outputs_of, real_uses, viewed

Boxed = Callable[[list[Any]], Any]  # It empties the list, so that each input is freed after its last use.


@dataclass
class Piece:
    module: GraphModule
    inputs: list[Node]  # Both are nodes of the graph that was cut.
    outputs: list[Node]
    run: Boxed | None = None


def cut(module: GraphModule, blocks: Mapping[Node, str], gradients: Mapping[Node, str]) -> list[Piece]:
    """`blocks` names the block of each sharded input, and `gradients` the group of each gradient."""
    graph = module.graph
    # Views of weights are taken anew in each piece, so that none outlives a release.
    copied = {n for n in graph.nodes if n.op == "get_attr" or (viewed(n) is not None and base(n) in blocks)}
    body = [node for node in graph.nodes if node.op.startswith("call_") and node not in copied]
    position = {node: index for index, node in enumerate(body)}
    starts = _starts(graph, position, blocks, gradients)
    home: dict[Node, int] = {}
    for node in body:  # A tuple cannot pass from one piece to another.
        source: Any = node.args[0] if node.target is operator.getitem else None
        if source is not None and isinstance(source.meta.get("val"), torch.Tensor):
            source = None
        home[node] = home[source] if source in home else bisect.bisect_right(starts, position[node])
    members: list[list[Node]] = [[] for _ in range(len(starts) + 1)]
    for node in body:
        members[home[node]].append(node)
    results = {node for node in outputs_of(graph) if node is not None}
    members[-1] += [node for node in graph.nodes if node in copied and node in results]
    return [_piece(module, nodes, copied, results) for nodes in members if nodes]


def boxed(module: GraphModule) -> Boxed:
    """The graph as it is, without a compiler."""
    graph = Graph()
    box = graph.placeholder("inputs")
    inputs = module.graph.find_nodes(op="placeholder")
    values = {node: graph.call_function(operator.getitem, (box, index)) for index, node in enumerate(inputs)}
    graph.call_method("clear", (box,))
    graph.output(graph.graph_copy(module.graph, values))
    return GraphModule(module, graph).forward


def _starts(
    graph: Graph, position: Mapping[Node, int], blocks: Mapping[Node, str], gradients: Mapping[Node, str]
) -> list[int]:
    """The places at which a piece other than the first begins."""
    if any(node.meta.get("unbacked_bindings") for node in graph.nodes):
        return []  # A size that depends on data is known only in the piece that computes it.
    uses = real_uses(graph)
    spans: defaultdict[str, list[int]] = defaultdict(list)
    for weight, name in blocks.items():
        spans[name] += [position[user] for user in uses[weight] if user in position]
    for gradient, name in gradients.items():
        if gradient in position:
            spans[name].append(position[gradient])
    used = [span for span in spans.values() if span]
    opens = {min(span) for span in used}
    closes = {max(span) for span in used}
    # Only a block that is done while another is yet to come is worth a cut. Otherwise both would be held anyway.
    starts = []
    done = None
    for index in sorted(opens | closes):
        if index in opens and done is not None:
            starts.append(done + 1)
            done = None
        if index in closes:
            done = index
    return starts


def _piece(module: GraphModule, nodes: list[Node], copied: set[Node], results: set[Node]) -> Piece:
    inside = set(nodes)
    pending = list(nodes)
    needed = {n: None for n in module.graph.find_nodes(op="placeholder") if isinstance(n.meta["val"], torch.SymInt)}
    while pending:
        for argument in pending.pop().all_input_nodes:
            if argument in copied and argument not in inside:
                inside.add(argument)
                pending.append(argument)
            elif argument not in inside:
                needed[argument] = None
    inputs = [node for node in module.graph.nodes if node in needed]
    outputs = [node for node in nodes if node in results or not inside.issuperset(node.users)]
    graph = Graph()
    values = {}
    for node in inputs:
        values[node] = graph.placeholder(node.name)
        values[node].meta["val"] = node.meta["val"]
    for node in module.graph.nodes:
        if node in inside:
            values[node] = graph.node_copy(node, values.__getitem__)
    graph.output(tuple(values[node] for node in outputs))
    return Piece(GraphModule(module, graph), inputs, outputs)
