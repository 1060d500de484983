"""End a wait when another rank has died or failed, and turn a long one into a message that says where every rank is."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardwise_comm._events import Event, Events
from shardwise_comm._watchdog.abort import ProcessGroups
from shardwise_comm._watchdog.errors import RankError, first_line, is_device_error
from shardwise_comm._watchdog.patrol import POLL_SECONDS, Patrol
from shardwise_comm._watchdog.peers import CURE, GRACE_SECONDS, Peers
from shardwise_comm._watchdog.position import Position

_POLL = timedelta(seconds=POLL_SECONDS)


class Watchdog:
    """Every wait for other ranks goes through it, and is a "host_wait" event."""

    def __init__(self, rank: int, world_size: int, timeout: float, events: Events) -> None:
        self.timeout = timeout
        self.events = events
        self.position = Position()
        self.peers = Peers(rank, world_size, self.position)
        self.process_groups = ProcessGroups()  # Those to abort after a failure.

    def connect(self, store: Any, address: str, device_is_idle: Callable[[], bool]) -> None:
        """Link to the other ranks from this host's `address`. Every rank must call it."""
        patrol = Patrol(self.position, self.peers, self.process_groups, self.timeout, device_is_idle)
        close = weakref.finalize(self, patrol.close)
        multiprocessing.util.Finalize(self, close, exitpriority=0)  # A forked rank runs no atexit handlers.
        with self.waiting():
            self.peers.gossip.connect(store, address)

    @contextlib.contextmanager
    def waiting(self, *, device_peers: Sequence[int] = ()) -> Iterator[None]:
        """Wrap a blocking call. Its failure is reported with every rank's position, and ends the others' waits.

        With `device_peers`, the call waits for the device, behind an all-reduce over those ranks.
        """
        position = self.position
        if position.waiting_since is not None:
            yield
            return
        position.waiting_thread = threading.get_ident()
        position.device_peers = device_peers
        position.waiting_since = began = time.monotonic()
        span = self.events.begin(Event("host_wait", position.label), on_host=True)
        try:
            yield
            if self.process_groups.nccl_aborted:  # An aborted collective ends as if it had worked.
                raise RuntimeError("NCCL was aborted")
        except RuntimeError as error:
            if is_device_error(error) and not self.process_groups.nccl_aborted:
                self.peers.report(error)
                raise
            raise self._explain(error, time.monotonic() - began) from error
        finally:
            position.waiting_since = None
            span.end()

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """Wrap the start of a collective. NCCL refuses that once it has lost a rank, or has been aborted."""
        try:
            yield
        except dist.DistBackendError as error:
            if not (self.peers.failure() or self.process_groups.nccl_aborted or "ncclRemoteError" in str(error)):
                raise  # This rank's own, such as a GPU that two ranks have taken.
            with self.waiting():
                raise

    def wait_for(self, work: Any) -> None:
        """Inside `waiting`, wait for a gloo collective. gloo itself notices only the peer that it is reading from."""
        while True:
            try:
                work.wait(_POLL)  # Running out of this time leaves the collective as it is.
                return
            except RuntimeError:
                if work.is_completed():
                    break
            self.check()
        work.wait()

    def wait_for_future(self, future: futures.Future[Any]) -> None:
        """Inside `waiting`, wait for a thread that waits for other ranks."""
        while True:
            with contextlib.suppress(futures.TimeoutError):
                future.exception(POLL_SECONDS)
                return
            self.check()

    def check(self) -> None:
        """Inside `waiting`, raise if the wait is in vain."""
        if self.peers.failed_for(GRACE_SECONDS):
            raise RuntimeError(self.peers.own_failure() or "the wait was given up")

    def _explain(self, error: RuntimeError, seconds: float) -> RankError:
        timed_out = seconds >= 0.9 * self.timeout
        what = f"timed out after {seconds:.0f} s" if timed_out else "failed"
        self.peers.announced = True
        places = self.peers.roll_call()
        # Only a rank that is late, or has left early, suggests that ranks did different work.
        cure = ""
        if not self.peers.failure():
            if self.peers.any_exited(range(self.peers.world_size)):
                cure = f" If that exit followed an error, the rank's own output has it. {CURE}"
            elif timed_out:
                cure = f" {CURE}"
        explained = RankError(f"Waiting for other ranks {what}: {places}.{cure} ({first_line(error)})")
        self.peers.report(explained)
        return explained
