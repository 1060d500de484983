"""Measures time and memory without making the host wait for the device in mid-step."""

from __future__ import annotations

import collections
import contextlib
import re
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch


class Stopwatch:
    """Adds up seconds under names. On a GPU they are the device's seconds, between events on the current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._pending: collections.deque[tuple[str, Any, Any]] = collections.deque()
        self._running: tuple[str, Any] | None = None

    @property
    def running(self) -> bool:
        return self._running is not None

    def start(self, name: str) -> None:
        self._running = name, self._now()

    def stop(self) -> None:
        assert self._running is not None
        (name, begin), end = self._running, self._now()
        self._running = None
        if self._device.type != "cuda":
            self._seconds[name] += end - begin
            return
        self._pending.append((name, begin, end))
        self._settle(wait=False)  # An engine that never updates must not collect events for ever.

    def take(self) -> dict[str, float]:
        """The seconds since the last call, the running span's included. Waits for the device."""
        if self._running is not None:
            name = self._running[0]
            self.stop()
            self.start(name)
        self._settle(wait=True)
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _settle(self, *, wait: bool) -> None:
        while self._pending and (wait or self._pending[0][2].query()):
            name, begin, end = self._pending.popleft()
            end.synchronize()
            self._seconds[name] += begin.elapsed_time(end) / 1000


def memory_in_use(device: torch.device) -> int:
    """Bytes in tensors on a GPU, or the process's resident bytes on the CPU."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else int(psutil.Process().memory_info().rss)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return int(info.peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    # On Linux that figure includes the parent's peak from before exec, and this one does not.
    with contextlib.suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes()):
            peak = int(found[1]) * 1024
    return max(peak, int(info.rss))  # The kernel updates its peak lazily.
