"""Who writes what: a pure function of what each rank holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from ._manifest import Piece, Value
from ._types import CheckpointError, Spec

_T = TypeVar("_T")
SPLIT = 8 << 20  # A range that several ranks hold is shared out in parts of at least this many bytes.


class Holding(NamedTuple):
    """What a rank offers. Its sources are numbered: first the ranges, then the objects."""

    specs: dict[str, Spec]
    ranges: list[tuple[str, int, int]]
    objects: list[tuple[str, str, int]]  # Name, digest and size.
    aliases: dict[str, str]


Task = tuple[int, int, int]  # Write this source from start to stop.


class Plan(NamedTuple):
    tensors: dict[str, Spec]
    pieces: dict[str, list[Piece]]
    aliases: dict[str, str]
    objects: dict[str, list[Value]]
    tasks: list[list[Task]]  # For each rank, in the order of its file.


class _Job(NamedTuple):
    start: int
    stop: int
    itemsize: int
    holders: dict[int, int]  # Ranks, each with its number for the source.
    pieces: list[Piece]  # Where the outcome is recorded.


def plan(holdings: list[Holding], storages: list[int]) -> Plan:
    """`storages` tells each rank's file system. Each gets one copy of all that its ranks hold."""
    tensors = _merged("tensor", [holding.specs for holding in holdings])
    aliases = _merged("alias", [holding.aliases for holding in holdings])
    ranges: dict[tuple[str, int, int], dict[int, int]] = defaultdict(dict)
    values: dict[tuple[str, str, int], dict[int, int]] = defaultdict(dict)
    for rank, holding in enumerate(holdings):
        for source, key in enumerate(holding.ranges):
            ranges[key][rank] = source
        for source, value in enumerate(holding.objects, len(holding.ranges)):
            values[value][rank] = source

    pieces: dict[str, list[Piece]] = {name: [] for name in tensors}
    objects: dict[str, list[Value]] = {}
    jobs = [
        _Job(start, stop, tensors[name].flat_dtype.itemsize, holders, pieces[name])
        for (name, start, stop), holders in ranges.items()
    ]
    for (name, _, size), holders in values.items():
        objects.setdefault(name, []).append(Value(list(holders), []))
        jobs.append(_Job(0, size, 1, holders, objects[name][-1].pieces))
    jobs = [part for i, job in enumerate(jobs) for part in _parts(job, storages, may_split=i < len(ranges))]
    tasks = _assign(jobs, len(holdings))

    for name, spec in tensors.items():
        pieces[name].sort()
        if gap := first_gap(pieces[name], spec.length):
            raise CheckpointError(f"No rank gave elements {gap[0]} to {gap[1]} of {name!r}. Ranges must cover it.")
    for alias, name in aliases.items():
        if name not in tensors or alias in tensors:
            raise CheckpointError(f"The alias {alias!r} must be a further name for a tensor, and {name!r} a saved one.")
    return Plan(tensors, pieces, aliases, objects, tasks)


def first_gap(pieces: Iterable[Piece], length: int) -> tuple[int, int] | None:
    reached = 0
    for piece in pieces:
        if piece.start > reached:
            return reached, piece.start
        reached = max(reached, piece.stop)
    return (reached, length) if reached < length else None


def _merged(kind: str, tables: list[dict[str, _T]]) -> dict[str, _T]:
    merged: dict[str, _T] = {}
    for rank, table in enumerate(tables):
        for name, value in table.items():
            if merged.setdefault(name, value) != value:
                raise CheckpointError(
                    f"The {kind} {name!r} is {value} on rank {rank}, but {merged[name]} on a lower rank. "
                    "Give different things different names."
                )
    return merged


def _parts(job: _Job, storages: list[int], may_split: bool) -> Iterable[_Job]:
    if len(job.holders) == 1:
        yield job
        return
    groups: dict[int, dict[int, int]] = defaultdict(dict)
    for rank, source in job.holders.items():
        groups[storages[rank]][rank] = source
    length = job.stop - job.start
    for holders in groups.values():
        count = max(1, min(len(holders), length * job.itemsize // SPLIT)) if may_split else 1
        for i in range(count):
            start = job.start + length * i // count
            stop = job.start + length * (i + 1) // count
            yield _Job(start, stop, job.itemsize, holders, job.pieces)


def _assign(jobs: list[_Job], world: int) -> list[list[Task]]:
    """What only one rank holds is placed first. The rest goes, largest first, to the holder with the least to write."""
    sizes = [(job.stop - job.start) * job.itemsize for job in jobs]
    loads = [0] * world
    writers = [0] * len(jobs)
    for i in sorted(range(len(jobs)), key=lambda i: (len(jobs[i].holders), -sizes[i])):
        writers[i] = min(jobs[i].holders, key=loads.__getitem__)
        loads[writers[i]] += sizes[i]
    tasks: list[list[Task]] = [[] for _ in range(world)]
    offsets = [0] * world
    # safetensors allows no padding, so the widest dtypes go first to keep all aligned.
    for i in sorted(range(len(jobs)), key=lambda i: -jobs[i].itemsize):
        job = jobs[i]
        rank = writers[i]
        tasks[rank].append((job.holders[rank], job.start, job.stop))
        job.pieces.append(Piece(job.start, job.stop, rank, offsets[rank]))
        offsets[rank] += sizes[i]
    return tasks
