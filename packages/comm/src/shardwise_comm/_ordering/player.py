"""One rank's way through one tape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardwise_comm._collectives.transport import Transport
from shardwise_comm._events import Events
from shardwise_comm._ordering.ops import Op, Registration, Ticket, find, kind_of, owner_of
from shardwise_comm._ordering.tape import Tape
from shardwise_comm._streams import Work
from shardwise_comm._torch_private import labelled

Call = tuple[Transport, str, int]  # A collective: where it ran, and the kind and bytes of its event.


@dataclass
class Played:
    op: int
    asked: bool = False
    useful: bool = False
    calls: list[Call] = field(default_factory=list)

    @property
    def only_gathers(self) -> bool:
        return all(kind == "all_gather" for _, kind, _ in self.calls)


class Player:
    """Starts a tape's operations when its plan says so, and hands out their tickets in the order of need."""

    def __init__(self, tape: Tape, events: Events, ops: Sequence[Op[Any]]) -> None:
        self.tape = tape
        self.played = [Played(op) for op in tape.ops]
        self.has_failed = False  # Whether the last try to start an operation did.
        self._cursor = 0
        self._events = events
        self._ops = ops
        self._tickets: dict[int, Ticket] = {}

    @property
    def started(self) -> int:
        return self._cursor + len(self._tickets)

    def take(self, request: int, op: int) -> Ticket | None:
        """Play up to an operation, if it is still to come."""
        try:
            position = self.tape.ops.index(op, self._cursor)
        except ValueError:
            return None
        self._skip_to(position)
        self.played[position].asked = True
        return self._advance()

    def play_out(self) -> None:
        self._skip_to(len(self.played))

    def abandon(self) -> None:
        for ticket in self._tickets.values():
            ticket.discard()

    def _skip_to(self, position: int) -> None:
        while self._cursor < position:
            self._discard(self._advance())

    def _discard(self, ticket: Ticket) -> None:
        ticket.discard()

    def _advance(self) -> Ticket:
        """If a start fails, as when memory runs out, the next call goes on with it: the other ranks may have begun."""
        position = self._cursor
        self.has_failed = True
        for started in self.tape.starts[position]:
            if started not in self._tickets:
                self._tickets[started] = self._start(started)
        self.has_failed = False
        self._cursor += 1
        ticket = self._tickets.pop(position)
        self.played[position].useful = ticket.useful
        if self._cursor == len(self.played):
            self._ops = ()  # A finished tape must not keep its owners alive.
        return ticket

    def _start(self, position: int) -> Ticket:
        op: Op[Ticket] = self._ops[position]
        events = self._events
        events.unit = op.label
        events.calls = self.played[position].calls = []
        try:
            with labelled(events.unit):
                return op.start()
        finally:
            events.unit = ""
            events.calls = None


@dataclass(frozen=True)
class Pass:
    """What a pass played. The first two fields are the same on all ranks."""

    key: int  # The request that began it.
    ops: tuple[int, ...]
    # For each operation, its collectives, if on all ranks they were all-gathers and nothing else.
    gathers: Sequence[Sequence[Call]] | None = field(compare=False)


class GuessPlayer(Player):
    """Plays a tape that the last vote agreed on before any rank had asked for it.

    Hazard: the script may drop the model now, and wants its memory back. Other ranks may collect theirs later, and
    play the tape. So a tape of gathers holds no owner, and a rank that has lost one sends zeros in its place.
    """

    def __init__(
        self, tape: Tape, events: Events, guess: Pass, owners: Mapping[int, Registration], device: torch.device
    ) -> None:
        super().__init__(tape, events, ())
        self.guess = guess
        self.first = 0  # The request with which this rank joined in.
        self.may_join = True
        self.has_stood_in = False
        named = [owners[number] for number in sorted({owner_of(op) for op in tape.ops})]
        self._fences = list(dict.fromkeys(transport for owner in named for transport in owner.reads_in_place))
        self._held = named if guess.gathers is None else []
        self._owners = owners
        self._device = device
        self._undos: list[Callable[[], None]] = []

    def take(self, request: int, op: int) -> Ticket | None:
        if not self.first:
            is_guessed = kind_of(request) == kind_of(self.guess.key) and op in self.tape.ops[self._cursor :]
            if not (is_guessed and self.may_join):
                return None
            self.first = request
        return super().take(request, op)

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()

    def _discard(self, ticket: Ticket) -> None:
        ticket.discard()
        if not self.first and (undo := getattr(ticket, "undo", None)) is not None:
            self._undos.append(undo)

    def _advance(self) -> Ticket:
        if not self._ops:
            while self._fences:
                self._fences[0].fence()
                del self._fences[0]
            owners = dict(self._owners.items())
            self._ops = [self._find(owners, position) for position in range(len(self.played))]
            self._held = []
        return super()._advance()

    def _find(self, owners: Mapping[int, Registration], position: int) -> Op[Any]:
        op = self.tape.ops[position]
        if owner_of(op) in owners or self.guess.gathers is None:
            return find(owners, op)[0]
        self.has_stood_in = True
        return _StandIn(self.guess.gathers[position], self._device)


@dataclass
class _StandIn:
    calls: Sequence[Call]
    device: torch.device
    label = "the gather of a dropped model"

    def start(self) -> _Transfers:
        outputs = [torch.zeros(nbytes, dtype=torch.uint8, device=self.device) for _, _, nbytes in self.calls]
        pairs = zip((transport for transport, _, _ in self.calls), outputs, strict=True)
        return _Transfers([transport.all_gather(output, transport.shard_of(output)) for transport, output in pairs])


@dataclass
class _Transfers:
    works: list[Work]
    useful = False

    def discard(self) -> None:
        for work in self.works:
            work.wait()
