"""The backend for torch.compile: it captures graphs, and runs each call of one as the current plan says."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from . import _torch_private
from ._analysis import value_bytes
from ._capture import Capture, Compiler, CutGraph, UnsupportedGraphError, remove_marker
from ._debug import DebugLog
from ._lowering import computations, lower
from ._pieces import Boxed
from ._plan import Op, Plan
from ._profile import Profiler
from ._runtime import Runtime, Weight
from ._schedule import Pass, rewrites, run_passes

_COUNTED_CALLS = 64  # Of one graph in a micro-batch, so that forwards alone cannot add sites without end.


class Backend:
    """Give it to `torch.compile`.

    Args:
        runtime: What the graphs call to gather, release, reduce and offload.
        passes: Until `adopt`. A graph that no plan covers gets those that need no profile, applied to it alone.
        backend: Any of torch.compile's, for the pieces of each graph.
        options: Inductor's.
        marker: A function in the traced graphs that only stands for its argument.
        log_folder: Where to write each piece, graph and plan.
    """

    def __init__(
        self,
        runtime: Runtime,
        passes: Sequence[Pass],
        backend: str | Callable[..., Any] = "inductor",
        *,
        options: Mapping[str, Any] | None = None,
        marker: Callable[..., Any] | None = None,
        log_folder: str | os.PathLike[str] | None = None,
    ) -> None:
        self.runtime = runtime
        self._passes = passes
        self._marker = marker
        self._compiler = Compiler(backend, options or {})
        self._log = None if log_folder is None else DebugLog(log_folder)
        self.profiler: Profiler | None = None  # While it is set, every computation is measured.
        self.plan: Plan | None = None
        self.times: list[tuple[str, float]] = []  # What each piece of compiling took, in seconds.
        self._planned: dict[str, list[Op]] = {}
        self._sites: dict[tuple[Any, ...], _CallSite] = {}
        self._numbered: list[_CallSite] = []
        self._calls: Counter[str] = Counter()
        self._graph_numbers = itertools.count()
        self._entered: _CallSite

    def __call__(self, traced: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        """What `torch.compile` calls for each graph that it has traced."""
        remove_marker(traced, self._marker)
        weights = self._describe(examples, range(len(examples)))
        capture = Capture(weights, self._compile_piece, next(self._graph_numbers), rewrites(self._passes))
        slots = tuple(weights)
        inductor = self._compiler.backend == "inductor"
        try:
            compiled = capture.compile(traced, examples, self._run_forward, self._run_backward, inductor)
        except UnsupportedGraphError as reason:
            logging.getLogger("shardwise").warning("A graph runs uncompiled, because %s.", reason)
            return _torch_private.intercepted(traced.forward)

        def run(*inputs: Any) -> Any:
            with _torch_private.unintercepted():
                self._entered = self._site(capture, slots, inputs)
                return compiled(*inputs)

        return run

    def end_micro_batch(self) -> None:
        """Call it after each backward pass."""
        self._calls.clear()
        if self.profiler is not None:
            self.profiler.end_micro_batch(self.runtime.held_bytes())

    def make_plan(self, passes: Sequence[Pass], measured: Plan, label: str = "plan") -> Plan:
        """Run the passes over a measured step, and log what each of them does.

        Args:
            passes: In their order.
            measured: The step's profile, with a budget.
            label: What the names of the log's files start with.

        Returns:
            The plan, for `adopt`.

        Raises:
            PlanError: A pass made a plan that cannot run.
        """
        if self._log is None:
            return run_passes(measured, passes)
        stages = [("before", measured)]
        plan = run_passes(measured, passes, lambda each, result: stages.append((each.name, result)))
        for index, (name, stage) in enumerate(stages):
            graphs = stage.by_graph()
            lowered = {
                graph: lower(source, site.weights, site.name, graphs[graph], stage.states, ())
                for site in self._sites.values()
                for graph, source in site.sources.items()
                if site.matches(graph, graphs.get(graph, ()))
            }
            self._log.write_plan(f"{label}-{index}-{name}", stage, lowered)
        return plan

    def adopt(self, passes: Sequence[Pass], plan: Plan | None) -> None:
        """Lower every graph anew at its next call. No kernel is compiled again, unless the passes over graphs change.

        Args:
            passes: For the graphs that the plan does not cover.
            plan: From `make_plan`, or None if there is no profile.
        """
        if rewrites(passes) != rewrites(self._passes):
            torch.compiler.reset()  # Only a new trace can add the guards that a new graph needs.
        self._passes = passes
        self.plan = plan
        self._sites = {}
        self._planned = plan.by_graph() if plan else {}
        if plan is not None:
            self.runtime.keep(plan.kept_weights, plan.kept_gradients)

    def graphs(self) -> dict[str, GraphModule]:
        """The graphs that have run under the current plan, by name."""
        return {name: call.module for site in self._sites.values() for name, call in site.calls.items()}

    def close(self) -> None:
        """Let go of the model. torch.compile's caches hold on to their backend."""
        self._sites = {}
        self._numbered = []
        self.profiler = None
        vars(self).pop("_entered", None)
        vars(self).pop("runtime", None)

    def _compile_piece(self, module: GraphModule) -> Boxed:
        if self._log is not None:
            self._log.write_piece(f"piece-{len(self.times)}", module)
        start = time.perf_counter()
        compiled = self._compiler(module)
        self.times.append((f"piece-{len(self.times)}", time.perf_counter() - start))
        return compiled

    def _describe(self, inputs: Sequence[Any], slots: Sequence[int]) -> dict[int, Weight]:
        if not hasattr(self, "runtime"):
            raise RuntimeError("This backend was closed with its engine. Compile the model again with a new one.")
        found = {slot: self.runtime.describe(inputs[slot]) for slot in slots if isinstance(inputs[slot], Tensor)}
        return {slot: weight for slot, weight in found.items() if weight is not None}

    def _site(self, capture: Capture, slots: tuple[int, ...], inputs: Sequence[Any]) -> _CallSite:
        """Calls are told apart by their weights, and by how often those were used before in this micro-batch."""
        weights = self._describe(inputs, slots)
        name = _common_module(weights.values())
        if capture.backward is None:
            name += " (no gradients)"
        else:
            self._calls[name] += 1
            name += f" #{min(self._calls[name], _COUNTED_CALLS)}"
        backward = _torch_private.in_backward()
        key = (capture, name, backward, *(id(inputs[slot]) for slot in slots))
        if key not in self._sites:
            site = _CallSite(
                len(self._numbered), name, capture, weights, {slot: inputs[slot] for slot in slots}, backward
            )
            self._lower(site)
            self._sites[key] = site
            self._numbered.append(site)
        return self._sites[key]

    def _lower(self, site: _CallSite) -> None:
        facts = self.runtime.facts()
        forward = f"forward {site.name}"
        graphs = {name: self._planned.get(name, []) for name in site.sources}
        graphs = {name: ops for name, ops in graphs.items() if site.matches(name, ops)}
        if forward not in graphs:  # The plan of backward counts on what that of forward does.
            graphs = {}
        if len(graphs) < len(site.sources):
            ops = [op for ops in site.computations.values() for op in ops]
            alone = run_passes(facts.replace(ops=ops, activations=site.activations), self._passes)
            self.runtime.keep(alone.kept_weights, alone.kept_gradients)
            graphs = alone.by_graph() | graphs
        offloaded = {name for op in graphs.get(forward, ()) if op.kind == "offload" for name in op.items}
        for graph, source in site.sources.items():
            module = lower(source, site.weights, site.name, graphs.get(graph, ()), facts.states, offloaded)
            site.calls[graph] = _Call(self, site, source, site.computations[graph], module)
        if self._log is not None:
            self._log.write_graphs(f"call-{site.number}", {name: call.module for name, call in site.calls.items()})

    def _run_forward(self, inputs: list[Any]) -> Any:
        return self._entered.calls[f"forward {self._entered.name}"].run(inputs)

    def _run_backward(self, inputs: list[Any]) -> Any:
        number, version = next(value for value in inputs if isinstance(value, Tensor)).tolist()
        site = self._numbered[number]
        call = site.calls[f"backward {site.name}"]
        if call.source.weights and version != self.runtime.version():
            raise RuntimeError(
                f"The weights of {site.name} were modified by an inplace operation, the optimizer's step, after the "
                "forward pass that this backward pass belongs to. Run backward before the step, or forward again."
            )
        return call.run(inputs)


