"""Released names that have a better one, and the paths under which classes were pickled before they moved.

Each name is a thin form of the better one, in a base class of the class that had the name.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor

from shardwise_comm._events import Event, Events
from shardwise_comm._streams import Work

_ABSTRACT_METHODS = {
    "gather": "all_gather",
    "reduce": "reduce_scatter",
    "average": "all_reduce_mean",
    "sum": "all_reduce_sum",
}
_TRAFFIC_KEYS = {
    "all_gather": ("gather", "gather bytes"),
    "reduce_scatter": ("reduce", "reduce bytes"),
    "all_to_all": ("all_to_all", "all_to_all bytes"),
    "all_reduce_mean": ("average", "average bytes"),
    "all_reduce_item": ("total", None),
    "vote": ("vote", None),
}
_MOVED_CLASSES = {
    "_group": ("Group",),
    "_sequencer": ("Phase", "Registration", "Sequencer"),
    "_transport": ("SharedRange", "Transport"),
    "_watch": ("RankError",),
}


def alias_moved_classes(package: str) -> None:
    """Let pickle find them in their released modules. They import this one, so they are taken from the package."""
    for old, names in _MOVED_CLASSES.items():
        module = ModuleType(f"{package}.{old}")
        vars(module).update({name: getattr(sys.modules[package], name) for name in names})
        sys.modules[module.__name__] = module


@dataclass(frozen=True)
class SharedRangeFields:
    own: Tensor
    whole: Tensor
    discard_edits: Callable[[], None]
    free: Callable[[], None] = lambda: None


class _World:
    world_size: int

    @property
    def world(self) -> int:
        """`world_size`."""
        return self.world_size

    @world.setter
    def world(self, world_size: int) -> None:
        self.world_size = world_size


def count_traffic(traffic: Counter[str], event: Event) -> None:
    if event.kind not in _TRAFFIC_KEYS:
        return
    calls, nbytes = _TRAFFIC_KEYS[event.kind]
    traffic[calls] += 1
    if nbytes:
        traffic[nbytes] += event.bytes


class ReleasedTransport(_World):
    shard_of: Callable[..., Tensor]
    all_gather: Callable[..., Work]
    reduce_scatter: Callable[..., Work]
    reduce_scatter_pieces: Callable[..., Work]
    all_reduce_mean: Callable[..., Work]
    all_reduce_sum: Callable[..., None]
    all_reduce_item: Callable[..., float]

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass may implement the abstract methods under their released names."""
        super().__init_subclass__(**options)
        for released, name in _ABSTRACT_METHODS.items():
            if released in vars(cls) and getattr(getattr(cls, name), "__isabstractmethod__", False):
                setattr(cls, name, vars(cls)[released])

    def own(self, whole: Tensor) -> Tensor:
        """`shard_of`."""
        return self.shard_of(whole)

    def gather(self, whole: Tensor, own: Tensor) -> Work:
        """`all_gather`."""
        return self.all_gather(whole, own)

    def reduce(self, own: Tensor, whole: Tensor, *, accumulate: bool, sumsq: Tensor, scale: float = 1.0) -> Work:
        """`reduce_scatter`."""
        return self.reduce_scatter(own, whole, accumulate=accumulate, sumsq=sumsq, scale=scale)

    def reduce_pieces(self, own: Tensor, pieces: Sequence[Tensor], *, accumulate: bool, sumsq: Tensor) -> Work:
        """`reduce_scatter_pieces`."""
        return self.reduce_scatter_pieces(own, pieces, accumulate=accumulate, sumsq=sumsq)

    def average(self, whole: Tensor) -> Work:
        """`all_reduce_mean`."""
        return self.all_reduce_mean(whole)

    def sum(self, values: Tensor) -> None:
        """`all_reduce_sum`."""
        self.all_reduce_sum(values)

    def total(self, value: Tensor) -> float:
        """`all_reduce_item`."""
        return self.all_reduce_item(value)


class WaitedSeconds:
    """The sum of a process's waits. The host's are always in it, since timing them costs the device nothing."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._seconds = 0.0
        self._unsubscribe: Callable[[], None] = lambda: None
        events.subscribe(self._add, ["host_wait"])

    def include_device(self, enabled: bool) -> None:
        self._unsubscribe()
        if enabled:
            self._unsubscribe = self._events.subscribe(self._add, ["device_wait"])

    def take(self) -> float:
        self._events.flush()
        seconds = self._seconds
        self._seconds = 0.0
        return seconds

    def _add(self, event: Event) -> None:
        self._seconds += event.seconds


class ReleasedGroup(_World):
    _waited: WaitedSeconds

    def time_waits(self, enabled: bool) -> None:
        """Have `take_waited_seconds` include the "device_wait" events."""
        self._waited.include_device(enabled)
        self._waited.take()

    def take_waited_seconds(self) -> float:
        """The seconds of this process's "host_wait" events since the last call. It may wait for the device."""
        return self._waited.take()
