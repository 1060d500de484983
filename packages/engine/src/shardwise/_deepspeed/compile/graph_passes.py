"""Lets a pass in DeepSpeed's form, a function of a graph module and seven more arguments, stand in a schedule."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

import shardwise_compile_passes as passes
from shardwise._deepspeed.compile.graphs import get_input_nodes, own_bytes
from shardwise_compile_passes import Pass, PlanError, TracedGraph

_ARGUMENTS = 8  # gm, graph_id, graph_order, profiling_results, create_inputs_fn, mem_budget, param_manager, bwd
_HANDLE = "get_deepcompile_handle"
_TIMES = ("device_time", "wall_time")
_CAPABILITIES = {"z3_gather_release": "gathers", "opt_states_evicted": passes.offload_all_states.name}


class GraphParam:
    """A parameter among a graph's inputs. Other layers run the same graph with theirs."""

    def __init__(self, node: Node, param: Tensor) -> None:
        example = node.meta["val"]
        self.node = node
        self.name = node.name
        self.shape = example.shape
        self.dtype = example.dtype
        self.device = example.device
        self.numel = example.numel()
        self._param = weakref.ref(param)  # Torch's caches keep the passes.

    @property
    def param(self) -> Tensor | None:
        return self._param()


class ParamManager:
    """What a pass finds in `param_manager[graph_id]`."""

    def __init__(self, graph: TracedGraph) -> None:
        inputs = get_input_nodes(graph.module.graph)
        self._slots = {inputs[slot].name: slot for slot in graph.weights}
        self.params = {inputs[slot].name: GraphParam(inputs[slot], param) for slot, param in graph.weights.items()}
        self.param_names = list(self.params)
        self.ds_ids = {name: getattr(graph.weights[slot], "ds_id", slot) for name, slot in self._slots.items()}
        self.param_indices = [(slot, self.ds_ids[name], self.params[name].shape) for name, slot in self._slots.items()]

    def get_bwd_mapping(self, bw_graph: Graph) -> tuple[list[Node], dict[str, Node | None]]:
        """The parameters among the inputs of backward, and the node of each parameter's gradient."""
        gradients: Any = bw_graph.output_node().args[0]
        inputs = [node for node in get_input_nodes(bw_graph) if node.name in self.params]
        return inputs, {name: gradients[slot] for name, slot in self._slots.items()}


class ProfilingResult:
    """What a pass finds in `profiling_results[graph_id]`. Each list is made when it is read, with a row for each node.

    Memory is counted from the graph: (name, bytes alive, bytes added, peak). Times are taken by running it on random
    inputs: (name, milliseconds, milliseconds).
    """

    fwd_mem_complete = True
    bwd_mem_complete = True

    def __init__(self, graph: TracedGraph, manager: ParamManager) -> None:
        self.needs_backward = graph.has_backward
        self.num_fwd_outputs = graph.results
        self.param_indices = manager.param_indices
        self.fwd_graph = graph.module.graph
        self.bwd_graph: Graph | None = None

    fwd_tensor_sizes = property(lambda self: _sizes(self.fwd_graph))
    bwd_tensor_sizes = property(lambda self: _sizes(self.bwd_graph))
    fwd_mem = property(lambda self: _memory(self.fwd_graph))
    bwd_mem = property(lambda self: _memory(self.bwd_graph))
    fwd_time = property(lambda self: _times(self.fwd_graph))
    bwd_time = property(lambda self: _times(self.bwd_graph))


class GraphPasses:
    """One engine's passes by name, and what they know of its graphs."""

    def __init__(self, built_in: Mapping[str, Pass]) -> None:
        self.named: dict[str, Callable[..., Any]] = dict(built_in)
        self._wrapped: list[tuple[object, Pass]] = []  # Entries of a schedule share one, or each would compile anew.
        self._results: dict[int, ProfilingResult] = {}
        self._managers: dict[int, ParamManager] = {}

    def register(self, name: str, function: Callable[..., Any], contract: Any) -> None:
        """`contract` has `requires`, `provides` and `conflicts_with`, or is None."""
        terms: dict[str, Any] = {}
        if contract is not None:
            others = (getattr(self.named.get(other), "name", other) for other in contract.conflicts_with)
            terms = {"needs": _ours(contract.requires), "gives": _ours(contract.provides), "conflicts": set(others)}
        if _takes_graphs(function):
            self.named[name] = self._wrap(function, name, **terms)
        elif terms:
            self.named[name] = passes.compile_pass(**terms | {"gives": terms["gives"] | {name}})(function)
        else:
            self.named[name] = function

    def translate(self, schedule: Iterable[Any]) -> list[Any]:
        """The schedule with our form of each pass in DeepSpeed's. What is malformed is left for its reader to name."""
        return [
            (entry[0], [self._translate_pass(each) for each in entry[1]])
            if isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], list | tuple)
            else entry
            for entry in schedule
        ]

    def _translate_pass(self, item: Any) -> Any:
        if not callable(item) or not _takes_graphs(item):
            return item
        known = (wrapped for function, wrapped in reversed(self._wrapped) if function == item)
        return next(known, None) or self._wrap(item, _name(item))

    def _wrap(self, function: Callable[..., Any], name: str, **terms: Any) -> Pass:
        if needed := next(_native_names(function), None):
            raise _refusal(name, needed)
        wrapped = passes.graph_pass(functools.partial(self._call, function, name), name, **terms)
        self._wrapped.append((function, wrapped))
        return wrapped

    def _call(self, function: Callable[..., Any], name: str, graph: TracedGraph) -> GraphModule | None:
        module = graph.module
        if graph.is_backward:
            self._results[graph.number].bwd_graph = module.graph
        else:
            self._managers[graph.number] = manager = ParamManager(graph)
            self._results[graph.number] = ProfilingResult(graph, manager)
        for node, row in zip(module.graph.nodes, passes.bytes_in_flight(module.graph), strict=True):
            node.meta.pop("tensor_size", None)
            node.meta |= {"tensor_size": own_bytes(node), "alloc_mem": row.allocated, "max_mem": row.allocated}
        if any(repr(key) in repr(code.co_consts) for code in _codes(function) for key in _TIMES):  # Also in a tuple.
            _times(module.graph)
        order = [(number, result.needs_backward) for number, result in self._results.items()]
        make_inputs = functools.partial(_inputs, module.graph)
        arguments = (module, graph.number, order, self._results, make_inputs, 0.0, self._managers, graph.is_backward)
        try:
            result: GraphModule | None = function(*arguments[: _most_arguments(function)])
        except (AttributeError, ImportError, KeyError, TypeError) as error:
            if (explained := _explain(name, str(error))) is None:
                raise
            raise explained from error
        for node in (result if isinstance(result, GraphModule) else module).graph.nodes:
            if str(node.target).startswith("dc.") and node.op == "call_function":
                raise _refusal(name, f"torch.ops.{node.target}")
        return result


