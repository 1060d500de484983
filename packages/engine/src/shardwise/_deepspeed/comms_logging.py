"""DeepSpeed's log of collectives: the engine's come from the stream of events, and the script's from `comm`."""

from __future__ import annotations

import datetime
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from shardwise._core._torch_private import tensors_in
from shardwise._core.logging import reports
from shardwise._deepspeed.timer import trim_mean
from shardwise_comm import Event, Events, connect

# By the kind of event. An exchange of a split model has its name as its unit.
_NAMES = {
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
    "all_to_all": "all_to_all_single",
    "all_reduce_mean": "all_reduce",
    "all_reduce_sum": "all_reduce",
    "exchange": "",
}
_SENT = ("tensor", "input_list", "input_tensor_list", "p2p_op_list")  # The argument whose size is the message's.
_TRIM = 0.1
_COLUMNS = {
    "count": "Count",
    "total_latency_ms": "Total Latency(ms)",
    "avg_latency_ms": "Avg Latency(ms)",
    "tput_avg_gbps": "tput_avg (Gbps)",
    "busbw_avg_gbps": "busbw_avg (Gbps)",
}
_STRAGGLER_COLUMNS = {
    "count": "Count",
    "total_comm_lat_ms": "Total comm lat(ms)",
    "total_straggler_ms": "Total straggler(ms)",
    "avg_comm_lat_ms": "Avg comm lat(ms)",
    "avg_straggler_ms": "Avg straggler(ms)",
}
_Table = dict[str, dict[int, dict[str, Any]]]  # By name, and then by size.


