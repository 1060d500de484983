"""The benchmark's table, and its verdicts on the losses and the targets."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

MEMORY_TARGET = 0.65  # Of the smallest peer's peak, at stage 3.


class Role(enum.Enum):
    OURS = enum.auto()
    PEER = enum.auto()
    FLOOR = enum.auto()  # It never updates, so its loss is the untrained model's.


@dataclass(frozen=True)
class System:
    label: str
    library: str
    role: Role
    environment: dict[str, str] = field(default_factory=dict)
    speed_target: float = 0.0  # Times the fastest peer's speed, at stage 3.


@dataclass(frozen=True)
class Result:
    system: System
    detail: str
    seconds: float
    round_seconds: Sequence[float]
    peak_bytes: float
    losses: Sequence[float]  # One for each round.


def table(results: Sequence[Result]) -> list[str]:
    lines = [
        "| System | Step (ms) | Rounds (ms) | Speed / best peer | Peak per rank (MiB) | Memory / best peer | Loss |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for result in results:
        speed, memory = _ratios(result, results)
        cells = [
            result.system.label + (f" ({result.detail})" if result.detail else ""),
            f"{1000 * result.seconds:.1f}",
            f"{1000 * min(result.round_seconds):.1f} to {1000 * max(result.round_seconds):.1f}",
            f"{speed:.2f}x",
            f"{result.peak_bytes / 2**20:.0f}",
            f"{memory:.2f}x",
            f"{result.losses[-1]:.4f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def loss_spread(results: Sequence[Result]) -> float:
    """Over every round of every system that trains."""
    losses = [loss for result in results if result.system.role is not Role.FLOOR for loss in result.losses]
    return max(losses) - min(losses) if all(map(math.isfinite, losses)) else math.inf


def targets(results: Sequence[Result]) -> list[tuple[bool, str]]:
    """Each target of stage 3: whether it is met, and its figures."""
    verdicts = []
    for result in results:
        if (system := result.system).role is Role.OURS:
            speed, memory = _ratios(result, results)
            verdicts += [
                (
                    speed >= system.speed_target,
                    f"{system.label}: {speed:.2f}x the speed (at least {system.speed_target}x)",
                ),
                (memory <= MEMORY_TARGET, f"{system.label}: {memory:.2f}x the memory (at most {MEMORY_TARGET}x)"),
            ]
    return verdicts


def _ratios(result: Result, results: Sequence[Result]) -> tuple[float, float]:
    """The fastest peer and the smallest need not be the same one."""
    peers = [other for other in results if other.system.role is Role.PEER]
    fastest, smallest = min(peer.seconds for peer in peers), min(peer.peak_bytes for peer in peers)
    return fastest / result.seconds, result.peak_bytes / smallest
