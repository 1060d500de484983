"""One order of collectives on every rank, whatever each rank's code happens to need.

A rank never starts a collective on its own. It either follows a tape that all ranks agreed to play, or finishes that
tape and votes. In a vote each rank asks for an operation or says that it is waiting. If anyone asks, all play that
operation; at the start of a phase they play the whole tape that followed it last time. If nobody asks, the ranks that
are furthest behind go on, and the others keep serving. Everything that decides the order is a result of a vote.
"""

from __future__ import annotations

import enum
import weakref
import zlib
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from shardwise_comm._collectives.transport import Transport
from shardwise_comm._ordering.tape import Entry, Tape, plan
from shardwise_comm._torch_private import labelled
from shardwise_comm._watchdog.watchdog import RankError, Watchdog

_INDEX_BITS, _OWNER_BITS, _VARIANT_BITS = 24, 32, 3
_OP_BITS = _OWNER_BITS + _INDEX_BITS
_ABSENT = -(1 << 62)  # Loses every vote.


class Phase(enum.IntEnum):
    """Where a rank is, in the order in which a step goes through them."""

    FORWARD = 1
    BACKWARD = 2
    OUTSIDE = 3


class Ticket(Protocol):
    @property
    def useful(self) -> bool:
        """Whether the operation did something for this rank, even if it had not asked."""

    def discard(self) -> None:
        """This rank played the operation only for others."""


T_co = TypeVar("T_co", bound=Ticket, covariant=True)


class Op(Protocol[T_co]):
    @property
    def label(self) -> str: ...

    def start(self) -> T_co:
        """Issue the collectives. This must work at any moment, since any rank may have asked."""


class Registration:
    """One owner's operations. The sequencer forgets them when the owner drops this object."""

    def __init__(self, number: int, prefetch: int, max_live: int) -> None:
        self.number, self._prefetch, self._max_live = number, prefetch, max_live
        self._ops: list[tuple[Op[Any], int]] = []
        # From 1 to 7 for an owner that times its own requests: each kind of pass then has a tape, with no early starts.
        self.variant = 0

    def add(self, op: Op[Any], size: int = 0) -> int:
        """The operation's number; all ranks must add in the same order. One with a size may be started early."""
        self._ops.append((op, size))
        return self.number << _INDEX_BITS | len(self._ops) - 1


@dataclass
class _Played:
    op: int
    asked: bool = False
    useful: bool = False


