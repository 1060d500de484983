"""Quick guesses of memory and time, by which the search orders its simulations. No guess is ever shown.

The real split runs on a model of very few layers. What one more layer adds stands for all the others.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import nn

from shardwise._core.savings.choice import ALL, Savings, Sites
from shardwise._core.settings import Settings
from shardwise._planner.budgeted import blend
from shardwise._planner.candidates import Candidate
from shardwise._planner.errors import PlanError, Refused
from shardwise._planner.hardware import Hardware
from shardwise._planner.layouts import Sizes, count_parameters, layers_by_stage
from shardwise._planner.optimizers import fused_adamw
from shardwise._planner.saving import Saving
from shardwise._planner.simulation import Simulator
from shardwise._planner.timing import StepWork, Work, time_of
from shardwise._planner.tracer import Tracer
from shardwise._planner.workload import Workload, layers_of
from shardwise_comm.simulation import Route
from shardwise_kernels import QUANTISED_BLOCK, quantised_size
from shardwise_precision import FusedAdam, FusedLamb
from shardwise_zero_partition import Quantise

_SLOWER = 1.001  # So that a budget which costs no time comes after the plain candidate.
_Way = Literal["plain", "recomputed", "saved"]  # The last has every saving that stays on the device.
_Amounts = defaultdict[Any, float]  # Of one rank and one micro-batch: by route what it sends, and the rest by name.


class Guess(NamedTuple):
    seconds: float
    device_bytes: float  # Under a budget, with every saving.
    host_bytes: float
    anchor: int = 0  # On the ladder of a budget.


class _Profile(NamedTuple):
    layers: _Amounts  # All of them together.
    rest: _Amounts


class Guesser:
    """For one model and one micro-batch, under any sizes."""

    def __init__(self, workload: Workload, hardware: Hardware, tracer: Tracer, sites: Sites) -> None:
        self._sites = sites
        self._hardware = hardware
        self._tracer = tracer
        self._profiles: dict[tuple[Sizes, _Way], _Profile] = {}
        self._shares: dict[int, list[float]] = {1: [1.0]}
        sample = nn.Linear(1, 1, device="meta")
        optimizer = (workload.optimizer.build or fused_adamw)(list(sample.parameters()), sample)
        self._moments = 8 if isinstance(optimizer, FusedAdam | FusedLamb) else 0  # The least bytes for a parameter.
        counts = list(map(count_parameters, layers_of(workload.model)))
        self._models = [workload.model]
        largest = [index + 1 for index, count in enumerate(counts) if count == max(counts) > 0]
        if len(largest) > 1:
            self._models = [workload.shortened(length) for length in largest[:2]]
            self._counts = [sum(counts[:length]) for length in (*largest[:2], len(counts))]

    def least_seconds(self, workload: Workload) -> float:
        """It runs nothing. Larger sizes never make the arithmetic and the axes' traffic of all ranks any less."""
        sizes = workload.splitting.sizes
        least = 0.0
        for (known, way), profile in self._profiles.items():
            if way == "plain" and all(size % other == 0 for size, other in zip(sizes, known, strict=True)):
                work = _work(_part(profile, 1.0, is_last=True))
                seconds = self._seconds(StepWork(work, work, Work(0, Counter())), 1, 1)
                least = max(least, seconds * known.ranks_per_batch / sizes.ranks_per_batch)
        return least * (workload.micro_batches + sizes.pipeline - 1)

    def guess(self, workload: Workload, settings: Settings, candidate: Candidate) -> Guess:
        """Of the worst stage. The memory leaves out passing buffers, so it is rather too low."""
        profile = self._profile(workload, settings, "recomputed" if candidate.recompute else "plain")
        plain = self._of_worst(workload, settings, candidate, profile)
        return self._budgeted(workload, settings, candidate, plain) if candidate.budgeted else plain

    def _budgeted(self, workload: Workload, settings: Settings, candidate: Candidate, plain: Guess) -> Guess:
        """From the plain profile and one more. Tiled MLPs are taken to lie on the way to recomputation."""
        hardware = self._hardware
        budget = settings.memory_budget
        usable = 0 if budget == "min" else hardware.usable * (budget if isinstance(budget, int) else hardware.memory)
        layers, rest = saved = self._profile(workload, settings, "saved")
        tiled = _Profile(self._profile(workload, settings, "plain").layers, _with(rest, peak=rest["kept"]))
        profiles = {1: tiled, 2: saved}
        if not hardware.on_host:
            kept = layers["kept"]
            profiles[4] = _Profile(_with(layers, kept=0, peak=layers["peak"] - kept, on_host=kept), rest)
        steps = [self._of_worst(workload, settings, candidate, p)._replace(anchor=a) for a, p in profiles.items()]
        before = plain
        found = next((step for step in (plain, *steps) if step.device_bytes <= usable), steps[-1])
        share = 1.0
        if found.anchor > 1 and found.device_bytes <= usable:
            before = steps[steps.index(found) - 1]
            share = (before.device_bytes - usable) / (before.device_bytes - found.device_bytes)
        seconds = max(blend(before.seconds, found.seconds, share), plain.seconds) * _SLOWER
        host = blend(before.host_bytes, found.host_bytes, share)
        return Guess(seconds, min(step.device_bytes for step in (plain, *steps)), host, found.anchor)

    def _of_worst(self, workload: Workload, settings: Settings, candidate: Candidate, profile: _Profile) -> Guess:
        stages = workload.splitting.sizes.pipeline
        if stages not in self._shares:
            counts = [count for _, count in layers_by_stage(workload.model, workload.splitting)]
            self._shares[stages] = [count / max(sum(counts), 1) for count in counts]
        shares = self._shares[stages]
        places = {0, min(1, stages - 1), stages - 1, shares.index(max(shares))}
        guesses = [self._of_stage(workload, settings, candidate, profile, place, shares[place]) for place in places]
        return Guess(*map(max, zip(*guesses, strict=True)))

    def _of_stage(
        self, workload: Workload, settings: Settings, candidate: Candidate, profile: _Profile, place: int, share: float
    ) -> Guess:
        sizes = workload.splitting.sizes
        count = workload.micro_batches
        rates = self._hardware.rates
        width = self._hardware.world_size // sizes.pipeline
        is_last = place == sizes.pipeline - 1
        amounts = _part(profile, share, is_last=is_last)
        each = _work(amounts)
        neighbours = (place > 0) + (not is_last)
        each.sent[Route("pipeline", sizes.pipeline, width)] += int(neighbours * profile.rest["handover"])
        last, update = Work(each.flops, each.sent.copy()), Work(0, Counter())
        memory = amounts["kept"] + (min(count, sizes.pipeline - place) - 1) * share * profile.layers["kept"]
        memory += max(amounts["peak"] - amounts["kept"], 0)
        host = min(count, sizes.pipeline - place) * amounts["on_host"]
        seconds = 2 * count * amounts["on_host"] / rates.link

        itemsize = (settings.sharding.dtype or next(workload.model.parameters()).dtype).itemsize
        ends = ((place == 0) + is_last) / 2
        for kind, step in (("dense", sizes.tensor), ("experts", sizes.experts)):
            held, trained = (
                share * profile.layers[kind, k] + ends * profile.rest[kind, k] for k in ("held", "trained")
            )
            shards = min(settings.sharding.mesh_shard_size or width, width // step)
            route = Route("data", shards, step)
            quantise = settings.sharding.quantise if candidate.stage == 3 and shards > 1 else Quantise()
            updated = _on_wire(trained, itemsize, 8 * quantise.weights)
            gathered = updated + _on_wire(held - trained, itemsize, 8 * (quantise.weights or quantise.frozen_weights))
            reduced = _on_wire(trained, itemsize, 4 * quantise.gradients)
            if quantise.gradients and quantise.error_feedback is not None:
                together = self._hardware.ranks_per_host // step  # They share the rounding, if there are other hosts.
                senders = shards // together if 1 < together < shards else shards
                memory += _on_wire(trained, itemsize, 8) * (senders - 1) / shards
            for part, passes in zip((each, last, update), _passes(candidate.stage, sizes.pipeline), strict=True):
                part.sent[route] += int((passes[0] * gathered + passes[1] * reduced) * (shards - 1) / shards)
            weights = held / (shards if candidate.stage == 3 else 1)
            near = max(settings.sharding.secondary_size // step, 1)
            if candidate.stage == 3 and settings.sharding.secondary_size > 1 and near < shards:
                weights += gathered / near
                for part in (each, last):
                    part.sent[route] -= int(2 * gathered * (shards - 1) / shards)
                    part.sent[Route("data", near, step)] += int(2 * gathered * (near - 1) / near)
                last.sent[route] += int(updated * (shards - 1) / shards)  # A step's first gather.
            state = trained / itemsize * (self._moments + 4 * (itemsize < 4)) / (shards if candidate.stage else 1)
            gradients = (count > 1) * trained / (shards if candidate.stage > 1 else 1)
            for device, nbytes, copied in (
                (candidate.offload_param, weights, 2 * count * weights),
                (candidate.offload_optimizer, state + gradients * (candidate.stage > 1), 2 * trained / shards),
            ):
                memory += nbytes * (device == "none")
                host += nbytes * (device == "cpu")
                if device != "none":
                    seconds += copied / rates.link + 2 * nbytes / (rates.host if device == "cpu" else rates.disk)
            memory += gradients * (candidate.stage <= 1)
            seconds += 2 * state / rates.memory * (candidate.offload_optimizer == "none")
        return Guess(seconds + self._seconds(StepWork(each, last, update), count, sizes.pipeline), memory, host)

    def _seconds(self, work: StepWork, micro_batches: int, stages: int) -> float:
        hardware = self._hardware
        return sum(time_of(work, micro_batches, stages, hardware.rates.compute, hardware.links))

    def _profile(self, workload: Workload, settings: Settings, way: _Way) -> _Profile:
        sizes = workload.splitting.sizes._replace(pipeline=1)
        if (sizes, way) not in self._profiles:
            one_stage = dataclasses.replace(workload, splitting=dataclasses.replace(workload.splitting, sizes=sizes))
            try:
                runs = [self._run(one_stage, model, settings, way) for model in self._models]
            except PlanError as error:
                if isinstance(error, Refused) or self._profiles or len(self._models) == 1:
                    raise
                self._models = [workload.model]  # It counts on all of its layers.
                return self._profile(workload, settings, way)
            self._profiles[sizes, way] = self._extended(runs)
        return self._profiles[sizes, way]

    def _run(self, workload: Workload, model: nn.Module, settings: Settings, way: _Way) -> _Amounts:
        hardware = self._hardware
        saving = Saving(self._sites, Savings(True, ALL, ALL)) if way == "saved" else None
        workload = dataclasses.replace(workload, model=model, saving=saving)
        simulator = Simulator(workload, hardware.world_size, hardware.on_host, tracer=self._tracer)
        return defaultdict(float, simulator.measure(settings, way == "recomputed"))

    def _extended(self, runs: list[_Amounts]) -> _Profile:
        if len(runs) == 1:
            return _Profile(runs[0], defaultdict(float, handover=runs[0]["handover"]))
        short, longer = runs
        first, second, whole = self._counts
        profile = _Profile(defaultdict(float), defaultdict(float))
        for key in {*short, *longer}:
            slope = max(longer[key] - short[key], 0) / (second - first)
            profile.layers[key] = slope * whole
            profile.rest[key] = max(short[key] - slope * first, 0)
        return profile


def _part(profile: _Profile, share: float, *, is_last: bool) -> _Amounts:
    """Of one stage. Outside the layers, nearly all is the head's and the loss's."""
    keys = {*profile.layers, *profile.rest}
    return defaultdict(float, {key: share * profile.layers[key] + is_last * profile.rest[key] for key in keys})


def _with(amounts: _Amounts, **changes: float) -> _Amounts:
    return defaultdict(float, {**amounts, **changes})


def _work(amounts: _Amounts) -> Work:
    return Work(amounts["flops"], Counter({key: int(sent) for key, sent in amounts.items() if isinstance(key, Route)}))


def _on_wire(nbytes: float, itemsize: int, bits: int) -> float:
    """What so many bytes of parameters come to when they are quantised. With 0 bits they are not."""
    return nbytes / itemsize * quantised_size(QUANTISED_BLOCK, bits) / QUANTISED_BLOCK if bits else nbytes


def _passes(stage: int, stages: int) -> Iterator[tuple[int, int]]:
    """How often all weights and how often the trainable ones travel: in each micro-batch, the last, and the update."""
    each = {2: (0, 1), 3: (2, 1)}.get(stage, (0, 0))
    reduction = {0: 2, 1: 1}.get(stage, 0)
    yield each
    yield each[0], each[1] + reduction * (stages == 1)
    yield 0, (stage in (1, 2)) + reduction * (stages > 1)
