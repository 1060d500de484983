"""Rounds of messages through rank 0, in which an error on one rank reaches all."""

from __future__ import annotations

import contextlib
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._background import BackgroundSaving
from ._memory import bytes_of
from ._types import CheckpointError, NoCheckpoint

_FIRST = 512  # Bytes in a message's first part, which holds its length. Most messages need no second part.

Decision = Callable[[list[Any]], Sequence[Any]]  # From every rank's value to every rank's answer.


class _Message(NamedTuple):
    step: str
    value: Any = None
    failure: str | None = None
    absent: bool = False  # The failure is a NoCheckpoint.
    lost: bool = False  # The failure is a rank that no longer answers.


class Coordinator:
    """What the saves and opens of one `Ranks` share: the gloo group, and the background save with its buffer.

    Every rank must make the same calls of `all_gather`, `consult` and `together`, in the same order. `step` names a
    call, so that ranks in different calls raise instead of mixing their messages.
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        group: Any,
        failure: Callable[[], str | None],
        allocate_pinned: Callable[[int], Tensor] | None,
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self.allocate_pinned = allocate_pinned
        self.staging: Tensor | None = None  # The buffer of background saves, once there has been one.
        self.background: BackgroundSaving | None = None
        self._group = group
        self._failure = failure
        self._lost: str | None = None  # Once a rank is lost, every round raises this.
        self._raised_on_all: weakref.WeakSet[CheckpointError] = weakref.WeakSet()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """All ranks leave together. An exception inside, on any of them, is a CheckpointError on all."""
        try:
            yield
        except Exception as error:
            if isinstance(error, CheckpointError) and error in self._raised_on_all:
                raise
            self._round(_failed("together", error), None, error)
        else:
            self._round(_Message("together"), None, None)

    def all_gather(self, step: str, work: Callable[[], Any]) -> list[Any]:
        """Do the work on every rank, and give all of them all results."""
        return list(self.consult(step, work, lambda values: [values] * self.world_size))

    def consult(self, step: str, work: Callable[[], Any], decide: Decision | None = None) -> Any:
        """Do the work on every rank. Rank 0 decides on the results, and each rank gets its own answer."""
        try:
            value = work()
        except Exception as error:
            return self._round(_failed(step, error), None, error)
        return self._round(_Message(step, value), decide, None)

    def finish_background_save(self) -> None:
        """Wait for a background save, and raise its error unless the caller has seen it."""
        if self.background is not None:
            self.background.wait_unless_reported()
            self.background = None

    def _round(self, mine: _Message, decide: Decision | None, cause: Exception | None) -> Any:
        if self.background is not None:
            self.background.join()  # The group carries one conversation at a time.
        if self._lost:
            raise CheckpointError(self._lost) from cause
        answer = self._lead(mine, decide) if self.rank == 0 else self._follow(mine)
        if answer.failure is None:
            return answer.value
        if answer.lost:
            self._lost = answer.failure
        error = (NoCheckpoint if answer.absent else CheckpointError)(answer.failure)
        if self.world_size > 1:
            self._raised_on_all.add(error)
        raise error from cause

    # Every message goes through rank 0. In a ring, only a dead rank's neighbours would notice it.
    def _lead(self, mine: _Message, decide: Decision | None) -> _Message:
        peers = range(1, self.world_size)
        answers = _answers([mine, *self._receive(mine.step, peers)], decide)
        framed: dict[int, Tensor] = {}
        sends = []
        for peer in peers:
            if (key := id(answers[peer].value)) not in framed:
                framed[key] = _framed(answers[peer])
            with contextlib.suppress(RuntimeError):  # The next round reports it, to all ranks alike.
                sends += self._send(peer, framed[key])
        for send in sends:
            with contextlib.suppress(RuntimeError):
                send.wait()
        return answers[0]

    def _follow(self, mine: _Message) -> _Message:
        try:
            framed = _framed(mine)
        except Exception as error:
            framed = _framed(_failed(mine.step, error))
        try:
            for send in self._send(0, framed):
                send.wait()
        except RuntimeError as error:
            return self._silence(mine.step, 0, error)
        return self._receive(mine.step, [0])[0]

    def _silence(self, step: str, peer: int, error: Exception) -> _Message:
        text = f"Rank {peer} died or did not take part in time. Every rank must make each checkpoint call. ({error})"
        if cause := self._failure():
            text = f"The ranks lost contact: {cause}. ({error})"
        return _Message(step, failure=text, lost=True)

    def _send(self, peer: int, framed: Tensor) -> list[Any]:
        parts = framed[:_FIRST], framed[_FIRST:]
        return [self._group.send([part], peer, tag) for tag, part in enumerate(parts) if len(part)]

    def _receive(self, step: str, peers: Sequence[int]) -> list[_Message]:
        """gloo sends only once the receiver has asked, so asking the ranks in turn would cost two hops for each."""
        framed = dict.fromkeys(peers, b"")
        lost: dict[int, _Message] = {}

        @contextlib.contextmanager
        def unless_lost(peer: int) -> Iterator[None]:
            try:
                yield
            except RuntimeError as error:
                lost[peer] = self._silence(step, peer, error)

        def receive_parts(sizes: dict[int, int], tag: int) -> None:
            arrivals = []
            for peer, size in sizes.items():
                with unless_lost(peer):
                    part = torch.empty(size, dtype=torch.uint8, device="cpu")
                    arrivals.append((peer, part, self._group.recv([part], peer, tag)))
            for peer, part, arrival in arrivals:
                with unless_lost(peer):
                    arrival.wait()
                    framed[peer] += bytes(bytes_of(part))

        receive_parts(dict.fromkeys(peers, _FIRST), 0)
        rests = {peer: int.from_bytes(first[:8], "little") + 8 - _FIRST for peer, first in framed.items()}
        receive_parts({peer: size for peer, size in rests.items() if size > 0}, 1)
        return [lost.get(peer) or pickle.loads(framed.pop(peer)[8:]) for peer in peers]


def _framed(message: _Message) -> Tensor:
    packed = pickle.dumps(message)
    framed = bytearray((len(packed).to_bytes(8, "little") + packed).ljust(_FIRST, b"\0"))
    return torch.frombuffer(framed, dtype=torch.uint8)


def _failed(step: str, error: Exception) -> _Message:
    text = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
    return _Message(step, failure=text, absent=isinstance(error, NoCheckpoint))


def _answers(messages: list[_Message], decide: Decision | None) -> list[_Message]:
    world_size = len(messages)
    step = messages[0].step
    failed = [(rank, message) for rank, message in enumerate(messages) if message.failure is not None]
    if lost := [message for _, message in failed if message.lost]:
        return lost[:1] * world_size
    if failed:
        rank, first = failed[0]
        others = f" ({len(failed)} of {world_size} ranks failed.)" if len(failed) > 1 else ""
        text = first.failure if world_size == 1 else f"On rank {rank}: {first.failure}{others}"
        return [_Message(step, failure=text, absent=all(message.absent for message in messages))] * world_size
    for rank, message in enumerate(messages):
        if message.step != step:
            text = f"Rank 0 is in '{step}' and rank {rank} in '{message.step}'. Every rank must make the same calls."
            return [_Message(step, failure=text)] * world_size
    try:
        values = decide([message.value for message in messages]) if decide else [None] * world_size
    except Exception as error:
        return [_failed(step, error)] * world_size
    return [_Message(step, value) for value in values]
