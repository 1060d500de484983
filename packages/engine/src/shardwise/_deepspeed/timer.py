"""DeepSpeed's timers, for a script's own use. The engine's are in `meters.py`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import psutil
import torch
import torch.distributed as dist

from shardwise._core.logging import reports
from shardwise._deepspeed.accelerator import get_accelerator
from shardwise_comm import Event, Events

FORWARD_MICRO_TIMER = "fwd_microstep"
FORWARD_GLOBAL_TIMER = "fwd"
BACKWARD_MICRO_TIMER = "bwd_microstep"
BACKWARD_GLOBAL_TIMER = "bwd"
BACKWARD_INNER_MICRO_TIMER = "bwd_inner_microstep"
BACKWARD_INNER_GLOBAL_TIMER = "bwd_inner"
BACKWARD_REDUCE_MICRO_TIMER = "bwd_allreduce_microstep"
BACKWARD_REDUCE_GLOBAL_TIMER = "bwd_allreduce"
STEP_MICRO_TIMER = "step_microstep"
STEP_GLOBAL_TIMER = "step"
TIME_EPSILON = 1e-6


class TimerError(RuntimeError, AssertionError):
    """A timer was started twice, or stopped without a start. Scripts expect DeepSpeed's AssertionError."""


class Intervals:
    """The milliseconds of one timer since its last reset."""

    def __init__(self) -> None:
        self.clear()

    def add(self, milliseconds: float) -> None:
        self.latest = milliseconds
        self.total += milliseconds
        self.count += 1

    def add_event(self, event: Event) -> None:
        self.add(1000 * event.seconds)

    def clear(self) -> None:
        self.latest = 0.0
        self.total = 0.0
        self.count = 0


class SynchronizedWallClockTimer:
    """Timers by name: `timers("load").start()`. On a GPU they time the current stream, and only reading one waits."""

    class Timer:
        """Sums intervals, in milliseconds. Reading it ends the one that is running.

        Args:
            name: For messages.
            intervals: Where they are summed.
            flush: Completes `intervals`, if something else adds to them too.
        """

        def __init__(
            self, name: str, intervals: Intervals | None = None, flush: Callable[[], None] | None = None
        ) -> None:
            self.name_ = name
            self._intervals = intervals or Intervals()
            self._flush = flush
            self._events = Events(torch.device(get_accelerator().device_name()))
            self._events.subscribe(self._intervals.add_event)
            self._end: Callable[[], None] | None = None

        @property
        def started_(self) -> bool:
            return self._end is not None

        def start(self) -> None:
            if self._end is not None:
                raise TimerError(f"The timer {self.name_!r} has already been started. Stop it first.")
            self._end = self._events.begin(Event("timer", self.name_)).end

        def stop(self, reset: bool = False, record: bool = False) -> None:
            """End the interval. As in DeepSpeed, every interval is recorded and the arguments change nothing."""
            end = self._end
            if end is None:
                raise TimerError(f"The timer {self.name_!r} is not started. Call start() first.")
            self._end = None
            end()

        def reset(self) -> None:
            """Forget all intervals."""
            self._read().clear()

        def elapsed(self, reset: bool = True) -> float:
            """The latest interval."""
            latest = self._read().latest
            if reset:
                self.reset()
            return latest

        def elapsed_total(self, reset: bool = True) -> float:
            """The sum of the intervals."""
            total = self._read().total
            if reset:
                self.reset()
            return total

        def mean(self) -> float:
            """Of the intervals, or 0 if there is none."""
            intervals = self._read()
            return intervals.total / max(intervals.count, 1)

        def _read(self) -> Intervals:
            if self.started_:
                self.stop()
            self._events.flush()
            if self._flush is not None:
                self._flush()
            return self._intervals

    def __init__(self) -> None:
        self.timers: dict[str, SynchronizedWallClockTimer.Timer] = {}

    def __call__(self, name: str) -> SynchronizedWallClockTimer.Timer:
        if name not in self.timers:
            self.timers[name] = self.Timer(name)
        return self.timers[name]

    def get_timers(self) -> dict[str, SynchronizedWallClockTimer.Timer]:
        return self.timers

    @staticmethod
    def memory_usage() -> str:
        """The accelerator's memory, as the end of a log line."""
        accelerator = get_accelerator()
        sizes = {
            "mem_allocated": accelerator.memory_allocated(),
            "max_mem_allocated": accelerator.max_memory_allocated(),
            "cache_allocated": accelerator.memory_reserved(),
            "max_cache_allocated": accelerator.max_memory_reserved(),
        }
        return "".join(f" | {name}: {size / 2**30:.4f} GB" for name, size in sizes.items())

    def log(
        self,
        names: Iterable[str],
        normalizer: float = 1.0,
        reset: bool = True,
        memory_breakdown: bool = False,
        ranks: Collection[int] | None = None,
    ) -> None:
        """Print the totals of those of these timers that exist.

        Args:
            names: The timers.
            normalizer: What the times are divided by.
            reset: Whether the timers start from 0 afterwards.
            memory_breakdown: Add `memory_usage`.
            ranks: Who prints. By default rank 0, and with -1 all.
        """
        totals = {name: timer.elapsed_total(reset) for name, timer in self._chosen(names, normalizer).items()}
        line = "".join(f" | {name}: {total / normalizer:.2f}" for name, total in totals.items())
        rank = dist.get_rank() if dist.is_initialized() else 0
        if {rank, -1}.intersection(ranks or [0]):
            print(f"[Rank {rank}] time (ms){line}{self.memory_usage() if memory_breakdown else ''}", flush=True)

    def get_mean(self, names: Iterable[str], normalizer: float = 1.0, reset: bool = True) -> dict[str, float]:
        """Each timer's mean interval over `normalizer`. As in DeepSpeed, it is in microseconds and resets nothing."""
        return {name: 1000 * timer.mean() / normalizer for name, timer in self._chosen(names, normalizer).items()}

    def _chosen(self, names: Iterable[str], normalizer: float) -> dict[str, SynchronizedWallClockTimer.Timer]:
        if normalizer <= 0:
            raise ValueError(f"normalizer is {normalizer}, but the times are divided by it. Pass a positive number.")
        return {name: self.timers[name] for name in names if name in self.timers}