def convert_size(size_bytes: int) -> str:
    """Such as "1.5 KB", in powers of 1024."""
    power = min((int(size_bytes).bit_length() - 1) // 10, 5)
    return f"{round(size_bytes / 1024**power, 2)} {['B', 'KB', 'MB', 'GB', 'TB', 'PB'][power]}" if size_bytes else "0B"


class CommsLogger:
    """This rank's collectives, by name and size. The process's own is `comm.comms_logger`.

    Attributes:
        comms_dict: By name and bytes: the count, and lists of the milliseconds, the Gbit/s and the bus's Gbit/s.
    """

    def __init__(self) -> None:
        self.comms_dict: dict[str, dict[int, list[Any]]] = {}
        self.verbose = self.debug = False
        self.prof_all = True
        self.prof_ops: list[str] = []
        self._enabled = False
        self._engine_events: Events | None = None
        self._unsubscribe: Callable[[], None] | None = None
        self._script_events: dict[torch.device, Events] = {}

    @property
    def enabled(self) -> bool:
        """While it is false, nothing is timed."""
        return self._enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._enabled = value
        if self._unsubscribe is not None:
            self._unsubscribe()
        events = self._engine_events
        self._unsubscribe = events.subscribe(self._add_event, _NAMES) if value and events is not None else None

    def configure(self, comms_config: Any) -> None:
        """Take the settings of a `DeepSpeedConfig`'s `comms_config`."""
        self.enabled = comms_config.comms_logger_enabled
        for name in ("verbose", "debug", "prof_all", "prof_ops") if self.enabled else ():
            setattr(self, name, getattr(comms_config.comms_logger, name))

    def start_profiling_comms(self) -> None:
        """Log every collective."""
        self.prof_all = True

    def stop_profiling_comms(self) -> None:
        """Log only those that are named."""
        self.prof_all = False

    def start_profiling_op(self, op_name_list: Iterable[str]) -> None:
        """Add to the names."""
        self.prof_ops = list(dict.fromkeys([*self.prof_ops, *op_name_list]))

    def stop_profiling_op(self, op_name_list: Iterable[str]) -> None:
        """Take from the names."""
        dropped = set(op_name_list)
        self.prof_ops = [name for name in self.prof_ops if name not in dropped]

    def append(self, raw_name: str, record_name: str, latency: float, msg_size: int, ranks: int | None = None) -> None:
        """Log a call of `raw_name` as `record_name`, with its milliseconds and the bytes of its input."""
        ranks = ranks or _place()[1]
        passes = 2 if "all_reduce" in raw_name else 1
        whole = msg_size * (ranks if raw_name.startswith("all_gather") else 1)
        speed = passes * whole * 8e-6 / latency if latency > 0 else 0.0
        bus = speed * (ranks - 1) / ranks if raw_name.startswith(("all_", "reduce_scatter")) else speed
        record = self.comms_dict.setdefault(record_name, {}).setdefault(msg_size, [0, [], [], []])
        record[0] += 1
        for values, value in zip(record[1:], (latency, speed, bus), strict=True):
            values.append(value)
        if self.verbose and _place()[0] == 0:
            form = "comm op: %s | time (ms): %.2f | msg size: %s | algbw (Gbps): %.2f | busbw (Gbps): %.2f"
            reports.info(form, record_name, latency, convert_size(msg_size), speed, bus)

    def get_raw_data(self) -> dict[str, dict[int, list[Any]]]:
        """A shallow copy of `comms_dict`, once the device has finished what it has been given."""
        for events in (self._engine_events, *self._script_events.values()):
            if events is not None:
                events.flush()
        return dict(self.comms_dict)

    def has_data(self) -> bool:
        """Whether anything is logged."""
        return bool(self.get_raw_data())

    def reset_data(self) -> None:
        """Forget what is logged."""
        self.get_raw_data()
        self.comms_dict.clear()

    def get_operation_names(self) -> list[str]:
        """Those that are logged."""
        return list(self.get_raw_data())

    def get_total_operations(self) -> int:
        """How many calls are logged."""
        return sum(record[0] for sizes in self.get_raw_data().values() for record in sizes.values())

    def get_operation_summary(self, operation_name: str) -> dict[int, dict[str, Any]] | None:
        """Its figures by size, or None if it is not logged. Means leave out the tenth at each end."""
        sizes = self.get_raw_data().get(operation_name)
        if sizes is None:
            return None
        return {
            size: _row(_COLUMNS, size, count, sum(lists[0]), *(trim_mean(each, _TRIM) for each in lists))
            for size, (count, *lists) in sorted(sizes.items())
        }

    def log_all(
        self, print_log: bool = True, show_straggler: bool = False, return_dict: bool = False
    ) -> dict[str, Any] | None:
        """Print the figures, or return them. With `show_straggler`, every rank must call it."""
        summary = {name: self.get_operation_summary(name) or {} for name in self.get_operation_names()}
        stragglers = self._stragglers() if show_straggler else None
        if print_log:
            print(*_lines(summary, _COLUMNS), sep="\n", flush=True)
            if stragglers is not None:
                print(
                    "\nBreakdown with straggler effect", *_lines(stragglers, _STRAGGLER_COLUMNS), sep="\n", flush=True
                )
        rank, ranks = _place()
        metadata = {"world_size": ranks, "rank": rank, "timestamp": datetime.datetime.now().isoformat()}
        return {"summary": summary, "straggler_analysis": stragglers, "metadata": metadata} if return_dict else None

    def _listen(self, events: Events) -> None:
        """Hear the engines' collectives from this stream, whenever the log is on."""
        self._engine_events = events
        self.enabled = self._enabled

    def _timing(self, kind: str, name: str, caller: str, given: Mapping[str, Any]) -> AbstractContextManager[None]:
        """Around a collective of the script's, with these arguments."""
        sent: Any = next((given[key] for key in _SENT if key in given), [])
        tensors = tensors_in([getattr(each, "tensor", each) for each in sent] if isinstance(sent, list) else sent)
        size = sum(each.shape.numel() * each.itemsize for each in tensors)
        ranks = max(dist.get_world_size(given.get("group")), 1)
        device = tensors[0].device if tensors else torch.device("cpu")
        events = self._script_events.setdefault(device, Events(device))
        label = self._label(name, caller)
        unsubscribe = events.subscribe(lambda event: self.append(kind, label, 1000 * event.seconds, size, ranks))
        span = events.begin(Event(kind))
        unsubscribe()  # An event keeps the listeners that it began with.
        return span

    def _stragglers(self) -> _Table:
        """The rank that came last to a call has waited for nobody, so the least time is the transfer's."""
        own = {(name, size): each[1] for name, sizes in self.comms_dict.items() for size, each in sorted(sizes.items())}
        of_ranks = [own]
        if _place()[1] > 1:
            connect().sequencer.meet("log_summary(show_straggler=True)")
            of_ranks = connect().all_gather_object(own)
        table: _Table = {}
        for (name, size), times in own.items():
            alike = [other[name, size] for other in of_ranks if len(other.get((name, size), ())) == len(times)]
            least = [min(call) for call in zip(*alike, strict=True)]
            waits = [time - shortest for time, shortest in zip(times, least, strict=True)]
            values = len(times), sum(least), sum(waits), trim_mean(least, _TRIM), trim_mean(waits, _TRIM)
            table.setdefault(name, {})[size] = _row(_STRAGGLER_COLUMNS, size, *values)
        return table

    def _add_event(self, event: Event) -> None:
        name = _NAMES[event.kind] or event.unit
        if self.prof_all or name in self.prof_ops:
            size = event.bytes // (event.world_size if name.startswith("all_gather") else 1)
            self.append(name, self._label(name, event.unit or "step"), 1000 * event.seconds, size, event.world_size)

    def _label(self, name: str, caller: str) -> str:
        return f"{name} | [Caller Func: {caller}]" if self.debug else name


comms_logger = CommsLogger()


def logged(collective: Callable[..., Any]) -> Callable[..., Any]:
    """The same call, with DeepSpeed's keywords `prof`, `log_name` and `debug`."""
    kind = collective.__name__

    @functools.wraps(collective)
    def call(*args: Any, prof: bool = False, log_name: str = kind, debug: object = None, **kwargs: Any) -> Any:
        log = comms_logger
        if torch.compiler.is_compiling() or not (log.enabled and (prof or log.prof_all or log_name in log.prof_ops)):
            return collective(*args, **kwargs)
        given = inspect.signature(collective).bind(*args, **kwargs).arguments
        with log._timing(kind, log_name, sys._getframe(1).f_code.co_name, given):  # noqa: SLF001
            return collective(*args, **kwargs)

    call.__module__ = "shardwise.comm"  # Where pickle looks for it.
    return call


def configure(
    deepspeed_config: Any = None,
    enabled: bool | None = None,
    prof_all: bool | None = None,
    prof_ops: list[str] | None = None,
    verbose: bool | None = None,
    debug: bool | None = None,
) -> None:
    """Set up the log of collectives from a `DeepSpeedConfig`, and then from the other arguments."""
    if deepspeed_config is not None and deepspeed_config.comms_config.comms_logger_enabled:
        comms_logger.configure(deepspeed_config.comms_config)
    given = {"enabled": enabled, "prof_all": prof_all, "prof_ops": prof_ops, "verbose": verbose, "debug": debug}
    for name, value in given.items():
        if value is not None:
            setattr(comms_logger, name, value)


def log_summary(show_straggler: bool = False, return_dict: bool = False) -> dict[str, Any] | None:
    """Print the logged collectives on rank 0, by name and size.

    Args:
        show_straggler: Also say how much of the time was a wait for the last rank. Every rank must then call it.
        return_dict: Also return this rank's figures, under "summary", "straggler_analysis" and "metadata".
    """
    return comms_logger.log_all(_place()[0] == 0, show_straggler, return_dict)


def reset_log() -> None:
    """Forget the collectives that are logged."""
    comms_logger.reset_data()


def has_comm_data() -> bool:
    """Whether any collective is logged."""
    return comms_logger.has_data()


def get_comm_operation_count() -> int:
    """How many collectives are logged."""
    return comms_logger.get_total_operations()


def get_logged_comm_ops() -> list[str]:
    """The names of the collectives that are logged."""
    return comms_logger.get_operation_names()


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _row(columns: dict[str, str], size: int, *values: float) -> dict[str, Any]:
    return dict(zip(columns, values, strict=True)) | {"msg_size_bytes": size, "msg_size_str": convert_size(size)}


def _lines(table: _Table, columns: dict[str, str]) -> Iterator[str]:
    def line(*cells: object) -> str:
        return "".join(f"{cell:<20.2f}" if isinstance(cell, float) else f"{cell:<20}" for cell in cells).rstrip()

    yield line("Comm. Op", "Message Size", *columns.values())
    for name, sizes in table.items():
        yield name
        yield from (line("", row["msg_size_str"], *(row[key] for key in columns)) for row in sizes.values())
