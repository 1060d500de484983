"""The notes of a plan: what its choice needs, or else what would fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from shardwise._planner.hardware import Hardware
from shardwise._planner.results import Row, describe, fastest_first
from shardwise._planner.sizes import show_size
from shardwise._planner.workload import Workload

FEWER_TOKENS = "Fewer tokens or a smaller batch would need less."
_SHORTER = 8  # The ratio of one length that is tried to the next.


def about_choice(choice: Row, workload: Workload, hardware: Hardware) -> Iterator[str]:
    if (layout := choice.layout) is not None:
        yield from layout.summary()
        if layout.sizes.ranks_per_batch > 1:
            ranks = f"{layout.sizes.ranks_per_batch} ranks that share a batch"
            yield f"Give the {ranks} the same samples, as the engine's loader does."
        if layout.pipeline > 1:
            yield "The time counts on engine.train_batch(), which keeps all stages of the pipeline at work."
    if choice.recompute and (how := workload.how_to_recompute):
        yield f"No config turns on recomputation: {how}."
    if choice.savings is not None:
        yield f"For these inputs, the config's memory_budget chooses {choice.savings}."
    if choice.host_bytes and hardware.host_memory is None:
        yield f"Each rank needs {show_size(choice.host_bytes)} of host memory, which was not checked."
    if choice.pinned_bytes:
        yield f"Each rank pins {show_size(choice.pinned_bytes)} of its host memory."
    if choice.disk_bytes:
        yield f"Each rank needs {show_size(choice.disk_bytes)} of disk, which was not checked."


def what_would_fit(rows: Sequence[Row], workload: Workload, hardware: Hardware) -> Iterator[str]:
    yield f"Nothing fits in {hardware.usable:.0%} of {show_size(hardware.memory)}."
    within = sorted((row for row in rows if hardware.fits_device(row.device_bytes)), key=fastest_first)
    if on_host := [row for row in within if not row.disk_bytes]:
        least = min(on_host, key=lambda row: row.host_bytes)
        yield f"With {show_size(least.host_bytes)} of host memory for each rank, this would: {describe(least)}."
    if on_disk := [row for row in within if row.disk_bytes]:
        least = min(on_disk, key=lambda row: row.host_bytes)
        needs = f"{show_size(least.disk_bytes)} of disk and {show_size(least.host_bytes)} of host memory"
        yield f"With an nvme path, and {needs} for each rank, this would: {describe(least)}."
    if not within:
        least = min(rows, key=lambda row: (row.device_bytes, row.seconds))
        needed = show_size(1.05 * least.device_bytes / hardware.usable)
        yield f"With {needed} on each device, this would: {describe(least)}."
        if workload.inputs is not None:
            yield FEWER_TOKENS


def most_tokens(tokens: int, row: Row, row_at: Callable[[int], Row], hardware: Hardware) -> int:
    """About the longest sequence under which `row` fits, or 0. Memory is convex in the length, so a chord is safe."""
    shorter = tokens // _SHORTER
    if not shorter:
        return 0
    other = row_at(shorter)
    if other.obstacle is not None:
        is_shrinking = other.device_bytes < 0.9 * row.device_bytes
        return most_tokens(shorter, other, row_at, hardware) if is_shrinking else 0
    share = (hardware.usable * hardware.memory - other.device_bytes) / max(row.device_bytes - other.device_bytes, 1)
    if hardware.host_memory is not None and row.host_bytes > hardware.host_memory:
        share = min(share, (hardware.host_memory - other.host_bytes) / (row.host_bytes - other.host_bytes))
    most = int(shorter + share * (tokens - shorter))
    unit: int = 10 ** max(len(str(most)) - 2, 0)
    return most // unit * unit
