"""The global norm of the gradients."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_comm import Group
from shardwise_zero_partition._grads.accumulator import Accumulator
from shardwise_zero_partition._storage.unit import Segment, Unit


def sum_of_squares(
    accumulators: Mapping[Unit, Accumulator], segments: Collection[Segment], device: torch.device
) -> Tensor:
    """This rank's share for these segments' finished gradients, as one float64. Each element counts on one rank."""
    trained = set(segments)
    counted = {segment for segment in trained if segment.slot.counts_in_norm}
    total, elsewhere = torch.zeros(2, 1, dtype=torch.float64, device=device)
    terms = [total]
    for unit, accumulator in accumulators.items():
        with_gradient = unit.with_gradient()
        if not unit.storage.mesh_info.counts_in_norm or not with_gradient:
            continue
        if (gradient := accumulator.result()) is None:
            continue
        is_sharded = unit.policy.shards_state
        if counted.issuperset(with_gradient):
            if (known := accumulator.known_sum_of_squares) is not None:
                terms.append(known)
            elif is_sharded:
                kernels.sum_of_squares(unit.on_device(gradient), total)
            else:  # Every rank has all of it, and takes a share of the work.
                kernels.sum_of_squares(unit.transport.shard_of(gradient), total)
        elif is_sharded or unit.transport.rank == 0:
            for segment in with_gradient:
                if segment in trained:
                    part = unit.on_device(gradient[segment.start : segment.stop])
                    kernels.sum_of_squares(part, total if segment in counted else elsewhere)
    if len(counted) < len(trained):  # What is counted elsewhere must still stop the step if it overflowed here.
        terms.append(elsewhere.masked_fill(elsewhere.isfinite(), 0))
    return torch.cat(terms).sum(0, keepdim=True)


def norm_of_order(segments: Collection[Segment], order: float, everyone: Group) -> float:
    """The global norm of these segments' finished gradients, of any order. Every rank of the job must call it."""
    counted = {segment for segment in segments if segment.slot.counts_in_norm}
    by_rank = torch.zeros(everyone.world_size, dtype=torch.float64, device=everyone.device)
    norms = [by_rank.new_zeros(())]
    for unit in dict.fromkeys(segment.unit for segment in segments):
        gradient = unit.gradient
        counts = unit.storage.mesh_info.counts_in_norm and (unit.policy.shards_state or unit.transport.rank == 0)
        if gradient is None or not counts:
            continue
        for segment in unit.with_gradient():
            if segment in counted and segment.stop > segment.start:
                part = unit.on_device(gradient[segment.start : segment.stop])
                norms.append(torch.linalg.vector_norm(part, order, dtype=torch.float64))
    by_rank[everyone.rank] = torch.linalg.vector_norm(torch.stack(norms), order)
    everyone.transport.all_reduce_sum(by_rank)
    return float(torch.linalg.vector_norm(by_rank, order))
