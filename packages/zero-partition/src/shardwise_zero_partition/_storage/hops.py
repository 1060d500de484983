"""The two hops of a quantised gradient whose ranks are on several hosts: an exact sum within each, and then the link.

The i-th rank of a host sums, for its host, the ranges that the i-th ranks of all hosts own. Those ranks then reduce
these sums among themselves.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_comm import Group


def lines_through(group: Group) -> list[Sequence[int]]:
    """The members on this rank's host, and those at its place on every host. Nothing if one hop must do."""
    hosts = group.hosts
    if not 1 < len(hosts) < group.world_size or len(set(map(len, hosts))) > 1:
        return []
    rank = group.ranks[group.rank]
    return [line for line in (*hosts, *zip(*hosts, strict=True)) if rank in line]


class Hops:
    """For the units that `group` shards. The other two groups are those of `lines_through`."""

    def __init__(self, group: Group, within: Group, across: Group) -> None:
        self.within = within.transport
        self.across = across.transport
        self.placement = (within.ranks, across.ranks)  # Whose values this rank sums, and for whom.
        self._pool = group.pool
        places = {rank: place for place, rank in enumerate(group.ranks)}
        owners = [places[rank] for line in zip(*group.hosts, strict=True) for rank in sorted(line)]
        self._owners = torch.tensor(owners, dtype=torch.int64, device=group.device)

    def sum_within_host(self, gradient: Tensor) -> Tensor:
        """This host's sum of the ranges of the ranks in `across`, in float32. It overwrites the gradient.

        A transport's own reduction would add in an order, and round at places, that differ from another's.
        """
        ranks = self.within.world_size
        sent = self._pool.take(len(gradient), gradient.dtype)
        torch.index_select(gradient.view(len(self._owners), -1), 0, self._owners, out=sent.view(len(self._owners), -1))
        self.within.all_to_all(gradient, sent).wait()
        total = sent.view(torch.float32)[: len(gradient) // ranks]
        kernels.reduce(total, gradient.view(ranks, -1).unbind())
        return total
