"""The passes that take activations and optimizer state off the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ._homes import HOMES, fewest
from ._plan import Op, Plan
from ._schedule import PROFILE, compile_pass

_MOVES = ("offload", "settle", "reload")


class _Span(NamedTuple):
    """Indices into a plan's ops."""

    start: int
    stop: int


@compile_pass(local=True)
def free_activations(plan: Plan) -> Plan:
    """Free each large saved activation right after its last use, instead of when its piece of backward is done."""
    last = {name: index for index, op in enumerate(plan.ops) for name in op.loads}
    ops = []
    for index, op in enumerate(plan.ops):
        names = tuple(n for n in op.loads if last[n] == index and plan.activations[n] >= plan.free_threshold)
        if names:
            ops.append(Op("free", names))
        ops.append(op)
    return plan.replace(ops=ops)


@compile_pass(local=True)
def offload_all_activations(plan: Plan) -> Plan:
    """Move every large saved activation to the host at once. It needs no profile, so it can serve the first steps."""
    plan = _without_moves(plan, plan.activations)
    ops = []
    for op in plan.ops:
        ops.append(op)
        if names := tuple(name for name in op.saves if plan.activations[name] >= plan.offload_threshold):
            ops += [Op("offload", names), Op("settle", names)]
    return plan.replace(ops=ops)


@compile_pass(needs=PROFILE)
def offload_activations(plan: Plan) -> Plan:
    """Move as many saved activations to the host as the budget requires, the longest unused first."""
    plan = _without_moves(plan, plan.activations)
    saved = {name: index for index, op in enumerate(plan.ops) for name in op.saves}
    loaded = {name: index for index, op in reversed(list(enumerate(plan.ops))) for name in op.loads}
    spans = {
        name: _Span(saved[name] + 1, loaded[name])
        for name in saved
        if name in loaded and plan.activations[name] >= plan.offload_threshold
    }
    longest_first = sorted(spans, key=lambda name: spans[name].start - spans[name].stop)
    return _move_out(plan, {name: spans[name] for name in longest_first}, overlap=True)


@compile_pass(gives=HOMES, local=True)
def offload_all_states(plan: Plan) -> Plan:
    """Keep all optimizer state on the host. It needs no profile, so it can serve the first steps.

    What cannot live there returns for the update.
    """
    plan = _without_moves(plan, plan.states).replace(host_states=frozenset(plan.masters))
    names = tuple(name for name in plan.states if name not in plan.host_states)
    if not names:
        return plan
    return plan.replace(ops=[Op("offload", names), Op("settle", names), *plan.ops])


@compile_pass(needs=PROFILE, gives=HOMES, conflicts="offload_states_sync")
def offload_states(plan: Plan) -> Plan:
    """Take off the device as much optimizer state as the budget requires.

    If the host can update it, it lives there, which copies least. Otherwise only what the update has no room for does,
    and the rest leaves during forward and returns during backward.
    """
    return _offload_states(plan, overlap=True)


@compile_pass(needs=PROFILE, gives=HOMES)
def offload_states_sync(plan: Plan) -> Plan:
    """Like `offload_states`, but state that returns for the update leaves before forward and returns after backward."""
    return _offload_states(plan, overlap=False)


def _offload_states(plan: Plan, overlap: bool) -> Plan:
    assert plan.budget is not None
    budget = plan.budget
    plan = _without_moves(plan, plan.states).replace(host_states=frozenset())
    highest = max(plan.memory(), default=0) + plan.host_bytes()
    may_travel = [name for name in plan.states if name not in plan.masters or name in plan.update.staging]

    def excess(names: frozenset[str]) -> int:
        trial = plan.replace(host_states=names)
        travelling = sum(plan.states[name] for name in may_travel if name not in names)
        return max(highest - trial.host_bytes() - travelling, trial.update_peak()) - budget

    smallest_first = sorted(plan.masters, key=lambda name: plan.states.get(name, 0) + plan.masters[name])
    plan = plan.replace(host_states=fewest(smallest_first, excess))
    spans = {name: _Span(0, len(plan.ops)) for name in may_travel if name not in plan.host_states}
    return _move_out(plan, spans, overlap)


def _without_moves(plan: Plan, names: Container[str]) -> Plan:
    return plan.replace(ops=[op for op in plan.ops if not (op.kind in _MOVES and all(n in names for n in op.items))])


def _move_out(plan: Plan, unused: Mapping[str, _Span], overlap: bool) -> Plan:
    """Take tensors in order while the budget is passed within the span of ops that can do without them."""
    assert plan.budget is not None
    usage = plan.memory()
    sizes = {**plan.activations, **plan.states}
    computations = [index for index, op in enumerate(plan.ops) if op.kind == "compute"]
    before: defaultdict[int, list[Op]] = defaultdict(list)
    for name, span in unused.items():
        idle = [index for index in computations if span.start <= index < span.stop]
        over_budget = [index for index in idle if usage[index] > plan.budget]
        if not over_budget:
            continue
        freed = _leave_time_for_copies(plan, name, span, idle, over_budget) if overlap else span
        for index in idle:
            if freed.start <= index < freed.stop:
                usage[index] -= sizes[name]
        before[span.start].append(Op("offload", (name,)))
        before[freed.start].append(Op("settle", (name,)))
        before[freed.stop].append(Op("reload", (name,)))
    ops = [new for index, op in enumerate(plan.ops) for new in (*before[index], op)]
    return plan.replace(ops=[*ops, *before[len(plan.ops)]])


def _leave_time_for_copies(
    plan: Plan, name: str, span: _Span, idle: Sequence[int], over_budget: Sequence[int]
) -> _Span:
    """The part of the span in which the tensor's memory is free. It covers all that is over the budget.

    An activation's copies get one computation each to hide behind. Those of optimizer state get all that they can.
    """
    is_activation = name in plan.activations
    start = over_budget[0]
    if is_activation and len(idle) > 1:
        start = min(start, idle[1])
    later = [index for index in idle if index > over_budget[-1] and plan.ops[index].backward]
    if not later:
        return _Span(start, span.stop)
    return _Span(start, later[-1] if is_activation else later[0])
