"""Times spans of code through the stream of events, for the compile passes, which know nothing of it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from shardwise_comm import Event, Events


class EventTimer:
    """A `shardwise_compile_passes.Timer` whose spans are events of one kind, with their names as units."""

    def __init__(self, events: Events, kind: str) -> None:
        self._events = events
        self._kind = kind

    def span(self, name: str, report: Callable[[float], object]) -> AbstractContextManager[None]:
        # An event keeps the listeners that it began with, so this one hears of this event alone.
        unsubscribe = self._events.subscribe(lambda event: report(event.seconds), [self._kind])
        try:
            return self._events.begin(Event(self._kind, name))
        finally:
            unsubscribe()

    def flush(self) -> None:
        self._events.flush()
