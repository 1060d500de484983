"""The operations that a sequencer orders, and the numbers by which ranks name them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar

from shardwise_comm._collectives.transport import Transport
from shardwise_comm._ordering.tape import Entry
from shardwise_comm._watchdog.errors import RankError

# A request is one integer, so that a vote can carry it: phase, variant, owner and index, from the high bits down.
_INDEX_BITS = 24
_OWNER_BITS = 32
_VARIANT_BITS = 3
_TIMED_VARIANTS = 4
_OP_BITS = _OWNER_BITS + _INDEX_BITS
DROPPED = "Another rank is using a sharded model that this rank has dropped. Keep it on every rank."


class Phase(enum.IntEnum):
    """Where a rank is, in the order in which a step goes through them."""

    FORWARD = 1
    BACKWARD = 2
    OUTSIDE = 3


class Ticket(Protocol):
    """It may also have an `undo()`. All ranks call that if the operation was guessed, and was useful to none."""

    @property
    def useful(self) -> bool:
        """Whether the operation did something for this rank, even if it had not asked."""

    def discard(self) -> None:
        """This rank played the operation only for others."""


T_co = TypeVar("T_co", bound=Ticket, covariant=True)


class Op(Protocol[T_co]):
    """It may also have an `is_pending`. While any rank says that a start could not be undone, it is not guessed."""

    @property
    def label(self) -> str: ...

    def start(self) -> T_co:
        """Issue the collectives. This must work at any moment, since any rank may have asked.

        If it raises, it is called again. So it should allocate before it issues anything.
        """


class Watched(Protocol):
    """Something that all ranks rely on, and that one rank's own code can outdate."""

    @property
    def is_outdated(self) -> bool: ...

    @property
    def outlasts_step(self) -> bool:
        """Whether it would still be of use after the step that is about to be taken."""

    def forget(self) -> None:
        """Some rank has said so of something that it watches."""


class Registration:
    """One owner's operations, from `Sequencer.register`. The sequencer forgets them when the owner drops this."""

    def __init__(self, number: int, prefetch: int, max_live: int) -> None:
        self.number = number
        # Each has tapes of its own. From 1 to 4 the owner times its requests, and nothing starts early. 7 is the last.
        self.variant = 0
        # The transports whose shared memory the operations read in place. A pass that no vote begins fences them.
        self.reads_in_place: list[Transport] = []
        # Called before a meeting: while this rank waits there, others may read that memory without its help.
        self.publish: Callable[[], None] | None = None
        # Set it if the operations may have lost their memory. The next vote drops the tapes that name them.
        self.is_retired = False
        self._prefetch = prefetch
        self._max_live = max_live
        self._ops: list[tuple[Op[Any], Entry]] = []

    def add(self, op: Op[Any], size: int = 0) -> int:
        """Add an operation. All ranks must add theirs in the same order.

        Args:
            op: It has a `label`, and a `start()` that returns a ticket with `useful` and `discard()`.
            size: The elements that it holds until they are used. With 0 it is never started early.

        Returns:
            The operation's number, for `Sequencer.need`.
        """
        number = self.number << _INDEX_BITS | len(self._ops)
        self._ops.append((op, Entry(number, size, self._prefetch, self._max_live)))
        return number

    def lookup(self, number: int) -> tuple[Op[Any], Entry]:
        """The operation for which `add` returned this number, and its size and limits."""
        return self._ops[number & (1 << _INDEX_BITS) - 1]

    def has_size(self, number: int) -> bool:
        """Whether there is an operation with this number, and it holds elements."""
        index = number - (self.number << _INDEX_BITS)
        return 0 <= index < len(self._ops) and self._ops[index][1].size > 0


def request_for(op: int, phase: Phase, variant: int) -> int:
    return (phase << _VARIANT_BITS | variant) << _OP_BITS | op


def op_of(request: int) -> int:
    return request & (1 << _OP_BITS) - 1


def kind_of(request: int) -> int:
    """The phase and the variant together."""
    return request >> _OP_BITS


def phase_of(request: int) -> int:
    return kind_of(request) >> _VARIANT_BITS


def is_timed_by_owner(request: int) -> bool:
    return 0 < kind_of(request) & (1 << _VARIANT_BITS) - 1 <= _TIMED_VARIANTS


def owner_of(request: int) -> int:
    return request >> _INDEX_BITS & (1 << _OWNER_BITS) - 1


def owners_of(requests: Iterable[int]) -> set[int]:
    return set(map(owner_of, requests))


def find(owners: Mapping[int, Registration], op: int) -> tuple[Op[Any], Entry]:
    owner = owners.get(op >> _INDEX_BITS)
    if owner is None:
        raise RankError(DROPPED)
    return owner.lookup(op)
