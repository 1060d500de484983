"""Which thread may gather. The sequencer and the caches have no locks, and a gather needs the other ranks."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from typing import NoReturn

from shardwise_zero_partition import _torch_private

_WAITING_IN = frozenset({"threading", "queue", "selectors", "concurrent.futures.thread", "concurrent.futures._base"})


class TrainingThread:
    """The thread that last sharded a model, ran a forward pass or made a call of all ranks."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._thread = threading.current_thread()
        self._ident = threading.get_ident()  # Every module's hooks ask for it, and the thread's own is a property.
        self._own = threading.local()  # Has `trained` in each thread that has been the training thread.
        self._own.trained = True
        self._has_run_forward = False

    def take_over(self) -> None:
        """Autograd's threads only work for the one that called backward."""
        if not _torch_private.in_backward():
            self._thread = threading.current_thread()
            self._ident = threading.get_ident()
            self._own.trained = True

    def is_current(self) -> bool:
        return threading.get_ident() == self._ident or _torch_private.in_backward()

    def is_other(self) -> bool:
        """Whether the current thread may be running beside the training thread."""
        if self.is_current() or not self._thread.is_alive():
            return False
        # A thread that has handed the model to a pool has it back once the pool is idle.
        return not (hasattr(self._own, "trained") and self._is_waiting())

    def require(self, name: str) -> None:
        """Before `name` is read by code that may not be the training loop's."""
        if self.is_other():
            self._refuse(name)

    def require_for_forward(self, module: object, *, in_pass: bool) -> None:
        """A thread may begin to run the model unless another is busy doing so."""
        if not self.is_current():
            self.require_free(type(module).__name__, in_pass=in_pass)
        self._has_run_forward = True

    def require_free(self, name: str, *, in_pass: bool = False) -> None:
        """Before a call with which a thread takes the model over. It refuses only at stage 3, which has such passes."""
        if self._has_run_forward and not self.is_current() and (in_pass or not self._is_waiting()):
            self._refuse(name)

    def require_process(self, name: str) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"{name} is sharded, and a forked process, such as a DataLoader's worker, cannot gather it. "
                "Give the worker a clone, or use num_workers=0."
            )

    def _is_waiting(self) -> bool:
        frame = sys._current_frames().get(self._ident) if self._thread.is_alive() else None
        if frame is None:
            return True
        modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
        if next(modules) not in _WAITING_IN:
            return False
        caller = next((module for module in modules if module not in _WAITING_IN), "")
        return not caller.startswith("shardwise_comm.")  # A wait for other ranks is a part of training.

    def _refuse(self, name: str) -> NoReturn:
        raise RuntimeError(
            f"{name} is sharded, and the thread {threading.current_thread().name!r} cannot gather it while "
            f"{self._thread.name!r} drives the model. Read it in that thread and hand over a clone, or shard the "
            "model in the thread that trains it."
        )
