"""Measure a real step while it runs. Nothing is run twice, so no weight, buffer or random number is touched."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import GraphModule, Interpreter, Node

from shardwise_offload import host_memory

from ._plan import CostTable, Op, Plan, UpdateProfile


class MemoryProbe:
    """Bytes in use on a device: torch's allocations on an accelerator, and the process's resident set on a CPU.

    Args:
        device: The one to measure.
    """

    def __init__(self, device: torch.device | str) -> None:
        self._device = torch.device(device)
        self._is_host = self._device.type == "cpu"

    def current(self) -> int:
        """What is in use now."""
        if self._is_host:
            return _process_bytes("VmRSS")
        return torch.accelerator.memory_allocated(self._device)

    def take_peak(self) -> int:
        """The most since the last call. It resets the peak that torch or the system reports."""
        if not self._is_host:
            peak = torch.accelerator.max_memory_allocated(self._device)
            torch.accelerator.reset_peak_memory_stats(self._device)
            return peak
        peak = _process_bytes("VmHWM")
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            return self.current()
        return peak

    def available(self) -> int:
        """How much more could be had now, by all processes together. On a CPU it is `host_memory().available`."""
        if not self._is_host:
            cached = torch.accelerator.memory_reserved(self._device) - self.current()
            return int(torch.get_device_module(self._device).mem_get_info(self._device)[0]) + cached
        return host_memory().available

    def clock(self) -> float:
        """The time, once the device has done what it was given to compute."""
        if not self._is_host:
            torch.accelerator.current_stream(self._device).synchronize()
        return time.perf_counter()


class Timer(Protocol):
    """Where a `Profiler` gets its times."""

    def span(self, name: str, report: Callable[[float], object]) -> contextlib.AbstractContextManager[None]:
        """Time the body of a `with` statement.

        Args:
            name: What the body does.
            report: To be called once with the seconds, at the body's end or by the next `flush`.
        """

    def flush(self) -> None:
        """Report every span that has ended. It may wait for the device."""


class _BlockingTimer:
    """For a profiler that is given no timer. It waits for the device at both ends of a span."""

    def __init__(self, probe: MemoryProbe) -> None:
        self._probe = probe

    @contextlib.contextmanager
    def span(self, name: str, report: Callable[[float], object]) -> Iterator[None]:
        start = self._probe.clock()
        yield
        report(self._probe.clock() - start)

    def flush(self) -> None:
        return None


@dataclasses.dataclass
class _Measurement:
    op: Op
    memory: int = 0
    after: int = 0
    seconds: float = 0.0

    def set_seconds(self, seconds: float) -> None:
        self.seconds = seconds

    def measured_op(self) -> Op:
        return dataclasses.replace(self.op, seconds=self.seconds, memory=self.memory, after=self.after)


class NodeProfile(NamedTuple):
    name: str
    seconds: float
    memory: int  # The peak while it ran.


def profile_graph(module: GraphModule, *inputs: Any, device: torch.device | str = "cpu") -> list[NodeProfile]:
    """Run a graph once, node by node. It works on copies of the inputs and buffers, and puts the random state back.

    Args:
        module: The graph.
        inputs: Its arguments.
        device: Whose memory and clock are read.

    Returns:
        A row for each node, but for those that only give an input or an attribute that is a tensor.
    """
    device = torch.device(device)
    interpreter = _MeasuringInterpreter(module, MemoryProbe(device))
    buffers = {buffer: buffer.clone() for buffer in module.buffers()}  # A submodule edits its own in place.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type), torch.no_grad():
        try:
            interpreter.run(*inputs)
        finally:
            for buffer, before in buffers.items():
                buffer.copy_(before)
    return interpreter.rows


class _MeasuringInterpreter(Interpreter):
    def __init__(self, module: GraphModule, probe: MemoryProbe) -> None:
        super().__init__(module)
        self._probe = probe
        self.rows: list[NodeProfile] = []

    def run_node(self, n: Node) -> Any:
        self._probe.take_peak()
        start = self._probe.clock()
        value = super().run_node(n)
        if n.op in ("placeholder", "get_attr") and isinstance(value, torch.Tensor):
            return value.clone()
        self.rows.append(NodeProfile(n.name, self._probe.clock() - start, self._probe.take_peak()))
        return value


class Profiler:
    """Records the computations of one step. Each counts with its highest peak and shortest time in any micro-batch.

    In every call, `held` is the runtime's `held_bytes()`, which is taken out of the peaks.

    Args:
        probe: It gives the memory.
        timer: It gives the times. By default `probe.clock` does, which waits for the device around each computation.
    """

    def __init__(self, probe: MemoryProbe, timer: Timer | None = None) -> None:
        self._probe = probe
        self._timer: Timer = timer or _BlockingTimer(probe)
        self._activations: dict[str, int] = {}
        self._batches: list[list[_Measurement]] = []
        self._current: list[_Measurement] = []
        self._before = 0  # The peak of the code that ran before the first computation, for which it counts.
        self._update = 0
        probe.take_peak()

    def enter(self, held: int, activations: Mapping[str, int]) -> None:
        """A graph begins, whose saved activations have these sizes."""
        self._note_peak(held)
        self._activations.update(activations)

    @contextlib.contextmanager
    def measure(self, op: Op, held: int) -> Iterator[None]:
        """Record `op` with the time and the peak of the code inside."""
        measurement = _Measurement(op)
        with self._timer.span(op.graph, measurement.set_seconds):
            yield
        measurement.memory = max(self._before, self._probe.take_peak() - held)
        self._current.append(measurement)
        self._before = 0

    @contextlib.contextmanager
    def moving(self, held: int) -> Iterator[None]:
        """Around a call that changes what is held, so that no peak is set against another moment's `held`."""
        self._note_peak(held)
        yield
        self._probe.take_peak()

    def begin_update(self, held: int) -> None:
        """The optimizer's update begins."""
        self._probe.take_peak()
        self._update = self._probe.current() - held

    def end_update(self, held: int) -> None:
        """It has ended. Here `held` includes the update's `overhead`, for what lives on the host now."""
        self._update = max(self._update, self._probe.take_peak() - held)

    def end_micro_batch(self, held: int) -> None:
        """The peak since the last computation counts for that one."""
        if self._current:
            last = self._current[-1]
            last.memory = max(last.memory, self._probe.take_peak() - held)
            self._batches.append(self._current)
            self._current = []

    def result(self, facts: Plan) -> Plan:
        """The runtime's `facts()`, with the measured computations as its ops."""
        self._timer.flush()
        ops = _merge([[each.measured_op() for each in batch] for batch in self._batches], min)
        update = dataclasses.replace(facts.update, memory=self._update)
        batches = max(len(self._batches), 1)
        return facts.replace(ops=ops, activations=self._activations, micro_batches=batches, update=update)

    def _note_peak(self, held: int) -> None:
        """Code outside the graphs counts for the computation before it, whose tensors it starts out with."""
        peak = self._probe.take_peak() - held
        if self._current:
            self._current[-1].after = max(self._current[-1].after, peak)
        else:
            self._before = max(self._before, peak)


