"""Measure a real step while it runs. Nothing is run twice, so no weight, buffer or random number is touched."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node

from shardwise_offload import host_memory

from ._plan import Op, Plan


class MemoryProbe:
    """Bytes in use on a device: torch's allocations on an accelerator, and the process's resident set on a CPU."""

    def __init__(self, device: torch.device | str) -> None:
        self._device = torch.device(device)
        self._is_host = self._device.type == "cpu"

    def current(self) -> int:
        if self._is_host:
            return _kibibytes("/proc/self/status", "VmRSS")
        return torch.accelerator.memory_allocated(self._device)

    def take_peak(self) -> int:
        """The most since the last call. It resets the peak that torch or the system reports."""
        if not self._is_host:
            peak = torch.accelerator.max_memory_allocated(self._device)
            torch.accelerator.reset_peak_memory_stats(self._device)
            return peak
        peak = _kibibytes("/proc/self/status", "VmHWM")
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


class NodeProfile(NamedTuple):
    name: str
    seconds: float
    memory: int  # The peak while it ran.


def profile_graph(module: GraphModule, *inputs: Any, device: torch.device | str = "cpu") -> list[NodeProfile]:
    """Run a graph once, node by node. It works on copies of the inputs and buffers, and puts the random state back."""
    probe, rows, place = MemoryProbe(device), [], torch.device(device)

    class Measuring(Interpreter):
        def run_node(self, n: Node) -> Any:
            probe.take_peak()
            start = probe.clock()
            value = super().run_node(n)
            if n.op in ("placeholder", "get_attr") and isinstance(value, torch.Tensor):
                return value.clone()
            rows.append(NodeProfile(n.name, probe.clock() - start, probe.take_peak()))
            return value

    buffers = {buffer: buffer.clone() for buffer in module.buffers()}  # A submodule edits its own in place.
    with torch.random.fork_rng([] if place.type == "cpu" else [place], device_type=place.type), torch.no_grad():
        try:
            Measuring(module).run(*inputs)
        finally:
            for buffer, before in buffers.items():
                buffer.copy_(before)
    return rows


class Profiler:
    """Records the computations of one step. Each counts with its highest peak and shortest time in any micro-batch."""

    def __init__(self, probe: MemoryProbe) -> None:
        self._probe = probe
        self._activations: dict[str, int] = {}
        self._batches: list[list[Op]] = []
        self._current: list[Op] = []
        self._between = 0  # The peak of the code that ran outside the graphs, which counts for the next computation.
        probe.take_peak()

    def enter(self, held: int, activations: Mapping[str, int]) -> None:
        self._between = max(self._between, self._probe.take_peak() - held)
        self._activations.update(activations)

    @contextlib.contextmanager
    def measure(self, op: Op, held: int) -> Iterator[None]:
        start = self._probe.clock()
        yield
        seconds, memory = self._probe.clock() - start, max(self._between, self._probe.take_peak() - held)
        self._current.append(dataclasses.replace(op, seconds=seconds, memory=memory))
        self._between = 0

    def end_micro_batch(self, held: int) -> None:
        if self._current:
            last, peak = self._current[-1], self._probe.take_peak() - held
            self._batches.append([*self._current[:-1], dataclasses.replace(last, memory=max(last.memory, peak))])
            self._current = []

    def result(self, facts: Plan) -> Plan:
        ops = _merge(self._batches, min)
        return facts.replace(ops=ops, activations=self._activations, micro_batches=max(len(self._batches), 1))


def merge_profiles(profiles: Sequence[Plan]) -> Plan:
    """One profile from every rank's: the smallest budget, and the largest of each time and size."""
    first = profiles[0]

    def largest(table: str) -> dict[str, int]:
        tables = [getattr(profile, table) for profile in profiles]
        return {name: max(other.get(name, 0) for other in tables) for sizes in tables for name in sizes}

    def slowest(table: str) -> tuple[tuple[int, float], ...]:
        return tuple(map(max, zip(*(getattr(profile, table) for profile in profiles), strict=True)))

    return first.replace(
        ops=_merge([profile.ops for profile in profiles], max),
        budget=min((profile.budget for profile in profiles if profile.budget is not None), default=None),
        micro_batches=max(profile.micro_batches for profile in profiles),
        **{table: largest(table) for table in ("weights", "gradients", "activations", "states")},
        **{table: slowest(table) for table in ("gather_costs", "reduce_costs")},
    )


def _merge(runs: Sequence[Sequence[Op]], seconds: Callable[[list[float]], float]) -> list[Op]:
    """The longest run, with the measurements of all. What only the others computed still raises the peak."""
    tables = []
    for run in runs:
        seen: Counter[str] = Counter()
        tables.append(dict[tuple[str, int], Op]())
        for op in run:
            seen[op.graph] += 1
            tables[-1][op.graph, seen[op.graph]] = op
    ops = []
    for key, op in max(tables, key=len, default={}).items():
        same = [table[key] for table in tables if key in table]
        ops.append(
            dataclasses.replace(op, seconds=seconds([o.seconds for o in same]), memory=max(o.memory for o in same))
        )
    unseen = max((op.memory for run in runs for op in run), default=0) - max((op.memory for op in ops), default=0)
    return [dataclasses.replace(op, memory=op.memory + unseen) for op in ops]


def _kibibytes(path: str, field: str) -> int:
    lines = Path(path).read_text().splitlines() if os.path.exists(path) else []
    return next((int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:")), 0)
