"""Where the time of each update goes, summed from the stream of events."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable

from shardwise_comm import Event, Events

PHASES = ("forward", "backward", "step")
WAITS = ("host_wait", "device_wait")
_COLUMNS = (*PHASES, "waiting")


class Timings:
    """Figures for each update, and their means since the last printed line.

    It counts the phases whose unit is `model`, and all waits of the process.
    """

    def __init__(self, events: Events, model: str) -> None:
        self._events = events
        self._model = model
        self._unsubscribe: Callable[[], None] | None = None
        self._update_began: float | None = None
        self._seconds = dict.fromkeys(_COLUMNS, 0.0)  # Of the update under way.
        self._sums: dict[str, float] = defaultdict(float)  # Since the last line.

    def start(self) -> None:
        """Call it before each phase. Only the first call acts, so that start-up is no part of the first update."""
        if self._unsubscribe is None:
            self._unsubscribe = self._events.subscribe(self._add, PHASES + WAITS)
            self._update_began = time.perf_counter()

    def end_update(self, samples: int) -> dict[str, float]:
        """The update's metrics, by name. It waits for the device."""
        self._events.flush()
        seconds = self._seconds
        self._seconds = dict.fromkeys(_COLUMNS, 0.0)
        now = time.perf_counter()
        elapsed = max(now - (self._update_began or now), 1e-9)
        self._update_began = now
        for name, amount in {**seconds, "elapsed": elapsed, "samples": samples, "updates": 1}.items():
            self._sums[name] += amount
        milliseconds = {f"elapsed_time_ms_{name}": 1000 * amount for name, amount in seconds.items()}
        return milliseconds | {"samples_per_second": samples / elapsed}

    def take_line(self) -> str:
        sums = self._sums
        self._sums = defaultdict(float)
        parts = ", ".join(f"{name} {1000 * sums[name] / sums['updates']:.2f}" for name in _COLUMNS)
        return f"ms per update: {parts}; {sums['samples'] / sums['elapsed']:.1f} samples/s"

    def close(self) -> None:
        if self._unsubscribe is not None:
            self._unsubscribe()

    def _add(self, event: Event) -> None:
        if event.kind in WAITS:
            self._seconds["waiting"] += event.seconds
        elif event.unit == self._model:
            self._seconds[event.kind] += event.seconds
