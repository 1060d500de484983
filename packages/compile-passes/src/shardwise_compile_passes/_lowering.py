"""The one translation between graphs and plans: a graph's pieces as ops, and ops as the nodes of an FX graph."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node, map_arg

from ._analysis import outputs_of
from ._capture import CutGraph
from ._plan import Op
from ._runtime import Weight


def computations(source: CutGraph, weights: Mapping[int, Weight], call: str, graph: str, backward: bool) -> list[Op]:
    """One op for each piece. `call` prefixes the names of activations, which forward and backward share."""
    last = {node: piece for piece in source.pieces for node in (*piece.outputs, *piece.inputs)}
    names = {node: f"{call} {name}" for node, name in source.activations.items()}
    ops = []
    for piece in source.pieces:
        read = [weights[source.weights[node]].block for node in piece.inputs if node in source.weights]
        slots = [slot for node in piece.outputs for slot in source.gradients.get(node, ()) if slot in weights]
        touched = [node for node in (*piece.inputs, *piece.outputs) if node in source.activations]
        op = Op(
            "compute",
            _unique(read),
            graph,
            backward,
            gradients=_unique(weights[slot].unit for slot in slots),
            saves=_unique(names[n] for n in touched if n.op != "placeholder" and last[n] is piece),
            loads=_unique(names[n] for n in touched if n.op == "placeholder"),
        )
        ops.append(op)
    return ops


def lower(
    source: CutGraph,
    weights: Mapping[int, Weight],
    call: str,
    ops: Sequence[Op],
    states: Container[str],
    offloaded: Container[str],
) -> GraphModule:
    """A graph that takes (runtime, call, inputs). `offloaded` names the activations that forward has offloaded."""
    builder = _Builder(source, weights, call, offloaded)
    for op in ops:
        if op.kind == "compute":
            builder.compute()
        elif op.kind == "reduce":
            builder.reduce(op.items)
        elif op.kind == "free":
            builder.freed.update(op.items)
        elif op.kind == "offload":
            builder.offload([name for name in op.items if name not in states])
            if names := tuple(name for name in op.items if name in states):
                builder.call_runtime("offload_state", names)
        else:
            builder.call_runtime(op.kind, op.items)
    return builder.finish()


def box(*values: Any) -> list[Any]:
    """As a node of its own this is the last use of its arguments, which leaves the piece their only owner."""
    return list(values)


def laid_out(weight: Tensor, stride: tuple[int, ...]) -> Tensor:
    """A copy with the strides that were traced. No guard sees those of a released weight."""
    return weight.new_empty_strided(weight.shape, stride).copy_(weight.detach())


class _Builder:
    def __init__(self, source: CutGraph, weights: Mapping[int, Weight], call: str, offloaded: Container[str]) -> None:
        self._source = source
        self._weights = weights
        self._offloaded = offloaded
        self._names = {node: f"{call} {name}" for node, name in source.activations.items()}
        self._graph = graph = Graph()
        self._runtime = graph.placeholder("runtime")
        self._call = graph.placeholder("call")
        inputs = graph.placeholder("inputs")
        self._values: dict[Node, Node] = {}
        for index, node in enumerate(source.module.graph.find_nodes(op="placeholder")):
            if node not in source.weights and node is not source.call_id:
                self._values[node] = graph.create_node(
                    "call_function", operator.getitem, (inputs, index), name=node.name
                )
        graph.call_method("clear", (inputs,))
        self._done = 0
        self._restored: set[Node] = set()
        self._replaced: dict[int, Node] = {}  # Outputs, by position.
        self.freed: set[str] = set()

    def call_runtime(self, method: str, *arguments: Any) -> Node:
        return self._graph.call_method(method, (self._runtime, *arguments))

    def compute(self) -> None:
        piece = self._source.pieces[self._done]
        inputs = [self._input(node) for node in piece.inputs]
        held = [self._values[n] for n in piece.inputs if n in self._names and self._names[n] not in self.freed]
        results = self._graph.call_method(
            "compute", (self._call, self._done, self._graph.call_function(box, tuple(inputs)), *held)
        )
        for index, node in enumerate(piece.outputs):
            self._values[node] = self._graph.create_node(
                "call_function", operator.getitem, (results, index), name=node.name
            )
        self._done += 1

    def reduce(self, units: Container[str]) -> None:
        for node, slots in self._source.gradients.items():
            if node not in self._values:  # No piece has made it yet.
                continue
            for slot in slots:
                if slot in self._weights and self._weights[slot].unit in units and slot not in self._replaced:
                    self._replaced[slot] = self.call_runtime("reduce", self._param(slot), self._values[node])

    def offload(self, names: Container[str]) -> None:
        for index, node in enumerate(outputs_of(self._source.module.graph)):
            if node in self._values and node in self._names and node.op != "placeholder" and self._names[node] in names:
                self._replaced[index] = self.call_runtime("offload", self._names[node], self._values[node])

    def finish(self) -> GraphModule:
        source = self._source
        call_id = self._graph.call_method("call_id", (self._call,)) if source.call_id and source.call_id.users else None

        def value(node: Node) -> Any:  # Backward gathers its weights anew, so they are not saved.
            return call_id if node is source.call_id or node in source.weights else self._values[node]

        outputs: Any = source.module.graph.output_node().args[0]
        self._graph.output(tuple(self._replaced.get(i) or map_arg(output, value) for i, output in enumerate(outputs)))
        return GraphModule(nn.Module(), self._graph)

    def _param(self, slot: int) -> Node:
        return self._graph.call_method("param", (self._call, slot))

    def _input(self, node: Node) -> Node:
        if node in self._source.weights:
            slot = self._source.weights[node]
            traced = node.meta["val"].stride()
            weight = self.call_runtime("read", self._param(slot))
            same = tuple(self._weights[slot].stride or traced) == traced
            return weight if same else self._graph.call_function(laid_out, (weight, traced))
        if node.op == "placeholder" and self._names.get(node, "") in self._offloaded and node not in self._restored:
            self._restored.add(node)
            self._values[node] = self.call_runtime("restore", self._values[node])
        return self._values[node]


def _unique(names: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name in names if name is not None))
