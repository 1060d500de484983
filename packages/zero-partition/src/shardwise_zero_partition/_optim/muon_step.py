"""A sharded step of Muon, a few units at a time: advance the momenta, find the directions, and run the kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise_comm import Transport
from shardwise_kernels import Row
from shardwise_precision import KernelCall
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._layout.cut import Cut
from shardwise_zero_partition._module.sharded_module import ShardedModule
from shardwise_zero_partition._optim.fused_jobs import job_of
from shardwise_zero_partition._optim.muon_directions import Directions, Groups
from shardwise_zero_partition._optim.muon_rules import MuonRules, takes
from shardwise_zero_partition._storage.stores import Job, Staged, in_place
from shardwise_zero_partition._storage.unit import Segment, Unit

MakeCall = Callable[[Unit, dict[Segment, Row]], KernelCall]


class MuonSegment(NamedTuple):
    """One parameter's part in a step of Muon, whose groups are either its own or Adam's."""

    segment: Segment
    row: Row
    state: Sequence[Tensor]
    group: Mapping[str, Any]


class MuonStep:
    """Every rank must `run` it."""

    def __init__(self, sharding: ShardedModule, muon: MuonRules) -> None:
        self._sharding = sharding
        self._muon = muon
        self._plans: dict[object, Directions] = {}
        self._earlier_plans: dict[object, Directions] = {}

    def run(self, members: Sequence[MuonSegment], make_call: MakeCall, scale: float) -> None:
        """First the slices of matrices, one at a time. `members` have gradients, and are in the optimizer's order."""
        sharding = self._sharding
        self._earlier_plans = self._plans
        self._plans = {}
        by_unit: dict[Unit, list[MuonSegment]] = {member.segment.unit: [] for member in members}
        slices = []
        for member in members:
            segment = member.segment
            cut = sharding.cuts.get(segment.param)
            if cut is not None and self._is_matrix(member) and cut.dim >= self._muon.batch_dims(len(cut.shape)):
                slices.append(self._slice_job(cut, make_call(segment.unit, {segment: member.row}), member, scale))
            else:
                by_unit[segment.unit].append(member)
        for some in by_unit.values():
            some.sort(key=lambda member: member.segment.slot.index)
        if slices:
            with _torch_private.bookkeeping():
                sharding.stores.walk(slices, on_host=False)

        rounds = list(self._rounds(by_unit))
        units = [unit for each in rounds for unit in each]
        jobs = (some for each in rounds for some in self._jobs({u: by_unit[u] for u in each}, make_call, scale))

        def update(unit: Unit) -> None:
            for job in next(jobs):
                job.run(in_place)

        if any(unit.is_offloaded for unit in units):
            with _torch_private.bookkeeping():
                sharding.stores.walk(itertools.chain.from_iterable(jobs), on_host=False)
            sharding.update(units, lambda unit: None)
        else:
            sharding.update(units, update)

    def _is_matrix(self, member: MuonSegment) -> bool:
        return takes(self._muon, member.group)

    def _rounds(self, trained: Mapping[Unit, object]) -> Iterator[list[Unit]]:
        """Units whose shards add up to half of the largest unit: temporaries stay small, yet most ranks get work.

        Each transport has its own, since the ranks of another may have trained other experts.
        """
        by_transport: dict[Transport | None, list[Unit]] = {shard_transport(unit): [] for unit in self._sharding.units}
        for unit in self._sharding.units:
            if unit in trained:
                by_transport[shard_transport(unit)].append(unit)
        for units in filter(None, by_transport.values()):
            limit = max(unit.numel for unit in units) // 2
            some: list[Unit] = []
            size = 0
            for unit in units:
                if some and size + len(unit.storage.shard) > limit:
                    yield some
                    some = []
                    size = 0
                some.append(unit)
                size += len(unit.storage.shard)
            yield some

    def _jobs(
        self, members: Mapping[Unit, Sequence[MuonSegment]], make_call: MakeCall, scale: float
    ) -> Iterator[list[Job]]:
        """For each unit of a round. Those of the first also find the directions of all."""
        matrices = {unit: found for unit, some in members.items() if (found := list(filter(self._is_matrix, some)))}
        values: dict[Unit, Tensor] = {}  # Each is laid out like its unit's `weights`.
        jobs = [self._advance_job(some, values, scale) for some in matrices.values()]
        if matrices:
            groups = {member.segment: member.group for some in matrices.values() for member in some}
            jobs.append(Job([], [], lambda find: self._plan(groups).find(groups, values)))
        for unit, some in members.items():
            call = make_call(unit, {member.segment: member.row for member in some})
            yield [*jobs, self._update_job(call, some, values, scale)]
            jobs = []

    def _plan(self, groups: Groups) -> Directions:
        narrow = {segment: self._muon.narrow_dtype(group, segment.unit.device) for segment, group in groups.items()}
        key = tuple(narrow.items())
        transport = shard_transport(next(iter(groups)).unit)
        plan = self._plans[key] = self._earlier_plans.get(key) or Directions(self._muon, narrow, transport)
        return plan

    def _advance_job(self, matrices: Sequence[MuonSegment], values: dict[Unit, Tensor], scale: float) -> Job:
        unit = matrices[0].segment.unit
        gradient = unit.gradient
        assert gradient is not None

        def run(find: Staged) -> None:
            staged = find(gradient)
            own = values[unit] = staged.new_empty(len(staged), dtype=matrices[0].state[0].dtype)
            for segment, _, (momentum,), group in matrices:
                part = own[segment.start : segment.stop].copy_(staged[segment.start : segment.stop]).mul_(scale)
                self._muon.advance(find(momentum), part, group)

        return Job([gradient], [member.state[0] for member in matrices], run)

    def _update_job(
        self, call: KernelCall, members: Sequence[MuonSegment], directions: dict[Unit, Tensor], scale: float
    ) -> Job:
        """`call` has the unit's weights, gradient and master, and the rows of `members`."""
        matrices = [number for number, member in enumerate(members) if self._is_matrix(member)]
        others = [
            (number, member.row, member.state, call.gradient[member.row.start : member.row.stop])
            for number, member in enumerate(members)
            if not self._is_matrix(member) and member.row.stop > member.row.start
        ]
        if not matrices and not others:
            return Job([], [], lambda find: None)

        def run(find: Staged) -> None:
            here = call._replace(weights=find(call.weights), master=None if call.master is None else find(call.master))
            if matrices:
                here.with_rows(matrices)._replace(gradient=directions.pop(members[0].segment.unit)).run()
            for number, row, state, gradient in others:
                own = here.with_rows([number]).within(row.start, row.stop)
                own._replace(gradient=find(gradient), state=list(map(find, state))).run(scale)

        masters = [] if call.master is None else [call.master]
        states = [tensor for _, _, state, _ in others for tensor in state]
        return Job([gradient for *_, gradient in others], [call.weights, *masters, *states], run)

    def _slice_job(self, cut: Cut, call: KernelCall, member: MuonSegment, scale: float) -> Job:
        """For one slice of a matrix. All ranks that hold it or another slice must run it."""
        segment, row, state, group = member

        def run(own: KernelCall) -> None:
            (momentum,) = own.state
            values = own.gradient.to(momentum.dtype, copy=True).mul_(scale)
            self._muon.advance(momentum, values, group)
            matrix = cut.join(segment.assemble(values))
            if len(values):
                with torch.autocast(matrix.device.type, enabled=False):
                    direction = segment.part_of(cut.slice_of(self._muon.direction(matrix, group)))
                own._replace(gradient=direction, state=[]).run()

        return job_of(call.within(row.start, row.stop)._replace(state=state), run)


def shard_transport(unit: Unit) -> Transport | None:
    """That of the ranks which split the unit's state, if they do."""
    return unit.transport if unit.policy.shards_state else None
