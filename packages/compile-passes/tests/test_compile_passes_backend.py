"""Capture, cutting and lowering against eager PyTorch, over a runtime that refuses whatever a plan should not do."""

import copy
import logging
import weakref
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import shardwise_compile_passes as passes
from shardwise_compile_passes import Backend, MemoryProbe, Plan, Profiler, Weight

WIDTH = 4
GATHER = passes.gather_and_release


class StrictRuntime:
    """The parameters hold NaN, and their values can be read only between a gather and its release."""

    def __init__(self, model):
        self.names = {param: name for name, param in model.named_parameters()}
        self.values = {param: param.detach().clone() for param in self.names}
        for param in self.names:
            param.data.fill_(torch.nan)
        self.gathered, self.kept, self.gradients, self.stored = set(), set(), {}, []
        self.calls, self.most_gathered, self.updates = [], 0, 0

    def block(self, param):
        return self.names[param].rpartition(".")[0]

    def describe(self, tensor):
        if tensor not in self.names:
            return None
        return Weight(self.names[tensor], self.block(tensor), self.block(tensor), self.values[tensor].stride())

    def facts(self):
        sizes = dict.fromkeys(map(self.block, self.names), 100)
        return Plan(weights=sizes, gradients=sizes, states={"moments": 100}, free_threshold=0, offload_threshold=0)

    def version(self):
        return self.updates

    def held_bytes(self):
        return 0

    def keep(self, weights, gradients):
        self.kept.update(weights)

    def gather(self, blocks):
        self.calls.append(("gather", *blocks))
        self.gathered.update(blocks)
        self.most_gathered = max(self.most_gathered, len(self.gathered))

    def read(self, param):
        assert self.block(param) in self.gathered
        return self.values[param]

    def release(self, blocks):
        self.gathered -= set(blocks) - self.kept

    def reduce(self, param, gradient):
        self.calls.append(("reduce", self.block(param)))
        self.gradients[self.names[param]] = self.gradients.get(self.names[param], 0) + gradient

    def offload(self, name, activation):
        """What is saved is only the activation's number, so a graph that does not restore it goes wrong."""
        self.stored.append(activation.clone())
        return torch.full_like(activation, len(self.stored) - 1)

    def restore(self, saved):
        return self.stored[int(saved.flatten()[0])]

    def offload_state(self, names):
        self.calls.append(("offload_state", *names))

    def settle(self, names):
        self.calls.append(("settle", *names))

    def reload(self, names):
        self.calls.append(("reload", *names))

    def called(self, method):
        return [call[1:] for call in self.calls if call[0] == method]


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.c(self.b(self.a(x).tanh()).sin())


class Reusing(Chain):
    """It uses a layer twice, reads a weight through a view, and has a frozen weight and a tuple among its values."""

    def __init__(self):
        super().__init__()
        self.b.weight.requires_grad_(False)

    def forward(self, x):
        x = self.b(self.a(x).tanh()).sort().values
        return self.a(x @ self.c.weight.t().t() + self.c.bias)


class Run:
    """A compiled model beside its eager twin."""

    def __init__(self, kind, chosen, backend="eager", **options):
        torch.compiler.reset()
        torch.manual_seed(0)
        self.eager = kind()
        self.model = copy.deepcopy(self.eager)
        self.runtime = StrictRuntime(self.model)
        self.backend = Backend(self.runtime, chosen, backend, **options)
        self.compiled = torch.compile(self.model, backend=self.backend, fullgraph=True)

    def step(self, rows=3):
        """One micro-batch, whose result and gradients must be those of the twin."""
        self.runtime.calls.clear()
        self.runtime.gradients.clear()
        self.eager.zero_grad()
        x = torch.randn(rows, WIDTH)
        result, expected = self.compiled(x), self.eager(x)
        torch.testing.assert_close(result, expected)
        result.square().sum().backward()
        expected.square().sum().backward()
        self.backend.end_micro_batch()
        gradients = {name: param.grad for name, param in self.eager.named_parameters() if param.requires_grad}
        torch.testing.assert_close(self.runtime.gradients, gradients)
        assert all(param.grad is None for param in self.model.parameters())
        assert self.runtime.gathered <= self.runtime.kept

    def replan(self, chosen, **changes):
        self.backend.profiler = profiler = Profiler(MemoryProbe("cpu"))
        self.step()
        self.backend.profiler = None
        measured = profiler.result(self.runtime.facts()).replace(**changes)
        self.backend.adopt(chosen, self.backend.make_plan(chosen, measured))


def test_one_block_is_held_at_a_time_and_reduced_as_soon_as_it_is_done():
    run = Run(Chain, [GATHER])
    run.step()
    assert run.runtime.most_gathered == 1
    order = " ".join(dict.fromkeys(f"{method}:{block}" for method, block in run.runtime.calls[3:]))
    assert run.runtime.calls[:3] == [("gather", "a"), ("gather", "b"), ("gather", "c")]
    assert order == "gather:c reduce:c gather:b reduce:b reduce:a"  # The input needs no gradient, so a stays sharded.
    with torch.no_grad():
        x = torch.randn(3, WIDTH)
        torch.testing.assert_close(run.compiled(x), run.eager(x))


def test_shared_frozen_and_viewed_weights_and_changing_sizes():
    run = Run(Reusing, [GATHER])
    for rows in (3, 5, 6):
        run.step(rows)


