"""Simulate each candidate, put a time on it, and choose."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from shardwise._core.savings.choice import ALL, Savings, Sites
from shardwise._core.spare import choose
from shardwise._core.wording import Wording
from shardwise._planner import advice
from shardwise._planner.budgeted import Climb, blend
from shardwise._planner.candidates import Candidate, OffloadDevice, SearchSpace
from shardwise._planner.errors import PlanError
from shardwise._planner.hardware import Hardware
from shardwise._planner.ladder import UNSEEN, Rung
from shardwise._planner.layouts import count_parameters
from shardwise._planner.ledger import DEVICE
from shardwise._planner.results import Plan, Row, RowLayout, describe, fastest_first
from shardwise._planner.saving import ACTIVATIONS, Saving
from shardwise._planner.simulation import Simulator, Usage
from shardwise._planner.sites import find_sites
from shardwise._planner.sizes import show_size
from shardwise._planner.stores import STATE, WEIGHTS
from shardwise._planner.timing import time_of
from shardwise._planner.tracer import Tracer
from shardwise._planner.workload import Workload
from shardwise_zero_partition import Policy

_UNSHARDED_BYTES = 16  # For each parameter that is stepped whole: its weight, its gradient and AdamW's state, in fp32.
_BYTES = ("device_bytes", "host_bytes", "disk_bytes", "sent_bytes", "pinned_bytes")


class Planner:
    """Predicts one workload under the candidates of a search space. Candidates share simulations where they can."""

    def __init__(
        self,
        workload: Workload,
        space: SearchSpace,
        hardware: Hardware,
        wording: Wording,
        tracer: Tracer | None = None,
        sites: Sites | None = None,
    ) -> None:
        self.workload = workload
        self.space = space
        self._hardware = hardware
        self._wording = wording
        self._given_sites = sites
        self._simulator = Simulator(
            workload, hardware.world_size, hardware.on_host, tracer=tracer, ranks_per_host=hardware.ranks_per_host
        )
        self._usages: dict[Candidate, list[Usage]] = {}
        self._climbs: dict[Candidate, Climb] = {}
        self._anchor = 1  # Where the latest climb ended.
        self._why_no_savings: str | None = None
        self._budget = budget = space.base.memory_budget
        self.room = hardware  # With no more memory than the user's budget.
        if isinstance(budget, int) and budget < hardware.memory:
            self.room = dataclasses.replace(hardware, memory=budget)

    @property
    def keeps_budget(self) -> bool:
        """Whether the user has a budget, which then decides about the activations in every row."""
        return self._budget is not None and self.workload.inputs is not None

    def candidates(self, *, recompute: bool = False, budgeted: bool = False) -> list[Candidate]:
        """Each stage and offload."""
        found = self.space.candidates(on_host=self._hardware.on_host, recompute=recompute)
        return [candidate._replace(budgeted=budgeted) for candidate in found]

    def plan(self) -> Plan:
        """The result has no `config`: that is for the caller to write."""
        return self.plan_of(tuple(self.rows().values()))

    def rows(
        self, *, may_recompute: bool = True, may_budget: bool = True, hurries: bool = False
    ) -> dict[Candidate, Row]:
        """Unless it `hurries`, the user's budget also gets the rows that are slower than one which fits."""
        rows = {candidate: self.row(candidate) for candidate in self.candidates()}
        if self.keeps_budget:
            return self._budgeted_rows(rows, math.inf if hurries else None) or rows
        plain = dict(rows)
        if may_recompute and self.workload.how_to_recompute:
            rows |= {candidate: self.row(candidate) for candidate in self.candidates(recompute=True)}
        too_large = {each: row for each, row in plain.items() if not self.room.fits_device(row.device_bytes)}
        if may_budget and too_large and self.workload.inputs is not None:
            best = min((row.seconds for row in rows.values() if row.obstacle is None), default=math.inf)
            rows |= self._budgeted_rows(too_large, best)
        return rows

    def plan_of(self, rows: tuple[Row, ...]) -> Plan:
        hardware = self._hardware
        choice = min((row for row in rows if row.obstacle is None), key=fastest_first, default=None)
        if choice is None:
            notes = [*advice.what_would_fit(rows, self.workload, self.room), *self._about_smaller_state(rows)]
        else:
            notes = list(advice.about_choice(choice, self.workload, hardware))
        if self.room.memory < hardware.memory:
            notes.insert(0, f"{self._wording.budget} is {show_size(self.room.memory)}, which limits the rows.")
        parameters = count_parameters(self.workload.model)
        return Plan(parameters, hardware.world_size, hardware.memory, rows, choice, None, (*self.caveats(), *notes))

    def row(self, candidate: Candidate, anchor: int | None = None) -> Row:
        """`anchor` is a guess of how far up its ladder a budget must go. A good one spares simulations."""
        if not candidate.budgeted:
            usages = self._usage(candidate)
            return self._worst(candidate, [self._row(candidate, u, (1 + UNSEEN) * u.peak[DEVICE]) for u in usages])
        climb = self._climb(candidate)
        if self._budget == "min":
            return self._row_at(candidate, climb.anchors[-1])
        size = self._budget if isinstance(self._budget, int) else self._hardware.memory
        start = min(self._anchor if anchor is None else anchor, len(climb.anchors) - 1)
        if self._budget is None:  # The budget to be written leaves room for what a run does not count.
            usages = [stage.with_all for stage in climb.stages(climb.anchors[start])]
            size -= math.ceil(self._beside(candidate, usages) / self._hardware.usable)
        usable = self._hardware.usable * size
        plain = self._usages.get(self._simulated(candidate), ())
        rung = climb.first_fit(usable, start, lowest=int(any(usage.peak[DEVICE] > usable for usage in plain)))
        self._anchor = rung.anchor
        return dataclasses.replace(self._row_at(candidate, rung, usable), memory_budget=self._budget or max(size, 0))

    def resting_bytes(self, candidate: Candidate) -> int:
        """Of the device between two steps. No saving of activations goes below that."""
        usages = self._usage(candidate)
        return max(usage.resting for usage in usages) + self._beside(candidate, usages)

    def least_row(self, like: Row) -> Row:
        """With the stage and the offloads of a row, and with every saving if that has a budget."""
        places: Any = like.offload_optimizer, like.offload_param
        candidate = Candidate(like.stage, *places)._replace(budgeted=like.savings is not None)
        if candidate.budgeted:
            return self._row_at(candidate, self._climb(candidate).anchors[-1])
        return self.row(candidate._replace(recompute=like.recompute and not self.workload.recomputes))

    def obstacle(self, candidate: Candidate, device_bytes: float, host_bytes: float) -> str | None:
        hardware = self._hardware
        if not hardware.fits_device(device_bytes):
            return "too much for the device"
        if not self.room.fits_device(device_bytes):
            return "too much for the budget"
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
        if isinstance(self._budget, int) and self._budget > self._hardware.memory:
            yield f"{self._wording.budget} is {show_size(self._budget)}, which is more than a device's memory."
        if self._why_no_savings is not None:
            yield f"The plan does not count what a memory budget would save. {self._why_no_savings}"
        if not workload.optimizer.shards_state:
            extra = f"{_UNSHARDED_BYTES} more bytes for each trainable parameter"
            yield f"The optimizer needs whole tensors. Where it would be sharded or offloaded, the plan adds {extra}."
        if workload.optimizer.build is None:
            yield "The plan counts the optimizer as the fused AdamW."
        if settings.sharding.sparse_embeddings:
            yield f"{self._wording.sparse_embeddings} is not simulated: all gradients are counted as dense."

    def _budgeted_rows(self, plain: dict[Candidate, Row], best: float | None) -> dict[Candidate, Row]:
        """For those whose state fits. With the `best` seconds so far, only for those that might be faster."""
        rows: dict[Candidate, Row] = {}
        try:
            if not (self.keeps_budget or self._sites.layers or self._sites.heads):
                return {}
            for candidate in sorted(plain, key=lambda each: plain[each].seconds):
                resting = self.resting_bytes(candidate)
                if self.room.fits_device(resting) and (best is None or plain[candidate].seconds < best):
                    guess = 0 if self.room.fits_device(plain[candidate].device_bytes) else max(self._anchor, 1)
                    row = rows[candidate] = self.row(candidate._replace(budgeted=True), guess)
                    if best is not None and row.obstacle is None:
                        best = min(best, row.seconds)
            if not rows and best in (None, math.inf):  # For the notes to say what would fit.
                least = min(plain, key=lambda each: plain[each].device_bytes)
                rows[least] = self.row(least._replace(budgeted=True), ALL)
        except PlanError as error:
            self._why_no_savings = str(error)
            return {}
        return {candidate._replace(budgeted=True): rows[candidate] for candidate in plain if candidate in rows}

    def _about_smaller_state(self, rows: Iterable[Row]) -> Iterator[str]:
        """For a plan in which nothing fits."""
        base = self.space.base
        if base.precision.optimizer_state == "8bit" or not self.workload.optimizer.shards_state:
            return
        smaller = dataclasses.replace(base, precision=dataclasses.replace(base.precision, optimizer_state="8bit"))
        space = dataclasses.replace(self.space, base=smaller)
        planner = Planner(self.workload, space, self._hardware, self._wording, self._simulator.tracer)
        least: dict[tuple[str, str], Row] = {}
        for row in sorted(rows, key=lambda row: row.device_bytes):
            is_ours = row.layout is None or row.layout.sizes == self.workload.splitting.sizes
            if is_ours and (row.offload_optimizer == "none" or row.obstacle == "too much for the host"):
                least.setdefault((row.offload_optimizer, row.offload_param), row)
        with contextlib.suppress(PlanError):  # The optimizer has no such state.
            for row in map(planner.least_row, sorted(least.values(), key=fastest_first)):
                if row.obstacle is None:
                    found = describe(dataclasses.replace(row, savings=None)) + ", a memory budget" * bool(row.savings)
                    yield f'With an optimizer_state of "8bit", which changes the numerics, this would: {found}.'
                    return

    def _row_at(self, candidate: Candidate, rung: Rung, usable: float = 0) -> Row:
        """What the rung leaves of the `usable` bytes buys traffic."""
        climb = self._climb(candidate)
        peak = climb.peak(rung)

        def row_of(usage: Usage) -> Row:
            purchase = choose(usage.offers, usable - peak)
            return self._row(candidate, usage.sending_less(purchase.saved), peak + purchase.nbytes)

        rows = [blend(row_of(without), row_of(with_all), share) for without, with_all, share in climb.stages(rung)]
        row = self._worst(candidate, rows)
        return dataclasses.replace(row, savings=climb.savings(rung), memory_budget=self._budget)

    def _worst(self, candidate: Candidate, rows: list[Row]) -> Row:
        """Each figure is that of the stage of the pipeline for which it is highest."""
        most = {name: max(getattr(row, name) for row in rows) for name in _BYTES}
        slowest = max(rows, key=lambda row: row.seconds)
        layout = slowest.layout
        if layout is not None:
            sent = {axis: max(row.layout.sent_bytes[axis] for row in rows if row.layout) for axis in layout.sent_bytes}
            layout = dataclasses.replace(layout, sent_bytes=sent)
        obstacle = self.obstacle(candidate, most["device_bytes"], most["host_bytes"])
        return dataclasses.replace(slowest, **most, obstacle=obstacle, layout=layout)

    def _beside(self, candidate: Candidate, usages: list[Usage]) -> int:
        """Bytes of the device that are in no simulated peak."""
        return max(self._row(candidate, usage, 0).device_bytes for usage in usages)

    def _row(self, candidate: Candidate, usage: Usage, peak: float) -> Row:
        host_bytes, disk_bytes = self._offloaded_bytes(candidate, usage)
        device_bytes = int(peak) + self._unsharded_step_bytes(candidate, usage)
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

    def _simulated(self, candidate: Candidate) -> Candidate:
        """The device sees only whether something leaves it, so the host and the disk share one simulation."""
        staying = ("none", "cpu") if self._hardware.on_host else ("none",)
        state: OffloadDevice = "none" if candidate.offload_optimizer in staying else "nvme"
        weights: OffloadDevice = "none" if candidate.offload_param in staying else "nvme"
        return Candidate(candidate.stage, state, weights, candidate.recompute)

    def _usage(self, candidate: Candidate) -> list[Usage]:
        key = self._simulated(candidate)
        if key not in self._usages:
            self._usages[key] = self._simulator.run(self.space.settings(candidate), candidate.recompute)
        return self._usages[key]

    def _climb(self, candidate: Candidate) -> Climb:
        def simulate(savings: Savings) -> list[Usage]:
            simulator = self._simulator.with_saving(Saving(self._sites, savings))
            return simulator.run(self.space.settings(candidate), recompute=False)

        key = self._simulated(candidate)
        if key not in self._climbs:
            self._climbs[key] = Climb(simulate, self._sites, can_offload=not self._hardware.on_host)
        return self._climbs[key]

    @functools.cached_property
    def _sites(self) -> Sites:
        with self._simulator.running():
            return self._given_sites or find_sites(self.workload.blank())

    def _unsharded_step_bytes(self, candidate: Candidate, usage: Usage) -> int:
        """What an optimizer that cannot be sharded needs on the device, beyond the one that was simulated."""
        is_sharded = Policy.of_stage(candidate.stage).shards_state and self._hardware.world_size > 1
        if self.workload.optimizer.shards_state or not (is_sharded or usage.peak[STATE]):
            return 0
        return _UNSHARDED_BYTES * usage.trainable

    def _offloaded_bytes(self, candidate: Candidate, usage: Usage) -> tuple[int, int]:
        """On the host and on disk. An update on the host stages whatever lies elsewhere."""
        host = 0 if self._hardware.on_host else usage.staged[DEVICE] + usage.peak[ACTIVATIONS]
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
        pinned += usage.peak[ACTIVATIONS]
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
        seconds += (usage.walked[DEVICE] + usage.copied[ACTIVATIONS]) / rates.link
        for place, device in _places(candidate):
            seconds += usage.copied[place] / rates.link + usage.walked[place] / rates.host
            if device == "nvme":
                seconds += (usage.copied[place] + usage.walked[place]) / rates.disk
        return seconds


def _places(candidate: Candidate) -> list[tuple[str, str]]:
    """Each of the ledger's places off the device, with where the candidate puts it."""
    return [(STATE, candidate.offload_optimizer), (WEIGHTS, candidate.offload_param)]
