"""A fused optimizer's step over sharded units."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

import shardwise_kernels as kernels
from shardwise._core.fused_update import graph
from shardwise._core.fused_update.graph import Call
from shardwise._core.fused_update.muon import Muon, directions
from shardwise._core.logging import logger
from shardwise._core.offload.stores import ConfiguredStores
from shardwise_precision import FusedLamb, FusedOptimizer
from shardwise_zero_partition import Segment, Sharding, Unit, segment_of
from shardwise_zero_partition.stores import Job, Staged

Rows = dict[Segment, kernels.Row]


class FusedUpdate:
    """Takes its settings from `optimizer.param_groups` at every step, and keeps the state itself."""

    has_flat_state = True

    def __init__(self, sharding: Sharding, optimizer: Optimizer, *, graphs: bool = False) -> None:
        assert isinstance(optimizer, FusedOptimizer)
        self._sharding, self._optimizer = sharding, optimizer
        self._group_of: dict[Segment, int] = {}
        # Made at the first step, so frozen weights have none. Muon's matrices need half the state of their neighbours,
        # so there each segment has its own.
        self._buffers: dict[Unit | Segment, list[Tensor]] = {}
        self._states: dict[Segment, dict[str, Tensor]] = {}
        self._steps: Counter[Segment] = Counter()
        self._known_sizes: list[int] = []
        self._graph = graph.Graph() if graphs and self._can_capture() else None
        for segment in self.segments():
            if earlier := optimizer.state.pop(segment.param, None):
                self._steps[segment] = int(earlier.get("step", 1))  # The state of torch's SGD has no count.
                for name, part in self._state_of(segment).items():
                    if earlier.get(name) is not None:
                        segment.unit.stores.evict(part.copy_(segment.part_of(earlier[name])))

    def segments(self) -> list[Segment]:
        groups = self._optimizer.param_groups
        if (sizes := [len(group["params"]) for group in groups]) != self._known_sizes:
            self._group_of = {self._find(p): index for index, group in enumerate(groups) for p in group["params"]}
            self._known_sizes = sizes
            for segment in self._group_of:
                segment.unit.state_travels = isinstance(self._optimizer, FusedLamb | Muon)
        return list(self._group_of)

    def apply(self, gradient_scale: float) -> None:
        self._sharding.settle()
        trained = self._next_rows()
        if isinstance(self._optimizer, Muon):
            self._update(trained, lambda unit: self._muon(unit, trained[unit], gradient_scale))
        elif isinstance(self._optimizer, FusedLamb):
            self._update(trained, self._measure_lamb(self._optimizer, trained, gradient_scale))
        elif self._graph is not None:
            self._graph.run([self._call(unit, rows) for unit, rows in trained.items()], gradient_scale)
            self._sharding.update(trained, lambda unit: None)
        else:
            self._update_elements(trained, lambda call: call.run(gradient_scale))

    def state(self, segment: Segment) -> dict[str, Any]:
        return {"step": self._steps[segment], **self._state_of(segment)} if segment in self._group_of else {}

    def groups(self) -> list[list[Segment]]:
        return [[self._find(param) for param in group["params"]] for group in self._optimizer.param_groups]

    def saved_state(self, segment: Segment) -> dict[str, Any]:
        return self.state(segment) if self._steps[segment] else {}

    def replace_state(self, segment: Segment, scalars: Mapping[str, Any], tensors: Sequence[str]) -> dict[str, Tensor]:
        """Give a parameter new state, or none. The caller fills the flat tensors that this returns."""
        self._steps[segment] = int(scalars.get("step", bool(tensors)))  # The state of torch's SGD has no count.
        state = self._state_of(segment) if tensors else self._states.get(segment, {})
        initial = self._optimizer.initial_state(self._group(segment))
        segment.unit.stores.wait_for_copies(*state.values())
        for name in state.keys() - tensors:
            segment.unit.stores.evict(state[name].fill_(initial.get(name, 0.0)))
        return {name: state[name] for name in tensors if name in state}

    def state_tensors(self, unit: Unit) -> list[Tensor]:
        """Every tensor object that holds optimizer state of this unit."""
        owners: list[Unit | Segment] = [unit, *unit.segments]
        views = [view for segment in unit.segments for view in self._states.get(segment, {}).values()]
        return [*(buffer for owner in owners for buffer in self._buffers.get(owner, ())), *views]

    def _update(self, units: Collection[Unit], job: Callable[[Unit], Job]) -> None:
        """On the device, a whole unit at a time."""
        if any(unit.is_away for unit in units):
            self._sharding.stores.walk(map(job, units), on_host=False)
            self._sharding.update(units, lambda unit: None)
        else:  # The change of one unit overlaps the gather of the one before.
            self._sharding.update(units, lambda unit: job(unit).run(lambda tensor: tensor))

    def _update_elements(self, trained: Mapping[Unit, Rows], run: Callable[[Call], None]) -> None:
        """Each unit is updated where its state is, in windows if anything has to travel."""
        stores, away = self._sharding.stores, dict.fromkeys(unit for unit in trained if unit.is_away)
        for on_host in dict.fromkeys(unit.state_is_away for unit in away):
            assert isinstance(stores, ConfiguredStores)
            calls = [self._call(unit, trained[unit]) for unit in away if unit.state_is_away == on_host]
            stores.walk((part.job(run) for call in calls for part in call.windows(stores.window)), on_host)
        self._sharding.update(trained, lambda unit: None if unit in away else run(self._call(unit, trained[unit])))

    def _next_rows(self) -> dict[Unit, Rows]:
        """Count a step for each parameter that has a gradient. One that lies on other ranks gets an empty row."""
        groups = self._optimizer.param_groups
        settings = [(self._optimizer.row(group), len(self._optimizer.initial_state(group))) for group in groups]
        trained: dict[Unit, Rows] = {}
        for unit in self._sharding.units:
            for segment in unit.with_gradient():
                if (index := self._group_of.get(segment)) is not None:
                    row, states = settings[index]
                    if len(self._states.get(segment, ())) < states:
                        self._state_of(segment)
                    self._steps[segment] += 1
                    values: tuple[Any, ...] = (segment.start, segment.stop, self._steps[segment], *row[3:])
                    trained.setdefault(unit, {})[segment] = type(row)(*values)
        return trained

    def _call(self, unit: Unit, rows: Rows) -> Call:
        gradient = unit.gradient
        assert gradient is not None
        master = unit.master(refresh=False)  # The kernel refreshes it in passing.
        state = self._buffers.get(unit, [])
        return Call(unit.weights, gradient, state, list(rows.values()), None if master is unit.weights else master)

    def _measure_lamb(self, lamb: FusedLamb, trained: Mapping[Unit, Rows], scale: float) -> Callable[[Unit], Job]:
        """Update the moments and find every tensor's norms over its ranks. Gives the second pass."""
        calls = {unit: self._call(unit, rows) for unit, rows in trained.items()}
        norms: dict[Unit, Tensor] = {}

        def measure(unit: Unit, call: Call) -> None:
            rows = cast(Sequence[kernels.LambRow], call.rows)
            kernels.lamb_moments(*call[:3], rows, master=call.master, grad_scale=scale, norms=norms[unit])
            for segment, pair in zip(trained[unit], norms[unit].unbind(), strict=True):
                lamb.note_norms(segment.param, pair)

        # In the order of all units, which is the same on every rank.
        for transport in dict.fromkeys(unit.transport if unit.stage else None for unit in self._sharding.units):
            if units := [unit for unit in trained if (unit.transport if unit.stage else None) is transport]:
                sizes = [len(trained[unit]) for unit in units]
                sums = torch.zeros(sum(sizes), 2, dtype=torch.float64, device=units[0].device)
                norms.update(zip(units, sums.split(sizes), strict=True))
                jobs = (calls[unit].job(functools.partial(measure, unit)) for unit in units)
                self._sharding.stores.walk(jobs, on_host=False)
                if transport is not None:
                    transport.sum(sums.view(-1))
        return lambda unit: calls[unit].job(lambda call: call.run(norms=norms[unit]))

    def _muon(self, unit: Unit, rows: Rows, scale: float) -> Job:
        matrices = {segment: row for segment, row in rows.items() if self._group(segment)["use_muon"]}
        stored = self._call(unit, matrices).job(lambda call: None)

        def run(staged: Staged) -> None:
            gradient, (weights, *masters) = staged(stored.reads[0]), map(staged, stored.updates)
            master = masters[0] if masters else None
            if matrices:
                momenta = [(segment, staged(self._buffers[segment][0]), self._group(segment)) for segment in matrices]
                Call(weights, directions(unit, gradient, momenta, scale), [], list(matrices.values()), master).run()
            for segment, row in rows.items():
                if segment not in matrices and row.stop > row.start:
                    part, shifted = slice(row.start, row.stop), row._replace(start=0, stop=row.stop - row.start)
                    state, precise = list(map(staged, self._buffers[segment])), None if master is None else master[part]
                    Call(weights[part], gradient[part], state, [shifted], precise).run(scale)

        return Job(stored.reads, [*stored.updates, *(t for segment in rows for t in self._buffers[segment])], run)

    def _state_of(self, segment: Segment) -> dict[str, Tensor]:
        """This rank's part of each state tensor, made if need be: SGD may be given a momentum at any time."""
        state, weights = self._states.setdefault(segment, {}), segment.unit.weights
        own, length = isinstance(self._optimizer, Muon), segment.stop - segment.start
        segment.unit.stores.wait_for_copies(*self._buffers.get(segment if own else segment.unit, ()))
        for index, (name, value) in enumerate(self._optimizer.initial_state(self._group(segment)).items()):
            if name not in state:
                buffers = self._buffers.setdefault(segment if own else segment.unit, [])
                if index == len(buffers):
                    dtype = torch.promote_types(weights.dtype, torch.float32)
                    buffers.append(segment.unit.allocate_state(length if own else len(weights), dtype))
                state[name] = buffers[index] if own else buffers[index][segment.start : segment.stop]
                if value:
                    segment.unit.stores.evict(state[name].fill_(value))
        return state

    def _group(self, segment: Segment) -> dict[str, Any]:
        return self._optimizer.param_groups[self._group_of[segment]]

    def _can_capture(self) -> bool:
        reason = graph.obstacle(self._sharding.units)
        if isinstance(self._optimizer, FusedLamb | Muon):
            reason = "LAMB and Muon communicate in the middle of their update"
        if reason and self._sharding.group.rank == 0:
            logger.warning("graph_harvesting has no effect: %s.", reason)
        return reason is None

    def _find(self, param: Tensor) -> Segment:
        segment = segment_of(param)
        if segment is None or segment.unit.owner is not self._sharding:
            raise ValueError(
                f"The optimizer has a parameter of shape {tuple(param.shape)} that the engine does not know. "
                "Add it to the model before initialize, frozen if need be."
            )
        return segment
