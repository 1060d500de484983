"""Choose the one rank that orthogonalises each matrix. It is a pure function, so every rank chooses alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_OVERLOAD = 1.25  # Of the mean. A rank with less work keeps its matrices.


class Task(NamedTuple):
    cost: int
    held: Mapping[int, int]  # By rank: the bytes of its piece, which travel to another owner and back.


def choose_owners(tasks: Sequence[Task], world_size: int, allowance: float) -> list[int]:
    """Each goes to a rank with its largest piece, which moves the least.

    Then overloaded ranks hand some to the idlest, as long as neither must send more than `allowance` bytes in all.
    """
    loads = [0] * world_size
    sent = [0] * world_size
    owners = [0] * len(tasks)

    def count(index: int, sign: int) -> None:
        cost, held = tasks[index]
        owner = owners[index]
        loads[owner] += sign * cost
        for rank, nbytes in held.items():
            if rank != owner:
                sent[rank] += sign * nbytes
                sent[owner] += sign * nbytes

    def move(index: int, owner: int) -> None:
        count(index, -1)
        owners[index] = owner
        count(index, 1)

    # Those that leave no choice come first.
    order = sorted(range(len(tasks)), key=lambda index: (len(tasks[index].held) > 1, -tasks[index].cost))
    for index in order:
        held = tasks[index].held
        owners[index] = min((-nbytes, loads[rank], rank) for rank, nbytes in held.items())[2]
        count(index, 1)
    limit = _OVERLOAD * sum(loads) / world_size
    for index in reversed(order):
        cost, held = tasks[index]
        owner = owners[index]
        if loads[owner] <= limit:
            continue
        idlest = min((load, -held.get(rank, 0), rank) for rank, load in enumerate(loads))[2]
        if loads[idlest] + cost < loads[owner]:
            before = sent[owner]
            move(index, idlest)
            if sent[idlest] > allowance or sent[owner] > max(allowance, before):
                move(index, owner)
    return owners
