"""DeepSpeed's names for the passes, and the schedule that a config asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import shardwise_compile_passes as passes
from shardwise._deepspeed.config import Config
from shardwise_compile_passes import Pass, Plan, PlanError

Schedule = list[tuple[int, list[Pass]]]

_WARM_UP = 5
BUILT_IN: Mapping[str, Pass] = MappingProxyType(
    {
        "zero1_compile": passes.reduce_gradients,
        "zero2_compile": passes.reduce_gradients,
        "zero3_compile": passes.gather_and_release,
        "prefetch": passes.prefetch,
        "selective_gather": passes.selective_gather,
        "keep_gradients": passes.keep_gradients,
        "free_activation": passes.free_activations,
        "offload_parameters": passes.offload_parameters,
        "offload_activation_floor": passes.offload_all_activations,
        "offload_activation": passes.offload_activations,
        "offload_adam_states_for_init": passes.offload_all_states,
        "offload_adam_states": passes.offload_states,
        "offload_adam_states_sync": passes.offload_states_sync,
    }
)


def choose_schedule(
    config: Config, given: Iterable[Any] | None, named: Mapping[str, Callable[[Plan], Plan]]
) -> Schedule:
    schedule = passes.read_schedule(_default(config) if given is None else given, named)
    zero = config.zero_optimization
    for step, chosen in schedule:
        if zero.stage == 3 and not any("gathers" in each.gives for each in chosen):
            raise PlanError(f"At stage 3 the passes of step {step} must gather the weights. Start with zero3_compile.")
        if passes.offload_parameters in chosen and zero.offload_param.device == "none":
            raise PlanError('The pass offload_parameters needs "offload_parameters": true in the config\'s "compile".')
        if config.compile.free_activation and passes.free_activations not in chosen:
            chosen.append(passes.free_activations)
    return schedule


def _default(config: Config) -> list[tuple[int, list[str]]]:
    """Until there is a profile, whatever may be offloaded is, so that a job which only fits that way can start."""
    wanted, stage = config.compile, config.zero_optimization.stage
    first = ["zero3_compile" if stage == 3 else "zero1_compile"]
    first += ["offload_parameters"] if wanted.offload_parameters and stage == 3 else []
    later = list(first)
    if wanted.offload_opt_states:
        first.append("offload_adam_states_for_init")
        later.append("offload_adam_states")
    if wanted.offload_activation:
        first.append("offload_activation_floor")
        later.append("offload_activation")
    later += ["prefetch"] if stage == 3 else []
    later += ["selective_gather"] if stage == 3 and not wanted.offload_parameters else []
    later += ["keep_gradients"] if stage >= 2 else []
    return [(0, first)] if later == first else [(0, first), (_WARM_UP, later)]