def _common_module(weights: Iterable[Weight]) -> str:
    """The name of the innermost module that holds all these weights."""
    levels = zip(*(weight.name.split(".")[:-1] for weight in weights), strict=False)
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, levels)
    return ".".join(level[0] for level in shared) or "model"


class _CallSite:
    """One call of a captured graph, with one module's weights."""

    def __init__(
        self,
        number: int,
        name: str,
        capture: Capture,
        weights: dict[int, Weight],
        params: dict[int, Tensor],
        in_backward: bool,  # Whether its forward is a recomputation.
    ) -> None:
        self.number = number
        self.name = name
        self.weights = weights
        self.params = params
        self.sources = {f"forward {name}": capture.forward}
        if capture.backward is not None:
            self.sources[f"backward {name}"] = capture.backward
        self.computations = {
            graph: computations(source, weights, name, graph, in_backward or source is capture.backward)
            for graph, source in self.sources.items()
        }
        self.activations = {f"{name} {saved}": value_bytes(node) for node, saved in capture.forward.activations.items()}
        self.calls: dict[str, _Call] = {}

    def matches(self, graph: str, ops: Sequence[Op]) -> bool:
        """Whether these ops were planned for the same pieces. A graph that was traced for other sizes has them too."""
        bare = functools.partial(dataclasses.replace, seconds=0.0, memory=0, saves=(), loads=())
        return [bare(op) for op in ops if op.kind == "compute"] == [bare(op) for op in self.computations[graph]]


@dataclasses.dataclass
class _Call:
    """What a lowered graph knows as `call`."""

    backend: Backend
    site: _CallSite
    source: CutGraph
    ops: list[Op]
    module: GraphModule

    def run(self, inputs: list[Any]) -> Any:
        runtime = self.backend.runtime
        profiler = self._profiler()
        if profiler is not None:
            profiler.enter(runtime.held_bytes(), self.site.activations)
        return self.module.forward(runtime, self, inputs)

    def param(self, slot: int) -> Tensor:
        return self.site.params[slot]

    def call_id(self) -> Tensor:
        return torch.tensor([self.site.number, self.backend.runtime.version()], device="cpu")

    def compute(self, index: int, inputs: list[Any], *held: Tensor) -> Any:
        """`held` only stay alive until the piece is done."""
        run = self.source.pieces[index].run
        profiler = self._profiler()
        assert run is not None
        if profiler is None:
            return run(inputs)
        with profiler.measure(self.ops[index], self.backend.runtime.held_bytes()):
            return run(inputs)

    def _profiler(self) -> Profiler | None:
        return self.backend.profiler if len(self.site.sources) == 2 else None
