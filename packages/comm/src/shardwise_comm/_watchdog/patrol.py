"""The thread that acts while this rank is stuck: it warns of a long wait, and aborts what waits for a lost rank."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable

from shardwise_comm._watchdog.abort import ProcessGroups
from shardwise_comm._watchdog.errors import RankError, interrupt, uncaught_error
from shardwise_comm._watchdog.peers import ANSWER_SECONDS, CURE, GRACE_SECONDS, Peers
from shardwise_comm._watchdog.position import Position

_log = logging.getLogger("shardwise")
POLL_SECONDS = 0.5
_WARN_SECONDS = 30.0
_DEADLOCK_SECONDS = 4.0  # A vote is looked into after this long, and again whenever its age has doubled.
_DEADLOCK = (
    "Ranks in torch.distributed.barrier() cannot serve one that reads or saves sharded weights, or makes any other "
    "call that needs them. Call shardwise.join(model) or engine.join() on every rank before that barrier."
)
_GIVE_UP_SECONDS = 30.0  # For the other ranks to fail at the same operation.
_ABORT_SECONDS = 5.0  # For a rank to come to a wait of ours, where it can raise.
_EXIT_SECONDS = 3.0  # For transfers that are under way when the process ends.


class Patrol:
    """It runs from its creation until `close`. It must not refer to the watchdog, whose end closes it."""

    def __init__(
        self,
        position: Position,
        peers: Peers,
        process_groups: ProcessGroups,
        timeout: float,
        device_is_idle: Callable[[], bool],
    ) -> None:
        self._position = position
        self._peers = peers
        self._process_groups = process_groups
        self._timeout = timeout
        self._device_is_idle = device_is_idle
        self._warned_of: float | None = None  # The start of the last wait that got a warning.
        self._looked_at = 0.0  # When a long vote was last looked into.
        self._pid = os.getpid()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shardwise", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Leave the job: stop the thread, and tell the other ranks why. In a forked child it does nothing."""
        if os.getpid() != self._pid:
            return
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join(ANSWER_SECONDS + 1.0)  # A daemon thread that is inside torch at exit aborts the process.
        if error := uncaught_error():
            self._peers.send_failure(error)
        # Other ranks may need a transfer that this one has started and never waited for.
        is_done = not self._peers.failure() and self._process_groups.exchanges_end_within(_EXIT_SECONDS)
        self._peers.gossip.close()
        if self._peers.failure() or not is_done:
            self._process_groups.abort_gloo()
            self._process_groups.abort_nccl(users_too=False)
            self._process_groups.exchanges_end_within(POLL_SECONDS)

    def _run(self) -> None:
        while not self._stop.wait(POLL_SECONDS):
            if error := uncaught_error():
                self._peers.report(error)
            self._abort_wait_for_device()
            if self._peers.failed_for(_ABORT_SECONDS):
                self._abort_after_failure()
            self._end_deadlock()
            self._warn_if_stalled()

    def _abort_wait_for_device(self) -> None:
        """A thread that waits for the device cannot look at the gossip, or at the clock."""
        since = self._position.waiting_since
        device_peers = self._position.device_peers
        if since is None or not device_peers:
            return
        seconds = time.monotonic() - since
        # A peer that had taken part in the all-reduce could have left only when all were there.
        deserted = seconds > _ABORT_SECONDS and self._peers.any_exited(device_peers)
        # At its own time limit torch only logs, and a minute later kills the process without naming the late rank.
        if deserted or seconds > self._timeout or self._peers.failed_for(GRACE_SECONDS):
            self._process_groups.abort_nccl(users_too=True)

    def _abort_after_failure(self) -> None:
        """End the waits that are not ours: the script's for the device, and a checkpoint's for its messages."""
        if not self._peers.announced:
            self._peers.announced = True
            message = "Training cannot go on: %s. Rank %d %s."
            _log.error(message, self._peers.failure(), self._peers.rank, self._position.describe())
            if self._process_groups.nccl and self._position.waiting_since is None and not self._device_is_idle():
                # The abort below may hand that thread garbage, which it must not use or save.
                interrupt(self._position.training_thread)
        self._process_groups.abort_nccl(users_too=False)  # At once, while an idle device is still idle.
        # After a mere error, the rank still does its part of a background save.
        if self._peers.failure_is_a_death():
            self._process_groups.abort_gloo()

    def _end_deadlock(self) -> None:
        """Neither a vote nor a barrier can end while each waits for ranks that are in the other."""
        since = self._position.waiting_since
        if since is None or self._peers.failure():
            return
        # Ranks that wait for the collective itself never come to the vote on giving it up.
        if (error := self._position.failed_start) and time.monotonic() - since > _GIVE_UP_SECONDS:
            self._peers.report(RankError(f"Rank {self._peers.rank} could not start a collective: {error}"))
            return
        if time.monotonic() - since < max(_DEADLOCK_SECONDS, 2 * (self._looked_at - since)):
            return
        self._looked_at = time.monotonic()
        for _ in range(2):  # The answers of one roll call are not of one moment.
            if self._stop.wait(POLL_SECONDS) or not (self._position.is_voting() and self._peers.wait_in_barrier()):
                return
        if self._position.waiting_since == since:
            self._peers.report(RankError(_DEADLOCK))

    def _warn_if_stalled(self) -> None:
        since = self._position.waiting_since
        if since is None or since == self._warned_of or self._peers.failure():
            return
        seconds = time.monotonic() - since
        if seconds > min(_WARN_SECONDS, self._timeout / 3):
            self._warned_of = since
            message = "Still waiting for other ranks after %.0f s (the limit is %.0f s): %s. %s"
            _log.warning(message, seconds, self._timeout, self._peers.roll_call(), CURE)
