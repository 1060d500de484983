"""A copy in flight."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor


class Transfer:
    """Until `wait`, the caller must not change the source or look at the target.

    Args:
        finish: What waits for the copy. With none, the copy is already done.
    """

    def __init__(self, finish: Callable[[], None] | None = None) -> None:
        self._finish = finish

    def wait(self) -> None:
        """Order all later work, on the host and on the device, after the copy. Waiting again costs nothing."""
        finish = self._finish
        self._finish = None
        if finish is not None:
            finish()

    def wait_on_device(self) -> None:
        """Order the current stream's later work, and later copies, after this copy.

        Between a GPU and a store's pinned memory, the host goes on at once. It must then call `wait`, or
        `wait_for_copies`, before it reads or changes that memory itself. Any other copy is waited for in full.
        """
        self.wait()

    def watch(self) -> Callable[[], object]:
        """A function that blocks any thread until the bytes have arrived. It does not take the place of `wait`."""
        self.wait()
        return lambda: None


class ThreadTransfer(Transfer):
    """A copy that threads do alone. Any number of others may call `finish`."""

    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__(finish)
        self._arrival = finish

    def watch(self) -> Callable[[], object]:
        return self._arrival


class StreamTransfer(Transfer):
    """A copy that a side stream does alone.

    Hazard: memory reuse. Torch hands freed device memory to the next work on the stream that allocated it. So the
    tensors are held until the stream that started the copy has waited for it, also if this object is dropped.
    """

    def __init__(self, done: torch.cuda.Event, origin: torch.cuda.Stream, held: Sequence[Tensor]) -> None:
        super().__init__()
        self._done = done
        self._device = origin.device
        self._let_go = weakref.finalize(self, _let_go, done, origin, held, os.getpid())
        self._let_go.atexit = False

    def wait(self) -> None:
        if not self._done.query():
            self._done.synchronize()
        self._let_go.detach()

    def wait_on_device(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._done)
        self._let_go()

    def watch(self) -> Callable[[], object]:
        return self._done.synchronize


class Transfers(Transfer):
    """Independent copies, as one. The latest is waited for first, after which those on its stream are done."""

    def __init__(self, transfers: Iterable[Transfer]) -> None:
        super().__init__()
        self._transfers = list(transfers)

    def wait(self) -> None:
        wait_for_all(reversed(self._transfers))

    def wait_on_device(self) -> None:
        wait_for_all(Transfer(transfer.wait_on_device) for transfer in self._transfers)


def wait_for_all(transfers: Iterable[Transfer]) -> None:
    """Wait for each, even if one fails."""
    with contextlib.ExitStack() as waits:
        for transfer in reversed(list(transfers)):
            waits.callback(transfer.wait)


def _let_go(done: torch.cuda.Event, origin: torch.cuda.Stream, held: Sequence[Tensor], process: int) -> None:
    if process == os.getpid():  # A forked child cannot call CUDA.
        origin.wait_event(done)
