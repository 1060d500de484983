"""Load a scheduler's state, also when the parameter groups have changed."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

from shardwise._core.checkpoint.optimizer_state import assign
from shardwise_checkpoint import CheckpointError

_NOT_PER_GROUP = ("_schedulers", "_milestones", "_schedule_phases")


def check(scheduler: Any, saved: Any, kind: str | None, path: Path) -> None:
    """Torch's schedulers take any dict without a word, and another kind's would give wrong rates."""
    ours = scheduler.state_dict() if hasattr(scheduler, "state_dict") else None
    if kind not in (None, type(scheduler).__name__) or not _alike(ours, saved):
        raise CheckpointError(
            f"The schedule in {path}{f', a {kind},' if kind else ''} does not fit this {type(scheduler).__name__}. "
            "Use the same scheduler, or pass load_lr_scheduler_states=False."
        )


def load(scheduler: Any, saved: Any, groups: list[dict[str, Any]], starting_rates: list[float], same: bool) -> None:
    """`starting_rates` are this run's own, before any schedule. `same` is whether the groups are the saved ones."""
    saved = copy.deepcopy(saved)
    if isinstance(saved, dict) and isinstance(last := saved.get("_last_lr"), list) and last:
        if not same or len(last) != len(groups):
            factor = last[0] / (_first_base(saved) or starting_rates[0] or 1)
            saved = _regrouped(saved, scheduler.state_dict(), len(last), [rate * factor for rate in starting_rates])
        for group, rate in zip(groups, saved["_last_lr"], strict=True):
            assign(group, "lr", rate)  # Torch's schedulers leave that to the optimizer's state.
    scheduler.load_state_dict(saved)


def _alike(ours: Any, saved: Any) -> bool:
    if not (isinstance(ours, dict) and isinstance(saved, dict)):
        return True
    # Versions of torch differ in their private keys, and in `verbose`.
    if any(key not in saved and not str(key).startswith("_") and key != "verbose" for key in ours):
        return False
    parts, saved_parts = ours.get("_schedulers", ()), saved.get("_schedulers", ())
    return len(parts) == len(saved_parts) and all(map(_alike, parts, saved_parts))


def _first_base(saved: dict[str, Any]) -> float | None:
    rates = saved.get("base_lrs") or [_first_base(part) for part in saved.get("_schedulers", ())]
    return rates[0] if rates else None


def _regrouped(saved: dict[str, Any], ours: dict[str, Any], count: int, rates: list[float]) -> dict[str, Any]:
    """The saved position, with this run's own value of whatever a torch scheduler keeps for each group."""
    merged = dict(saved)
    for key, value in saved.items():
        if key == "_schedulers":
            merged[key] = [_regrouped(*pair, count, rates) for pair in zip(value, ours[key], strict=True)]
        elif key == "_last_lr":
            merged[key] = list(rates)
        elif isinstance(value, list) and len(value) == count and key in ours and key not in _NOT_PER_GROUP:
            merged[key] = ours[key]
    return merged
