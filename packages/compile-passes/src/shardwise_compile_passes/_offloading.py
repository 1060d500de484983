"""The passes that take activations, optimizer state and weights off the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from ._plan import Op, Plan, PlanError
from ._schedule import PROFILE, compile_pass

_MOVES = ("offload", "settle", "reload")


@compile_pass(needs="gathers", local=True)
def offload_parameters(plan: Plan) -> Plan:
    """Gather from shards that live on the host. Where shards live is the runtime's choice, which this checks."""
    if plan.weights and not plan.weights_on_host:
        raise PlanError("offload_parameters needs the shards on the host, and they are on the device.")
    return plan


@compile_pass(local=True)
def free_activations(plan: Plan) -> Plan:
    """Free each large saved activation right after its last use, instead of when its piece of backward is done."""
    last = {name: index for index, op in enumerate(plan.ops) for name in op.loads}
    ops = []
    for index, op in enumerate(plan.ops):
        names = tuple(n for n in op.loads if last[n] == index and plan.activations[n] >= plan.free_threshold)
        ops += [Op("free", names), op] if names else [op]
    return plan.replace(ops=ops)


@compile_pass(local=True)
def offload_all_activations(plan: Plan) -> Plan:
    """Move every large saved activation to the host at once. It needs no profile, so it can serve the first steps."""
    plan, ops = _without_moves(plan, plan.activations), []
    for op in plan.ops:
        names = tuple(name for name in op.saves if plan.activations[name] >= plan.offload_threshold)
        ops += [op, Op("offload", names), Op("settle", names)] if names else [op]
    return plan.replace(ops=ops)


@compile_pass(needs=PROFILE)
def offload_activations(plan: Plan) -> Plan:
    """Move as many saved activations to the host as the budget requires, the longest unused first."""
    plan = _without_moves(plan, plan.activations)
    saved = {name: index for index, op in enumerate(plan.ops) for name in op.saves}
    loaded = {name: index for index, op in reversed(list(enumerate(plan.ops))) for name in op.loads}
    spans = {
        name: (saved[name] + 1, loaded[name])
        for name in saved
        if name in loaded and plan.activations[name] >= plan.offload_threshold
    }
    return _move_out(plan, dict(sorted(spans.items(), key=lambda item: item[1][0] - item[1][1])), overlap=True)


@compile_pass(local=True)
def offload_all_states(plan: Plan) -> Plan:
    """Keep all optimizer state on the host until the step. It needs no profile, so it can serve the first steps."""
    plan, names = _without_moves(plan, plan.states), tuple(plan.states)
    return plan.replace(ops=[Op("offload", names), Op("settle", names), *plan.ops]) if names else plan


@compile_pass(needs=PROFILE, conflicts="offload_states_sync")
def offload_states(plan: Plan) -> Plan:
    """Move out as much optimizer state as the budget requires during forward, and back during backward."""
    plan = _without_moves(plan, plan.states)
    return _move_out(plan, dict.fromkeys(plan.states, (0, len(plan.ops))), overlap=True)


@compile_pass(needs=PROFILE)
def offload_states_sync(plan: Plan) -> Plan:
    """Like `offload_states`, but the state leaves before forward and returns after backward."""
    plan = _without_moves(plan, plan.states)
    return _move_out(plan, dict.fromkeys(plan.states, (0, len(plan.ops))), overlap=False)


def _without_moves(plan: Plan, names: Container[str]) -> Plan:
    return plan.replace(ops=[op for op in plan.ops if not (op.kind in _MOVES and all(n in names for n in op.items))])


def _move_out(plan: Plan, spans: dict[str, tuple[int, int]], overlap: bool) -> Plan:
    """Take tensors in order while the budget is passed within the span of ops that can do without them."""
    assert plan.budget is not None
    usage, sizes = plan.memory(), {**plan.activations, **plan.states}
    computes = [index for index, op in enumerate(plan.ops) if op.kind == "compute"]
    before: defaultdict[int, list[Op]] = defaultdict(list)
    for name, (start, stop) in spans.items():
        idle = [index for index in computes if start <= index < stop]
        if not (over := [index for index in idle if usage[index] > plan.budget]):
            continue
        gone, back = start, stop
        if overlap:  # Each copy gets one computation to hide behind, if the budget can spare it.
            gone = min(over[0], idle[1] if name in plan.activations and len(idle) > 1 else stop)
            later = [index for index in idle if index > over[-1] and plan.ops[index].backward]
            back = stop if not later else later[-1] if name in plan.activations else later[0]
        for index in idle:
            usage[index] -= sizes[name] if gone <= index < back else 0
        before[start].append(Op("offload", (name,)))
        before[gone].append(Op("settle", (name,)))
        before[back].append(Op("reload", (name,)))
    ops = [new for index, op in enumerate(plan.ops) for new in (*before[index], op)]
    return plan.replace(ops=[*ops, *before[len(plan.ops)]])