def _takes_graphs(function: Callable[..., Any]) -> bool:
    """Whether it names its first argument as a graph module, or takes too many to be a function of a plan."""
    if isinstance(function, Pass):
        return False
    try:
        first = next(iter(inspect.signature(function).parameters.values()))
    except (ValueError, StopIteration):
        return False
    if first.name in ("gm", "graph_module") or "GraphModule" in str(first.annotation):
        return True
    return first.name != "plan" and first.kind != first.VAR_POSITIONAL and _most_arguments(function) == _ARGUMENTS


def _most_arguments(function: Callable[..., Any]) -> int:
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return _ARGUMENTS
    return min(sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds), _ARGUMENTS)


def _codes(function: Callable[..., Any]) -> list[CodeType]:
    """Its own code, and that of the functions inside it."""
    function = inspect.unwrap(getattr(function, "func", function))
    own = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    codes = [own] if own else []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def _native_names(function: Callable[..., Any]) -> Iterator[str]:
    """What its own code uses of DeepSpeed's native library. A use in what it calls shows when it runs."""
    for code in _codes(function):
        names = [str(step.argval) for step in dis.get_instructions(code) if step.opcode in dis.hasname]
        if _HANDLE in names:
            yield f"{_HANDLE}()"
        for index, pair in enumerate(itertools.pairwise(names)):
            if pair == ("ops", "dc"):
                yield ".".join(["torch", *names[index : index + 3]])


def _explain(name: str, error: str) -> PlanError | None:
    """For the errors of a pass that counts on what is only in DeepSpeed."""
    if _HANDLE in error or "'dc' object" in error:
        return _refusal(name, _HANDLE if _HANDLE in error else "torch.ops.dc")
    if error.startswith("Pass.__call__()"):
        return PlanError(f"The pass {name} calls a built-in pass, which works on a Plan. List both in the schedule.")
    if error in map(repr, _TIMES):
        return PlanError(f"The pass {name} reads {error}, which nodes have once it has read fwd_time or bwd_time.")
    return None


def _refusal(name: str, needed: str) -> PlanError:
    return PlanError(
        f"The pass {name} needs {needed}, which is part of DeepSpeed's native library. Here graphs hold only "
        "computation. To move gathers, reductions or offloading, write a pass over a Plan: see docs/compile.md."
    )


def _name(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def _ours(capabilities: Iterable[str]) -> set[str]:
    return {_CAPABILITIES.get(name, name) for name in capabilities}


def _inputs(graph: Graph) -> tuple[Any, ...]:
    return tuple(passes.materialize(node.meta["val"]) for node in get_input_nodes(graph))


def _sizes(graph: Graph | None) -> list[tuple[str, int]]:
    return [] if graph is None else [(node.name, own_bytes(node)) for node in graph.nodes]


def _memory(graph: Graph | None) -> list[tuple[str, int, int, int]]:
    rows = [] if graph is None else passes.bytes_in_flight(graph)
    return [(row.name, row.in_flight, row.allocated, row.in_flight) for row in rows]


def _times(graph: Graph | None) -> list[tuple[str, float, float]]:
    """They are kept in the nodes, as DeepSpeed keeps them."""
    if graph is None or graph.owning_module is None:
        return []
    if not all("device_time" in node.meta for node in graph.nodes):
        inputs = _inputs(graph)
        devices = [each.device for each in inputs if isinstance(each, Tensor) and not each.is_cpu]
        rows = passes.profile_graph(graph.owning_module, *inputs, device=next(iter(devices), torch.device("cpu")))
        seconds = {row.name: row.seconds for row in rows}
        for node in graph.nodes:
            node.meta |= dict.fromkeys(_TIMES, 1000 * seconds.get(node.name, 0.0))
    return [(node.name, node.meta["device_time"], node.meta["wall_time"]) for node in graph.nodes]
