"""Turn a long wait into a message that says where every rank is."""

from __future__ import annotations

import atexit
import contextlib
import logging
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_log = logging.getLogger("shardwise")
_WARN_SECONDS = 30.0
_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 3.0
_SILENT = "does not answer (it died or exited, or the network between us is down)"
_CURE = (
    "Every rank must run the same number of steps, and enter GatheredParameters to read weights that the others do "
    "not. Where ranks did different work before a collective of your own, call engine.join() first."
)


class RankError(RuntimeError):
    """Another rank died, is stuck, or is doing something else."""


class Watch:
    """Knows what this rank waits for. A thread answers other ranks' roll calls, even while this rank is stuck."""

    def __init__(self, store: Any, rank: int, ranks: Sequence[int], timeout: float) -> None:
        self.timeout = timeout
        self.position = "start-up"
        self.waited = 0.0  # Seconds.
        self._store, self._rank, self._ranks = store, rank, ranks
        self._since: float | None = None
        self._warned: float | None = None
        self._answered = 0
        self._thread_id = threading.get_ident()
        if len(ranks) > 1:
            stop = threading.Event()
            # Apart, because answering blocks for as long as the link to the store is cut.
            for duty in (Watch._answer, Watch._warn_if_stalled):
                arguments = (weakref.ref(self), duty, stop)
                thread = threading.Thread(target=_patrol, args=arguments, name="shardwise", daemon=True)
                thread.start()
                # A daemon thread that is inside torch when the interpreter exits aborts the process.
                atexit.register(_stop, stop, thread)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Wrap a blocking call. Its failure is reported with every rank's position."""
        self._since = began = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            seconds = time.monotonic() - began
            cause = str(error).strip().partition("\n")[0]
            what = f"timed out after {seconds:.0f} s" if seconds >= 0.9 * self.timeout else "failed"
            raise RankError(f"Waiting for other ranks {what}: {self.roll_call()}. {_CURE} ({cause})") from error
        finally:
            self._since = None
            self.waited += time.monotonic() - began

    def roll_call(self) -> str:
        """Where every rank is, with like answers grouped."""
        answers = {self._rank: self._whereabouts()}
        # Across a cut link, a call to the store blocks for many minutes, whatever its timeout.
        caller = threading.Thread(target=self._collect, args=(answers,), name="shardwise", daemon=True)
        caller.start()
        caller.join(_ANSWER_SECONDS + _POLL_SECONDS)
        places: dict[str, list[str]] = {}
        for rank in self._ranks:
            places.setdefault(answers.get(rank, _SILENT), []).append(str(rank))
        return "; ".join(f"rank {', '.join(ranks)} {place}" for place, ranks in places.items())

    def _collect(self, answers: dict[int, str]) -> None:
        with contextlib.suppress(RuntimeError):  # The store dies with the process that serves it.
            call, deadline = self._store.add("calls", 1), time.monotonic() + _ANSWER_SECONDS
            while (silent := [r for r in self._ranks if r not in answers]) and time.monotonic() < deadline:
                time.sleep(0.1)
                self._answer()
                for rank in silent:
                    if self._store.add(f"answered/{rank}", 0) >= call:
                        answers[rank] = self._store.get(f"at/{rank}").decode()

    def _answer(self) -> None:
        call = self._store.add("calls", 0)
        if call > self._answered:
            self._answered = call
            self._store.set(f"at/{self._rank}", self._whereabouts())
            self._store.set(f"answered/{self._rank}", str(call))

    def _warn_if_stalled(self) -> None:
        since = self._since
        if since is None or since == self._warned:
            return
        seconds = time.monotonic() - since
        if seconds > min(_WARN_SECONDS, self.timeout / 3):
            self._warned = since
            message = "Still waiting for other ranks after %.0f s (the limit is %.0f s): %s. %s"
            _log.warning(message, seconds, self.timeout, self.roll_call(), _CURE)

    def _whereabouts(self) -> str:
        place = ""
        frame = sys._current_frames().get(self._thread_id)
        for outer, line in traceback.walk_stack(frame) if frame else ():
            package = outer.f_globals.get("__name__", "").partition(".")[0]
            if not package.startswith("shardwise") and package not in ("torch", "contextlib"):
                place = f" at {outer.f_code.co_filename}:{line}"
                break
        if self._since is None:
            return f"is busy or stuck{place}, after {self.position}"
        return f"waits in {self.position}{place}"


def _patrol(reference: weakref.ref[Watch], duty: Callable[[Watch], None], stop: threading.Event) -> None:
    while not stop.wait(_POLL_SECONDS) and (watch := reference()) is not None:
        with contextlib.suppress(RuntimeError):
            duty(watch)
        del watch


def _stop(stop: threading.Event, thread: threading.Thread) -> None:
    stop.set()
    thread.join(_ANSWER_SECONDS + _POLL_SECONDS)
