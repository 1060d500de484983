"""Facts about graphs, and measurements of them."""

import sys

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import shardwise_compile_passes as passes
from shardwise_compile_passes import MemoryProbe, Op, Plan, Profiler
from shardwise_offload import host_memory


def test_uses_follow_views():
    def forward(weight, x):
        turned = weight.t()
        hidden = x.sin()
        result = hidden @ turned
        return result, hidden, turned, result.view(-1)

    graph = make_fx(forward)(torch.ones(2, 4), torch.ones(3, 4)).graph
    weight, x, _, sin, mm, _, output = graph.nodes
    assert passes.real_uses(graph)[weight] == [mm, output]
    assert passes.last_uses(graph)[x] is sin
    assert passes.saved_activations(graph, 1) == [sin]
    assert [row.in_flight for row in passes.bytes_in_flight(graph)] == [32, 80, 80, 128, 104, 104, 104]
    assert [row.in_flight for row in passes.bytes_in_flight(graph, inputs=False)] == [0, 0, 0, 48, 72, 72, 72]
    assert "sin,48,128" in passes.bytes_in_flight_csv(graph).splitlines()


def test_each_result_of_one_node_is_freed_by_itself():
    def forward(x):
        values, indices = x.sort()
        return values.sum(), indices.flip(0)

    rows = passes.bytes_in_flight(make_fx(forward)(torch.ones(10)).graph, inputs=False)
    by_name = {row.name: (row.allocated, row.in_flight) for row in rows}
    assert [by_name[name] for name in ("sort", "sum_1", "flip")] == [(120, 120), (4, 124), (80, 164)]


def test_profiling_a_graph_changes_nothing():
    model = torch.fx.symbolic_trace(nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(inplace=True)))
    x = torch.randn(5, 2)
    state = torch.get_rng_state()
    rows = passes.profile_graph(model, x)
    assert [row.seconds > 0 for row in rows] == [True] * 3
    assert torch.equal(torch.get_rng_state(), state)
    assert not model.get_buffer("0.running_mean").any()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory figures")
def test_the_probe_sees_host_memory():
    probe = MemoryProbe("cpu")
    before = probe.current()
    held = torch.ones(1 << 24)
    assert probe.current() - before > held.nbytes / 2
    assert probe.take_peak() - before > held.nbytes / 2
    assert 0 < probe.available() <= host_memory().total


class Meter:
    """A probe whose peak and time the test sets."""

    peak = now = 0

    def take_peak(self):
        peak = self.peak
        self.peak = 0
        return peak

    def clock(self):
        return self.now


def test_a_profile_has_the_shortest_time_and_the_highest_peak_without_what_is_held():
    meter = Meter()
    profiler = Profiler(meter)
    # For each micro-batch: the peak before the graph, (seconds, peak) of two pieces, and the peak after them.
    for before, pieces, after in [(50, [(5, 40), (1, 60)], 0), (0, [(3, 30), (2, 20)], 90)]:
        meter.peak = before
        profiler.enter(10, {"hidden": 7})
        for seconds, peak in pieces:
            with profiler.measure(Op("compute", graph="forward"), 10):
                meter.now += seconds
                meter.peak = peak
        meter.peak = after
        profiler.end_micro_batch(10)
    profile = profiler.result(Plan(weights={"w": 1}))
    assert [(op.seconds, op.memory) for op in profile.ops] == [(3, 40), (1, 80)]
    assert (profile.micro_batches, profile.activations, profile.weights) == (2, {"hidden": 7}, {"w": 1})


def test_ranks_plan_for_the_worst_of_their_profiles():
    def ops(*rows):
        return tuple(Op("compute", graph=graph, seconds=seconds, memory=memory) for graph, seconds, memory in rows)

    first = Plan(ops(("a", 1, 10), ("b", 4, 20)), {"w": 5}, states={"s": 1}, budget=90, gather_costs=((8, 1.0),))
    second = Plan(ops(("a", 2, 5), ("c", 9, 50)), {"w": 3, "v": 2}, budget=70, gather_costs=((8, 2.0),))
    merged = passes.merge_profiles([first, second.replace(micro_batches=3)])
    assert merged.ops == ops(("a", 2, 40), ("b", 4, 50))  # The peak of c, which has no op, raises them all.
    assert (merged.weights, merged.states) == ({"w": 5, "v": 2}, {"s": 1})
    assert (merged.budget, merged.micro_batches, merged.gather_costs) == (70, 3, ((8, 2.0),))


def test_one_process_pads_nothing_but_makes_inputs_contiguous():
    turned = torch.arange(6).view(2, 3).t()
    (padded,) = passes.pad_tensors([(turned, 0, -1)])
    assert padded.is_contiguous() and torch.equal(padded, turned)
