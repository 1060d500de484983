"""Plans, schedules and each pass, on small plans whose results are known and on random ones."""

import random
from collections import Counter

import pytest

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
        free_threshold=0,
        offload_threshold=0,
    )


def replay(plan):
    """The memory at each computation, found without the plan's own model. It asserts what every plan must keep to."""
    gathered, leaving, offloaded, freed, unreduced, usage = set(), set(), set(), set(), set(), []
    saved = set(plan.states)
    sizes = {**plan.activations, **plan.states}
    for op in plan.ops:
        items = set(op.items)
        if op.kind == "gather":
            assert items and not items & gathered
            gathered |= items
        elif op.kind == "release":
            assert items <= gathered
            gathered -= items
        elif op.kind == "reduce":
            assert items <= unreduced
            unreduced -= items
        elif op.kind == "offload":
            assert items <= saved - leaving - offloaded
            leaving |= items
        elif op.kind == "settle":
            assert items <= leaving
            leaving -= items
            offloaded |= items
        elif op.kind == "reload":
            assert items <= offloaded
            offloaded -= items
        elif op.kind == "free":
            freed |= items
        else:
            assert items <= gathered and not unreduced
            assert set(op.loads) <= saved - offloaded - leaving and freed <= set(op.loads)
            saved = (saved - freed) | set(op.saves)
            freed = set()
            unreduced = set(op.gradients)
            held = sum(plan.weights[name] for name in gathered | plan.kept_weights)
            held += sum(plan.gradients[name] for name in plan.kept_gradients)
            usage.append(op.memory + held - sum(sizes[name] for name in offloaded))
    assert gathered <= plan.kept_weights and not leaving | offloaded | unreduced
    return usage


def text(plan):
    return "; ".join(op.graph or str(op) for op in plan.ops)


def layers(names, seconds=1.0, memory=0, **fields):
    """One forward computation for each weight, with its gather and release."""
    ops = [Op("compute", (name,), name.upper(), seconds=seconds, memory=memory) for name in names]
    return passes.gather_and_release(Plan(tuple(ops), dict.fromkeys(names, 100), **fields))


def saving(peaks, sizes, **fields):
    """Forward computations F0, F1 ..., which save a0, a1 ..., and then those of backward, which load them."""
    count = len(sizes)
    ops = [Op("compute", graph=f"F{i}", saves=(f"a{i}",), memory=peaks[i]) for i in range(count)]
    ops += [
        Op("compute", graph=f"B{i}", backward=True, loads=(f"a{i}",), memory=peaks[i]) for i in reversed(range(count))
    ]
    return Plan(tuple(ops), activations={f"a{i}": size for i, size in enumerate(sizes)}, **fields)


def test_no_schedule_breaks_a_plan_or_passes_its_budget():
    rng, changed = random.Random(0), set()
    optional = [passes.prefetch, passes.selective_gather, passes.keep_gradients, passes.offload_activations]
    for _ in range(400):
        plan = passes.run_passes(random_profile(rng), [passes.gather_and_release])
        chosen = [*optional, passes.free_activations, rng.choice([passes.offload_states, passes.offload_states_sync])]
        for each in rng.sample(chosen, rng.randint(1, 6)):
            before, after = plan, passes.run_passes(plan, [each])
            assert all(new <= max(old, plan.budget) for old, new in zip(replay(before), replay(after), strict=True))
            assert after.peak() == max(replay(after))
            assert Counter(op for ops in after.by_graph().values() for op in ops) == Counter(after.ops)
            changed |= {each.name} if after != before else set()
            plan = after
    assert len(changed) == 7


@pytest.mark.parametrize("offload", [passes.offload_states, passes.offload_states_sync])
def test_state_is_offloaded_until_the_budget_is_met_or_none_is_left(offload):
    rng, outcomes = random.Random(1), set()
    for _ in range(200):
        plan = passes.gather_and_release(random_profile(rng))
        plan = plan.replace(budget=plan.peak() - rng.randrange(-100, 600))
        after = offload(plan)
        possible = plan.peak() - sum(plan.states.values()) <= plan.budget
        assert (max(replay(after)) <= plan.budget) == possible
        assert (after == plan) == (plan.peak() <= plan.budget)
        assert offload(after) == after
        outcomes.add((possible, after == plan))
    assert len(outcomes) == 3


