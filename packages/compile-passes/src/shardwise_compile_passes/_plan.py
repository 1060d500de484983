"""A plan: one micro-batch as plain data. Passes are functions from a plan to a plan."""

from __future__ import annotations

import bisect
import dataclasses
import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Kind = Literal["compute", "gather", "release", "reduce", "offload", "settle", "reload", "free", "fetch"]
CostTable = tuple[tuple[int, float], ...]  # Measured (bytes, seconds), by rising size.
_FINISHING = ("release", "reduce", "offload", "settle")


class PlanError(ValueError):
    """A schedule or a pass asks for something that cannot run."""


@dataclass(frozen=True)
class Op:
    """One entry of a plan, and one node of a graph.

    compute   run a compiled piece of a graph, which reads the weights in `items`
    gather    start to all-gather these weights, in one collective
    release   let these weights go
    reduce    hand over the gradients of these units, and reduce each that is complete
    offload   start copying these activations or optimizer states to the host
    settle    wait for that copy, which frees their memory
    reload    start copying them back
    free      let the next piece free these activations as soon as it has read them
    fetch     start copying to the device this rank's shards of these weights, for their next gather
    """

    kind: Kind
    items: tuple[str, ...] = ()
    # The rest describes a computation.
    graph: str = ""  # Which call of which graph it is part of.
    backward: bool = False  # Whether it runs in the backward pass, as recomputation does too.
    gradients: tuple[str, ...] = ()  # The units that it makes gradients for.
    saves: tuple[str, ...] = ()  # Activations that forward is done with after it.
    loads: tuple[str, ...] = ()  # Activations that it reads in backward.
    seconds: float = 0.0
    memory: int = 0  # The peak in bytes while it runs, if nothing were gathered, kept or offloaded.
    after: int = field(default=0, compare=False)  # The same for reductions and eager code, up to the next computation.

    def __str__(self) -> str:
        return " ".join(filter(None, [self.kind, self.graph, ", ".join(self.items)]))


@dataclass(frozen=True)
class UpdateProfile:
    """The device memory of the optimizer's update, in bytes. The tables go by the names of shards and states."""

    memory: int = 0  # If nothing lived on the host, and without `workspace`.
    workspace: Mapping[str, int] = field(default_factory=dict)  # Of a state's update on the device, one at a time.
    staging: Mapping[str, int] = field(default_factory=dict)  # For what lives on the host and is updated on the device.
    depth: int = 1  # How many shards, and how many states, are staged at a time.

    def overhead(self, shards: frozenset[str], states: frozenset[str]) -> int:
        """What comes on top of `memory` if these live on the host."""
        on_device = [size for name, size in self.workspace.items() if name not in states or name in self.staging]
        staged = [heapq.nlargest(self.depth, (self.staging.get(name, 0) for name in some)) for some in (shards, states)]
        return max(on_device, default=0) + sum(map(sum, staged))


