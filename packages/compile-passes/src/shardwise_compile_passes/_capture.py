"""From a graph that torch.compile traced to a forward and a backward graph, in compiled pieces."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from . import _torch_private
from ._analysis import base, outputs_of, saved_activations, value_bytes, viewed
from ._pieces import Boxed, Piece, boxed, cut
from ._rewriting import Rewrite, TracedGraph, calls_python, rewrite, rewritten_nodes
from ._runtime import Weight

_CASTS = ("aten._to_copy.default", "prims.convert_element_type.default")


class UnsupportedGraphError(Exception):
    """The graph must run eagerly, where a parameter gathers itself."""


@dataclass
class CutGraph:
    """The forward or the backward graph, in pieces. A slot is a position among the inputs of the traced graph."""

    module: GraphModule
    pieces: list[Piece]
    weights: dict[Node, int]  # The inputs that stand for sharded weights, with their slots.
    gradients: dict[Node, list[int]] = field(default_factory=dict)
    activations: dict[Node, str] = field(default_factory=dict)
    call_id: Node | None = None  # A saved value that tells backward which call it belongs to.


@dataclass(frozen=True)
class Compiler:
    """Any of torch.compile's backends, for the pieces. `options` are Inductor's."""

    backend: str | Callable[..., Any] = "inductor"
    options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, module: GraphModule) -> Boxed:
        if self.backend in ("eager", "aot_eager"):
            return boxed(module)
        inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        if self.backend == "inductor":
            lowerable = _for_inductor(module, inputs)
            return boxed(module) if lowerable is None else _torch_private.inductor(lowerable, inputs, self.options)
        compiled = _torch_private.find_backend(self.backend)(module, inputs)
        return lambda values: compiled(*values)


def _for_inductor(module: GraphModule, inputs: Sequence[Any]) -> GraphModule | None:
    changed = rewritten_nodes(module)
    if not changed:
        return module
    lowerable = None if any(map(calls_python, changed)) else _torch_private.decomposed(module, inputs)
    if lowerable is None:
        message = "A piece of a graph runs without Inductor, because a pass added Python code or an edit in place."
        logging.getLogger("shardwise").warning(message)
    return lowerable


class Capture:
    """One traced graph. It serves every module that passes its guards, so it knows weights only by their slots."""

    def __init__(
        self,
        weights: Mapping[int, Weight],
        compile_piece: Callable[[GraphModule], Boxed],
        number: int,
        rewrites: Sequence[tuple[str, Rewrite]],
    ) -> None:
        self._number = number
        self._rewrites = rewrites
        self._params: dict[int, torch.Tensor] = {}  # Only while it is compiled, since torch's caches keep this object.
        self._weights = weights
        self._compile_piece = compile_piece
        self._sharded = {slot for slot, weight in weights.items() if weight.stride is not None}
        self.forward: CutGraph
        self.backward: CutGraph | None = None
        self._inputs = 0

    def compile(
        self, traced: GraphModule, examples: Sequence[Any], run_forward: Boxed, run_backward: Boxed, decompose: bool
    ) -> Callable[..., Any]:
        """The traced graph as a differentiable function, whose forward and backward are run by the given functions."""
        self._inputs = len(examples)
        inputs = list(examples)
        for slot, weight in self._weights.items():
            inputs[slot] = _torch_private.fake_like(examples[slot], weight.stride)

        def forward(module: GraphModule, _: Any) -> Boxed:
            if self._sharded & _torch_private.edited_or_returned_inputs():
                raise UnsupportedGraphError("it edits or returns a sharded weight")
            if self.backward is None:
                slots = self._slots(module)
                module = self._rewritten(module, len(outputs_of(module.graph)), has_backward=False)
                self.forward = self._cut(module, slots, {})
            for piece in self.forward.pieces:
                piece.run = self._compile_piece(piece.module)
            return _torch_private.mark_boxed(run_forward)

        def backward(*_: Any) -> Boxed:
            if self.backward is not None:
                for piece in self.backward.pieces:
                    piece.run = piece.run or self._compile_piece(piece.module)
            return _torch_private.mark_boxed(run_backward)

        self._params = {slot: examples[slot] for slot in self._weights}
        try:
            return _torch_private.differentiate(traced, inputs, forward, backward, self._partition, decompose)
        finally:
            self._params = {}

    def _rewritten(
        self, module: GraphModule, results: int, *, is_backward: bool = False, has_backward: bool = True
    ) -> GraphModule:
        graph = TracedGraph(module, self._number, is_backward, has_backward, results, self._params)
        return rewrite(graph, self._rewrites)

    def _slots(self, module: GraphModule) -> dict[str, int]:
        inputs = [node for node in module.graph.find_nodes(op="placeholder") if "tangent" not in node.name]
        if len(inputs) != self._inputs:
            raise UnsupportedGraphError("it has tensor subclasses, side effects or edited aliases among its inputs")
        return {node.name: slot for slot, node in enumerate(inputs)}

    def _partition(self, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        slots = self._slots(joint)
        derived = {node for node in joint.graph.nodes if slots.get(node.name) in self._sharded}
        for node in joint.graph.nodes:  # Saving a view or a cast of a weight would keep the weight unsharded.
            if viewed(node) in derived or (str(node.target) in _CASTS and node.args[0] in derived):
                derived.add(node)
                _torch_private.must_recompute(node)
        forward, backward = _torch_private.partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
        if len(forward.graph.find_nodes(op="placeholder")) != self._inputs:
            raise UnsupportedGraphError("it carries random state of its own")
        known_as = [node.name if node else None for node in outputs_of(forward.graph)]  # To the inputs of backward.
        forward = self._rewritten(forward, num_fwd_outputs)
        backward = self._rewritten(backward, num_fwd_outputs, is_backward=True)
        gradients: dict[Node, list[int]] = {}
        for slot, node in enumerate(outputs_of(backward.graph)):
            if node is not None and slot in self._weights:
                gradients.setdefault(node, []).append(slot)
        self.forward = self._cut(forward, slots, {})
        self.backward = self._cut(backward, slots, gradients)
        movable = _movable(forward, num_fwd_outputs)
        saved = zip(outputs_of(forward.graph), known_as, strict=True)
        self.forward.activations = {node: name for node, name in saved if node in movable and node and name}
        names = set(self.forward.activations.values())
        self.backward.activations = {n: n.name for n in backward.graph.find_nodes(op="placeholder") if n.name in names}
        self.forward.call_id, self.backward.call_id = _add_call_id(forward, backward, num_fwd_outputs)
        return forward, backward

    def _cut(self, module: GraphModule, slots: Mapping[str, int], gradients: dict[Node, list[int]]) -> CutGraph:
        inputs = module.graph.find_nodes(op="placeholder")
        weights = {node: slots[node.name] for node in inputs if slots.get(node.name) in self._sharded}
        blocks = {node: str(self._weights[slot].block) for node, slot in weights.items()}
        # Beside sharded weights, the few small ones that stay unsharded are not worth a cut.
        groups = {
            node: str(self._weights[slot].block or self._weights[slot].unit)
            for node, (slot, *_) in gradients.items()
            if slot in self._sharded or not self._sharded
        }
        return CutGraph(module, cut(module, blocks, groups), weights, gradients)


def remove_marker(traced: GraphModule, marker: Callable[..., Any] | None) -> None:
    """Make each call of `marker` stand for its argument."""
    for module in traced.modules():
        if isinstance(module, GraphModule):
            for node in [node for node in module.graph.nodes if node.target is marker]:
                node.replace_all_uses_with(node.args[0])
                module.graph.erase_node(node)
            module.recompile()


def _movable(forward: GraphModule, results: int) -> list[Node]:
    """Saved activations that are alone in their memory and fill it, so that moving one frees it."""
    saved = saved_activations(forward.graph, results)
    sharing = Counter(map(base, saved))
    return [
        node
        for node in saved
        if sharing[base(node)] == 1
        and value_bytes(node) == value_bytes(base(node))
        and _torch_private.is_dense(node.meta["val"])
    ]


def _add_call_id(forward: GraphModule, backward: GraphModule, results: int) -> tuple[Node, Node]:
    """Save one more tensor, ahead of the others. Backward takes its saved sizes first, and then the tensors."""
    output = forward.graph.output_node()
    with forward.graph.inserting_before(output):
        made = forward.graph.call_function(torch.ops.aten.empty.memory_format, ([2],), {"dtype": torch.int64})
    values: Any = output.args[0]
    output.args = ((*values[:results], made, *values[results:]),)
    inputs = backward.graph.find_nodes(op="placeholder")
    first = next(node for node in inputs if isinstance(node.meta["val"], torch.Tensor))
    with backward.graph.inserting_before(first):
        taken = backward.graph.placeholder("call_id")
    made.meta["val"] = taken.meta["val"] = _torch_private.fake_like(torch.empty(2, dtype=torch.int64, device="cpu"))
    forward.recompile()
    backward.recompile()
    return made, taken
