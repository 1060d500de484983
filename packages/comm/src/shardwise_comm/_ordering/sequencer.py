"""One order of collectives on every rank, whatever each rank's code happens to need.

A rank never starts a collective on its own. It either follows a tape that all ranks agreed to play, or finishes that
tape and votes. In a vote each rank asks for an operation or says that it is waiting. If anyone asks, all play that
operation; at the start of a phase they play the whole tape that followed it last time. If nobody asks, the ranks that
are furthest behind go on, and the others keep serving. If all go on, and the same pass has always come next, that vote
also agrees on its tape. Everything that decides the order is a result of a vote.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardwise_comm._collectives.transport import Transport
from shardwise_comm._ordering import ops
from shardwise_comm._ordering.forecast import Forecast, Scan
from shardwise_comm._ordering.ops import Phase, Registration, Watched
from shardwise_comm._ordering.player import GuessPlayer, Pass, Played, Player
from shardwise_comm._ordering.tape import Entry, Tape, plan
from shardwise_comm._watchdog.errors import RankError
from shardwise_comm._watchdog.watchdog import Watchdog

_ABSENT = -(1 << 62)  # Loses every vote.
_DIED, _STOOD_IN, _STUCK = 1, 2, 3  # The mishaps, of which a vote tells the worst.
_FORGET_FIRST, _ONLY_BACKWARD, _NO_GUESS = 1, 2, 3  # The limits on a guess, of which a vote tells the strictest.
_CARRIED = 12  # The values that a meeting can carry for its caller. All votes must have one length.
_NO_TAPE = Tape((), ())


class _Ballot(NamedTuple):
    """A vote gives the greatest of each over ranks, so a negated field gives the least."""

    request: int
    ahead: int  # The phase at whose end this rank waits.
    behind: int  # Negated, like `low_tag`.
    high_tag: int
    low_tag: int
    mishap: int
    wanted_all: int
    flag: int
    is_outdated: int
    first: int  # Of a guessed tape: the request with which this rank joined in, or 1 if it was useful all the same.
    guess_limit: int
    is_pending: int  # An operation of the pass that would be guessed.
    did_more_than_gather: int


class Sequencer:
    """A group's one order of collectives. A call that waits for a dead or stuck rank raises `RankError`."""

    def __init__(self, transport: Transport, watch: Watchdog, device: torch.device | None = None) -> None:
        self._transport = transport
        self._watchdog = watch
        self._device = device or torch.device("cpu")
        self._owners: weakref.WeakValueDictionary[int, Registration] = weakref.WeakValueDictionary()
        self._registered = 0
        self._known_alive = self._known_active = 0  # Owners, when the tapes were last cleared of the others.
        self._tapes: dict[int, Tape] = {}  # By the request that began them.
        self._key = 0
        self._record: list[Played] = []  # Since the ranks last agreed that nobody needed anything.
        self._raises_flag = self._saw_flag = self._has_edit = False
        self._watched: weakref.WeakSet[Watched] = weakref.WeakSet()
        self._forecast = Forecast()
        self._scan = Scan()
        self._player = self._idle = Player(_NO_TAPE, transport.events, ())

    def register(self, *, prefetch: int = 0, max_live: int = 0) -> Registration:
        """Make room for an owner's operations. All ranks must do so in one order.

        Args:
            prefetch: Operations start early only while fewer elements than this wait to be used.
            max_live: A second one starts early only if all that wait, with the one in use, stay within this.

        Returns:
            The registration, which the owner must keep.
        """
        self._registered += 1
        self._known_alive += 1
        self._known_active += 1
        registration = self._owners[self._registered] = Registration(self._registered, prefetch, max_live)
        return registration

    def need(self, op: int, phase: Phase) -> Any:
        """Have all ranks start an operation, unless they already have.

        Args:
            op: A number from `Registration.add`.
            phase: Where this rank is.

        Returns:
            What the operation's `start` returned.
        """
        owner = self._owners.get(ops.owner_of(op))
        if owner is None:
            raise RankError(ops.DROPPED)
        self._watchdog.position.label = owner.lookup(op)[0].label
        request = ops.request_for(op, phase, owner.variant)
        while (ticket := self._player.take(request, op)) is None:
            self._vote(request=request)
        return ticket

    def finish(self, phase: Phase, *, is_training: bool = False) -> None:
        """Serve other ranks until none needs anything more for this phase.

        Args:
            phase: That of the pass which ends.
            is_training: Whether it is a part of a step. If so on all ranks, the next pass may be guessed.
        """
        self._watchdog.position.label = f"the end of {phase.name.lower()}"
        while self._vote(waiting=phase, guesses=is_training)[0] != phase:
            pass

    def meet(
        self,
        label: str,
        detail: object = "",
        *,
        ballot: Callable[[], Sequence[int]] | None = None,
        is_step: bool = False,
    ) -> list[int]:
        """Serve other ranks until all have made this same call. After it, all may use the transport directly.

        Args:
            label: The call's name, for messages.
            detail: Its text must be the same on all ranks too.
            ballot: Gives up to 12 values, to be voted on at no further cost. It is called anew after this rank has
                served others, and must not communicate.
            is_step: Whether this is the last meeting of a step. If so on all ranks, the next pass may be guessed.

        Returns:
            The greatest of each of the ballot's values over ranks.

        Raises:
            RankError: Ranks made different calls.
        """
        self._watchdog.position.label = label
        tag = zlib.crc32(f"{label} {detail}".encode())
        for publish in [owner.publish for owner in self._owners.values() if owner.publish]:
            publish()
        while True:
            released, values = self._vote(waiting=Phase.OUTSIDE, tag=tag, carry=ballot, guesses=is_step)
            if released == Phase.OUTSIDE:
                return values

    @contextlib.contextmanager
    def agreed_on(self, numbers: Sequence[int]) -> Iterator[None]:
        """Play these operations, which the code inside may `need` in this order without a vote.

        All ranks must enter right after a meeting, with the same. They leave as they would a meeting.
        """
        tape = plan([Entry(op) for op in numbers])
        self._player = Player(tape, self._transport.events, [ops.find(self._owners, op)[0] for op in numbers])
        yield
        self._player.play_out()

    def raise_flag(self) -> None:
        """Tell all ranks of something rare with the next vote, which costs no message of its own."""
        self._raises_flag = True

    def take_flag(self) -> bool:
        """Whether any rank has raised it since the last call. All ranks must call it after the same meeting."""
        saw_flag = self._saw_flag
        self._saw_flag = False
        return saw_flag

    def watch(self, watched: Watched) -> None:
        """Ask it in every vote, while it lives. If any rank has an outdated one, all ranks `forget` all of theirs.

        So a pass that could use one begins with a vote, unless it is the backward pass of the forward before it.
        """
        self._watched.add(watched)

    def note_edit(self) -> None:
        """This rank has changed what operations send, without asking for one. Its next pass begins with a vote.

        Another rank may be about to do the same, after a read for which it has already played the guessed tape out.
        """
        self._has_edit = True
        if isinstance(self._player, GuessPlayer):
            self._player.may_join = False

    def forget_tapes(self) -> None:
        """The order of requests is about to change. All ranks must have met."""
        self._tapes.clear()
        self._player = self._idle

    def _vote(
        self,
        *,
        request: int = 0,
        waiting: Phase | None = None,
        tag: int | None = None,
        carry: Callable[[], Sequence[int]] | None = None,
        guesses: bool = False,
    ) -> tuple[int | None, list[int]]:
        """One round. Returns the phase whose waiting ranks may go on, or None if someone asked, and what it carried."""
        stuck = self._finish_tape()
        owners = dict(self._owners.items())  # Held, so that none is collected before a tape has started.
        active = {number for number, owner in owners.items() if not owner.is_retired}
        has_lost = (len(owners), len(active)) != (self._known_alive, self._known_active)
        guessed = self._player if isinstance(self._player, GuessPlayer) else None
        record = guessed.played if guessed else self._record
        wanted = _wanted(record) if waiting else []
        stood_in = guessed is not None and guessed.has_stood_in
        own = _Ballot(
            request=request,
            ahead=waiting or _ABSENT,
            behind=-waiting if waiting else _ABSENT,
            high_tag=_ABSENT if tag is None else tag,
            low_tag=_ABSENT if tag is None else -tag,
            mishap=_STUCK if stuck else _STOOD_IN if stood_in else _DIED * has_lost,
            wanted_all=all(wanted),
            flag=self._raises_flag,
            is_outdated=self._has_edit or (bool(self._watched) and any(each.is_outdated for each in self._watched)),
            first=(guessed.first or any(played.useful for played in record)) if guessed else 0,
            guess_limit=self._guess_limit(waiting) if guesses and self._transport.world_size > 1 else _NO_GUESS,
            is_pending=guesses and waiting == Phase.FORWARD and _is_pending(self._forecast.peek(waiting, 0), owners),
            did_more_than_gather=waiting is not None and not all(played.only_gathers for played in record),
        )
        carried = carry() if carry else ()
        if len(carried) > _CARRIED:
            raise ValueError(f"A meeting carries at most {_CARRIED} values, not {len(carried)}.")
        values = self._transport.vote([*map(int, own), *carried, *[_ABSENT] * (_CARRIED - len(carried))])
        result = _Ballot(*values[: len(own)])
        self._raises_flag = self._has_edit = False
        self._saw_flag |= bool(result.flag)
        if result.is_outdated:
            self._forget_watched()
            self._forecast.note(None)  # The script may edit at this place again.
        if result.mishap == _STUCK:
            self._abandon_tape(stuck)
        elif guessed:
            self._judge(guessed, result)
        if result.mishap:
            self._known_alive, self._known_active = len(owners), len(active)
            self._forget_dead(active)
        if result.request:
            self._begin(result.request, owners)
            return None, []
        self._forecast.note(self._learn(wanted, result, owners) if self._record else None)
        self._scan.end()
        self._player = self._idle
        if -result.behind == Phase.OUTSIDE and result.high_tag != -result.low_tag:
            self._refuse_different_calls()
        if result.guess_limit != _NO_GUESS and result.ahead == -result.behind:
            self._guess(result)
        return -result.behind, values[len(own) : len(own) + len(carried)]

    def _refuse_different_calls(self) -> None:
        with self._watchdog.waiting():
            self._transport.vote([0])  # Nobody asks before everybody waits here.
            places = self._watchdog.peers.roll_call()
            self._transport.vote([0])  # Nobody leaves before everybody has the answers.
        raise RankError(f"Ranks made different calls: {places}. Every rank must make this call, on the same data.")

    def _finish_tape(self) -> int:
        """Returns 0, or 1 more than the operations that have started if the next has now failed for the second time."""
        had_failed = self._player.has_failed
        self._watchdog.position.failed_start = None
        try:
            self._player.play_out()
        except Exception as error:
            if not had_failed:
                raise
            self._watchdog.position.failed_start = repr(error)
            return 1 + self._player.started
        return 0

    def _abandon_tape(self, stuck: int) -> None:
        """An operation that can never start must not block other models. All ranks must have stopped at the same."""
        self._watchdog.position.failed_start = None
        furthest, nearest = self._transport.vote([stuck, -stuck])
        if furthest != -nearest:
            raise RankError("Some ranks could not start a collective that others have begun. Restart the job.")
        self._player.abandon()
        self._record = []
        self._player = self._idle

    def _forget_dead(self, active: set[int]) -> None:
        """Ranks collect garbage at different moments, so no tape may name an owner that is dead or retired on any.

        The other tapes stay. They decide how gradients are grouped, and rounding must not depend on a collection.
        """
        in_tapes = {key: ops.owners_of((key, *tape.ops)) for key, tape in self._tapes.items()}
        in_record = ops.owners_of(played.op for played in self._record)
        if named := sorted(in_record.union(*in_tapes.values())):
            dead = set(itertools.compress(named, self._transport.vote([int(each not in active) for each in named])))
            self._tapes = {key: tape for key, tape in self._tapes.items() if not dead & in_tapes[key]}
            if dead & in_record:
                self._record = []

    def _begin(self, request: int, owners: dict[int, Registration]) -> None:
        op = ops.op_of(request)
        tape = Tape((op,), ((0,),))
        recorded = ops.phase_of(request) != Phase.OUTSIDE
        if not self._record and not recorded:
            self._forecast.note(None)
            if (owner := owners.get(ops.owner_of(op))) is not None:
                tape = plan([Entry(each) for each in self._scan.extend(op, owner)])
        elif not self._record:
            self._key = request
            if request in self._tapes and op in self._tapes[request].ops:
                tape = self._tapes[request]
        self._player = self._idle  # In case an owner is missing.
        self._player = Player(tape, self._transport.events, [ops.find(owners, each)[0] for each in tape.ops])
        if recorded:
            self._record += self._player.played

    def _forget_watched(self) -> None:
        for each in self._watched:
            each.forget()

    def _guess_limit(self, waiting: Phase | None) -> int:
        """No vote precedes a guessed pass, so none would tell of an edit. After a step it costs nothing to forget."""
        if not self._watched:
            return 0
        is_free = waiting == Phase.OUTSIDE and not any(each.outlasts_step for each in self._watched)
        return _FORGET_FIRST if is_free else _ONLY_BACKWARD

    def _guess(self, result: _Ballot) -> None:
        phase, limit = result.ahead, result.guess_limit
        guess = self._forecast.reach(phase, result.high_tag)
        if guess is None or result.is_pending or (tape := self._tapes.get(guess.key)) is None or tape.ops != guess.ops:
            return
        is_backward = (phase, ops.phase_of(guess.key)) == (Phase.FORWARD, Phase.BACKWARD)
        # A tape that does more than gather must hold its owners. That may be only while a graph waits for backward.
        if is_backward or (guess.gathers is not None and limit != _ONLY_BACKWARD):
            if limit == _FORGET_FIRST:
                self._forget_watched()
            self._player = GuessPlayer(tape, self._transport.events, guess, self._owners, self._device)

    def _judge(self, guessed: GuessPlayer, result: _Ballot) -> None:
        """All ranks have played a guessed tape. It counts as a pass only if one of them has asked for some of it."""
        self._player = self._idle
        if result.first > 1:
            if result.mishap == _STOOD_IN:
                raise RankError("Some ranks are using a sharded model that others have dropped. Keep it on every rank.")
            self._key = result.first
            self._record = list(guessed.played)
        elif not result.first:
            guessed.undo()

    def _learn(self, wanted: list[int], result: _Ballot, owners: dict[int, Registration]) -> Pass:
        record, self._record = self._record, []
        if not result.wanted_all:
            record = list(itertools.compress(record, self._transport.vote(wanted)))
        kept = tuple(played.op for played in record)
        if self._key not in self._tapes or self._tapes[self._key].ops != kept:
            entries = [ops.find(owners, op)[1] for op in kept]
            if ops.is_timed_by_owner(self._key):
                entries = [replace(entry, prefetch=0) for entry in entries]
            self._tapes[self._key] = plan(entries)
        return Pass(self._key, kept, None if result.did_more_than_gather else [played.calls for played in record])


def _is_pending(guess: Pass | None, owners: dict[int, Registration]) -> bool:
    """A wrong guess must not regroup a sum: a run that has just resumed guesses nothing, and must round alike."""
    alive = (op for op in (guess.ops if guess else ()) if ops.owner_of(op) in owners)
    return any(getattr(ops.find(owners, op)[0], "is_pending", False) for op in alive)


def _wanted(record: Sequence[Played]) -> list[int]:
    """For each recorded operation, whether this rank would miss it on the next tape."""
    last = {played.op: played for played in record}
    return [int(played.asked or (played.useful and last[played.op] is played)) for played in record]
