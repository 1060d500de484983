"""The stage "auto": plan at start-up, for the model and the memory at hand."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import nn

from shardwise._core.logging import logger
from shardwise._core.settings import Settings
from shardwise._core.wording import Wording
from shardwise._planner.candidates import Candidate, SearchSpace
from shardwise._planner.errors import NothingFits, PlanError
from shardwise._planner.hardware import Hardware, ranks_per_host
from shardwise._planner.optimizers import PlannedOptimizer
from shardwise._planner.planner import Planner
from shardwise._planner.results import Row, describe, fastest_first
from shardwise._planner.sizes import show_size
from shardwise._planner.sources import find_workload
from shardwise._planner.workload import Workload, turn_on_recomputation
from shardwise_comm import Group, Mesh
from shardwise_offload import host_memory

_USABLE_FOR_STATE = 0.5  # Where activations are unknown, the rest is left to them.
_DEFAULT_WORDING = Wording()


class Decision(NamedTuple):
    settings: Settings
    notes: list[str]  # What the plan had to assume, for the caller to show.
    row: Row


def choose(
    module: nn.Module,
    optimizer: PlannedOptimizer,
    space: SearchSpace,
    mesh: Mesh,
    *,
    batch_size: int = 1,
    tokens: int | None = None,
    micro_batches: int | None = 1,
    device_memory: int | None = None,
    why_no_tokens: str | None = None,
    wording: Wording = _DEFAULT_WORDING,
) -> Decision:
    """Choose the fastest settings that fit on every rank, and log them. All ranks call it, and get the same choice.

    A budget limits what a script may do, so one is added only if nothing fits without.

    Args:
        module: The model. If the choice needs recomputation and the model has a switch for it, that is turned on.
        optimizer: Such as `PlannedOptimizer.like(optimizer, ...)`.
        space: Such as `SearchSpace.around(settings)`.
        mesh: The ranks that will train.
        batch_size: The sequences in one rank's micro-batch.
        tokens: The length of a sequence. Without it, or if the model cannot be run on tokens, only the state is
            planned, in half of the memory.
        micro_batches: How many make one optimizer step. None if only the loop knows.
        device_memory: Bytes of one device, in place of what is free.
        why_no_tokens: For the notes, if the reason is not that the user gave none.
        wording: The face's names, for messages.

    Returns:
        The chosen settings, the notes, and the plan's row for the choice.

    Raises:
        NothingFits: On every rank. The message says what would fit.
        PlanError: Not even the model's state can be planned.
    """
    hardware = _measure(mesh, device_memory)
    budget = space.base.memory_budget
    if device_memory and (budget == "auto" or (isinstance(budget, int) and budget > hardware.memory)):
        space = dataclasses.replace(space, base=dataclasses.replace(space.base, memory_budget=hardware.memory))
    simulated = _on_mesh(space, mesh)

    def attempt(may_budget: bool) -> tuple[Planner, dict[Candidate, Row], Candidate | None]:
        count = micro_batches or (2 if may_budget else 1)  # A budget expects such a loop to accumulate.
        workload = Workload(module, optimizer=optimizer, micro_batches=count)
        planner, rows = _plan(workload, simulated, hardware, wording, batch_size, tokens, why_no_tokens, may_budget)
        return planner, rows, _fastest_on_every_rank(planner, rows, mesh.data)

    planner, rows, candidate = attempt(may_budget=budget is not None)
    if candidate is None and budget is None and tokens:
        planner, rows, candidate = attempt(may_budget=True)
    if candidate is None:
        plan = planner.plan_of(tuple(rows.values()))
        cause = "Nothing fits on every rank." if plan.choice else " ".join(plan.notes)
        raise NothingFits(f'The stage is "auto". {cause} If more memory is free, set {wording.device_memory}.')
    row = rows[candidate]
    row = dataclasses.replace(row, memory_budget=row.memory_budget or space.base.memory_budget)
    if candidate.recompute:
        turn_on_recomputation(module)
    if mesh.everyone.rank == 0:
        sizes = f"{show_size(row.device_bytes)} of {show_size(planner.room.memory)}"
        logger.info("%s chose %s, and predicts a peak of %s on each rank.", wording.auto_stage, describe(row), sizes)
    notes = list(planner.caveats())
    if row.recompute and not module.training:  # As from_pretrained leaves it.
        notes.append(f"The plan counts on recomputation, which is off in eval mode. Call {wording.train}.")
    return Decision(dataclasses.replace(space.settings(candidate), memory_budget=row.memory_budget), notes, row)


def _plan(
    workload: Workload,
    space: SearchSpace,
    hardware: Hardware,
    wording: Wording,
    batch_size: int,
    tokens: int | None,
    why_no_tokens: str | None,
    may_budget: bool,
) -> tuple[Planner, dict[Candidate, Row]]:
    """With activations if the model can be run on tokens, and otherwise for its state alone."""
    reason = why_no_tokens or f"{wording.tokens} is not set"
    if tokens:
        try:
            found = find_workload(workload.model, None, batch_size, tokens)
            with_inputs = dataclasses.replace(workload, inputs=found.inputs, caveats=found.caveats)
            planner = Planner(with_inputs, space, hardware, wording)
            return planner, planner.rows(may_recompute=workload.has_switch, may_budget=may_budget, hurries=True)
        except PlanError as error:
            reason = f"{wording.tokens} could not be used. {str(error).rstrip('.')}"
    hardware = dataclasses.replace(hardware, usable=_USABLE_FOR_STATE)
    planner = Planner(dataclasses.replace(workload, why_no_inputs=reason), space, hardware, wording)
    return planner, planner.rows()


def _on_mesh(space: SearchSpace, mesh: Mesh) -> SearchSpace:
    """A simulation makes its mesh from the settings, so they must have the size of this one's sharding groups."""
    if mesh.replicate is None:
        return space
    sharding = dataclasses.replace(space.base.sharding, shard_size=mesh.shard.world_size)
    return dataclasses.replace(space, base=dataclasses.replace(space.base, sharding=sharding))


def _fastest_on_every_rank(planner: Planner, rows: dict[Candidate, Row], group: Group) -> Candidate | None:
    """Ranks that hold different parts of a model may have different rows."""
    every = [*planner.candidates(), *planner.candidates(recompute=True), *planner.candidates(budgeted=True)]
    group.agree("choices for the stage", list(map(str, every)))
    order = sorted((each for each in rows if rows[each].obstacle is None), key=lambda each: fastest_first(rows[each]))
    last = len(every)
    worst_places = group.transport.vote([order.index(each) if each in order else last for each in every])
    return None if min(worst_places) == last else every[worst_places.index(min(worst_places))]


def _measure(mesh: Mesh, device_memory: int | None) -> Hardware:
    """The least that any rank has."""
    host = host_memory().available // mesh.data.local_world_size
    device = host
    if mesh.device.type == "cuda":  # What torch holds already is the model, or free for it.
        device = torch.cuda.mem_get_info(mesh.device)[0] + torch.cuda.memory_reserved(mesh.device)
    device = device_memory or device
    mesh.data.sequencer.meet("the measurement of free memory")
    least_device, least_host = mesh.data.transport.vote([-device, -host])  # A vote gives the maximum.
    return Hardware(
        mesh.data.world_size,
        -least_device,
        -least_host,
        on_host=mesh.device.type == "cpu",
        ranks_per_host=ranks_per_host(mesh.data),
    )
