"""The analysis on real graphs, and the passes on random plans."""

import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import shardwise_compile_passes as passes
from shardwise_compile_passes import Op, Plan, PlanError


def random_profile(rng):
    layers = range(rng.randint(1, 8))
    weights = {f"w{i}": rng.choice([0, 10, 100, 1000]) for i in layers}
    reads = [tuple({f"w{i}": None, f"w{rng.choice(layers)}": None}) for i in layers]

    def compute(i, backward, **rest):
        name, memory = f"{'backward' if backward else 'forward'} {i}", 2000 + 300 * i + rng.randrange(500)
        return Op("compute", reads[i], name, backward, seconds=rng.random(), memory=memory, **rest)

    ops = [compute(i, False, saves=(f"a{i}",)) for i in layers]
    ops += [compute(i, True, loads=(f"a{i}",), gradients=reads[i]) for i in reversed(layers)]
    costs = ((10, 0.2), (1000, rng.uniform(0.2, 3)))
    return Plan(
        tuple(ops),
        weights,
        gradients=weights,
        activations={f"a{i}": 300 for i in layers},
        states={f"s{i}": rng.randrange(1, 250) for i in layers},
        budget=rng.randrange(2000, 12000),
        gather_costs=costs,
        reduce_costs=costs,
        micro_batches=rng.randint(1, 4),
        offload_threshold=0,
    )


def replay(plan):
    """The memory at each computation, found without the plan's own model. Each must have what it reads."""
    whole, away, usage = set(), set(), []
    sizes = {**plan.activations, **plan.states}
    for op in plan.ops:
        whole = (
            whole | set(op.items) if op.kind == "gather" else whole - set(op.items) if op.kind == "release" else whole
        )
        away = away | set(op.items) if op.kind == "settle" else away - set(op.items) if op.kind == "reload" else away
        if op.kind == "compute":
            assert whole >= set(op.items)
            assert not away & set(op.loads)
            held = sum(plan.weights[name] for name in whole | plan.kept_weights)
            held += sum(plan.gradients[name] for name in plan.kept_gradients)
            usage.append(op.memory + held - sum(sizes[name] for name in away))
    assert not away
    return usage


def test_no_schedule_reads_a_released_weight_or_passes_its_budget():
    rng, changed = random.Random(0), set()
    optional = [passes.prefetch, passes.selective_gather, passes.keep_gradients, passes.offload_activations]
    for _ in range(400):
        plan = passes.run_passes(random_profile(rng), [passes.gather_and_release])
        chosen = [*optional, rng.choice([passes.offload_states, passes.offload_states_sync])]
        for each in rng.sample(chosen, rng.randint(1, 5)):
            before, after = plan, passes.run_passes(plan, [each])
            assert all(new <= max(old, plan.budget) for old, new in zip(replay(before), replay(after), strict=True))
            assert after.peak() == max(replay(after))
            changed |= {each.name} if after != before else set()
            plan = after
    assert len(changed) == 6


@pytest.mark.parametrize("offload", [passes.offload_states, passes.offload_states_sync])
def test_only_the_state_that_does_not_fit_moves(offload):
    ops = [Op("compute", graph=str(i), backward=i > 1, memory=m) for i, m in enumerate([500, 1000, 900, 500])]
    plan = offload(Plan(tuple(ops), states=dict.fromkeys("abcd", 100), budget=850))
    assert [op.items for op in plan.ops if op.kind == "offload"] == [("a",), ("b",)]
    assert replay(plan) == ([500, 800, 800, 500] if offload is passes.offload_states else [300, 800, 700, 300])


def test_backward_reuses_the_gather_of_its_recomputation():
    ops = [Op("compute", ("w",), name, backward=name != "forward") for name in ("forward", "again", "backward")]
    plan = passes.prefetch(passes.gather_and_release(Plan(tuple(ops), {"w": 1}, budget=1)))
    assert [op.kind[0] for op in plan.ops] == list("gcrgccr")


def test_the_most_time_for_each_byte_is_kept_first():
    ops = [Op("compute", (name,), f"{name} {i}") for i in range(2) for name in ("small", "large")]
    plan = Plan(tuple(ops), {"small": 10, "large": 100}, budget=110, gather_costs=((10, 1.0), (100, 2.0)))
    plan = plan.replace(ops=[*ops, Op("compute", graph="peak", memory=10)])
    assert passes.selective_gather(passes.gather_and_release(plan)).kept_weights == {"small"}


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ([(0, [passes.prefetch, passes.gather_and_release])], "needs 'gathers'"),
        ([(0, [passes.offload_states, passes.offload_states_sync])], "cannot run with"),
        ([(3, [])], "start at 0"),
        ([(0, ["nothing"])], "no pass named"),
        ([passes.prefetch], "list of .step"),
    ],
)
def test_bad_schedules_are_refused(schedule, message):
    with pytest.raises(PlanError, match=message):
        passes.read_schedule(schedule)


def test_a_pass_that_drops_a_gather_is_named():
    @passes.compile_pass()
    def careless(plan):
        return plan.replace(ops=[op for op in plan.ops if op.kind != "gather"])

    with pytest.raises(PlanError, match=r"careless .* not gathered"):
        passes.run_passes(random_profile(random.Random(0)), [passes.gather_and_release, careless])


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
    assert "sin,48,128" in passes.bytes_in_flight_csv(graph).splitlines()


def test_profiling_a_graph_changes_nothing():
    model, x = torch.fx.symbolic_trace(nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(inplace=True))), torch.randn(5, 2)
    state = torch.get_rng_state()
    rows = passes.profile_graph(model, x)
    assert [row.seconds > 0 for row in rows] == [True] * 3
    assert torch.equal(torch.get_rng_state(), state)
    assert not model.get_buffer("0.running_mean").any()
