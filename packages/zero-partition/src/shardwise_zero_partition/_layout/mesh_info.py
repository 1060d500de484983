"""A unit's place on the mesh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from shardwise_comm import Group, Mesh, Transport


class Tie(NamedTuple):
    """Several stages of a pipeline hold the parameter. It has a unit to itself, so their shards are alike."""

    ranks: Group  # This one, and those of the other stages that have its shard.
    number: int  # The stages sum their tied gradients in this order.


@dataclass(frozen=True, eq=False)
class MeshInfo:
    """Which ranks hold a parameter, which of those split one copy, and which hold the same shard."""

    holders: Group  # The ranks for which this is the same parameter. Along every other axis it is another.
    shard: Transport
    replicate: Transport | None
    data_parallel_size: int  # The ranks that have samples of their own. The gradient is the mean over these.
    tie: Tie | None = None

    @classmethod
    def on(cls, mesh: Mesh, *, data_parallel_size: int, sharded: bool) -> MeshInfo:
        """For a parameter that the data-parallel ranks of `mesh` hold. Unless `sharded`, they form one flat axis."""
        if not sharded or mesh.replicate is None:
            return cls(mesh.data, mesh.data.transport, None, data_parallel_size)
        return cls(mesh.data, mesh.shard.transport, mesh.replicate.transport, data_parallel_size)

    @property
    def is_expert(self) -> bool:
        """Whether only some of the data-parallel ranks hold the parameter."""
        return self.holders.world_size != self.data_parallel_size

    @property
    def gradient_scale(self) -> float:
        """Turns the mean over the holders into the mean over all data-parallel ranks.

        An expert's local gradient already sums over the samples of every rank that sends it tokens. Tied gradients are
        to be summed, but are averaged, which may be done more than once.
        """
        stages = 1 if self.tie is None else self.tie.ranks.world_size
        return stages * self.holders.world_size / self.data_parallel_size

    @property
    def counts_in_norm(self) -> bool:
        """True for exactly one of the ranks that hold the same shard."""
        return (self.replicate is None or self.replicate.rank == 0) and (self.tie is None or self.tie.ranks.rank == 0)
