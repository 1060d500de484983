"""Simulate each way to train, put a time on it, and choose."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardwise._deepspeed.config import Config
from shardwise._deepspeed.config.models import Choice
from shardwise._planner.ledger import DEVICE
from shardwise._planner.optimizers import SIMULATED, WHOLE_BYTES, steps_on_device, steps_whole_tensors
from shardwise._planner.results import Plan, Row, describe
from shardwise._planner.simulation import Simulator, Usage
from shardwise._planner.sizes import show_size
from shardwise._planner.stores import STATE, WEIGHTS
from shardwise._planner.subject import Subject

USABLE = 0.9  # Of the device's memory. The rest is for its context, NCCL's buffers and the allocator's gaps.
_OFFLOADS = ("offload_optimizer", "offload_param")


class _Rates(NamedTuple):
    """Per second and rank: operations, and then bytes."""

    compute: float
    memory: float
    network: float = 50e9
    link: float = 20e9
    host: float = 25e9
    disk: float = 2e9


_GPU, _CPU = _Rates(400e12, 2e12), _Rates(200e9, 25e9, network=5e9)


class Way(NamedTuple):
    stage: int
    offload_optimizer: str = "none"
    offload_param: str = "none"
    recompute: bool = False


@dataclass(frozen=True)
class Hardware:
    """Sizes are for one rank."""

    ranks: int
    memory: int
    host_memory: int | None = None
    nvme_path: str | None = None
    on_host: bool = False  # Whether the ranks compute on CPUs.
    usable: float = USABLE


class Planner:
    """`config` is the user's. Its stage is replaced, and so is each offload device that it leaves open."""

    def __init__(
        self, subject: Subject, config: Config, hardware: Hardware, why_no_inputs: str = "", own_optimizer: Any = None
    ) -> None:
        self._steps_whole = steps_whole_tensors(config, own_optimizer)
        self._steps_on_device = steps_on_device(config, own_optimizer)
        config = config if own_optimizer is None else config.model_copy(update={"optimizer": None})
        self._why_no_inputs = why_no_inputs or "neither tokens nor inputs were given"
        self._subject, self._config, self._hardware = subject, config, hardware
        self._zero = config.zero_optimization
        self._nvme_path = hardware.nvme_path or self._zero.offload_optimizer.nvme_path
        self._nvme_path = self._nvme_path or self._zero.offload_param.nvme_path
        self._simulator = Simulator(subject, hardware.ranks, hardware.on_host)
        self._usages: dict[tuple[int, bool, bool, bool], Usage] = {}

    def plan(self, may_recompute: bool = True) -> Plan:
        rows = tuple(map(self.row, self._ways(may_recompute)))
        choice = min((row for row in rows if row.obstacle is None), key=merit, default=None)
        parameters = sum(param.shape.numel() for param in self._subject.model.parameters())
        notes = (*self.caveats(), *(self._advice(choice) if choice else self._what_would_fit(rows)))
        config = None if choice is None else self.written(choice)
        return Plan(parameters, self._hardware.ranks, self._hardware.memory, rows, choice, config, notes)

    def row(self, way: Way) -> Row:
        usage = self._usage(way)
        held, seconds = self._away(way, usage), self._seconds(way, usage)
        device = usage.peak[DEVICE] + (held.pop("cpu") if self._hardware.on_host else 0)
        if self._steps_whole and (usage.peak[STATE] or (way.stage and self._hardware.ranks > 1)):
            device += WHOLE_BYTES * sum(p.shape.numel() for p in self._subject.model.parameters() if p.requires_grad)
        way = way._replace(recompute=way.recompute or self._subject.recomputes)
        row = Row(*way, device, held.get("cpu", 0), held["nvme"], usage.sent, seconds, None, self._pinned(way, usage))
        return dataclasses.replace(row, obstacle=self._obstacle(row))

    def written(self, row: Row) -> dict[str, Any]:
        """The user's config with this row's choices."""
        config = copy.deepcopy(self._config.raw)
        zero = config["zero_optimization"] = {**_section(config, "zero_optimization"), "stage": row.stage}
        if own := _section(config, "shardwise"):  # Beside a chosen stage these would only draw a warning.
            config["shardwise"] = {key: value for key, value in own.items() if key not in ("tokens", "device_memory")}
        if row.stage == 3 and "max_reuse_distance" not in self._zero.model_fields_set:
            zero.pop("max_reuse_distance", None)
            zero["stage3_max_reuse_distance"] = 0
        for name in _OFFLOADS:
            if (device := getattr(row, name)) != "none":
                zero[name] = {"pin_memory": True, **_section(zero, name), "device": device}
                if device == "nvme":
                    zero[name]["nvme_path"] = getattr(self._zero, name).nvme_path or self._nvme_path
        return config

    def _ways(self, may_recompute: bool) -> Iterator[Way]:
        places = ("nvme",) if self._hardware.on_host else ("cpu", "nvme")
        pairs = [("none", "none"), *((place, "none") for place in places), *((place, place) for place in places)]
        given = [getattr(self._zero, name) for name in _OFFLOADS]
        fixed = [section.device if "device" in section.model_fields_set else None for section in given]
        offloads = dict.fromkeys((fixed[0] or state, fixed[1] or weights) for state, weights in pairs)
        for recompute in (False, True) if may_recompute and self._subject.how_to_recompute else (False,):
            for stage in range(4):
                yield from (Way(stage, *pair, recompute) for pair in offloads if stage == 3 or pair[1] == "none")

    def _usage(self, way: Way) -> Usage:
        staying = ("none", "cpu") if self._hardware.on_host else ("none",)
        key = (way.stage, way.offload_optimizer not in staying, way.offload_param not in staying, way.recompute)
        if key not in self._usages:
            self._usages[key] = self._simulator.run(self.simulated(way), way.recompute)
        return self._usages[key]

    def simulated(self, way: Way) -> Config:
        config = self._config.model_copy(deep=True)
        zero = config.zero_optimization
        zero.stage, zero.offload_optimizer.device, zero.offload_param.device = way[:3]  # type: ignore[assignment]
        # The default keeps a billion parameters gathered. Where there is room for that, a lower stage does better.
        if "max_reuse_distance" not in self._zero.model_fields_set:
            zero.max_reuse_distance = 0
        if config.optimizer is None or config.optimizer.type not in SIMULATED:
            config.optimizer = Choice("AdamW", {})
        config.sparse_gradients = False  # Which rows are touched depends on the data.
        return config

    def _away(self, way: Way, usage: Usage) -> dict[str, int]:
        """Bytes on the host and on disk. An update on the host stages whatever lies elsewhere."""
        held = {"none": 0, "cpu": usage.staged[DEVICE] * (not self._hardware.on_host), "nvme": 0}
        for place, device in ((STATE, way.offload_optimizer), (WEIGHTS, way.offload_param)):
            held[device] += usage.peak[place]
            held["cpu"] += usage.staged[place] if device == "nvme" else 0
        if way.offload_param == "nvme":
            nearer = self._weights_in_memory(way, usage)
            held["cpu"], held["nvme"] = held["cpu"] + nearer, held["nvme"] - nearer
        return held

    def _pinned(self, way: Way, usage: Usage) -> int:
        """Bytes on the host that travel to or from the device, where the written config pins them."""
        if self._hardware.on_host:
            return 0
        pins_state, pins_weights = (self._pins(name, getattr(way, name)) for name in _OFFLOADS)
        pinned = usage.staged[DEVICE] if pins_state or pins_weights else 0
        if pins_state and way.offload_optimizer == "cpu":
            pinned += usage.peak[STATE] - (0 if self._steps_on_device else usage.unpinned)
        if pins_weights:
            pinned += self._weights_in_memory(way, usage)
        return pinned

    def _pins(self, name: str, device: str) -> bool:
        section = getattr(self._zero, name)
        return bool(section.pin_memory) if "pin_memory" in section.model_fields_set else device != "none"

    def _weights_in_memory(self, way: Way, usage: Usage) -> int:
        """Of those that are offloaded."""
        if way.offload_param != "nvme":
            return usage.peak[WEIGHTS]
        itemsize = (self._config.dtype or next(self._subject.model.parameters()).dtype).itemsize
        return min(usage.peak[WEIGHTS], self._zero.offload_param.max_in_cpu * itemsize)

    def _seconds(self, way: Way, usage: Usage) -> float:
        """Each kind of work at its own rate, with no overlap."""
        rates = _CPU if self._hardware.on_host else _GPU
        seconds = usage.flops / rates.compute + usage.updated / rates.memory + usage.sent / rates.network
        seconds += usage.walked[DEVICE] / rates.link
        for place, device in ((STATE, way.offload_optimizer), (WEIGHTS, way.offload_param)):
            seconds += usage.copied[place] / rates.link + usage.walked[place] / rates.host
            seconds += (usage.copied[place] + usage.walked[place]) / rates.disk if device == "nvme" else 0
        return seconds

    def _obstacle(self, row: Row) -> str | None:
        hardware = self._hardware
        if row.device_bytes > hardware.usable * hardware.memory:
            return "too much for the device"
        if hardware.host_memory is not None and row.host_bytes > hardware.host_memory:
            return "too much for the host"
        return (
            "needs an nvme path"
            if "nvme" in (row.offload_optimizer, row.offload_param) and not self._nvme_path
            else None
        )

    def caveats(self) -> Iterator[str]:
        config = self._config
        if self._subject.inputs is None:
            left = f"{1 - self._hardware.usable:.0%} of the memory is left free"
            yield f"The plan counts no activations, and {left}, since {self._why_no_inputs}."
        yield from self._subject.caveats
        if self._steps_whole:
            extra = f"{WHOLE_BYTES} more bytes for each trainable parameter"
            yield f"The optimizer needs whole tensors. Where it would be sharded or offloaded, the plan adds {extra}."
        if config.optimizer is None or config.optimizer.type not in SIMULATED:
            yield "The plan counts the optimizer as the fused AdamW."
        if config.torch_autocast.enabled:
            yield "torch_autocast is not simulated: activations are counted in the precision of the weights."
        if config.sparse_gradients:
            yield "sparse_gradients is not simulated: all gradients are counted as dense."

    def _advice(self, choice: Row) -> Iterator[str]:
        if choice.recompute and (how := self._subject.how_to_recompute):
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
        within = sorted((row for row in rows if row.device_bytes <= hardware.usable * hardware.memory), key=merit)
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
            if self._subject.inputs is not None:
                yield "Fewer tokens or a smaller batch would need less."


def merit(row: Row) -> tuple[float, bool, int]:
    return row.seconds, row.recompute, row.device_bytes


def _section(holder: Mapping[str, Any], name: str) -> dict[str, Any]:
    return dict(holder[name]) if isinstance(holder.get(name), dict) else {}
