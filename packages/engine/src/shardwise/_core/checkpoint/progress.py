"""Restore how far a run had come: counters, random state and the loader's position."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from shardwise._core.checkpoint import random_state
from shardwise._core.checkpoint.saving import COUNTERS
from shardwise._deepspeed.data import DistributedLoader

if TYPE_CHECKING:
    from shardwise._core.checkpoint.loading import Source
    from shardwise._deepspeed.engine import DeepSpeedEngine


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
        for name in COUNTERS:
            if name in self._counters:
                setattr(engine, name, int(self._counters[name]))
        engine._model.end_micro_batch(is_boundary=self.gradient_factor is None)
        if self._random is not None:
            random_state.restore(self._random, engine.device)
        if self._loader is not None and isinstance(engine.training_dataloader, DistributedLoader):
            engine.training_dataloader._go_to(self._loader, engine.dp_world_size)
