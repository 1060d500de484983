"""The passes that place gathers, releases and reductions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ._homes import with_fetches, without_fetches
from ._plan import Op, Plan
from ._schedule import PROFILE, compile_pass

_COVER = 2.0  # A gather starts so many times its measured length ahead: it shares the wire with reductions.
_SMALL = 2.0  # A gather is small while it takes less than so many times the smallest.
_LARGEST_FUSED = 1 << 22  # Bytes. Fusing copies the weights twice.


@compile_pass(gives="reductions", local=True)
def reduce_gradients(plan: Plan) -> Plan:
    """Reduce each unit's gradients as soon as a computation has made them."""
    ops = []
    for op in plan.ops:
        if op.kind == "reduce":
            continue
        ops.append(op)
        if op.gradients:
            ops.append(Op("reduce", op.gradients))
    return plan.replace(ops=ops)


@compile_pass(gives=("gathers", "reductions"), local=True)
def gather_and_release(plan: Plan) -> Plan:
    """Gather each weight before a graph's first use of it, release it after the last, and reduce gradients."""
    source = [op for op in reduce_gradients(plan).ops if op.kind not in ("gather", "release")]
    uses = [((op.graph, name), index) for index, op in enumerate(source) if op.kind == "compute" for name in op.items]
    first = dict(reversed(uses))
    last = dict(uses)
    ops = []
    for index, op in enumerate(source):
        read = op.items if op.kind == "compute" else ()
        ops += [Op("gather", (name,)) for name in read if first[op.graph, name] == index]
        ops.append(op)
        ops += [Op("release", (name,)) for name in read if last[op.graph, name] == index]
    return plan.replace(ops=ops)


@compile_pass(needs=("gathers", PROFILE))
def prefetch(plan: Plan) -> Plan:
    """Start each gather early enough to hide behind computation, and fuse small ones, where the budget has room."""
    plan = _without_round_trips(plan)
    assert plan.budget is not None
    usage = [used for op, used in zip(plan.ops, plan.memory(), strict=True) if op.kind != "fetch"]
    ops = list(without_fetches(plan).ops)
    has_fetches = len(ops) < len(plan.ops)
    limits = [max(used, plan.budget) for op, used in zip(ops, usage, strict=True) if op.kind == "compute"]
    previous = -1  # Gathers keep their order.
    for index in range(len(ops)):
        gather = ops[index]
        if gather.kind != "gather":
            continue
        size = sum(plan.weights[name] for name in gather.items if name not in plan.kept_weights)
        size += sum(plan.shards[name] for name in plan.host_shards.intersection(gather.items) - plan.kept_weights)
        earliest = _earliest(ops, index, previous, [used + size <= plan.budget for used in usage])
        fuse = previous >= 0 and earliest == previous + 1 and _may_fuse(plan, ops[previous], gather)
        fuse = fuse and _take_room_to_fuse(plan, ops, usage, previous, gather, size)
        target = earliest if fuse else _early_enough(plan, ops, index, earliest)
        for crossed in range(target, index):
            if ops[crossed].kind == "compute":
                usage[crossed] += size
        ops.insert(target, ops.pop(index))
        usage.insert(target, usage.pop(index))
        if fuse:
            ops[previous] = Op("gather", ops[previous].items + gather.items)
            ops[target] = Op("release")  # An empty op, so that no index changes.
        else:
            previous = target
    plan = plan.replace(ops=_without_empty(ops))
    return with_fetches(plan, limits) if has_fetches else plan


@compile_pass(needs=("gathers", PROFILE))
def selective_gather(plan: Plan) -> Plan:
    """Keep unsharded, until the optimizer step, the weights whose gathers cost the most time for each byte."""
    gathers = Counter(name for op in plan.ops if op.kind == "gather" for name in op.items)

    def gain(name: str) -> float:
        size = plan.weights[name]
        return (gathers[name] * plan.micro_batches - 1) * plan.gather_seconds(size) / max(size, 1)

    repeated = [name for name, count in gathers.items() if count * plan.micro_batches > 1]
    plan = _keep_what_fits(plan, sorted(repeated, key=gain, reverse=True), _keep_weight)
    ops = []
    seen: set[str] = set()
    for op in plan.ops:
        if op.kind not in ("gather", "release"):
            ops.append(op)
            continue
        needless = plan.kept_weights & seen if op.kind == "gather" else plan.kept_weights
        seen.update(op.items)
        if items := tuple(name for name in op.items if name not in needless):
            ops.append(Op(op.kind, items))
    return plan.replace(ops=ops)


