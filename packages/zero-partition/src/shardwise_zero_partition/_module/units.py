"""Make the units that were chosen. Every rank must make these calls, after a meeting."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

from torch import nn

from shardwise_comm import Group, Mesh, SharedRange
from shardwise_zero_partition._layout.bucketing import BlockPlan, Member
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._layout.policy import BLOCK_STAGE, bucket_stage
from shardwise_zero_partition._params.block import Block
from shardwise_zero_partition._params.cache import Cache
from shardwise_zero_partition._params.dispatch import serve_placeholders
from shardwise_zero_partition._params.loading import load_unit
from shardwise_zero_partition._storage.hops import Hops, lines_through
from shardwise_zero_partition._storage.secondary import SecondaryCopy, neighbours
from shardwise_zero_partition._storage.stores import Stores
from shardwise_zero_partition._storage.unit import Unit

_NO_SECONDARY = (
    "No secondary copy of the weights is kept in groups of %d ranks: those that shard them, such as %s, are all in one "
    "group, or are spread unevenly over the groups."
)


def load_buckets(buckets: Sequence[Sequence[Member]], options: Options, group: Group, stores: Stores) -> list[Unit]:
    units = [Unit(bucket, bucket_stage(options.stage), group, stores) for bucket in buckets]
    for unit in units:
        load_unit(unit)
    return units


def load_blocks(plans: Sequence[BlockPlan], cache: Cache, stores: Stores) -> dict[nn.Module, Block]:
    """Add the blocks to the cache. Returns the block of each module that is a layer."""
    blocks = [[Unit(members, BLOCK_STAGE, cache.group, stores) for members in plan.units] for plan in plans]
    shared = {} if stores.offloads_weights else _share([unit for units in blocks for unit in units])
    cache.registration.reads_in_place = list(dict.fromkeys(unit.transport for unit in shared))
    cache.registration.publish = cache.publish_copies if shared else None
    roots = {}
    if plans:
        serve_placeholders()
    for plan, units in zip(plans, blocks, strict=True):
        for unit in units:
            load_unit(unit, shared.get(unit))
        block = cache.add(plan.name, units)
        if plan.module is not None:
            roots[plan.module] = block
    return roots


def add_secondary_copies(units: Sequence[Unit], mesh: Mesh, others: Iterable[Mesh], size: int) -> None:
    """For the units on these meshes whose parameters are sharded. Every process of the job must call it."""
    data = mesh.data
    wanted = {
        each.shard.transport: near
        for each in (mesh, *others)
        if (near := neighbours(each.shard.ranks, data.ranks[data.rank], size))
    }
    if not wanted and size < mesh.everyone.world_size and mesh.everyone.rank == 0:
        logging.getLogger("shardwise").warning(_NO_SECONDARY, size, list(mesh.shard.ranks))
    groups = dict(zip(wanted, data.parts(list(wanted.values())), strict=True))
    for unit in units:
        if unit.policy.shards_parameters and unit.storage.shared is None and unit.transport in groups:
            unit.storage.secondary = SecondaryCopy(unit, groups[unit.transport].transport)
            data.sequencer.watch(unit.storage.secondary)


def add_hops(units: Sequence[Unit], mesh: Mesh, others: Iterable[Mesh]) -> None:
    """For the units on these meshes whose gradients are quantised.

    If the job has several hosts, and several ranks on one, every process of the job must call it.
    """
    everyone = mesh.everyone
    if not 1 < len(everyone.hosts) < everyone.world_size:
        return
    wanted = {each.shard: lines for each in (mesh, *others) if (lines := lines_through(each.shard))}
    parts = iter(everyone.parts([line for lines in wanted.values() for line in lines]))
    hops = {group.transport: Hops(group, next(parts), next(parts)) for group in wanted}
    for unit in units:
        if unit.storage.wire.gradients:
            unit.storage.hops = hops.get(unit.transport)


def offload_state(units: Sequence[Unit], stores: Stores) -> None:
    """Ask the stores where each unit's masters, optimizer state and reduced gradient go."""
    trained = [unit.numel if any(segment.param.requires_grad for segment in unit.segments) else 0 for unit in units]
    for unit, numel in zip(units, trained, strict=True):
        unit.storage.state_store = stores.for_state(numel, sum(trained))


def _share(units: Sequence[Unit]) -> dict[Unit, SharedRange]:
    """Memory that all ranks see, for the units whose transport has such, unless their weights travel rounded."""
    units = [unit for unit in units if not unit.storage.wire.weights]
    shared: dict[Unit, SharedRange] = {}
    for transport in dict.fromkeys(unit.transport for unit in units):
        theirs = [unit for unit in units if unit.transport is transport]
        if (ranges := transport.share([(unit.numel, unit.dtype) for unit in theirs])) is not None:
            shared.update(zip(theirs, ranges, strict=True))
    return shared
