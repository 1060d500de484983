"""The schedule of passes that the settings ask for, and the checks of one that the caller gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import shardwise_compile_passes as passes
from shardwise._core.settings import Compile, Settings
from shardwise._core.wording import Wording
from shardwise_compile_passes import Pass, Plan, PlanError
from shardwise_zero_partition import Policy

Schedule = list[tuple[int, list[Pass]]]
NamedPasses = Mapping[str, Callable[[Plan], Plan]]

WARM_UP = 5


def choose_schedule(settings: Settings, given: Iterable[Any] | None, named: NamedPasses, wording: Wording) -> Schedule:
    """The given schedule or else the default one, with the passes that the settings add to any.

    Raises:
        PlanError: The schedule is malformed, or cannot run with these settings.
    """
    policy = Policy.of_stage(settings.sharding.stage)
    schedule = passes.read_schedule(_default(settings.compile, policy) if given is None else given, named)
    for step, chosen in schedule:
        if policy.shards_parameters and not any("gathers" in each.gives for each in chosen):
            raise PlanError(
                f"At stage 3 the passes of step {step} must gather the weights. Start with {wording.gather_pass}."
            )
        if settings.compile.free_activations and passes.free_activations not in chosen:
            chosen.append(passes.free_activations)
    return schedule


def needs_profile(chosen: Iterable[Pass]) -> bool:
    """Whether one of these passes works on a whole, measured step."""
    return not all(each.local for each in chosen)


def choosing_homes(chosen: Iterable[Pass]) -> list[Pass]:
    """Those that say what lives on the host."""
    return [each for each in chosen if "homes" in each.gives]


def _default(wanted: Compile, policy: Policy) -> Schedule:
    """Until there is a profile, whatever may be offloaded is, so that a job which only fits that way can start."""
    first = [passes.gather_and_release if policy.shards_parameters else passes.reduce_gradients]
    later = list(first)  # Its passes come in the order of what they copy for each byte that they free.
    if wanted.offload_optimizer:
        first.append(passes.offload_all_states)
        later.append(passes.offload_states)
    if wanted.offload_activations:
        first.append(passes.offload_all_activations)
        later.append(passes.offload_activations)
    if policy.shards_parameters and wanted.offload_parameters:
        first.append(passes.offload_all_parameters)
        later.append(passes.offload_parameters)
    if policy.shards_parameters:
        later.append(passes.prefetch)
    if policy.shards_parameters and not wanted.offload_parameters:
        later.append(passes.selective_gather)
    if policy.shards_gradients:
        later.append(passes.keep_gradients)
    if later == first:
        return [(0, first)]
    return [(0, first), (WARM_UP, later)]
