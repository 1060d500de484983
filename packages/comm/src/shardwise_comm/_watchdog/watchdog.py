"""End a wait when another rank has died or failed, and turn a long one into a message that says where every rank is."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch

from shardwise_comm._events import Event, Events
from shardwise_comm._watchdog.abort import ProcessGroups
from shardwise_comm._watchdog.gossip import Gossip, State, Status
from shardwise_comm._watchdog.places import user_place

_log = logging.getLogger("shardwise")
_WARN_SECONDS = 30.0
_POLL_SECONDS = 0.5
_POLL = timedelta(seconds=_POLL_SECONDS)
_ANSWER_SECONDS = 3.0
_GRACE_SECONDS = 1.0  # For a collective in which the lost rank had done its part.
_ABORT_SECONDS = 5.0  # For a rank to come to a wait of ours, where it can raise.
_SILENT = "does not answer (it is frozen or has not started, or the network between us is down)"
_DEAD = "does not answer (it died, or the network to it was down for SHARDWISE_HOST_TIMEOUT)"
_CURE = (
    "Every rank must run the same number of steps, and enter GatheredParameters to read weights that the others do "
    "not. Where ranks did different work before a collective of your own, call engine.join() first."
)


class RankError(RuntimeError):
    """Another rank died, is stuck, or is doing something else."""


class _Interrupted(RankError):
    def __init__(self, message: str = "Another rank died or failed. The log above says which.") -> None:
        super().__init__(message)


class Watchdog:
    """Knows what this rank waits for, and what has become of the others. Its threads work while this rank is stuck."""

    def __init__(self, rank: int, world: int, timeout: float, events: Events) -> None:
        self.timeout = timeout
        self.position = "start-up"
        self.events = events
        self.process_groups = ProcessGroups()  # Those to abort after a failure.
        self.device_is_idle: Callable[[], bool] = lambda: True
        self._rank, self._world = rank, world
        self._since: float | None = None
        self._warned: float | None = None
        self._device_peers: Sequence[int] = ()
        self._announced = False  # Whether this rank has raised or logged a failure.
        self._creator = self._waiter = threading.get_ident()
        self._gossip = Gossip(rank, world, functools.partial(_whereabouts_of, weakref.ref(self)))

    def connect(self, store: Any, address: str) -> None:
        """Link to the other ranks from this host's `address`. Every rank must call it."""
        stop = threading.Event()
        patrol = threading.Thread(target=_patrol, args=(weakref.ref(self), stop), name="shardwise", daemon=True)
        patrol.start()
        leave = weakref.finalize(self, _leave, os.getpid(), stop, patrol, self._gossip, self.process_groups)
        multiprocessing.util.Finalize(self, leave, exitpriority=0)  # A forked rank runs no atexit handlers.
        with self.waiting():
            self._gossip.connect(store, address)

    @contextlib.contextmanager
    def waiting(self, *, device_peers: Sequence[int] = ()) -> Iterator[None]:
        """Wrap a blocking call. Its failure is reported with every rank's position, and ends the others' waits.

        With `device_peers`, the call waits for the device, behind an all-reduce over those ranks.
        """
        if self._since is not None:
            yield
            return
        self._waiter = threading.get_ident()
        self._device_peers = device_peers
        self._since = began = time.monotonic()
        span = self.events.begin(Event("host_wait", self.position), on_host=True)
        try:
            yield
            if self.process_groups.nccl_aborted:  # An aborted collective ends as if it had worked.
                raise RuntimeError("NCCL was aborted")
        except RuntimeError as error:
            if _is_device_error(error) and not self.process_groups.nccl_aborted:
                self.report(error)
                raise
            raise self._explain(error, time.monotonic() - began) from error
        finally:
            self._since = None
            span.end()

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

    def check(self) -> None:
        """Inside `waiting`, raise if the wait is in vain."""
        if self._failed_for(_GRACE_SECONDS):
            raise RuntimeError("the wait was given up")

    def failure(self) -> str | None:
        """The first death or error of any rank, in words."""
        if self._gossip.failure is None:
            return None
        status = self._gossip.failure[0]
        return f"rank {status.rank} {_describe(status)}"

    def report(self, error: BaseException) -> None:
        """Tell the other ranks that this one cannot go on, unless they have a cause already."""
        self._announced = True
        if self._gossip.failure is None:
            self._gossip.end(State.FAILED, _failure_text(error))

    def roll_call(self) -> str:
        """Where every rank is, with like answers grouped. The first failure comes first."""
        answers = {self._rank: self._whereabouts()}
        call, deadline = self._gossip.call_roll(), time.monotonic() + _ANSWER_SECONDS
        # With a cause in hand, ranks that are slow to answer must not delay the error.
        if self._gossip.failure is not None:
            deadline -= _ANSWER_SECONDS - 1.0
        while len(answers) < self._world and time.monotonic() < deadline:
            time.sleep(0.05)
            for rank, status in self._gossip.statuses.copy().items():
                if rank != self._rank and (status.state != State.RUNNING or status.call >= call):
                    answers[rank] = _describe(status)
        places: dict[str, list[str]] = {}
        if self._gossip.failure is not None and (first := self._gossip.failure[0]).rank != self._rank:
            answers[first.rank] = _describe(first)
            places[answers[first.rank]] = []
        for rank in range(self._world):
            places.setdefault(answers.get(rank, _SILENT), []).append(str(rank))
        return "; ".join(f"rank {', '.join(ranks)} {place}" for place, ranks in places.items())

    def _explain(self, error: RuntimeError, seconds: float) -> RankError:
        what = f"timed out after {seconds:.0f} s" if seconds >= 0.9 * self.timeout else "failed"
        self._announced = True
        places = self.roll_call()
        # Only a rank that is late, or has left early, suggests that ranks did different work.
        differ = self._gossip.failure is None and (what != "failed" or self._any_exited(range(self._world)))
        cure = f" {_CURE}" if differ else ""
        if differ and self._any_exited(range(self._world)):
            cure = f" If that exit followed an error, the rank's own output has it.{cure}"
        explained = RankError(f"Waiting for other ranks {what}: {places}.{cure} ({_first_line(error)})")
        self.report(explained)
        return explained

    def _failed_for(self, seconds: float) -> bool:
        failure = self._gossip.failure
        return failure is not None and time.monotonic() - failure[1] > seconds

    def _any_exited(self, ranks: Sequence[int]) -> bool:
        statuses = self._gossip.statuses.copy().values()
        return any(status.state == State.EXITED and status.rank in ranks for status in statuses)

    def _warn_if_stalled(self) -> None:
        since = self._since
        if since is None or since == self._warned or self._gossip.failure is not None:
            return
        seconds = time.monotonic() - since
        if seconds > min(_WARN_SECONDS, self.timeout / 3):
            self._warned = since
            message = "Still waiting for other ranks after %.0f s (the limit is %.0f s): %s. %s"
            _log.warning(message, seconds, self.timeout, self.roll_call(), _CURE)

    def _abort_if_failed(self) -> None:
        """Free this rank from waits that cannot look at the news: for the device, and for a checkpoint's messages."""
        since = self._since
        if since is not None and self._device_peers:
            # A peer that had taken part in the all-reduce could have left only when all were there.
            deserted = time.monotonic() - since > _ABORT_SECONDS and self._any_exited(self._device_peers)
            if deserted or self._failed_for(_GRACE_SECONDS):
                self.process_groups.abort_nccl(users_too=True)
        if self._gossip.failure is None or not self._failed_for(_ABORT_SECONDS):
            return
        if not self._announced:
            self._announced = True
            _log.error("Training cannot go on: %s. Rank %d %s.", self.failure(), self._rank, self._whereabouts())
            if self.process_groups.nccl and self._since is None and not self.device_is_idle():
                _interrupt(self._creator)  # The abort below may hand it garbage, which it must not use or save.
        self.process_groups.abort_nccl(users_too=False)  # At once, while an idle device is still idle.
        # After a mere error, the rank still does its part of a background save.
        if self._gossip.failure[0].state == State.DIED:
            self.process_groups.abort_gloo()

    def _whereabouts(self) -> str:
        # Autograd's own thread may run none of the user's code. The thread that called backward then shows the place.
        place = user_place([self._waiter, self._creator, threading.main_thread().ident])
        at = f" at {place}" if place else ""
        if self._since is None:
            return f"is busy or stuck{at}, after {self.position}"
        return f"waits in {self.position}{at}"


