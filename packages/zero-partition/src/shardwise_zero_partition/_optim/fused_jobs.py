"""Kernel calls on units, as jobs that stores can run on staged tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise_kernels import Row
from shardwise_precision import KernelCall, Muon
from shardwise_zero_partition._layout.cut import Cut
from shardwise_zero_partition._storage.stores import Job, Staged
from shardwise_zero_partition._storage.unit import Segment, Unit, all_gather_now


class MuonSegment(NamedTuple):
    """One parameter's part in a step of Muon, whose groups are either its own or Adam's."""

    segment: Segment
    row: Row
    state: Sequence[Tensor]
    group: Mapping[str, Any]


def job_of(call: KernelCall, run: Callable[[KernelCall], None]) -> Job:
    """`run` on this call, with its tensors wherever the stores bring them."""

    def staged(find: Staged) -> None:
        master = None if call.master is None else find(call.master)
        state = list(map(find, call.state))
        run(call._replace(weights=find(call.weights), gradient=find(call.gradient), state=state, master=master))

    masters = [] if call.master is None else [call.master]
    return Job([call.gradient], [call.weights, *call.state, *masters], staged)


def muon_job(muon: Muon, unit: Unit, call: KernelCall, members: Sequence[MuonSegment], scale: float) -> Job:
    """`call` has the unit's weights, gradient and master, and the rows of `members`."""
    if not members:
        return Job([], [], lambda find: None)

    def run(find: Staged) -> None:
        gradient = find(call.gradient)
        weights = find(call.weights)
        master = None if call.master is None else find(call.master)
        here = call._replace(weights=weights, gradient=gradient, master=master)
        staged = [member._replace(state=list(map(find, member.state))) for member in members]
        if matrices := {number: member for number, member in enumerate(staged) if member.group["use_muon"]}:
            directions = _directions(muon, unit, gradient, list(matrices.values()), scale)
            here.with_rows(matrices)._replace(gradient=directions).run()
        for number, (_, row, state, group) in enumerate(staged):
            if not group["use_muon"] and row.stop > row.start:
                here.with_rows([number]).within(row.start, row.stop)._replace(state=state).run(scale)

    masters = [] if call.master is None else [call.master]
    return Job([call.gradient], [call.weights, *masters, *(t for member in members for t in member.state)], run)


def muon_slice_job(muon: Muon, cut: Cut, call: KernelCall, member: MuonSegment, scale: float) -> Job:
    """For one slice of a matrix. All ranks that hold it or another slice must run it. `call` is as for `muon_job`."""
    segment, row, state, group = member

    def run(own: KernelCall) -> None:
        (momentum,) = own.state
        values = own.gradient.to(momentum.dtype, copy=True).mul_(scale)
        muon.advance(momentum, values, group)
        matrix = cut.join(segment.assemble(values))
        if len(values):
            with torch.autocast(matrix.device.type, enabled=False):
                direction = segment.part_of(cut.slice_of(muon.direction(matrix, group)))
            own._replace(gradient=direction, state=[]).run()

    return job_of(call.within(row.start, row.stop)._replace(state=state), run)


def _directions(muon: Muon, unit: Unit, gradient: Tensor, matrices: Sequence[MuonSegment], scale: float) -> Tensor:
    """Advance the momenta, and give the directions, laid out like `unit.weights`.

    All of the unit's ranks must call it. Each orthogonalises only the matrices of which it owns a part.
    """
    unsharded = matrices[0].state[0].new_zeros(unit.numel)
    shard = unit.transport.shard_of(unsharded) if unit.policy.shards_state else unsharded
    for segment, _, (momentum,), group in matrices:
        part = shard[segment.start : segment.stop].copy_(gradient[segment.start : segment.stop]).mul_(scale)
        muon.advance(momentum, part, group)
    if unit.policy.shards_state:
        all_gather_now(unit, shard, out=unsharded)
    with torch.autocast(unsharded.device.type, enabled=False):
        for segment, _, _, group in matrices:
            if segment.stop > segment.start:
                values = segment.view(unsharded)
                values.copy_(muon.direction(values, group))
    return shard
