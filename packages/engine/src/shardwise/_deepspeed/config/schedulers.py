"""Resolves the `scheduler` section to a name and keyword arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from shardwise._deepspeed.config.findings import Findings, nearest, show
from shardwise._deepspeed.config.models import Choice
from shardwise._deepspeed.config.params import arguments_of, checked, kind_of
from shardwise._deepspeed.config.values import Amount, AnyCase, Beta, Count, Integer, PositiveCount, Real
from shardwise._deepspeed.schedules import VALID_LR_SCHEDULES, scheduler_classes

_PARAMS = "scheduler.params"

# These take one value, or a list with one for each parameter group.
_PER_GROUP: Mapping[str, Any] = {
    **dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "cycle_min_lr", "cycle_max_lr", "lr_range_test_min_lr"), Amount),
    **dict.fromkeys(("cycle_min_mom", "cycle_max_mom"), Beta),
}
_KINDS: Mapping[str, Any] = {
    **dict.fromkeys(("warmup_num_steps", "cycle_first_step_size", "lr_range_test_step_size"), PositiveCount),
    # Trainer writes a total of 0 steps when it only evaluates.
    **dict.fromkeys(("total_num_steps", "cycle_second_step_size", "decay_step_size"), Count),
    **dict.fromkeys(("cycle_first_stair_count", "cycle_second_stair_count", "last_batch_iteration"), Integer),
    **dict.fromkeys(("warmup_min_ratio", "cos_min_ratio", "decay_lr_rate"), Amount),
    **dict.fromkeys(("decay_mom_rate", "lr_range_test_step_rate"), Real),
    **dict.fromkeys(("cycle_momentum", "lr_range_test_staircase"), bool),
    "warmup_type": Annotated[Literal["log", "linear"], AnyCase],
}


def resolve_scheduler(name: str, params: dict[str, Any], findings: Findings, *, early: bool) -> Choice | None:
    classes = scheduler_classes()
    exact = {known.lower(): known for known in classes}.get(name.strip().lower())
    if exact is None:
        guess = nearest(name, classes)
        advice = f"did you mean {guess!r}?" if guess else f"use {', '.join(VALID_LR_SCHEDULES)} or one of torch's"
        findings.error("scheduler.type", f"unknown scheduler {show(name)}; {advice}")
        return None
    arguments = arguments_of(classes[exact])
    if exact in VALID_LR_SCHEDULES:
        params = {key: value for key, value in params.items() if value is not None}
        kinds = {key: _own_kind(key, params.get(key)) for key in arguments}
    else:
        kinds = {key: kind_of(argument, params.get(key)) for key, argument in arguments.items()}
    for key, argument in arguments.items():
        path = f"{_PARAMS}.{key}"
        if argument.default is argument.empty and key not in params and path not in findings.failed and not early:
            findings.error(path, f"is missing; {exact} has no default for it")
    if exact == "StepLR" and params.get("step_size") == 0:
        findings.error(f"{_PARAMS}.step_size", "should be greater than 0")
    return Choice(exact, checked(_PARAMS, params, kinds, findings))


def _own_kind(key: str, value: Any) -> Any:
    if key not in _PER_GROUP:
        return _KINDS[key]
    kind = _PER_GROUP[key]
    return list[kind] if isinstance(value, list) else kind  # type: ignore[valid-type]
