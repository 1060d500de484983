"""Which shards of weights and which optimizer states live on the host from one step to the next."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from ._plan import Op, Plan
from ._schedule import compile_pass

HOMES = "homes"  # What a pass gives if it sets `host_shards` or `host_states`. It must also take a plan without ops.


@compile_pass(needs="gathers", gives=HOMES)
def offload_parameters(plan: Plan) -> Plan:
    """Keep on the host the shards that the budget has no room for, and fetch each ahead of its gather.

    Those that are gathered least often go first. Until there is a profile, all go.
    """
    if plan.budget is None or plan.weights_on_host:
        return offload_all_parameters(plan)
    budget = plan.budget
    gathers = Counter(name for op in plan.ops if op.kind == "gather" for name in op.items)

    def excess(names: frozenset[str]) -> int:
        return with_fetches(plan.replace(host_shards=names)).peak() - budget

    cheapest_first = sorted(plan.shards, key=lambda name: (gathers[name], plan.shards[name]))
    return _fetching(plan.replace(host_shards=fewest(cheapest_first, excess)))


@compile_pass(needs="gathers", gives=HOMES, local=True)
def offload_all_parameters(plan: Plan) -> Plan:
    """Keep every shard on the host. It needs no profile, so it can serve the first steps."""
    return _fetching(plan.replace(host_shards=frozenset(plan.shards)))


def fewest(names: Sequence[str], excess: Callable[[frozenset[str]], int]) -> frozenset[str]:
    """Names from the front until `excess` is no longer positive, less those that it can then do without.

    If none suffice, as many as make it least.
    """
    excesses = [excess(frozenset())]
    while excesses[-1] > 0 and len(excesses) <= len(names):
        excesses.append(excess(frozenset(names[: len(excesses)])))
    least = min(excesses)
    count = max(index for index, each in enumerate(excesses) if each == least)
    chosen = frozenset(names[:count])
    if least <= 0:
        for name in reversed(names[:count]):
            if excess(chosen - {name}) <= 0:
                chosen -= {name}
    return chosen


def with_fetches(plan: Plan, limits: Iterable[int] | None = None) -> Plan:
    """Start the copy of each shard on the host one computation before its gather, if the pass has such a one.

    Args:
        plan: Its fetches are placed anew.
        limits: The most bytes for each computation. A copy that would pass one starts at its gather instead.
    """
    if not plan.host_shards and all(op.kind != "fetch" for op in plan.ops):
        return plan
    plan = without_fetches(plan)
    computations = [index for index, op in enumerate(plan.ops) if op.kind == "compute"]
    usage = plan.memory()
    room = {} if limits is None else {i: most - usage[i] for i, most in zip(computations, limits, strict=True)}
    before: defaultdict[int, list[str]] = defaultdict(list)
    done = 0
    for index, op in enumerate(plan.ops):
        done += op.kind == "compute"
        for name in op.items:
            if op.kind != "gather" or name not in plan.host_shards:
                continue
            place = index
            if 0 < done < len(computations):
                previous, following = computations[done - 1 : done + 1]
                hides = plan.ops[previous].backward == plan.ops[following].backward
                size = plan.shards[name]
                if hides and name not in plan.ops[previous].items and room.get(previous, size) >= size:
                    place = previous
                    if previous in room:
                        room[previous] -= size
            before[place].append(name)
    fetches = {index: [Op("fetch", tuple(names))] for index, names in before.items()}
    return plan.replace(ops=[new for index, op in enumerate(plan.ops) for new in (*fetches.get(index, ()), op)])


def _fetching(plan: Plan) -> Plan:
    """Every copy starts ahead, unless only that would take the plan over its budget. One graph alone has no ahead."""
    if plan.budget is None:
        return plan
    fits = without_fetches(plan).peak() <= plan.budget
    return with_fetches(plan, [plan.budget for op in plan.ops if op.kind == "compute"] if fits else None)


def without_fetches(plan: Plan) -> Plan:
    return plan.replace(ops=[op for op in plan.ops if op.kind != "fetch"])