class ThroughputTimer:
    """Samples per second, from the time between each `start` and `stop`.

    Args:
        config: Has `enabled`, and `synchronized`, which says whether to wait for the device before reading the clock.
        batch_size: The samples of one update.
        start_step: How many updates at the start are not timed.
        steps_per_output: Log a line every so many updates.
        monitor_memory: Log the host's memory too.
        logging_fn: Takes each line.
        sync_current_stream: Wait for that stream only, and not for the whole device.
    """

    def __init__(
        self,
        config: Any,
        batch_size: int | None,
        start_step: int = 2,
        steps_per_output: int | None = None,
        monitor_memory: bool = False,
        logging_fn: Callable[[str], object] | None = None,
        sync_current_stream: bool = False,
    ) -> None:
        if not hasattr(config, "enabled"):
            raise TypeError(
                f"ThroughputTimer takes a config first, and got {config!r}. "
                "Pass SimpleNamespace(enabled=True, synchronized=True), and then the batch size."
            )
        self.config = config
        self.batch_size = 1 if batch_size is None else batch_size
        self.start_step = start_step
        self.steps_per_output = steps_per_output
        self.monitor_memory = monitor_memory
        self.logging = logging_fn or reports.info
        self.sync_current_stream = sync_current_stream
        self.initialized = False
        self.started = False
        self.epoch_count = 0
        self.micro_step_count = 0  # In this epoch.
        self.global_step_count = 0
        self.start_time = 0.0
        self.end_time = 0.0
        self.step_elapsed_time = 0.0
        self.total_elapsed_time = 0.0

    def update_epoch_count(self) -> None:
        self.epoch_count += 1
        self.micro_step_count = 0

    def start(self) -> None:
        """Begin a micro-batch. A second call begins it anew."""
        if not self.config.enabled:
            return
        self.initialized = True
        self.started = True
        if self.global_step_count >= self.start_step:
            self.start_time = self._now()

    def stop(self, global_step: bool = False, report_speed: bool = True) -> None:
        """End the micro-batch, if one has begun. `global_step` says that it ends an update too."""
        if not (self.started and self.config.enabled):
            return
        self.started = False
        self.micro_step_count += 1
        self.global_step_count += bool(global_step)
        if not self.start_time:
            return
        self.end_time = self._now()
        seconds = self.end_time - self.start_time
        self.total_elapsed_time += seconds
        self.step_elapsed_time += seconds
        if global_step:
            if report_speed and self.steps_per_output and self.global_step_count % self.steps_per_output == 0:
                self._report()
            self.step_elapsed_time = 0.0

    def avg_samples_per_sec(self) -> float:
        """Over all updates that were timed. Before the first it is minus infinity."""
        updates = self.global_step_count - self.start_step
        if updates <= 0:
            return float("-inf")
        return self.batch_size * updates / (self.total_elapsed_time or TIME_EPSILON)

    def _now(self) -> float:
        if self.config.synchronized and get_accelerator().device_name() != "cpu":
            accelerator = get_accelerator()
            (accelerator.current_stream() if self.sync_current_stream else accelerator).synchronize()
        return time.time()

    def _report(self) -> None:
        """In DeepSpeed's format, which people's scripts parse."""
        accelerator = get_accelerator()
        place = f"epoch={self.epoch_count}/micro_step={self.micro_step_count}/global_step={self.global_step_count}"
        figures = {
            "RunningAvgSamplesPerSec": self.avg_samples_per_sec(),
            "CurrSamplesPerSec": self.batch_size / (self.step_elapsed_time + TIME_EPSILON),
            "MemAllocated": f"{round(accelerator.memory_allocated() / 2**30, 2)}GB",
            "MaxMemAllocated": f"{round(accelerator.max_memory_allocated() / 2**30, 2)}GB",
        }
        self.logging(", ".join([place, *(f"{name}={value}" for name, value in figures.items())]))
        if self.monitor_memory:
            self.logging(f"{place}, vm %: {psutil.virtual_memory().percent}, swap %: {psutil.swap_memory().percent}")


def trim_mean(data: Iterable[float], trim_percent: float) -> float:
    """The mean without this fraction of the values at each end, or 0 if there are no values."""
    values = sorted(data)
    cut = round(len(values) * trim_percent)
    if trim_percent < 0 or (values and 2 * cut >= len(values)):
        raise ValueError(f"trim_percent is {trim_percent}. Pass a fraction from 0 that leaves some of the values.")
    return statistics.fmean(values[cut : len(values) - cut] or [0])