class Sequencer:
    def __init__(self, transport: Transport, watch: Watchdog) -> None:
        self._transport, self._watch = transport, watch
        self._owners: weakref.WeakValueDictionary[int, Registration] = weakref.WeakValueDictionary()
        self._registered = self._known_owners = 0
        self._tapes: dict[int, Tape] = {}  # By the request that began them.
        self._key = 0
        self._record: list[_Played] = []  # Since the ranks last agreed that nobody needed anything.
        self._load(Tape((), ()), {})

    def register(self, *, prefetch: int = 0, max_live: int = 0) -> Registration:
        """Make room for operations, with limits in elements on starting early. All ranks must do so in one order."""
        self._registered += 1
        self._known_owners += 1
        registration = self._owners[self._registered] = Registration(self._registered, prefetch, max_live)
        return registration

    def need(self, op: int, phase: Phase) -> Any:
        """Have all ranks start the operation, unless they already have, and return its ticket."""
        self._watch.position = _find(self._owners, op)[0].label
        kind = phase << _VARIANT_BITS | self._owners[op >> _INDEX_BITS].variant
        while True:
            if op in self._tape.ops[self._cursor :]:
                position = self._tape.ops.index(op, self._cursor)
                self._skip_to(position)
                self._played[position].asked = True
                return self._advance()
            self._vote(request=kind << _OP_BITS | op)

    def finish(self, phase: Phase) -> None:
        """Serve other ranks until none needs anything more for this phase."""
        self._watch.position = f"the end of {phase.name.lower()}"
        while self._vote(waiting=phase) != phase:
            pass

    def meet(self, label: str, detail: object = "") -> None:
        """Serve other ranks until all have made this same call. After it, all may use the transport directly."""
        self._watch.position = label
        tag = zlib.crc32(f"{label} {detail}".encode())
        while self._vote(waiting=Phase.OUTSIDE, tag=tag) != Phase.OUTSIDE:
            pass

    def forget_tapes(self) -> None:
        """The order of requests is about to change. All ranks must have met."""
        self._tapes.clear()

    def _vote(self, *, request: int = 0, waiting: Phase | None = None, tag: int | None = None) -> int | None:
        """One round. Returns the phase whose waiting ranks may go on, or None if someone asked."""
        self._skip_to(len(self._tape.ops))
        owners = dict(self._owners.items())  # Held, so that none is collected before a tape has started.
        wanted = self._wanted() if waiting else []
        ballot = [request, -waiting if waiting else _ABSENT, int(len(owners) != self._known_owners), int(all(wanted))]
        ballot += [_ABSENT, _ABSENT] if tag is None else [tag, -tag]
        request, behind, owner_died, one_wanted_all, high_tag, low_tag = self._transport.vote(ballot)
        if owner_died:  # Ranks collect garbage at different moments, so no tape may name a dead owner.
            self._known_owners = len(owners)
            self._tapes.clear()
            self._record = []
        if request:
            self._begin(request, owners)
            return None
        if self._record:
            self._learn(wanted if not one_wanted_all else None, owners)
        self._load(Tape((), ()), {})
        if -behind == Phase.OUTSIDE and high_tag != -low_tag:
            with self._watch.waiting():
                self._transport.vote([0])  # Nobody asks before everybody waits here.
                places = self._watch.roll_call()
                self._transport.vote([0])  # Nobody leaves before everybody has the answers.
            raise RankError(f"Ranks made different calls: {places}. Every rank must make this call, on the same data.")
        return -behind

    def _begin(self, request: int, owners: dict[int, Registration]) -> None:
        op = request & (1 << _OP_BITS) - 1
        tape = Tape((op,), ((0,),))
        recorded = request >> _OP_BITS + _VARIANT_BITS != Phase.OUTSIDE
        if recorded and not self._record:
            self._key = request
            tape = self._tapes.get(request, tape)
        self._load(tape if op in tape.ops else Tape((op,), ((0,),)), owners)
        if recorded:
            self._record += self._played

    def _load(self, tape: Tape, owners: dict[int, Registration]) -> None:
        self._tape, self._cursor = tape, 0
        self._ops = [_find(owners, op)[0] for op in tape.ops]
        self._played = [_Played(op) for op in tape.ops]
        self._tickets: dict[int, Ticket] = {}

    def _advance(self) -> Ticket:
        position = self._cursor
        self._cursor += 1
        for started in self._tape.starts[position]:
            self._tickets[started] = self._start(self._ops[started])
        ticket = self._tickets.pop(position)
        self._played[position].useful = ticket.useful
        if self._cursor == len(self._ops):
            self._ops = []  # A finished tape must not keep its owners alive.
        return ticket

    def _start(self, op: Op[Ticket]) -> Ticket:
        events = self._transport.events
        events.unit = op.label
        try:
            with labelled(events.unit):
                return op.start()
        finally:
            events.unit = ""

    def _skip_to(self, position: int) -> None:
        while self._cursor < position:
            self._advance().discard()

    def _wanted(self) -> list[int]:
        """For each recorded operation, whether this rank would miss it on the next tape."""
        last = {played.op: played for played in self._record}
        return [int(played.asked or (played.useful and last[played.op] is played)) for played in self._record]

    def _learn(self, wanted: list[int] | None, owners: dict[int, Registration]) -> None:
        ops = tuple(played.op for played in self._record)
        self._record = []
        if wanted is not None:
            ops = tuple(op for op, keep in zip(ops, self._transport.vote(wanted), strict=True) if keep)
        if self._key not in self._tapes or self._tapes[self._key].ops != ops:
            limits = [owners[op >> _INDEX_BITS] for op in ops]
            entries = zip(ops, limits, strict=True)
            early = not self._key >> _OP_BITS & (1 << _VARIANT_BITS) - 1
            self._tapes[self._key] = plan(
                [Entry(op, _find(owners, op)[1], o._prefetch * early, o._max_live) for op, o in entries]
            )


def _find(owners: Any, op: int) -> tuple[Op[Any], int]:
    owner: Registration | None = owners.get(op >> _INDEX_BITS)
    if owner is None:
        raise RankError("Another rank is using a sharded model that this rank has dropped. Keep it on every rank.")
    return owner._ops[op & (1 << _INDEX_BITS) - 1]
