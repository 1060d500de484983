"""What this rank knows of the others, from their gossip, and in words."""

from __future__ import annotations

import time
from collections.abc import Sequence

from shardwise_comm._watchdog.errors import first_line
from shardwise_comm._watchdog.gossip import Gossip, State, Status
from shardwise_comm._watchdog.position import IN_BARRIER, Position

ANSWER_SECONDS = 3.0  # For a roll call.
GRACE_SECONDS = 1.0  # After a failure, for a collective in which the lost rank had done its part.
CURE = (
    "Every rank must run the same number of steps, and all must gather the weights that only some read "
    "(shardwise.zero.GatheredParameters or gathered). Where ranks did different work before a collective of your own, "
    "have them meet first: call shardwise.join(model), engine.join(), ShardedModule.join() or Sequencer.meet()."
)
_SILENT = "does not answer (it is frozen or has not started, or the network between us is down)"
_DEAD = "does not answer (it died, or the network to it was down for SHARDWISE_HOST_TIMEOUT)"


class Peers:
    """Any thread may use it."""

    def __init__(self, rank: int, world_size: int, position: Position) -> None:
        self.rank = rank
        self.world_size = world_size
        self.gossip = Gossip(rank, world_size, position.describe)
        self._deadlocked: dict[int, str] = {}  # Where the ranks were. Nobody answers one that has reported a failure.
        self.announced = False  # Whether this rank has raised or logged a failure.
        self._position = position

    def failure(self) -> str | None:
        """The first death or error of any rank, in words."""
        if self.gossip.failure is None:
            return None
        status, _ = self.gossip.failure
        return f"rank {status.rank} {_describe(status)}"

    def own_failure(self) -> str | None:
        """What this rank has reported, if that was the first failure."""
        failure = self.gossip.failure
        return failure[0].text if failure is not None and failure[0].rank == self.rank else None

    def failed_for(self, seconds: float) -> bool:
        """Whether this rank heard of a failure more than this long ago."""
        failure = self.gossip.failure
        return failure is not None and time.monotonic() - failure[1] > seconds

    def failure_is_a_death(self) -> bool:
        failure = self.gossip.failure
        return failure is not None and failure[0].state == State.DIED

    def any_exited(self, ranks: Sequence[int]) -> bool:
        statuses = self.gossip.statuses.copy().values()
        return any(status.state == State.EXITED and status.rank in ranks for status in statuses)

    def report(self, error: BaseException) -> None:
        """Tell the other ranks that this one cannot go on, unless they have a cause already."""
        self.announced = True
        if self.gossip.failure is None:
            self.send_failure(error)

    def send_failure(self, error: BaseException) -> None:
        self.gossip.end(State.FAILED, f"{type(error).__name__}: {first_line(error)[:400]}")

    def roll_call(self) -> str:
        """Where every rank is, with like answers grouped. The first failure comes first."""
        answers = dict(self._deadlocked) if self._deadlocked and self.own_failure() else self._collect_answers()
        places: dict[str, list[str]] = {}
        if self.gossip.failure is not None:
            first, _ = self.gossip.failure
            if first.rank != self.rank:
                answers[first.rank] = _describe(first)
                places[answers[first.rank]] = []
        for rank in range(self.world_size):
            places.setdefault(answers.get(rank, _SILENT), []).append(str(rank))
        return "; ".join(f"rank {', '.join(ranks)} {place}" for place, ranks in places.items())

    def wait_in_barrier(self) -> bool:
        """Whether some ranks are in torch's barrier, and all the others wait in the same call as this one."""
        by_rank = self._collect_answers()
        answers = by_rank.values()
        in_barrier = sum(answer.startswith(IN_BARRIER) for answer in answers)
        with_us = sum(answer.startswith(f"waits in {self._position.label}") for answer in answers)
        self._deadlocked = by_rank if in_barrier > 0 and in_barrier + with_us == self.world_size else {}
        return bool(self._deadlocked)

    def _collect_answers(self) -> dict[int, str]:
        answers = {self.rank: self._position.describe()}
        call = self.gossip.call_roll()
        # With a cause in hand, ranks that are slow to answer must not delay the error.
        deadline = time.monotonic() + (ANSWER_SECONDS if self.gossip.failure is None else 1.0)
        while len(answers) < self.world_size and time.monotonic() < deadline:
            time.sleep(0.05)
            for rank, status in self.gossip.statuses.copy().items():
                if rank != self.rank and (status.state != State.RUNNING or status.call >= call):
                    answers[rank] = _describe(status)
        return answers


def _describe(status: Status) -> str:
    if status.state == State.FAILED:
        return f"failed with [{status.text}]"
    if status.state == State.DIED:
        return _DEAD
    if status.state == State.EXITED:
        return "has exited"
    return status.text
