"""A unit's update on a worker thread, in spare buffers. It reads the real tensors, and writes none of them."""

from __future__ import annotations

import concurrent.futures
import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_precision import KernelCall
from shardwise_zero_partition import _torch_private

_WINDOW = 1 << 22  # Elements of one kernel call. It bounds the wait for a cancelled task, and the fallback's memory.


class Spares(NamedTuple):
    """Host memory for one unit."""

    before: Tensor | None  # A copy of the weights, unless they lie on the host and nobody else can reach them.
    after: Tensor
    kept: list[Tensor]  # Twins of the state buffers, and last of the masters if there are any.

    def tensors(self) -> list[Tensor]:
        return [*([] if self.before is None else [self.before]), self.after, *self.kept]


class Task(NamedTuple):
    """`source` has the values to start from, and `target` is the same call on the spares."""

    source: KernelCall
    target: KernelCall
    weights: Tensor | None  # What is first copied to `source.weights`.
    scale: float
    flushes: bool
    arrivals: Sequence[Callable[[], object]]
    cancelled: threading.Event


class Worker:
    """Runs tasks in their order, so that two never share a unit's spares. Its thread starts with the first."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device = device
        self._threads = threads
        self._started: list[concurrent.futures.Future[None]] = []
        self._tasks = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="shardwise-update")

    def start(self, task: Task) -> concurrent.futures.Future[None]:
        self._started = [*(each for each in self._started if not each.done()), self._tasks.submit(self._run, [task])]
        return self._started[-1]

    def wait(self) -> None:
        """Until no task runs."""
        started, self._started = self._started, []
        concurrent.futures.wait(started)

    def _run(self, held: list[Task]) -> None:
        """It lets go of the task before it counts as done, since a view of the state stops the next one."""
        with _torch_private.bookkeeping(), kernels.threads(self._threads):
            self._update(held.pop())

    def _update(self, task: Task) -> None:
        if self._device.type == "cuda":  # A new thread is on GPU 0, and would make a context there.
            torch.cuda.set_device(self._device)
        torch.set_flush_denormal(task.flushes)
        source = task.source
        if task.cancelled.is_set():
            return
        if task.weights is not None:
            ctypes.memmove(source.weights.data_ptr(), task.weights.data_ptr(), task.weights.nbytes)
        for wait in task.arrivals:
            wait()
        for start in range(0, len(source.weights), _WINDOW):
            if task.cancelled.is_set():
                return
            stop = min(start + _WINDOW, len(source.weights))
            rows = [number for number, row in enumerate(source.rows) if max(row.start, start) < min(row.stop, stop)]
            old = source.with_rows(()).within(start, stop)
            task.target.with_rows(rows).within(start, stop).run(task.scale, origins=[old.weights, *kept_by(old)])


def kept_by(call: KernelCall) -> list[Tensor]:
    """What it updates beside the weights."""
    return [*call.state, *([] if call.master is None else [call.master])]


def flushes_denormals() -> bool:
    """`torch.set_flush_denormal` holds for one thread, and has no getter."""
    return sys.float_info.min / 2 == 0
