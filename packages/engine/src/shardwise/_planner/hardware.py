"""The machines that a plan is for."""

from __future__ import annotations

from dataclasses import dataclass

from shardwise._core.settings import USABLE
from shardwise._planner.timing import CPU, GPU, Network, Rates
from shardwise_comm import Group


@dataclass(frozen=True)
class Hardware:
    """Sizes are for one rank."""

    world_size: int
    memory: int
    host_memory: int | None = None  # None is no limit.
    on_host: bool = False  # Whether the ranks compute on CPUs.
    usable: float = USABLE  # The share of `memory` that a plan may fill.
    network: Network | None = None
    speed: float | None = None  # Operations per second, in place of the usual.
    ranks_per_host: int = 0  # How many consecutive ranks share a host. 0 means all.

    @property
    def rates(self) -> Rates:
        rates = CPU if self.on_host else GPU
        return rates._replace(compute=self.speed or rates.compute)

    @property
    def links(self) -> Network:
        """If no network is known, all ranks are equally near."""
        return self.network or Network(1, self.world_size, self.rates.network, self.rates.network)

    def fits_device(self, nbytes: float) -> bool:
        return nbytes <= self.usable * self.memory


def ranks_per_host(group: Group) -> int:
    """Of a running group, for its simulation. Hosts of unequal sizes send as if each rank had its own."""
    sizes = set(map(len, group.hosts))
    return sizes.pop() if len(sizes) == 1 else 1
