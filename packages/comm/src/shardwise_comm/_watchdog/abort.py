"""Stop the collectives that a lost rank has left unfinished."""

from __future__ import annotations

import contextlib
import ctypes
import time
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch

from shardwise_comm import _torch_private

_UNUSED_TAG = 0x7FFFFFFF


class ProcessGroups:
    """The process groups that Shardwise has made. None of them can be used after its abort."""

    def __init__(self) -> None:
        self.gloo: list[Any] = []
        self.nccl: list[Any] = []
        self.nccl_aborted = False
        self._exchanges: list[futures.Future[Any]] = []

    def exchanges_end_within(self, seconds: float) -> bool:
        """Wait for the couriers. One that is inside torch would abort the process if it woke during the exit."""
        return not futures.wait(self._exchanges, seconds).not_done

    def note_exchange(self, exchange: futures.Future[Any]) -> None:
        self._exchanges = [*(earlier for earlier in self._exchanges if not earlier.done()), exchange]

    def abort_gloo(self) -> None:
        """Fail what is pending, which would otherwise hold up the process's exit until the time limit."""
        groups = self.gloo
        self.gloo = []
        for group in groups:
            # gloo has no abort, but it closes all of a group's connections when a receive times out.
            for peer in range(group.size()):
                if peer != group.rank():
                    with contextlib.suppress(RuntimeError):
                        group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
            # A transfer that was half done does not notice, and the group's destructor would wait for it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        if groups:
            time.sleep(0.1)  # gloo's threads need the interpreter to release their tensors.

    def abort_nccl(self, *, users_too: bool) -> None:
        """End the kernels that wait for a lost rank. Their results are garbage: see `nccl_aborted`."""
        groups = self.nccl
        self.nccl = []
        if groups:
            self.nccl_aborted = True
            with contextlib.suppress(RuntimeError):  # A device in error refuses, and its waits have ended anyway.
                _torch_private.abort_together(_torch_private.nccl_groups() if users_too else groups)
