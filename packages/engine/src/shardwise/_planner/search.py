"""Search the parallel sizes. Layouts are simulated in the order of their guessed times, until a few have fitted."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardwise._core.savings.choice import ALL
from shardwise._core.wording import Wording
from shardwise._planner.candidates import Candidate, SearchSpace
from shardwise._planner.errors import PlanError, Refused
from shardwise._planner.guesses import Guess, Guesser
from shardwise._planner.hardware import Hardware
from shardwise._planner.layouts import SimulatedSplit, Sizes
from shardwise._planner.planner import Planner
from shardwise._planner.results import Plan, Row, fastest_first
from shardwise._planner.simulation import Simulator, undisturbed
from shardwise._planner.sites import find_sites
from shardwise._planner.tracer import Tracer
from shardwise._planner.workload import Workload
from shardwise_comm.simulation import SimulatedGroup

# Gives what a run with these sizes has, at the same global batch, or raises Refused.
Arrange = Callable[[Sizes], tuple[Workload, SearchSpace]]

_SHOWN = 4  # Layouts.
_ENOUGH = 10  # After so many simulations, the search ends as soon as anything fits.


class _Lead(NamedTuple):
    """A layout whose candidates have not been guessed yet, or one of those."""

    seconds: float
    device_bytes: float
    sizes: Sizes
    candidate: tuple[Candidate, ...] = ()


def search(workload: Workload, arrange: Arrange, hardware: Hardware, wording: Wording) -> Plan:
    """Sizes above 1 that the workload has stay as they are. The result has no `config`.

    Raises:
        PlanError: No sizes can be planned at all.
    """
    return _Search(workload, arrange, hardware, wording).run()


class _Search:
    def __init__(self, workload: Workload, arrange: Arrange, hardware: Hardware, wording: Wording) -> None:
        self._workload = workload
        self._arrange = arrange
        self._hardware = hardware
        self._wording = wording
        self._tracer = Tracer()
        with Simulator(workload, hardware.world_size, hardware.on_host).running():
            self._sites = find_sites(workload.blank())
            self._guesser = Guesser(workload, hardware, self._tracer, self._sites)
            self._model = workload.copy(recompute=False)
        self._planners: dict[Sizes, Planner] = {}
        self._guesses: dict[tuple[Sizes, Candidate], Guess] = {}
        self._left_out: defaultdict[str, dict[Sizes, str]] = defaultdict(dict)  # Reasons, by their kind.
        self._refusals: dict[Sizes, str | None] = {}
        self._fitting: dict[Sizes, Row] = {}
        self._too_large: list[Row] = []
        self._missed: defaultdict[tuple[Sizes, bool, bool], float] = defaultdict(float)  # Bytes, by a guess.
        self._least_ratio = math.inf  # Of a peak that was too large to its guess.

    def run(self) -> Plan:
        leads = [_Lead(0.0, sizes.ranks_per_batch * sizes.experts, sizes) for sizes in self._layouts()]
        heapq.heapify(leads)
        while leads and not self._has_enough(leads[0].seconds):
            lead = heapq.heappop(leads)
            if lead.sizes in self._fitting or lead.sizes not in self._planners:
                continue
            try:
                for found in list(self._follow(lead)):
                    heapq.heappush(leads, found)
            except PlanError as error:
                if not lead.sizes.is_split and not isinstance(error, Refused):
                    raise
                self._leave_out(lead.sizes, error)
                del self._planners[lead.sizes]
        rows = sorted(self._fitting.values(), key=fastest_first)[:_SHOWN] or self._nearest()
        assert rows[0].layout is not None
        plan = self._planners[rows[0].layout.sizes].plan_of(tuple(rows))
        return dataclasses.replace(plan, notes=(*plan.notes, *self._notes()))

    def _layouts(self) -> Iterator[Sizes]:
        """Those for which the ranks suffice, and which neither the split nor the config refuses."""
        world = self._hardware.world_size
        given = self._workload.splitting.sizes
        divisors = [size for size in range(1, world + 1) if world % size == 0]
        for sizes in itertools.starmap(Sizes, itertools.product(*(divisors if n == 1 else [n] for n in given))):
            if world % sizes.ranks_per_batch or world % (sizes.experts * sizes.pipeline):
                continue
            if sizes.experts > 1 and sizes.experts % sizes.tensor:
                continue
            # Experts take their modules out of the tensor plan. The other axes are checked by themselves.
            parts = [Sizes(experts=sizes.experts), Sizes(sequence=sizes.sequence), Sizes(pipeline=sizes.pipeline)]
            parts.append(Sizes(tensor=sizes.tensor, experts=sizes.tensor if sizes.experts > 1 else 1))
            if any(map(self._refusal, parts)):
                continue
            try:
                workload, space = self._arrange(sizes)
            except Refused as error:
                self._leave_out(sizes, error)
            else:
                self._planners[sizes] = Planner(
                    workload, space, self._hardware, self._wording, self._tracer, self._sites
                )
                yield sizes

    def _refusal(self, sizes: Sizes) -> str | None:
        if sizes not in self._refusals:
            self._refusals[sizes] = None
            group = SimulatedGroup(self._hardware.world_size, lambda _: None)
            try:
                with undisturbed(), group.as_job():
                    SimulatedSplit(self._model, dataclasses.replace(self._workload.splitting, sizes=sizes), group)
            except Refused as error:
                self._refusals[sizes] = str(error)
                self._leave_out(sizes, error)
        return self._refusals[sizes]

    def _leave_out(self, sizes: Sizes, error: PlanError) -> None:
        """The cure that a refusal ends with is for a run, and so is dropped."""
        reason = str(error).partition(". ")[0].rstrip(".")
        self._left_out[re.sub(r"\d+", "", reason)][sizes] = reason

    def _has_enough(self, next_seconds: float) -> bool:
        if not self._fitting:
            return False
        if len(self._fitting) + len(self._too_large) >= _ENOUGH:
            return True
        return len(self._fitting) >= _SHOWN and next_seconds >= min(row.seconds for row in self._fitting.values())

    def _follow(self, lead: _Lead) -> Iterator[_Lead]:
        planner = self._planners[lead.sizes]
        if lead.candidate:
            self._simulate(lead.sizes, *lead.candidate)
        elif (least := self._guesser.least_seconds(planner.workload)) > lead.seconds:
            yield lead._replace(seconds=least)
        else:
            for candidate, guess in self._guess_all(planner).items():
                self._guesses[lead.sizes, candidate] = guess
                yield _Lead(guess.seconds, guess.device_bytes, lead.sizes, (candidate,))

    def _guess_all(self, planner: Planner) -> dict[Candidate, Guess]:
        """A budget recomputes only what it must, so it takes the place of the model's switch."""

        def guess(candidates: list[Candidate]) -> dict[Candidate, Guess]:
            return {
                each: self._guesser.guess(planner.workload, planner.space.settings(each), each) for each in candidates
            }

        plain = guess(planner.candidates())
        with contextlib.suppress(PlanError):
            if planner.keeps_budget:
                return guess(planner.candidates(budgeted=True))
            if self._sites.layers or self._sites.heads:
                return plain | guess(planner.candidates(budgeted=True))
        return plain | guess(planner.candidates(recompute=True) if planner.workload.how_to_recompute else [])

    def _simulate(self, sizes: Sizes, candidate: Candidate) -> None:
        """Unless it is plain that it would not fit."""
        planner = self._planners[sizes]
        guess = self._guesses[sizes, candidate]
        alike = sizes, candidate.stage == 3, candidate.recompute or candidate.budgeted
        expected = guess.device_bytes + self._missed[alike]
        if len(self._too_large) >= _ENOUGH:  # So the guesses are too low for this model.
            expected = max(expected, guess.device_bytes * self._least_ratio)
        if planner.obstacle(candidate, expected, guess.host_bytes):
            return
        row = planner.row(candidate, guess.anchor)
        if row.obstacle is None:
            self._fitting[sizes] = row
        else:
            self._too_large.append(row)
            self._missed[alike] = row.device_bytes - guess.device_bytes
            self._least_ratio = min(self._least_ratio, row.device_bytes / max(guess.device_bytes, 1))

    def _nearest(self) -> list[Row]:
        """If nothing has fitted: what takes the least of the device, with and without the disk."""
        guesses = {key: guess for key, guess in self._guesses.items() if key[0] in self._planners}
        if not guesses:
            raise PlanError(" ".join(["No parallel sizes can be planned.", *self._notes()]))
        order = sorted(guesses, key=lambda key: (guesses[key].device_bytes, guesses[key].seconds))
        tried = [*order[:1], *[key for key in order if "nvme" not in key[1]][:1]]
        rows = {*self._too_large, *(self._planners[sizes].row(candidate, ALL) for sizes, candidate in tried)}
        return sorted(rows, key=lambda row: (row.obstacle is not None, row.device_bytes, row.seconds))[:_SHOWN]

    def _notes(self) -> Iterator[str]:
        for reasons in self._left_out.values():
            first = min(reasons, key=lambda sizes: (len(sizes) - sizes.count(1), sizes))
            more = f", and {len(reasons) - 1} more alike" if len(reasons) > 1 else ""
            yield f"Left out ({first}{more}): {reasons[first]}."
