"""Simulate each candidate, put a time on it, and choose."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from shardwise._core.settings import USABLE
from shardwise._core.wording import Wording
from shardwise._planner.candidates import Candidate, SearchSpace
from shardwise._planner.ladder import UNSEEN
from shardwise._planner.layouts import count_parameters
from shardwise._planner.ledger import DEVICE
from shardwise._planner.results import Plan, Row, RowLayout, describe, fastest_first
from shardwise._planner.simulation import Simulator, Usage
from shardwise._planner.sizes import show_size
from shardwise._planner.stores import STATE, WEIGHTS
from shardwise._planner.timing import CPU, GPU, Network, Rates, time_of
from shardwise._planner.tracer import Tracer
from shardwise._planner.workload import Workload
from shardwise_zero_partition import Policy

_UNSHARDED_BYTES = 16  # For each parameter that is stepped whole: its weight, its gradient and AdamW's state, in fp32.
_BYTES = ("device_bytes", "host_bytes", "disk_bytes", "sent_bytes", "pinned_bytes")


@dataclass(frozen=True)
class Hardware:
    """Sizes are for one rank."""

    world_size: int
    memory: int
    host_memory: int | None = None  # None is no limit.
    on_host: bool = False  # Whether the ranks compute on CPUs.
    usable: float = USABLE  # The share of `memory` that a plan may fill.
    network: Network | None = None
    speed: float | None = None  # Operations per second, in place of the usual.

    @property
    def rates(self) -> Rates:
        rates = CPU if self.on_host else GPU
        return rates._replace(compute=self.speed or rates.compute)

    @property
    def links(self) -> Network:
        """If no network is known, all ranks are equally near."""
        return self.network or Network(1, self.world_size, self.rates.network, self.rates.network)

    def fits_device(self, nbytes: float) -> bool:
        return nbytes <= self.usable * self.memory


class Planner:
    """Predicts one workload under the candidates of a search space. Candidates share simulations where they can."""

    def __init__(
        self, workload: Workload, space: SearchSpace, hardware: Hardware, wording: Wording, tracer: Tracer | None = None
    ) -> None:
        self.workload = workload
        self.space = space
        self._hardware = hardware
        self._wording = wording
        self._simulator = Simulator(workload, hardware.world_size, hardware.on_host, tracer=tracer)
        self._usages: dict[tuple[int, bool, bool, bool], list[Usage]] = {}

    def candidates(self, may_recompute: bool = True) -> list[Candidate]:
        """One for each row of `plan`."""
        on_host = self._hardware.on_host
        found = list(self.space.candidates(on_host=on_host, recompute=False))
        if may_recompute and self.workload.how_to_recompute:
            found += self.space.candidates(on_host=on_host, recompute=True)
        return found

    def plan(self, may_recompute: bool = True) -> Plan:
        """The result has no `config`: that is for the caller to write."""
        return self.plan_of(tuple(map(self.row, self.candidates(may_recompute))))

    def plan_of(self, rows: tuple[Row, ...]) -> Plan:
        hardware = self._hardware
        choice = min((row for row in rows if row.obstacle is None), key=fastest_first, default=None)
        advice = self._advice(choice) if choice else self._what_would_fit(rows)
        notes = (*self.caveats(), *advice)
        parameters = count_parameters(self.workload.model)
        return Plan(parameters, hardware.world_size, hardware.memory, rows, choice, None, notes)

    def row(self, candidate: Candidate) -> Row:
        """Each figure is that of the stage of the pipeline for which it is highest."""
        rows = [self._row(candidate, usage) for usage in self._usage(candidate)]
        most = {name: max(getattr(row, name) for row in rows) for name in _BYTES}
        slowest = max(rows, key=lambda row: row.seconds)
        layout = slowest.layout
        if layout is not None:
            sent = {axis: max(row.layout.sent_bytes[axis] for row in rows if row.layout) for axis in layout.sent_bytes}
            layout = dataclasses.replace(layout, sent_bytes=sent)
        obstacle = self.obstacle(candidate, most["device_bytes"], most["host_bytes"])
        return dataclasses.replace(slowest, **most, obstacle=obstacle, layout=layout)

    def obstacle(self, candidate: Candidate, device_bytes: float, host_bytes: float) -> str | None:
        hardware = self._hardware
        if not hardware.fits_device(device_bytes):
            return "too much for the device"
        if hardware.host_memory is not None and host_bytes > hardware.host_memory:
            return "too much for the host"
        if "nvme" in (candidate.offload_optimizer, candidate.offload_param) and not self.space.nvme_path:
            return "needs an nvme path"
        return None

    def caveats(self) -> Iterator[str]:
        """Where the simulation differs from the run."""
        workload = self.workload
        settings = self.space.base
        if workload.inputs is None:
            left = f"{1 - self._hardware.usable:.0%} of the memory is left free"
            yield f"The plan counts no activations, and {left}, since {workload.why_no_inputs}."
        yield from workload.caveats
        if not workload.optimizer.shards_state:
            extra = f"{_UNSHARDED_BYTES} more bytes for each trainable parameter"
            yield f"The optimizer needs whole tensors. Where it would be sharded or offloaded, the plan adds {extra}."
        if workload.optimizer.build is None:
            yield "The plan counts the optimizer as the fused AdamW."
        if settings.sharding.sparse_embeddings:
            yield f"{self._wording.sparse_embeddings} is not simulated: all gradients are counted as dense."

    def _row(self, candidate: Candidate, usage: Usage) -> Row:
        host_bytes, disk_bytes = self._offloaded_bytes(candidate, usage)
        device_bytes = int((1 + UNSEEN) * usage.peak[DEVICE]) + self._unsharded_step_bytes(candidate, usage)
        if self._hardware.on_host:
            device_bytes += host_bytes
            host_bytes = 0
        layout = self._layout(usage)
        rates = self._hardware.rates
        passes = usage.flops / rates.compute + usage.sent.total() / rates.network  # With no overlap.
        if layout is not None:
            passes = layout.compute_seconds + layout.traffic_seconds + layout.bubble_seconds
        return Row(
            stage=candidate.stage,
            offload_optimizer=candidate.offload_optimizer,
            offload_param=candidate.offload_param,
            recompute=candidate.recompute or self.workload.recomputes,
            device_bytes=device_bytes,
            host_bytes=host_bytes,
            disk_bytes=disk_bytes,
            sent_bytes=usage.sent.total(),
            seconds=passes + self._memory_seconds(candidate, usage),
            obstacle=None,
            pinned_bytes=self._pinned_bytes(candidate, usage),
            layout=layout,
        )

    def _layout(self, usage: Usage) -> RowLayout | None:
        hardware = self._hardware
        sizes = self.workload.splitting.sizes
        if hardware.network is None and not sizes.is_split:
            return None
        sent = Counter(dict.fromkeys(("data", *sizes._fields), 0))
        for route, amount in usage.sent.items():
            sent[route.axis] += amount
        count = self.workload.micro_batches
        time = time_of(usage.work, count, sizes.pipeline, hardware.rates.compute, hardware.links)
        return RowLayout(*sizes, count, dict(sent), *time)

    def _usage(self, candidate: Candidate) -> list[Usage]:
        """The device sees only whether something leaves it, so the host and the disk share one simulation."""
        staying = ("none", "cpu") if self._hardware.on_host else ("none",)
        state_leaves = candidate.offload_optimizer not in staying
        weights_leave = candidate.offload_param not in staying
        key = (candidate.stage, state_leaves, weights_leave, candidate.recompute)
        if key not in self._usages:
            self._usages[key] = self._simulator.run(self.space.settings(candidate), candidate.recompute)
        return self._usages[key]

    def _unsharded_step_bytes(self, candidate: Candidate, usage: Usage) -> int:
        """What an optimizer that cannot be sharded needs on the device, beyond the one that was simulated."""
        is_sharded = Policy.of_stage(candidate.stage).shards_state and self._hardware.world_size > 1
        if self.workload.optimizer.shards_state or not (is_sharded or usage.peak[STATE]):
            return 0
        return _UNSHARDED_BYTES * usage.trainable

    def _offloaded_bytes(self, candidate: Candidate, usage: Usage) -> tuple[int, int]:
        """On the host and on disk. An update on the host stages whatever lies elsewhere."""
        host = 0 if self._hardware.on_host else usage.staged[DEVICE]
        disk = 0
        for place, device in _places(candidate):
            if device == "cpu":
                host += usage.peak[place]
            elif device == "nvme":
                host += usage.staged[place]
                disk += usage.peak[place]
        if candidate.offload_param == "nvme":
            in_memory = self._weights_in_memory(candidate, usage)
            host += in_memory
            disk -= in_memory
        return host, disk

    def _pinned_bytes(self, candidate: Candidate, usage: Usage) -> int:
        """Of those on the host that travel to or from the device."""
        if self._hardware.on_host:
            return 0
        offloading = self.space.settings(candidate).offload
        state = offloading.optimizer
        weights = offloading.parameters
        pinned = usage.staged[DEVICE] if offloading.pin_buffers else 0
        if state is not None and state.pin_memory and state.device == "cpu":
            pinned += usage.peak[STATE]
            if self.workload.optimizer.steps_on_host:
                pinned -= usage.unpinned
        if weights is not None and weights.pin_memory:
            pinned += self._weights_in_memory(candidate, usage)
        return pinned

    def _weights_in_memory(self, candidate: Candidate, usage: Usage) -> int:
        """Bytes of the offloaded weights that are in host memory."""
        if candidate.offload_param != "nvme":
            return usage.peak[WEIGHTS]
        settings = self.space.base
        dtype = settings.sharding.dtype or next(self.workload.model.parameters()).dtype
        return min(usage.peak[WEIGHTS], settings.offload.parameters_in_memory * dtype.itemsize)

    def _memory_seconds(self, candidate: Candidate, usage: Usage) -> float:
        """For the update and the offloads: each kind of work at its own rate, with no overlap."""
        rates = self._hardware.rates
        seconds = usage.updated / rates.memory
        seconds += usage.walked[DEVICE] / rates.link
        for place, device in _places(candidate):
            seconds += usage.copied[place] / rates.link + usage.walked[place] / rates.host
            if device == "nvme":
                seconds += (usage.copied[place] + usage.walked[place]) / rates.disk
        return seconds

    def _advice(self, choice: Row) -> Iterator[str]:
        if (layout := choice.layout) is not None:
            yield from layout.summary()
            if layout.sizes.ranks_per_batch > 1:
                ranks = f"{layout.sizes.ranks_per_batch} ranks that share a batch"
                yield f"Give the {ranks} the same samples, as the engine's loader does."
            if layout.pipeline > 1:
                yield "The time counts on engine.train_batch(), which keeps all stages of the pipeline at work."
        if choice.recompute and (how := self.workload.how_to_recompute):
            yield f"No config turns on recomputation: {how}."
        if choice.host_bytes and self._hardware.host_memory is None:
            yield f"Each rank needs {show_size(choice.host_bytes)} of host memory, which was not checked."
        if choice.pinned_bytes:
            yield f"Each rank pins {show_size(choice.pinned_bytes)} of its host memory."
        if choice.disk_bytes:
            yield f"Each rank needs {show_size(choice.disk_bytes)} of disk, which was not checked."

    def _what_would_fit(self, rows: tuple[Row, ...]) -> Iterator[str]:
        hardware = self._hardware
        yield f"Nothing fits in {hardware.usable:.0%} of {show_size(hardware.memory)}."
        within = sorted((row for row in rows if hardware.fits_device(row.device_bytes)), key=fastest_first)
        if on_host := [row for row in within if not row.disk_bytes]:
            least = min(on_host, key=lambda row: row.host_bytes)
            yield f"With {show_size(least.host_bytes)} of host memory for each rank, this would: {describe(least)}."
        if on_disk := [row for row in within if row.disk_bytes]:
            least = min(on_disk, key=lambda row: row.host_bytes)
            needs = f"{show_size(least.disk_bytes)} of disk and {show_size(least.host_bytes)} of host memory"
            yield f"With an nvme path, and {needs} for each rank, this would: {describe(least)}."
        if not within:
            least = min(rows, key=lambda row: (row.device_bytes, row.seconds))
            needed = show_size(1.05 * least.device_bytes / hardware.usable)
            yield f"With {needed} on each device, this would: {describe(least)}."
            if self.workload.inputs is not None:
                yield "Fewer tokens or a smaller batch would need less."


def _places(candidate: Candidate) -> list[tuple[str, str]]:
    """Each of the ledger's places off the device, with where the candidate puts it."""
    return [(STATE, candidate.offload_optimizer), (WEIGHTS, candidate.offload_param)]