def merge_profiles(profiles: Sequence[Plan]) -> Plan:
    """Make one profile from every rank's, so that all ranks plan alike.

    Args:
        profiles: At least one, in the same order on every rank. Their cost tables must have the same sizes.

    Returns:
        The profile with the smallest budget, and the largest of each time and size.
    """
    return profiles[0].replace(
        ops=_merge([profile.ops for profile in profiles], max),
        budget=min((profile.budget for profile in profiles if profile.budget is not None), default=None),
        micro_batches=max(profile.micro_batches for profile in profiles),
        weights=_largest(profile.weights for profile in profiles),
        gradients=_largest(profile.gradients for profile in profiles),
        activations=_largest(profile.activations for profile in profiles),
        states=_largest(profile.states for profile in profiles),
        shards=_largest(profile.shards for profile in profiles),
        masters=_largest(profile.masters for profile in profiles),
        host_shards=frozenset().union(*(profile.host_shards for profile in profiles)),
        update=UpdateProfile(
            max(profile.update.memory for profile in profiles),
            _largest(profile.update.workspace for profile in profiles),
            _largest(profile.update.staging for profile in profiles),
            max(profile.update.depth for profile in profiles),
        ),
        gather_costs=_slowest(profile.gather_costs for profile in profiles),
        reduce_costs=_slowest(profile.reduce_costs for profile in profiles),
    )


def _largest(tables: Iterable[Mapping[str, int]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for table in tables:
        for name, size in table.items():
            sizes[name] = max(sizes.get(name, 0), size)
    return sizes


def _slowest(tables: Iterable[CostTable]) -> CostTable:
    return tuple(max(rows) for rows in zip(*tables, strict=True))


def _merge(runs: Sequence[Sequence[Op]], choose_seconds: Callable[[Iterable[float]], float]) -> list[Op]:
    """The longest run, with the measurements of all. What only the others computed still raises the peak."""
    tables = [_by_position(run) for run in runs]
    ops = []
    for key, op in max(tables, key=len, default={}).items():
        same = [table[key] for table in tables if key in table]
        seconds = choose_seconds(other.seconds for other in same)
        memory = max(other.memory for other in same)
        ops.append(dataclasses.replace(op, seconds=seconds, memory=memory, after=max(other.after for other in same)))
    unseen = max(map(_highest, runs), default=0) - _highest(ops)
    return [dataclasses.replace(op, memory=op.memory + unseen, after=op.after and op.after + unseen) for op in ops]


def _highest(ops: Sequence[Op]) -> int:
    return max((max(op.memory, op.after) for op in ops), default=0)


def _by_position(run: Sequence[Op]) -> dict[tuple[str, int], Op]:
    """Each op under its graph, and its place in that graph."""
    seen: Counter[str] = Counter()
    table = {}
    for op in run:
        seen[op.graph] += 1
        table[op.graph, seen[op.graph]] = op
    return table


def _process_bytes(field: str) -> int:
    """A figure of this process's memory. It is 0 off Linux."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:")), 0)
