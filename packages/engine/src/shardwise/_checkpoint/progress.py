"""Restore how far a run had come: counters, schedule, random state and the loader's position."""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise._checkpoint import random_state
from shardwise._data import DistributedLoader
from shardwise_checkpoint import CheckpointError

if TYPE_CHECKING:
    from shardwise._checkpoint.loading import Source
    from shardwise._engine import DeepSpeedEngine


class Progress:
    """Making it reads, and `apply` writes."""

    def __init__(self, engine: DeepSpeedEngine, source: Source, *, gradients: bool) -> None:
        self._engine = engine
        self._counters = counters = dict(source.get("counters", {}))
        self._random, self._loader = source.own("random"), source.get("loader")
        steps = engine.gradient_accumulation_steps()
        same_steps = counters.pop("accumulation_steps", None) == steps
        scale = counters.pop("gradient_scale", None)
        # What to multiply saved gradients by, once the loss scale is restored. None if there are none to keep.
        self.gradient_factor: Callable[[], float] | None = None
        if scale is not None and same_steps and gradients and (optimizer := engine.optimizer) is not None:
            self.gradient_factor = lambda: optimizer.loss_scale / scale
        elif scale is not None:
            engine._warn_once(
                f"{source.checkpoint.path} was saved in the middle of accumulation. Its gradients cannot be kept "
                "without the optimizer's state and the same gradient_accumulation_steps, so that step starts afresh."
            )
        if counters and not (same_steps and (scale is None or self.gradient_factor)):
            counters["micro_steps"] = counters["global_steps"] * steps

    def apply(self) -> None:
        engine = self._engine
        for name in ("global_steps", "global_samples", "micro_steps", "skipped_steps"):
            if name in self._counters:
                setattr(engine, name, int(self._counters[name]))
        engine._model.end_micro_batch(is_boundary=self.gradient_factor is None)
        if self._random is not None:
            random_state.restore(self._random, engine.device)
        if self._loader is not None and isinstance(engine.training_dataloader, DistributedLoader):
            engine.training_dataloader._go_to(self._loader, engine.dp_world_size)


def try_schedule(scheduler: Any, saved: Any, path: Path) -> None:
    """Torch's schedulers take any dict without a word, so one of another kind is known by its keys."""
    ours = scheduler.state_dict() if hasattr(scheduler, "state_dict") else None
    if not (isinstance(ours, dict) and isinstance(saved, dict)):
        return
    # Versions of torch differ in their private keys, and in `verbose`.
    if lacking := [key for key in ours if key not in saved and not str(key).startswith("_") and key != "verbose"]:
        raise CheckpointError(
            f"The schedule in {path} is not a {type(scheduler).__name__}: its state lacks {lacking[0]}. "
            "Use the same scheduler, or pass load_lr_scheduler_states=False."
        )


def load_schedule(engine: DeepSpeedEngine, saved: Any, same_groups: bool) -> None:
    scheduler, groups = engine.lr_scheduler, engine._groups()
    if isinstance(saved, dict) and isinstance(rates := saved.get("base_lrs"), list):
        if not same_groups or len(rates) != len(groups):
            saved = _regrouped(saved, scheduler.state_dict(), groups)
        for group, rate in zip(groups, saved.get("_last_lr", ()), strict=False):
            if not hasattr(group["lr"], "copy_"):  # Torch's schedulers leave it to the optimizer's state to do this.
                group["lr"] = rate
    scheduler.load_state_dict(copy.copy(saved))


def _regrouped(saved: dict[str, Any], ours: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """The saved position, with this run's own value of whatever a torch scheduler keeps for each group."""
    count, base, last = len(saved["base_lrs"]), saved["base_lrs"][0], saved.get("_last_lr", [0])[0]
    each = [key for key, value in saved.items() if isinstance(value, list) and len(value) == count]
    merged = saved | {
        key: ours[key] for key in each if isinstance(ours.get(key), list) and len(ours[key]) == len(groups)
    }
    if base and "_last_lr" in saved:
        merged["_last_lr"] = [rate * last / base for rate in merged["base_lrs"]]
    return merged
