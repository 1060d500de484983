"""The benchmark's table, and its verdicts on the losses and the targets."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

LONG = 512  # Tokens. From here on computation rules, and the target is a ratio to it.
NARROW = 32  # Up to this width only the host's cost shows, and the target is FSDP2's time.

Bounds = dict[str, tuple[float, float]]  # A figure and its bound, by what they are a multiple of.


class Role(enum.Enum):
    OURS = enum.auto()
    NATIVE = enum.auto()  # Its target is the engine's time.
    COMPILED = enum.auto()
    PEER = enum.auto()
    FLOOR = enum.auto()  # It never updates, so its loss is the untrained model's.


@dataclass(frozen=True)
class System:
    label: str
    library: str
    role: Role
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def is_on_torch_transport(self) -> bool:
        return self.environment.get("SHARDWISE_TRANSPORT") == "torch"


@dataclass(frozen=True)
class Result:
    system: System
    detail: str
    seconds: float
    round_seconds: Sequence[float]
    peak_bytes: float
    losses: Sequence[float]  # One for each round.
    sent_bytes: float | None = None  # In a step, by all ranks, if they are behind a link.


def table(results: Sequence[Result]) -> list[str]:
    lines = [
        "| System | Step (ms) | Rounds (ms) | Time / floor | Speed / best peer "
        "| Peak per rank (MiB) | Memory / best peer | Loss |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    if results[0].sent_bytes is not None:
        lines = [f"{lines[0]} On the link (MiB) |", f"{lines[1]}--:|"]
    for result in results:
        speed, memory = _ratios(result, results)
        cells = [
            result.system.label + (f" ({result.detail})" if result.detail else ""),
            f"{1000 * result.seconds:.1f}",
            f"{1000 * min(result.round_seconds):.1f} to {1000 * max(result.round_seconds):.1f}",
            f"{_over_floor(result, results):.2f}x",
            "" if math.isnan(speed) else f"{speed:.2f}x",
            f"{result.peak_bytes / 2**20:.0f}",
            "" if math.isnan(memory) else f"{memory:.2f}x",
            f"{result.losses[-1]:.4f}",
        ]
        if result.sent_bytes is not None:
            cells.append(f"{result.sent_bytes / 2**20:.0f}")
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def loss_spread(results: Sequence[Result]) -> float:
    """Over every round of every system that trains."""
    losses = [loss for result in results if result.system.role is not Role.FLOOR for loss in result.losses]
    return max(losses) - min(losses) if all(map(math.isfinite, losses)) else math.inf


def targets(results: Sequence[Result], stage: int, tokens: int, *, is_narrow: bool) -> list[tuple[bool, str]]:
    """Each target for this kind of run: whether it is met, and its figures."""
    named, verdicts = {result.system.library: result for result in results}, []
    for result in (result for result in results if result.system.role is Role.OURS):
        (speed, memory), floor = _ratios(result, results), _over_floor(result, results)
        least: Bounds = {}
        most: Bounds = {}
        on_torch = result.system.is_on_torch_transport
        if is_narrow:
            if "fsdp2" in named:
                most["FSDP2's time"] = result.seconds / named["fsdp2"].seconds, 1
            verdicts += _verdicts(result, least, most)
            continue
        if stage == 3 and tokens < LONG:
            least["the speed"], most["the memory"] = (speed, 1.5 if on_torch else 3), (memory, 0.5)
        if stage == 3 and tokens < LONG and on_torch:
            most["the floor's time"] = floor, 2
        if stage == 3 and not on_torch:
            most["the floor's time"] = floor, 1.3 if tokens < LONG else 1.08
            most.setdefault("the memory", (memory, 1))
        if stage in (1, 2) and not on_torch and "ddp" in named:
            least["DDP's speed"] = named["ddp"].seconds / result.seconds, 1
        if stage in (1, 2) and not on_torch and "deepspeed" in named:
            most["DeepSpeed's memory"] = result.peak_bytes / named["deepspeed"].peak_bytes, 1
        verdicts += _verdicts(result, least, most)
    engines, loops = ([each for each in results if each.system.role is role] for role in (Role.OURS, Role.NATIVE))
    for engine, loop in zip(engines, loops, strict=False):
        ratio = loop.seconds / engine.seconds
        verdicts.append((ratio <= 1.05, f"{loop.system.label}: {ratio:.2f}x the engine's time (at most 1.05x)"))
    return verdicts


def link_targets(results: Sequence[Result], *, has_budget: bool, is_quantised: bool) -> list[tuple[bool, str]]:
    """The same behind a slow link, where Shardwise comes first and has one transport."""
    speed, memory = _ratios(results[0], results)
    if is_quantised:
        return _verdicts(results[0], {"the speed": (speed, 3.5)}, {"the memory": (memory, 0.65)})
    return _verdicts(results[0], {"the speed": (speed, 3 if has_budget else 1)}, {})


def _verdicts(result: Result, least: Bounds, most: Bounds) -> list[tuple[bool, str]]:
    return [
        (sign * (value - bound) >= 0, f"{result.system.label}: {value:.2f}x {what} (at {word} {bound}x)")
        for word, sign, bounds in (("least", 1, least), ("most", -1, most))
        for what, (value, bound) in bounds.items()
        if not math.isnan(value)
    ]


def _over_floor(result: Result, results: Sequence[Result]) -> float:
    return result.seconds / next(other.seconds for other in results if other.system.role is Role.FLOOR)


def _ratios(result: Result, results: Sequence[Result]) -> tuple[float, float]:
    """The fastest peer and the smallest need not be the same one."""
    peers = [other for other in results if other.system.role is Role.PEER]
    fastest = min((peer.seconds for peer in peers), default=math.nan)
    return fastest / result.seconds, result.peak_bytes / min((peer.peak_bytes for peer in peers), default=math.nan)