def _whereabouts_of(reference: weakref.ref[Watchdog]) -> str:
    watch = reference()
    return "is leaving" if watch is None else watch._whereabouts()


def _describe(status: Status) -> str:
    if status.state == State.FAILED:
        return f"failed with [{status.text}]"
    if status.state == State.DIED:
        return _DEAD
    return "has exited" if status.state == State.EXITED else status.text


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _is_device_error(error: RuntimeError) -> bool:
    """A kernel's fault shows at the next wait for the device, and is no fault of another rank."""
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
        return True
    return _first_line(error).startswith(("CUDA error", "CUDA driver error", "HIP error"))


def _uncaught_error() -> BaseException | None:
    """The error that has ended the main thread. The process may take long to end after it, or never end."""
    trace = getattr(sys, "last_traceback", None)
    if trace is None or hasattr(sys, "ps1"):
        return None
    # Python also notes errors that it only prints. Those did not come from the program's outermost frame.
    frame = trace.tb_frame
    outermost = frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return getattr(sys, "last_value", None) if outermost else None


def _failure_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {_first_line(error)[:400]}"


def _interrupt(thread: int) -> None:
    """Have the thread raise as soon as it runs Python again."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Interrupted))


def _patrol(reference: weakref.ref[Watchdog], stop: threading.Event) -> None:
    while not stop.wait(_POLL_SECONDS) and (watch := reference()) is not None:
        if error := _uncaught_error():
            watch.report(error)
        watch._abort_if_failed()
        watch._warn_if_stalled()
        del watch


def _leave(pid: int, stop: threading.Event, patrol: threading.Thread, gossip: Gossip, groups: ProcessGroups) -> None:
    if os.getpid() != pid:
        return
    stop.set()
    if patrol is not threading.current_thread():
        patrol.join(_ANSWER_SECONDS + 1.0)  # A daemon thread that is inside torch at exit aborts the process.
    if error := _uncaught_error():
        gossip.end(State.FAILED, _failure_text(error))
    gossip.close()
    if gossip.failure is not None:
        groups.abort_gloo()
        groups.abort_nccl(users_too=False)