def test_backward_gathers_a_weight_again_rather_than_keep_a_cast_of_it():
    class Casting(Chain):
        def forward(self, x):
            return self.c(self.a(x).half().matmul(self.b.weight.half()).float() + self.b.bias)

    run = Run(Casting, [GATHER])
    run.step()
    assert run.runtime.called("gather").count(("b",)) == 2


def test_a_graph_that_the_plan_does_not_cover_is_planned_alone():
    run = Run(Chain, [GATHER])
    run.replan([GATHER, passes.prefetch], budget=1 << 60, gather_costs=((1, 1.0), (1000, 1.0)))
    plan = run.backend.plan
    forward, backward = plan.by_graph().values()
    for ops, gathers in ((forward, ["abc", "c", "b"]), (backward, ["a", "b", "c", "c", "b"])):
        run.backend.adopt([GATHER], plan.replace(ops=ops))
        run.step()
        assert run.runtime.called("gather") == list(map(tuple, gathers))


def test_a_new_plan_moves_the_gathers_and_compiles_nothing(tmp_path):
    run = Run(Chain, [GATHER], log_folder=tmp_path)
    run.step()
    compiled = list(run.backend.times)
    run.replan([GATHER, passes.prefetch], budget=1 << 60, gather_costs=((1, 1.0), (1000, 1.0)))
    run.step()
    assert run.runtime.called("gather") == [("a", "b", "c"), ("c", "b")]
    run.replan([GATHER, passes.selective_gather], budget=1 << 60)
    run.step()
    assert run.runtime.called("gather") == [("a",), ("b",), ("c",)]
    assert run.runtime.kept == {"b", "c"}
    assert run.backend.times == compiled
    assert "runtime.gather(('a', 'b', 'c'))" in (tmp_path / "plan-2-prefetch.graphs.txt").read_text()
    assert ElementTree.parse(tmp_path / "plan-2-prefetch.svg").getroot().tag.endswith("svg")


def test_offloaded_activations_come_back_and_state_leaves_first():
    run = Run(Chain, [GATHER, passes.offload_all_activations, passes.offload_all_states])
    run.step()
    assert run.runtime.calls[:2] == [("offload_state", "moments"), ("settle", "moments")]
    assert run.runtime.stored and not run.runtime.called("reload")
    run.replan([GATHER, passes.offload_activations, passes.offload_states], budget=0)
    run.runtime.stored.clear()
    run.step()
    assert run.runtime.stored
    assert sorted(run.runtime.called("reload")) == sorted(run.runtime.called("settle"))


def test_a_rewritten_activation_is_still_offloaded_and_restored():
    seen = []

    def by_sigmoid(traced):
        graph = traced.module.graph
        seen.append(traced.is_backward)
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            with graph.inserting_before(node):
                sigmoid = graph.call_method("sigmoid", (graph.call_function(torch.mul, (node.args[0], 2)),))
                node.replace_all_uses_with(graph.call_method("sub", (graph.call_method("mul", (sigmoid, 2)), 1)))
            graph.erase_node(node)

    run = Run(Chain, [GATHER, passes.graph_pass(by_sigmoid, "by_sigmoid"), passes.offload_all_activations])
    run.step()
    assert seen == [False, True] and run.runtime.stored
    pieces = [piece.module.code for site in run.backend._numbered for s in site.sources.values() for piece in s.pieces]
    assert "sigmoid" in "".join(pieces) and "aten.tanh.default" not in "".join(pieces)


@pytest.mark.parametrize("free", [False, True])
def test_a_freed_activation_is_not_held_around_its_piece(free):
    restored, alive = [], []

    def restore(saved):
        activation = StrictRuntime.restore(run.runtime, saved).clone()
        restored.append(weakref.ref(activation))
        return activation

    def watch(inputs, compute):
        results = compute(inputs)
        alive.extend(reference() is not None for reference in restored)
        return results

    run = Run(Chain, [GATHER, passes.offload_all_activations, *([passes.free_activations] if free else [])])
    run.runtime.restore = restore
    run.step()
    (site,) = run.backend._sites.values()
    piece = site.sources[f"backward {site.name}"].pieces[0]
    compute = piece.run
    piece.run = lambda inputs: watch(inputs, compute)
    restored.clear()
    run.step()
    assert set(alive) == {not free}


def test_another_backend_gets_each_piece_with_the_strides_that_it_was_compiled_for():
    checked = []

    def strict(module, examples):
        def run(*inputs):
            checked.extend(a.stride() == b.stride() for a, b in zip(inputs, examples, strict=True))
            return module(*inputs)

        return run

    run = Run(Chain, [GATHER], strict)
    run.step()
    weight = run.model.b.weight
    run.runtime.values[weight] = run.runtime.values[weight].t().contiguous().t()
    run.backend.adopt([GATHER], None)
    run.step()
    assert set(checked) == {True}


def test_backward_refuses_weights_that_changed_since_its_forward():
    run = Run(Chain, [GATHER])
    loss = run.compiled(torch.ones(3, WIDTH)).sum()
    run.runtime.updates += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_graph_that_returns_a_sharded_weight_runs_uncompiled(caplog):
    class Returning(Chain):
        def forward(self, x):
            return self.a(x), self.b.weight.t()

    run = Run(Returning, [GATHER])
    logger = logging.getLogger("shardwise")
    logger.addHandler(caplog.handler)  # The engine, if it is imported, stops this logger from propagating.
    try:
        run.compiled(torch.ones(3, WIDTH))
    finally:
        logger.removeHandler(caplog.handler)
    assert "runs uncompiled, because it edits or returns a sharded weight" in caplog.text
    assert not run.runtime.calls
