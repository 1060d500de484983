"""Passes that see a traced graph before it is cut, to analyse it or to rewrite its computation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from . import _torch_private
from ._analysis import base, outputs_of
from ._plan import PlanError

_REWRITTEN = "shardwise_rewritten"
_KNOWN_MODULES = ("torch", "_operator", "builtins", "math")


@dataclass(frozen=True)
class TracedGraph:
    """What a pass over graphs gets. One graph serves all layers of a kind, and has no communication in it.

    Attributes:
        module: Of ATen operations, with an example in each node's `meta["val"]`.
        number: The same for a forward graph and its backward graph.
        is_backward: Which of the two it is.
        has_backward: False for a forward graph that needs no gradients.
        results: How many outputs of forward are not just saved for backward.
        weights: The parameters with which it was traced, by their position among the inputs of forward.
    """

    module: GraphModule
    number: int
    is_backward: bool
    has_backward: bool
    results: int
    weights: Mapping[int, Tensor]


Rewrite = Callable[[TracedGraph], GraphModule | None]  # It edits the module in place, or returns another.


def rewrite(graph: TracedGraph, passes: Iterable[tuple[str, Rewrite]]) -> GraphModule:
    """Apply named passes in order, and give the nodes that they change new examples.

    Raises:
        PlanError: A pass left a graph that cannot stand for the one that it got.
    """
    for name, function in passes:
        before = _Before(graph.module)
        with _torch_private.real_tensors():
            result = _torch_private.intercepted(function)(graph)  # FX's proxies need it.
        module = graph.module if result is None else result
        try:
            before.adapt(module)
        except PlanError as error:
            raise PlanError(f"The pass {name} made a graph that cannot run: {error}.") from error.__cause__
        graph = dataclasses.replace(graph, module=module)
    return graph.module


def rewritten_nodes(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.meta.get(_REWRITTEN)]


def calls_python(node: Node) -> bool:
    """Whether it runs the user's own code, which a compiler may not drop or trace."""
    if node.op != "call_function":
        return node.op == "call_module"
    return (getattr(node.target, "__module__", None) or "").partition(".")[0] not in _KNOWN_MODULES and (
        not _torch_private.is_operator(node.target)
    )


class _Before:
    """A graph as it was before a pass. Nodes go by their names, which a copy of the graph keeps."""

    def __init__(self, module: GraphModule) -> None:
        nodes = module.graph.nodes
        self._calls = {node.name: _call(node) for node in nodes}
        self._metas = {node.name: dict(node.meta) for node in nodes}
        self._inputs = [node.name for node in module.graph.find_nodes(op="placeholder")]
        self._layouts = [_layout(node and node.meta.get("val")) for node in outputs_of(module.graph)]
        self._sharing = _sharing(module)

    def adapt(self, module: object) -> None:
        if not isinstance(module, GraphModule):
            raise PlanError(f"it returned a {type(module).__name__}, and must return a GraphModule or None")
        try:
            module.graph.lint()
        except RuntimeError as error:
            raise PlanError(str(error).splitlines()[0]) from None
        if [node.name for node in module.graph.find_nodes(op="placeholder")] != self._inputs:
            raise PlanError("it changed the inputs, which must keep their names and their order")
        self._make_examples(module)
        layouts = [_layout(node and node.meta.get("val")) for node in outputs_of(module.graph)]
        if len(layouts) != len(self._layouts):
            raise PlanError(f"it has {len(layouts)} outputs in place of {len(self._layouts)}")
        for index, (now, then) in enumerate(zip(layouts, self._layouts, strict=True)):
            if now != then:
                raise PlanError(f"output {index} must keep its dtype, shape and strides, {then}, but has {now}")
        self._separate_outputs(module)
        module.recompile()

    def _make_examples(self, module: GraphModule) -> None:
        interpreter = Interpreter(module)
        altered: set[Node] = set()  # Their examples are not laid out as they were.
        for node in module.graph.nodes:
            meta = self._metas.get(node.name, {})
            is_same = self._calls.get(node.name) == _call(node) and altered.isdisjoint(node.all_input_nodes)
            if is_same or node.op in ("placeholder", "output"):
                node.meta = {**meta, **node.meta, **({"val": meta["val"]} if "val" in meta else {})}
            else:
                node.meta[_REWRITTEN] = True
                node.meta["val"] = _example(node, interpreter, is_new=not meta)
                if _layout(node.meta["val"]) != _layout(meta.get("val")):
                    altered.add(node)
            is_subgraph = node.op == "get_attr" and "val" not in node.meta
            interpreter.env[node] = interpreter.fetch_attr(str(node.target)) if is_subgraph else node.meta.get("val")

    def _separate_outputs(self, module: GraphModule) -> None:
        """Autograd, and the lowering, count on what shares memory. So an output that has come to share is copied."""
        graph = module.graph
        output = graph.output_node()
        values: Any = output.args[0]
        values = list(values)
        for index, (now, then) in enumerate(zip(_sharing(module), self._sharing, strict=True)):
            if now != then and then == index and isinstance(example := values[index].meta["val"], Tensor):
                with graph.inserting_before(output):
                    values[index] = graph.call_function(torch.ops.aten.clone.default, (values[index],))
                with _torch_private.fake_tensors():
                    values[index].meta["val"] = example.clone()
        output.args = (tuple(values),)


def _example(node: Node, interpreter: Interpreter, *, is_new: bool) -> Any:
    if calls_python(node) and (not node.users or (is_new and "val" in node.meta)):
        return node.meta.get("val")
    try:
        with _torch_private.fake_tensors():
            return _torch_private.as_fake(interpreter.run_node(node))
    except Exception as error:
        cure = ". If it needs real values, give its node an example in meta['val']" if calls_python(node) else ""
        raise PlanError(f"its node {node.name} fails on tensors without values ({error}){cure}") from error


def _call(node: Node) -> tuple[Any, ...]:
    return node.op, node.target, repr(node.args), repr(node.kwargs)


def _layout(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_layout(each) for each in value]
    if not isinstance(value, Tensor):
        return type(value).__name__
    shape = tuple(map(_torch_private.example_size, value.shape))
    strides = map(_torch_private.example_size, value.stride())
    return value.dtype, shape, tuple(stride if size > 1 else 1 for size, stride in zip(shape, strides, strict=True))


def _sharing(module: GraphModule) -> list[str | int | None]:
    """For each output, the input that it views, or else the first output with the same memory."""
    owners: dict[Node, str | int] = {node: node.name for node in module.graph.find_nodes(op="placeholder")}
    outputs = enumerate(outputs_of(module.graph))
    return [None if node is None else owners.setdefault(base(node), index) for index, node in outputs]
