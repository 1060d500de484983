"""Which ranks hold a parameter, and which of them split it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardwise_comm import Group, Transport


@dataclass(frozen=True, eq=False)
class Placement:
    peers: Group  # The ranks for which this is the same parameter.
    shards: Transport  # Those that hold one copy between them.
    replicas: Transport | None = None  # Those that hold the same range as this rank, if others do.
    # The peers' part of all data-parallel ranks. An expert's gradient already sums over the samples of the ranks that
    # send it tokens, so its mean over peers must be scaled by this to be a mean over all samples.
    share: float = 1.0


def place(group: Group, peer_groups: Iterable[Group], shard_size: int) -> dict[Group, Placement]:
    """With a `shard_size`, every process must call this."""
    holders = list(dict.fromkeys([group, *peer_groups]))
    placements = {peers: Placement(peers, peers.transport, None, peers.world / group.world) for peers in holders}
    if shard_size:
        hybrid = [peers for peers in holders if peers.world > shard_size]
        parts = iter(group.parts([ranks for peers in hybrid for ranks in _row_and_column(peers, shard_size)]))
        for peers in hybrid:
            placements[peers] = Placement(peers, next(parts).transport, next(parts).transport, placements[peers].share)
    return placements


def _row_and_column(peers: Group, size: int) -> tuple[Sequence[int], Sequence[int]]:
    if peers.world % size:
        raise ValueError(f"{peers.world} ranks cannot be cut into sharding groups of {size}. Choose a divisor.")
    row, column = divmod(peers.rank, size)
    return peers.ranks[row * size : (row + 1) * size], peers.ranks[column::size]
