"""A thread that exchanges data with other ranks.

Hazard: a wait for gloo's sends and receives can be neither polled nor interrupted, and one that times out closes the
group. So a thread of its own makes them. The caller then still sees Ctrl-C and the news of a lost rank, and an exchange
that it leaves, or has not come to wait for, is completed for the other ranks.
"""

from __future__ import annotations

import contextlib
import ctypes
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from shardwise_comm._watchdog.watchdog import Watchdog

T = TypeVar("T")
TRANSFER_TAG = 0x7FFFFFFD  # Next to the butterfly's. One courier of a group uses it, so its messages stay in order.


class Courier:
    """It runs jobs in the order of their start. After one has failed ranks are out of step, so all later ones fail."""

    def __init__(self, name: str, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._jobs,), name=name, daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False  # A thread that ends during exit can abort it.

    def start(self, job: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()
        self._watchdog.process_groups.note_exchange(result)
        self._jobs.put((job, result))
        return result

    def wait(self, result: Future[T]) -> T:
        with self._watchdog.waiting():
            self._watchdog.wait_for_future(result)
            return result.result()

    def run(self, job: Callable[[], T]) -> T:
        return self.wait(self.start(job))


def _work_alone() -> None:
    """Or this thread's first large copy would start an OpenMP team, which competes with the computation's for cores.

    `torch.set_num_threads` would also change the number of threads that start later.
    """
    torch.get_num_threads()  # torch sets a thread's number at its first use.
    with contextlib.suppress(AttributeError):  # This torch has no OpenMP.
        ctypes.CDLL(None).omp_set_num_threads(1)


def _serve(jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    _work_alone()
    failure = None  # Its traceback also keeps alive the buffers of receives that gloo may still fill.
    while entry := jobs.get():
        job, result = entry
        value = None
        if failure is None:
            try:
                value = job()
            except Exception as error:
                failure = error
        del entry, job  # Once its wait is over, a buffer must be free for reuse.
        if failure is None:
            result.set_result(value)
        else:
            result.set_exception(failure)
