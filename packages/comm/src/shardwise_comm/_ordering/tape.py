"""A tape: the operations that a phase needed last time, and when to start each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    op: int
    size: int = 0  # Elements that the operation holds until they are used. With 0 it never starts early.
    prefetch: int = 0  # Start early only while less than this is waiting to be used ...
    max_live: int = 0  # ... and if nothing is, or if all that, with the operation in use, stays within this.


@dataclass(frozen=True)
class Tape:
    ops: tuple[int, ...]  # In the order of need.
    starts: tuple[tuple[int, ...], ...]  # For each position, the positions that start when it is reached.


def plan(entries: Sequence[Entry]) -> Tape:
    """Move each sized operation as early as its limits allow, keeping such operations in their order."""
    ops = [entry.op for entry in entries]
    starts = []
    upcoming = waiting = in_use = 0
    for position, entry in enumerate(entries):
        batch = []
        if entry.size and position < upcoming:
            waiting -= entry.size
        else:
            batch.append(position)
        in_use = entry.size or in_use
        upcoming = max(upcoming, position + 1)
        while upcoming < len(entries):
            later = entries[upcoming]
            if later.size:
                # One ahead is always allowed, or a model with large enough layers would overlap nothing.
                has_room = waiting == 0 or in_use + waiting + later.size <= later.max_live
                fits = waiting < later.prefetch and has_room
                if not fits or later.op in ops[position:upcoming]:  # Its earlier use may still change the data.
                    break
                batch.append(upcoming)
                waiting += later.size
            upcoming += 1
        starts.append(tuple(batch))
    return Tape(tuple(ops), tuple(starts))
