"""The smallest change of settings under which a run would fit."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardwise._core.settings import USABLE
from shardwise._core.telemetry.last_call import LastCall
from shardwise._core.wording import Wording
from shardwise._planner.candidates import Candidate, SearchSpace
from shardwise._planner.errors import PlanError
from shardwise._planner.hardware import Hardware, ranks_per_host
from shardwise._planner.live import Run, by_kind
from shardwise._planner.planner import Planner
from shardwise._planner.results import Row, fastest_first
from shardwise._planner.sizes import parse_size, show_size
from shardwise._planner.tracer import Tracer
from shardwise_offload import host_memory

_PATIENCE = 30  # Seconds after which no further simulation is begun.
_NAMES = {"state": "optimizer state"}


class Room(NamedTuple):
    """Bytes of one device."""

    total: int  # What this process can have.
    others: int  # Tensors that are not this training's.
    activations: int  # As measured. They stand in for those of inputs that were not seen.


class _Change(NamedTuple):
    candidate: Candidate
    keeps_none: bool  # Whether stage 3 lets go of every gathered weight.
    words: list[str]


def in_words(sizes: dict[str, int]) -> str:
    """The largest first."""
    order = sorted(filter(sizes.__getitem__, sizes), key=sizes.__getitem__, reverse=True)
    return ", ".join(f"{_NAMES.get(kind, kind)} {show_size(sizes[kind])}" for kind in order)


class Cure:
    """`lines` gives the sentences as it finds them, and raises PlanError if the run cannot be planned."""

    def __init__(self, run: Run, room: Room, micro_batches: int, wording: Wording) -> None:
        self._run = run
        self._room = room
        self._micro_batches = micro_batches
        self._wording = wording
        self._settings = settings = run.simulated_settings()
        self._beside = room.others + (room.activations if run.call is None else 0)
        self._deadline = math.inf
        self._tracer = Tracer()
        self._planners: dict[bool, Planner] = {}
        places = settings.offload.optimizer, settings.offload.parameters
        state, weights = ("none" if place is None else place.device for place in places)
        budget = settings.memory_budget
        self._keeps_budget = budget is not None and (not isinstance(budget, int) or budget <= room.total)
        has_budget = budget is not None and run.call is not None
        self._now = Candidate(settings.sharding.stage, state, weights, budgeted=has_budget)  # type: ignore[arg-type]

    def lines(self) -> Iterator[str]:
        run, room = self._run, self._room
        self._deadline = time.monotonic() + _PATIENCE
        sizes = by_kind(run, self._micro_batches).by_kind
        if run.call is None:
            sizes = {kind: size for kind, size in sizes.items() if kind != "activations"}
        unseen = "" if run.call else " without activations, since it has not seen the inputs"
        yield f"The plan says that a step needs {show_size(sum(sizes.values()))}{unseen}: {in_words(sizes)}."
        others = f", less {show_size(room.others)} of other tensors" if room.others > room.total / 100 else ""
        yield f"A run may fill {USABLE:.0%} of the {show_size(room.total)} that this rank can have{others}."
        if sum(sizes.values()) + self._beside <= USABLE * room.total:
            yield self._about_a_run_that_fits()
            return
        if (found := self._smallest_change()) is not None:
            words, row = found
            host = f", and {show_size(row.host_bytes)} on the host" if row.host_bytes else ""
            yield f"The smallest change that fits: {', '.join(words)}. It needs {show_size(row.device_bytes)}{host}."
        elif time.monotonic() > self._deadline:
            yield "The search for a change that fits was given up. `shardwise plan` takes the time."
        else:
            yield "No stage, memory budget or offload to the host fits. `shardwise plan` also tries the disk."
        if run.call is None and found is not None and run.settings.memory_budget is None:
            yield f"If the activations do not fit beside that, also set {self._wording.set_budget.format('auto')}."
        if run.call is not None and (batch := self._smaller_batch(run.call)) is not None:
            yield f"With the settings as they are, a micro-batch of {batch} fits."

    def _about_a_run_that_fits(self) -> str:
        if self._run.call is None and self._run.settings.memory_budget is None:
            budget = self._wording.set_budget.format("auto")
            return f"So the state fits. For the activations, use a smaller micro-batch, or set {budget}."
        return (
            "So it should fit. Look for what a plan cannot see: outputs or losses that the script keeps, a loss that "
            "it computes itself, or gaps in the allocator's memory."
        )

    def _smallest_change(self) -> tuple[list[str], Row] | None:
        """Of those that touch the fewest settings, the fastest."""
        changes = sorted(self._changes(), key=lambda change: len(change.words))
        for _, alike in itertools.groupby(changes, key=lambda change: len(change.words)):
            rows = [(change.words, self._fitting_row(self._run, change)) for change in alike]
            if fitting := [(words, row) for words, row in rows if row is not None]:
                return min(fitting, key=lambda pair: fastest_first(pair[1]))
        return None

    def _changes(self) -> Iterator[_Change]:
        run, now, wording = self._run, self._now, self._wording
        budget = self._budget()
        budgets = [now.budgeted] if run.call is None or now.budgeted else [False, True]
        could_keep = self._settings.sharding.max_reuse_distance > 0
        for each in SearchSpace.around(self._settings).candidates(on_host=run.on_host, recompute=False):
            moves = {
                wording.set_optimizer_offload: (now.offload_optimizer, each.offload_optimizer),
                wording.set_parameter_offload: (now.offload_param, each.offload_param),
            }
            moved = {phrase: after for phrase, (before, after) in moves.items() if before != after}
            is_idle = run.mesh.data.world_size == 1 and each.stage != now.stage and each.offload_param == "none"
            if each.stage < now.stage or "nvme" in moved.values() or is_idle:
                continue
            for keeps_none, budgeted in itertools.product(
                [False, True][: 1 + (each.stage == 3 and could_keep)], budgets
            ):
                words = [wording.set_stage.format(each.stage)] * (each.stage != now.stage)
                words += [wording.keep_no_weights] * keeps_none + list(moved)
                words += [wording.set_budget.format(budget)] * (budgeted and not self._keeps_budget)
                if words:
                    yield _Change(each._replace(budgeted=budgeted), keeps_none, words)

    def _fitting_row(self, run: Run, change: _Change) -> Row | None:
        if time.monotonic() > self._deadline:
            return None
        planner = self._planner(run, change.keeps_none)
        candidate = change.candidate
        if candidate.budgeted and planner.resting_bytes(candidate._replace(budgeted=False)) > self._usable():
            return None  # Its ladder would take several simulations.
        try:
            row = planner.row(candidate)
        except PlanError:
            return None
        return row if row.obstacle is None else None

    def _smaller_batch(self, call: LastCall) -> int | None:
        """The batch is taken to be the first dimension, if all inputs agree on it."""
        sizes = {blank.shape[0] for blank in call.blanks() if blank.shape}
        batch = sizes.pop() if len(sizes) == 1 else 1
        now = self._now._replace(budgeted=self._keeps_budget)  # A budget beyond the device may save nothing.
        while batch := batch // 2:
            args, kwargs = call.filled(
                lambda blank, n=batch: blank._replace(shape=torch.Size([n][: len(blank.shape)]) + blank.shape[1:])  # type: ignore[misc]
            )
            self._planners.clear()
            run = dataclasses.replace(self._run, call=call._replace(args=args, kwargs=kwargs))
            if self._fitting_row(run, _Change(now, False, [])) is not None:
                return batch
            if self._planner(run, False).resting_bytes(self._now._replace(budgeted=False)) > self._usable():
                break
        return None

    def _planner(self, run: Run, keeps_none: bool) -> Planner:
        if keeps_none not in self._planners:
            budget = self._settings.memory_budget if self._keeps_budget else None
            settings = dataclasses.replace(self._settings, memory_budget=budget)
            if keeps_none:
                sharding = dataclasses.replace(settings.sharding, max_reuse_distance=0)
                settings = dataclasses.replace(settings, sharding=sharding)
            host = host_memory().available // run.mesh.data.local_world_size
            has_offload = settings.offload.optimizer is not None or settings.offload.parameters is not None
            memory = int(self._usable() / USABLE)
            hardware = Hardware(
                run.mesh.data.world_size,
                memory,
                None if has_offload else host,
                on_host=run.on_host,
                ranks_per_host=ranks_per_host(run.mesh.data),
            )
            workload = run.workload(self._micro_batches)
            space = SearchSpace.around(settings)
            self._planners[keeps_none] = Planner(workload, space, hardware, self._wording, self._tracer)
        return self._planners[keeps_none]

    def _usable(self) -> float:
        return max(USABLE * parse_size(self._budget()) - self._beside, 1)

    def _budget(self) -> str:
        """The device's memory, rounded down to what one would write."""
        total = max(self._room.total, 10**4)
        unit, size = next((unit, size) for unit, size in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)) if total >= 10 * size)
        return f"{int(total // size)}{unit}"
