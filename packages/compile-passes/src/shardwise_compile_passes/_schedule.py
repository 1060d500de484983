"""Passes that declare what they need, and schedules that say from which step each list of passes applies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._plan import Plan, PlanError
from ._rewriting import Rewrite

PROFILE = "profile"  # The one need that no pass gives.
Function = Callable[[Plan], Plan]
Schedule = list[tuple[int, list["Pass"]]]


@dataclass(frozen=True)
class Pass:
    """A function from a plan to a plan, with what `compile_pass` has declared of it."""

    function: Function
    name: str
    needs: frozenset[str] = frozenset()
    gives: frozenset[str] = frozenset()
    conflicts: frozenset[str] = frozenset()
    local: bool = False  # It does the same to one graph alone as to the whole step.
    rewrite: Rewrite | None = None  # What it does to each graph as that is traced.

    def __call__(self, plan: Plan) -> Plan:
        return self.function(plan)


def compile_pass(
    *, needs: Iterable[str] = (), gives: Iterable[str] = (), conflicts: Iterable[str] = (), local: bool = False
) -> Callable[[Function], Pass]:
    """Declare a pass.

    Args:
        needs: What earlier passes must give. A pass that needs "profile" only sees plans of a whole, measured step.
        gives: What it gives, besides its own name.
        conflicts: What no other pass of the same step may give.
        local: Whether it does the same to one graph alone as to the whole step, so that no step need be measured.

    Returns:
        A decorator for a function from a plan to a plan.
    """

    def declare(function: Function) -> Pass:
        name = getattr(function, "__name__", type(function).__name__)
        return Pass(function, name, _names(needs), _names(gives) | {name}, _names(conflicts), local)

    return declare


def graph_pass(
    function: Rewrite, name: str, *, needs: Iterable[str] = (), gives: Iterable[str] = (), conflicts: Iterable[str] = ()
) -> Pass:
    """Declare a pass that works on each traced graph, before that is cut, and leaves the plan as it is.

    Args:
        function: It gets a `TracedGraph`, and may change anything but its inputs and the layout of its outputs.
        name: For messages.
        needs: As for `compile_pass`, like `gives` and `conflicts`.
    """
    return Pass(lambda plan: plan, name, _names(needs), _names(gives) | {name}, _names(conflicts), True, function)


def rewrites(passes: Iterable[Pass]) -> list[tuple[str, Rewrite]]:
    return [(each.name, each.rewrite) for each in passes if each.rewrite is not None]


def read_schedule(entries: Iterable[Any], named: Mapping[str, Function] | None = None) -> Schedule:
    """Check a schedule, and resolve its passes.

    Args:
        entries: (step, passes), with steps that rise from 0. A pass is a function, or a name.
        named: The passes that have a name.

    Returns:
        The same entries, with a `Pass` for each function and name.

    Raises:
        PlanError: An entry is malformed, a name is unknown, or the passes of a step cannot run in their order.
    """
    schedule: Schedule = []
    for entry in entries:
        if not (isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], list | tuple)):
            raise PlanError(f"A schedule is a list of (step, [passes]), but it holds {entry!r}.")
        step = entry[0]
        if not _may_follow(schedule, step):
            raise PlanError(f"The steps of a schedule must start at 0 and rise, so {step!r} cannot come there.")
        passes = [_resolve(item, named or {}) for item in entry[1]]
        _check_order(step, passes)
        schedule.append((step, passes))
    if not schedule:
        raise PlanError("The schedule is empty. Give it an entry for step 0, or pass none.")
    return schedule


def run_passes(plan: Plan, passes: Sequence[Pass], watch: Callable[[Pass, Plan], None] | None = None) -> Plan:
    """Apply the passes in order, checking each result.

    Args:
        plan: What the first pass gets. Without a budget, the passes that need a profile are left out.
        passes: As `read_schedule` gives them for one step.
        watch: Is shown each pass with its result.

    Returns:
        The last result.

    Raises:
        PlanError: A pass changed the computations, or made a plan that fails `Plan.check`.
    """
    computations = [op for op in plan.ops if op.kind == "compute"]
    gathering = False
    skipped = {PROFILE} if plan.budget is None else set()
    for each in passes:
        if each.needs & skipped:
            skipped |= each.gives
            continue
        plan = each(plan)
        gathering |= "gathers" in each.gives
        try:
            if not isinstance(plan, Plan):
                raise PlanError(f"it returned a {type(plan).__name__}, not a Plan")
            if [op for op in plan.ops if op.kind == "compute"] != computations:
                raise PlanError("it changed the computations, which must stay as they are and in their order")
            if gathering or not any(op.items for op in computations):
                plan.check()
        except PlanError as error:
            raise PlanError(f"The pass {each.name} made a plan that cannot run: {error}.") from None
        if watch is not None:
            watch(each, plan)
    return plan


def _may_follow(schedule: Schedule, step: object) -> bool:
    if type(step) is not int:
        return False
    return step > schedule[-1][0] if schedule else step == 0


def _names(names: Iterable[str]) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)


def _resolve(item: Any, named: Mapping[str, Function]) -> Pass:
    if isinstance(item, str):
        if item not in named:
            raise PlanError(f"There is no pass named {item!r}. Register it, or choose from {', '.join(sorted(named))}.")
        item = named[item]
    if not callable(item):
        raise PlanError(f"A pass is a function from a plan to a plan, or its name, but the schedule holds {item!r}.")
    return item if isinstance(item, Pass) else compile_pass()(item)


def _check_order(step: int, passes: Sequence[Pass]) -> None:
    given = {PROFILE}
    for each in passes:
        if missing := each.needs - given:
            givers = [other.name for other in passes if min(missing) in other.gives]
            cure = f"Put {givers[0]} before it" if givers else "Put a pass that gives it first"
            raise PlanError(
                f"At step {step}, {each.name} needs {min(missing)!r}. {cure}; each step lists all its passes."
            )
        for other in passes:
            if other is not each and each.conflicts & other.gives:
                raise PlanError(f"At step {step}, {each.name} cannot run with {other.name}. Choose one.")
        given |= each.gives
