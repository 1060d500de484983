"""The one meter: a stream of events, which timings, traffic counts and profiles all read."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

# CUDA gives the time between two of its events as a float32, so the origin must stay near to keep microseconds.
_ORIGIN_SECONDS = 1.0


@dataclass(slots=True)
class Event:
    """Something that took time on this rank.

    Attributes:
        kind: The name of a collective of `Transport`, such as "all_gather" or "vote";
            "host_wait" or "device_wait" for a wait for one; or a kind of the code that made the event.
        unit: What it was for, such as the label of the sequencer's operation. It may be empty.
        bytes: The size of a collective's unsharded buffer.
        start: Seconds on the scale of `time.perf_counter`. None until it is known, or if nobody asks for times.
        end: Likewise.
        world_size: How many ranks took part.
    """

    kind: str
    unit: str = ""
    bytes: int = 0
    start: float | None = None
    end: float | None = None
    world_size: int = 1

    @property
    def seconds(self) -> float:
        """How long it took.

        Raises:
            ValueError: The event has no times.
        """
        if self.start is None or self.end is None:
            raise ValueError(f"This '{self.kind}' event has no times. Subscribe with timed=True.")
        return self.end - self.start


Listener = Callable[[Event], object]


class Span:
    """An event that has begun. Call `end` once, or use it in a `with` statement."""

    def end(self) -> None:
        """On a GPU, the event ends when the current stream gets here."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        self.end()


UNTIMED = Span()


@dataclass(frozen=True, eq=False)
class _Subscription:
    listener: Listener
    kinds: frozenset[str] | None
    timed: bool


class Events:
    """The events of one process. It keeps none: an event that nobody listens for is not timed, and is dropped.

    Args:
        device: Where the work runs. On a GPU, times are the device's.
    """

    def __init__(self, device: torch.device) -> None:
        self.unit = ""  # The unit of the collectives that start now. The sequencer sets it.
        self.calls: list[Any] | None = None  # If it sets this too, each adds its transport, kind and bytes.
        self._device_clock = _DeviceClock(device) if device.type == "cuda" else None
        self._subscriptions: list[_Subscription] = []
        self._listeners: dict[str, tuple[list[Listener], list[Listener]]] = {}  # By kind: untimed, then timed.

    def subscribe(
        self, listener: Listener, kinds: Collection[str] | None = None, *, timed: bool = True
    ) -> Callable[[], None]:
        """Have `listener` called with each event that begins from now on.

        Args:
            listener: It must not communicate. In backward on a GPU, autograd's thread calls it.
            kinds: The kinds to listen for, or None for all.
            timed: If true, an event comes once its times are known. On a GPU that is some time after it has ended, or
                at the next `flush`. If false, it comes as it begins, and costs the device nothing.

        Returns:
            The function that ends the subscription. Events that have begun still come.

        Raises:
            TypeError: `kinds` is one string.
        """
        if isinstance(kinds, str):
            raise TypeError(f"`kinds` is a collection of kinds. Pass ['{kinds}'].")
        subscription = _Subscription(listener, None if kinds is None else frozenset(kinds), timed)
        self._subscriptions.append(subscription)
        self._listeners.clear()

        def unsubscribe() -> None:
            self._subscriptions = [other for other in self._subscriptions if other is not subscription]
            self._listeners.clear()

        return unsubscribe

    def begin(self, event: Event, *, on_host: bool = False) -> Span:
        """Put an event into the stream. This never waits for the device.

        Args:
            event: Its times are filled in later.
            on_host: Whether to read the host's clock even on a GPU. Otherwise the current stream's progress is timed.

        Returns:
            A context manager that ends the event. Its `end()` does the same.
        """
        untimed, timed = self._listeners.get(event.kind) or self._find_listeners(event.kind)
        for listener in untimed:
            listener(event)
        if not timed:
            return UNTIMED
        if on_host or self._device_clock is None:
            return _HostSpan(event, timed)
        return _DeviceSpan(event, timed, self._device_clock)

    def flush(self) -> None:
        """Give the listeners every event that has ended. It waits for the device if any is outstanding there."""
        if self._device_clock is not None:
            self._device_clock.deliver(wait=True)

    def _find_listeners(self, kind: str) -> tuple[list[Listener], list[Listener]]:
        matches = [each for each in self._subscriptions if each.kinds is None or kind in each.kinds]
        untimed = [each.listener for each in matches if not each.timed]
        timed = [each.listener for each in matches if each.timed]
        self._listeners[kind] = untimed, timed
        return untimed, timed


class _HostSpan(Span):
    def __init__(self, event: Event, listeners: list[Listener]) -> None:
        self._event = event
        self._listeners = listeners
        event.start = time.perf_counter()

    def end(self) -> None:
        self._event.end = time.perf_counter()
        for listener in self._listeners:
            listener(self._event)


class _DeviceSpan(Span):
    def __init__(self, event: Event, listeners: list[Listener], clock: _DeviceClock) -> None:
        self._event = event
        self._listeners = listeners
        self._clock = clock
        self._start = clock.mark()

    def end(self) -> None:
        self._clock.add(self._event, self._listeners, self._start, self._clock.mark())


class _DeviceClock:
    """Turns marks in CUDA streams into seconds, once the device has passed them.

    Its first mark is given the host's time, so all its times are early by the work that was queued at that moment.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._origin: Any = None
        self._origin_seconds = 0.0
        self._pending: deque[tuple[Event, list[Listener], Any, Any]] = deque()

    def mark(self) -> Any:
        mark = torch.cuda.Event(enable_timing=True)
        mark.record(torch.cuda.current_stream(self._device))
        if self._origin is None:
            self._origin = mark
            self._origin_seconds = time.perf_counter()
        return mark

    def add(self, event: Event, listeners: list[Listener], start: Any, end: Any) -> None:
        self._pending.append((event, listeners, start, end))
        self.deliver(wait=False)  # So the queue is never longer than the host's lead over the device.

    def deliver(self, *, wait: bool) -> None:
        while self._pending:
            event, listeners, start, end = self._pending[0]
            for mark in (end, start, self._origin):  # They may be in three streams.
                if wait:
                    mark.synchronize()
                elif not mark.query():
                    return
            self._pending.popleft()
            event.start = self._origin_seconds + self._origin.elapsed_time(start) / 1000
            event.end = event.start + start.elapsed_time(end) / 1000
            if event.end - self._origin_seconds > _ORIGIN_SECONDS:
                self._origin = end
                self._origin_seconds = event.end
            for listener in listeners:
                listener(event)
