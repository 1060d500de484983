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

_PIECE = 1 << 24  # Bytes that one thread copies at a time.


class Spares(NamedTuple):
    """Host memory for one unit."""

    before: Tensor  # The weights that the update started from.
    after: Tensor
    kept: list[Tensor]  # Twins of the state buffers, and last of the masters if there are any.


class Task(NamedTuple):
    """`call` is on the real gradient and state. `weights` is None if a copy brings them to `spares.before`."""

    call: KernelCall
    weights: Tensor | None
    spares: Spares
    scale: float
    window: int  # As in the ordinary step. 0 is the whole unit.
    flushes: bool
    arrivals: Sequence[Callable[[], object]]
    cancelled: threading.Event


class Worker:
    """Runs tasks in their order, so that two never share a unit's spares. Its threads start with the first."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device = device
        self._threads = threads
        self._started: list[concurrent.futures.Future[None]] = []
        self._tasks = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="shardwise-update")
        self._copies = concurrent.futures.ThreadPoolExecutor(threads, thread_name_prefix="shardwise-update-copy")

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
        call, (before, after, kept) = task.call, task.spares
        if task.cancelled.is_set():
            return
        for source, target in zip(kept_by(call), kept, strict=True):  # While the gradient is on its way.
            self._copy(target, source)
        for wait in task.arrivals:
            wait()
        if task.weights is not None:
            self._copy(before, task.weights)
        self._copy(after, before)
        count = len(call.state)
        call = call._replace(weights=after, state=kept[:count], master=None if call.master is None else kept[count])
        for part in call.windows(task.window) if task.window else [call]:
            if task.cancelled.is_set():
                return
            part.run(task.scale)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        into, out_of, size = target.data_ptr(), source.data_ptr(), source.nbytes

        def copy(start: int) -> None:
            ctypes.memmove(into + start, out_of + start, min(size - start, _PIECE))

        spread = self._copies.map if self._threads > 1 and size > _PIECE else map
        list(spread(copy, range(0, size, _PIECE)))


def kept_by(call: KernelCall) -> list[Tensor]:
    """What it updates beside the weights."""
    return [*call.state, *([] if call.master is None else [call.master])]


def flushes_denormals() -> bool:
    """`torch.set_flush_denormal` holds for one thread, and has no getter."""
    return sys.float_info.min / 2 == 0