def test_a_weight_is_held_from_its_first_use_in_a_graph_to_its_last():
    ops = [Op("compute", (name,), "F") for name in "aba"] + [Op("compute", ("a",), "B", True, gradients=("a",))]
    plan = passes.gather_and_release(Plan(tuple(ops), {"a": 1, "b": 1}))
    assert text(plan) == "gather a; F; gather b; F; release b; F; release a; gather a; B; release a; reduce a"
    assert passes.gather_and_release(plan) == plan
    assert [str(op) for op in plan.by_graph()["B"]] == ["gather a", "compute B a", "release a", "reduce a"]
    assert text(passes.reduce_gradients(Plan(tuple(ops)))) == "F; F; F; B; reduce a"


@pytest.mark.parametrize(
    ("budget", "seconds", "expected"),
    [
        (100, 0.4, "gather a; A; release a; gather b; B; release b; gather c; C; release c"),
        (300, 0.4, "gather a; gather b; A; release a; gather c; B; release b; C; release c"),
        (200, 0.6, "gather a; gather b; A; release a; gather c; B; release b; C; release c"),
        (300, 0.6, "gather a; gather b; gather c; A; release a; B; release b; C; release c"),
    ],
)
def test_a_gather_starts_as_early_as_it_helps_and_fits(budget, seconds, expected):
    plan = layers("abc", budget=budget, gather_costs=((1, 0.01), (100, seconds)))
    assert text(passes.prefetch(plan)) == expected


def test_gathers_are_fused_while_latency_rules():
    plan = layers("abc", budget=300, gather_costs=((1, 1.0), (200, 1.5), (300, 2.5)))
    assert [op.items for op in passes.prefetch(plan).ops if op.kind == "gather"] == [("a", "b"), ("c",)]


def test_no_gather_of_backward_moves_into_forward():
    ops = (Op("compute", ("a",), "F", seconds=1), Op("compute", ("b",), "B", backward=True))
    plan = passes.gather_and_release(Plan(ops, {"a": 1, "b": 1}, budget=9, gather_costs=((1, 1.0),)))
    assert passes.prefetch(plan) == plan


@pytest.mark.parametrize(("micro_batches", "budget", "kept"), [(1, 999, ""), (2, 9, ""), (2, 105, "a"), (2, 110, "ab")])
def test_gradients_are_kept_if_that_saves_reductions_and_fits(micro_batches, budget, kept):
    ops = (Op("compute", graph="B", backward=True, gradients=("b", "a", "unsharded anyway")),)
    plan = Plan(ops, gradients={"a": 10, "b": 100}, budget=budget, micro_batches=micro_batches)
    plan = passes.reduce_gradients(plan.replace(reduce_costs=((10, 1.0), (100, 2.0))))
    assert passes.keep_gradients(plan).kept_gradients == set(kept)


def test_the_longest_unused_activation_leaves_and_its_copies_have_time():
    plan = passes.offload_activations(saving([10, 20, 30, 40], [10] * 4, budget=30, offload_threshold=10))
    assert text(plan) == "F0; offload a0; F1; settle a0; F2; F3; B3; B2; reload a0; B1; B0"
    assert passes.offload_activations(plan.replace(offload_threshold=11)).peak() == 40


def test_without_a_profile_all_that_is_large_leaves_at_once():
    plan = saving([0, 0], [9, 10], states={"s": 1, "t": 1}, offload_threshold=10, free_threshold=10)
    assert text(passes.offload_all_activations(plan)) == "F0; F1; offload a1; settle a1; B1; B0"
    assert text(passes.offload_all_states(plan)) == "offload s, t; settle s, t; F0; F1; B1; B0"
    assert text(passes.free_activations(plan)) == "F0; F1; free a1; B1; B0"


@pytest.mark.parametrize(("budget", "count"), [(600, 0), (580, 2), (550, 4), (1, 5), (None, 5)])
def test_as_few_shards_live_on_the_host_as_the_budget_needs(budget, count):
    plan = passes.offload_parameters(layers("abcde", memory=500, budget=budget, shards=dict.fromkeys("abcde", 25)))
    assert len(plan.host_shards) == count
    assert budget in (1, None) or plan.peak() <= budget
    assert passes.offload_parameters(plan) == plan