@dataclass(frozen=True)
class Plan:
    """The tables give sizes in bytes by name. Without a profile there is no budget, and times and peaks are 0."""

    ops: tuple[Op, ...] = ()
    weights: Mapping[str, int] = field(default_factory=dict)
    gradients: Mapping[str, int] = field(default_factory=dict)  # Of the units that can be kept unsharded.
    activations: Mapping[str, int] = field(default_factory=dict)
    states: Mapping[str, int] = field(default_factory=dict)
    budget: int | None = None
    gather_costs: CostTable = ()
    reduce_costs: CostTable = ()
    micro_batches: int = 1  # In one optimizer step.
    kept_weights: frozenset[str] = frozenset()  # Unsharded from their first gather until the optimizer step.
    kept_gradients: frozenset[str] = frozenset()  # Summed locally, and reduced in the last micro-batch.
    weights_on_host: bool = False  # Whether the shards are there for the whole run, whatever a pass would choose.
    free_threshold: int = 10 << 20
    offload_threshold: int = 5 << 20
    shards: Mapping[str, int] = field(
        default_factory=dict
    )  # This rank's part of the weights that can live on the host.
    masters: Mapping[str, int] = field(default_factory=dict)  # Of the states that can. They go with their state.
    host_shards: frozenset[str] = frozenset()  # These two live on the host, through the update as well.
    host_states: frozenset[str] = frozenset()
    update: UpdateProfile = UpdateProfile()
    fusing_room: float = 0.0  # The bytes of buffers for each byte of a gather of several weights, until one is read.

    def replace(self, **changes: Any) -> Plan:
        """A copy with these fields changed. `ops` may be any iterable."""
        if "ops" in changes:
            changes["ops"] = tuple(changes["ops"])
        return dataclasses.replace(self, **changes)

    def gather_seconds(self, nbytes: int) -> float:
        """The time of an all-gather of this many unsharded bytes, from the measured sizes around it."""
        return _interpolate(self.gather_costs, nbytes)

    def reduce_seconds(self, nbytes: int) -> float:
        """The same for a reduce-scatter."""
        return _interpolate(self.reduce_costs, nbytes)

    def host_bytes(self) -> int:
        """What lives on the host, and so takes no room on the device."""
        states = sum(self.states.get(name, 0) + self.masters[name] for name in self.host_states)
        return states + sum(self.shards[name] for name in self.host_shards)

    def memory(self) -> list[int]:
        """The bytes in use during each op. A computation stands for all up to the next; the others give 0."""
        movable = {**self.activations, **self.states}
        held = sum(self.weights[name] for name in self.kept_weights)
        held += sum(self.gradients[name] for name in self.kept_gradients) - self.host_bytes()
        unsharded = set(self.kept_weights)
        offloaded: set[str] = set()
        passing: dict[tuple[str, ...], int] = {}  # Buffers that last until one of these weights is read.
        usage = [0] * len(self.ops)
        latest = None  # The last computation, and its `after` less the weights that have been released since.
        after = 0
        for index, op in enumerate(self.ops):
            if op.kind == "gather" and len(op.items) > 1:
                passing[op.items] = int(self.fusing_room * sum(self.weights[name] for name in op.items))
            for name in op.items:
                if op.kind in ("fetch", "gather") and name in self.host_shards and name not in unsharded:
                    passing[name,] = self.shards[name]
                if op.kind == "gather" and name not in unsharded:
                    unsharded.add(name)
                    held += self.weights[name]
                elif op.kind == "release" and name in unsharded and name not in self.kept_weights:
                    unsharded.remove(name)
                    held -= self.weights[name]
                    after -= self.weights[name]
                elif op.kind == "settle" and name not in offloaded:
                    offloaded.add(name)
                    held -= movable[name]
            returning = op.items if op.kind == "reload" else op.loads
            for name in offloaded.intersection(returning):
                offloaded.remove(name)
                held += movable[name]
            if op.kind == "compute":
                if latest is not None:
                    usage[latest] = max(usage[latest], after)
                usage[index] = op.memory + held + sum(passing.values())
                passing = {names: size for names, size in passing.items() if set(names).isdisjoint(op.items)}
                latest = index if op.after else None
                after = op.after + held + sum(passing.values())
        if latest is not None:
            usage[latest] = max(usage[latest], after)
        return usage

    def update_peak(self) -> int:
        """The most bytes in use during the optimizer's update."""
        return self.update.memory - self.host_bytes() + self.update.overhead(self.host_shards, self.host_states)

    def peak(self) -> int:
        """The most bytes in use during any op, or the update."""
        return max([*self.memory(), self.update_peak()])

    def lines(self) -> list[str]:
        """All that decides what runs, as text."""
        kept = [f"keep weights {name}" for name in sorted(self.kept_weights)]
        kept += [f"keep gradients {name}" for name in sorted(self.kept_gradients)]
        kept += [f"on the host {name}" for name in sorted(self.host_shards | self.host_states)]
        return [*map(str, self.ops), *kept]

    def check(self) -> None:
        """Make sure that the plan can run.

        Raises:
            PlanError: It names something unknown, or reads a weight that is not gathered.
        """
        movable = {**self.activations, **self.states}
        known = {"gather": self.weights, "release": self.weights, "free": self.activations, "fetch": self.shards}
        known |= dict.fromkeys(("offload", "settle", "reload"), movable)
        for kept, table in ((self.kept_weights, self.weights), (self.kept_gradients, self.gradients)):
            if unknown := set(kept).difference(table):
                raise PlanError(f"it keeps {min(unknown)}, which is not among the plan's weights or gradients")
        for away, table in ((self.host_shards, self.shards), (self.host_states, self.masters)):
            if unknown := set(away).difference(table):
                raise PlanError(f"it has {min(unknown)} on the host, which is not among the plan's shards or masters")
        if self.weights_on_host and (back := self.shards.keys() - self.host_shards):
            raise PlanError(f"it has {min(back)} on the device, but the weights are on the host for the whole run")
        unsharded: set[str] = set()
        for op in self.ops:
            if op.kind not in get_args(Kind) or not isinstance(op.items, tuple):
                raise PlanError(f"{op!r} needs a tuple of names and one of the kinds {', '.join(get_args(Kind))}")
            if op.kind in known and (unknown := {name for name in op.items if name not in known[op.kind]}):
                raise PlanError(f"'{op}' names {min(unknown)}, which the plan does not know")
            if op.kind in ("offload", "settle", "reload") and (away := self.host_states.intersection(op.items)):
                raise PlanError(f"'{op}' moves {min(away)}, which lives on the host")
            if op.kind == "gather":
                unsharded.update(op.items)
            elif op.kind == "release":
                unsharded.difference_update(op.items)
            elif op.kind == "compute" and (missing := set(op.items) - unsharded):
                raise PlanError(f"{op.graph} reads {min(missing)} while it is not gathered")

    def by_graph(self) -> dict[str, list[Op]]:
        """The ops of each graph. Between two graphs, what finishes the first goes to it, and the rest to the second."""
        graphs: dict[str, list[Op]] = {}
        current: list[Op] | None = None
        waiting: list[Op] = []
        for op in self.ops:
            if op.kind != "compute":
                waiting.append(op)
                continue
            following = graphs.setdefault(op.graph, [])
            for other in waiting:
                if current is not None and other.kind in _FINISHING:
                    current.append(other)
                else:
                    following.append(other)
            following.append(op)
            current = following
            waiting = []
        if current is not None:
            current += waiting
        return graphs


def _interpolate(table: CostTable, nbytes: int) -> float:
    if not table or not nbytes:
        return 0.0
    index = bisect.bisect_left(table, (nbytes, 0.0))
    if index == 0:
        return table[0][1]
    if index == len(table):
        return table[-1][1] * nbytes / table[-1][0]
    small, short = table[index - 1]
    large, long = table[index]
    return short + (long - short) * (nbytes - small) / (large - small)
