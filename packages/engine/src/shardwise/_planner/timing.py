"""An estimate of a step's time, from its arithmetic and from the links that its traffic crosses."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from shardwise._planner.sizes import show_size
from shardwise_comm.simulation import Route

_OVERLAP = 0.8  # Of a micro-batch's sharding traffic and its arithmetic, the share of the shorter that is hidden.


class Rates(NamedTuple):
    """Per second and rank: operations, and then bytes."""

    compute: float
    memory: float
    network: float = 50e9
    link: float = 20e9
    host: float = 25e9
    disk: float = 2e9


GPU = Rates(400e12, 2e12)
CPU = Rates(200e9, 25e9, network=5e9)


@dataclass(frozen=True)
class Network:
    """Consecutive ranks share a node. Bandwidths are bytes per second in one direction."""

    nodes: int
    ranks_per_node: int
    inside: float  # For each rank.
    between: float  # For each node, whose ranks all use it at once.

    def __str__(self) -> str:
        inside = f", which send {show_size(self.inside)}/s each within it" * (self.ranks_per_node > 1)
        between = f". A node sends {show_size(self.between)}/s to the others" * (self.nodes > 1)
        return f"{self.nodes:,} node(s) of {self.ranks_per_node} rank(s){inside}{between}"

    def seconds(self, route: Route, sent: float) -> float:
        """For what each rank sends."""
        span = route.size * route.step
        if not sent or self.nodes == 1 or self.ranks_per_node % span == 0:
            return sent / self.inside
        together = max(math.gcd(span, self.ranks_per_node) // route.step, 1)  # Of the route's ranks, on one node.
        leaving = 1 / together if route.is_ring else (route.size - together) / (route.size - 1)
        return max(sent * (1 - leaving) / self.inside, sent * leaving * self.ranks_per_node / self.between)


class Work(NamedTuple):
    """Of one rank, in one part of a step."""

    flops: float
    sent: Counter[Route]


class StepWork(NamedTuple):
    each: Work  # Each micro-batch but the last.
    last: Work
    update: Work


class Time(NamedTuple):
    """Seconds of one step."""

    compute: float
    traffic: float  # What is not hidden.
    bubble: float


def time_of(work: StepWork, micro_batches: int, stages: int, speed: float, network: Network) -> Time:
    """If every stage of the pipeline took as long as this one."""

    def seconds(part: Work) -> tuple[float, float]:
        compute = part.flops / speed
        by_route = {route: network.seconds(route, sent) for route, sent in part.sent.items()}
        sharding = sum(each for route, each in by_route.items() if route.axis == "data")
        return compute, sum(by_route.values()) - _OVERLAP * min(sharding, compute)

    each, last, update = map(seconds, work)
    compute, traffic = ((micro_batches - 1) * each[kind] + last[kind] + update[kind] for kind in range(2))
    return Time(compute, traffic, (stages - 1) * sum(each))