def test_a_shard_is_fetched_a_computation_before_its_gather_even_if_that_moves():
    fields = {"shards": dict.fromkeys("abc", 50), "gather_costs": ((1, 0.01), (100, 0.4))}
    plan = passes.offload_parameters(layers("abc", budget=999, weights_on_host=True, **fields))
    assert (
        text(plan)
        == "fetch a; gather a; fetch b; A; release a; gather b; fetch c; B; release b; gather c; C; release c"
    )
    early = "fetch a; gather a; fetch b; gather b; fetch c; A; release a; gather c; B; release b; C; release c"
    assert text(passes.prefetch(plan)) == early


@pytest.mark.parametrize(
    ("update", "staging", "on_host", "travelling"),
    [(0, {}, "s", ""), (0, dict.fromkeys("stu", 1), "", "st"), (990, dict.fromkeys("stu", 1), "s", "")],
)
def test_state_lives_on_the_host_if_it_is_updated_there_or_the_update_has_no_room(update, staging, on_host, travelling):
    sizes = {"states": dict.fromkeys("stu", 100), "masters": dict.fromkeys("stu", 50)}
    plan = saving([1000], [1], budget=850, update=passes.UpdateProfile(update, staging=staging), **sizes)
    plan = passes.offload_states(plan)
    assert plan.host_states == set(on_host) and plan.peak() <= 850
    assert {name for op in plan.ops if op.kind == "offload" for name in op.items} == set(travelling)


def test_no_pass_takes_a_plan_with_shards_on_the_host_over_its_budget():
    rng = random.Random(2)
    for _ in range(100):
        plan = random_profile(rng)
        plan = passes.gather_and_release(plan.replace(shards={name: size // 2 for name, size in plan.weights.items()}))
        plan = passes.offload_parameters(plan.replace(budget=plan.peak() - rng.randrange(600)))
        for each in (passes.prefetch, passes.selective_gather):
            assert passes.run_passes(plan, [each]).peak() <= max(plan.peak(), plan.budget)


def test_costs_are_interpolated_and_grow_in_proportion_beyond_the_table():
    plan = Plan(gather_costs=((10, 1.0), (30, 2.0)))
    assert [plan.gather_seconds(size) for size in (0, 1, 10, 20, 30, 90)] == [0, 1, 1, 1.5, 2, 6]
    assert plan.reduce_seconds(10) == 0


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
        ([(0, []), (0, [])], "and rise"),
        ([], "is empty"),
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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan.ops, "returned a tuple"),
        (lambda plan: plan.replace(ops=plan.ops[:3]), "changed the computations"),
        (lambda plan: plan.replace(kept_weights=frozenset("z")), "keeps z"),
        (lambda plan: plan.replace(kept_gradients=frozenset("a")), "keeps a"),
        (lambda plan: plan.replace(ops=[Op("offload", ("a",)), *plan.ops]), "names a"),
        (lambda plan: plan.replace(ops=[Op("bring", ("a",)), *plan.ops]), "one of the kinds"),
        (lambda plan: plan.replace(host_states=frozenset("a")), "has a on the host"),
        (lambda plan: plan.replace(shards={"a": 1}, weights_on_host=True), "has a on the device"),
    ],
)
def test_a_result_that_cannot_run_is_refused(change, message):
    ((_, chosen),) = passes.read_schedule([(0, [passes.gather_and_release, "own"])], {"own": change})
    with pytest.raises(PlanError, match=message):
        passes.run_passes(layers("ab"), chosen)


def test_without_a_budget_passes_that_need_a_profile_are_left_out_with_those_that_need_them():
    @passes.compile_pass(needs="prefetch")
    def after_prefetch(plan):
        return plan

    chosen, ran = [passes.gather_and_release, passes.prefetch, after_prefetch], []
    for budget in (None, 100):
        passes.run_passes(layers("ab", budget=budget), chosen, lambda each, plan: ran.append(each.name))
    assert ran == ["gather_and_release", "gather_and_release", "prefetch", "after_prefetch"]