@compile_pass(needs=("reductions", PROFILE))
def keep_gradients(plan: Plan) -> Plan:
    """Sum gradients locally and reduce them once in a step, for as many units as the budget has room."""

    def gain(name: str) -> float:
        size = plan.gradients[name]
        return plan.reduce_seconds(size) / max(size, 1)

    reduced = dict.fromkeys(name for op in plan.ops if op.kind == "reduce" for name in op.items)
    repeated = [name for name in reduced if name in plan.gradients and plan.micro_batches > 1]
    return _keep_what_fits(plan, sorted(repeated, key=gain, reverse=True), _keep_gradient)


def _keep_weight(plan: Plan, name: str) -> Plan:
    return plan.replace(kept_weights=plan.kept_weights | {name})


def _keep_gradient(plan: Plan, name: str) -> Plan:
    return plan.replace(kept_gradients=plan.kept_gradients | {name})


def _keep_what_fits(plan: Plan, names: Iterable[str], keep: Callable[[Plan, str], Plan]) -> Plan:
    """Try each name in turn. It is kept unless that takes some op over the budget, or further over it."""
    assert plan.budget is not None
    budget = plan.budget
    usage = plan.memory()
    for name in names:
        trial = keep(plan, name)
        after = trial.memory()
        if all(new <= max(old, budget) for old, new in zip(usage, after, strict=True)):
            plan = trial
            usage = after
    return plan


def _without_round_trips(plan: Plan) -> Plan:
    """Hold a weight that the very next computation of the pass gathers again, as backward does after recomputation."""
    ops = list(plan.ops)
    released: dict[str, int] = {}  # Where, since the last computation.
    backward = False
    for index, op in enumerate(plan.ops):
        if op.kind == "compute":
            released = {}
            backward = op.backward
        elif op.kind == "release":
            released.update(dict.fromkeys(op.items, index))
        elif op.kind == "gather" and (again := released.keys() & op.items):
            following = _next_computation(plan.ops, index)
            if following is None or following.backward != backward:
                continue
            for name in again:
                for place in (released.pop(name), index):
                    ops[place] = Op(ops[place].kind, tuple(item for item in ops[place].items if item != name))
    return plan.replace(ops=_without_empty(ops))


def _without_empty(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if op.items or op.kind == "compute"]


def _next_computation(ops: Sequence[Op], start: int) -> Op | None:
    return next((op for op in ops[start:] if op.kind == "compute"), None)


def _earliest(ops: Sequence[Op], index: int, previous: int, fits: Sequence[bool]) -> int:
    """The first place that the gather can reach within its pass, past no other gather and no use of its weights."""
    names = set(ops[index].items)
    following = _next_computation(ops, index)
    backward = following is not None and following.backward
    place = index
    while place - 1 > previous:
        op = ops[place - 1]
        if op.kind in ("compute", "release") and names.intersection(op.items):
            break
        if op.kind == "compute" and (op.backward != backward or not fits[place - 1]):
            break
        place -= 1
    return place


def _early_enough(plan: Plan, ops: Sequence[Op], index: int, earliest: int) -> int:
    """No earlier than it helps, since the memory is worth more to the passes that follow."""
    exposed = _COVER * plan.gather_seconds(sum(plan.weights[name] for name in ops[index].items))
    place = index
    for candidate in range(index - 1, earliest - 1, -1):
        if ops[candidate].kind == "compute" and exposed > 0:
            place = candidate
            exposed -= ops[candidate].seconds
    return place


def _take_room_to_fuse(plan: Plan, ops: Sequence[Op], usage: list[int], first: int, second: Op, size: int) -> bool:
    """Add to `usage` the buffers that fusing a gather of this `size` into an earlier one needs, if they fit."""
    assert plan.budget is not None
    names = ops[first].items
    uncounted = second.items if len(names) > 1 else names + second.items
    extra = math.ceil(plan.fusing_room * sum(plan.weights[name] for name in uncounted))
    waiting = []
    for index in range(first, len(ops)):
        if ops[index].kind == "compute":
            waiting.append(index)
            if set(names).intersection(ops[index].items):
                break
    if extra and any(usage[index] + size + extra > plan.budget for index in waiting):
        return False
    for index in waiting:
        usage[index] += extra
    return True


def _may_fuse(plan: Plan, first: Op, second: Op) -> bool:
    sizes = [plan.weights[name] for name in first.items + second.items]
    small = plan.gather_seconds(sum(sizes)) < _SMALL * plan.gather_seconds(1)
    return small and all(sizes) and sum(sizes) <= _LARGEST_FUSED
