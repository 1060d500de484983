"""The sharded model as DeepSpeed's scripts expect it to behave."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from shardwise._core.logging import logger
from shardwise._core.model import ShardedModel
from shardwise._deepspeed import held
from shardwise._deepspeed.accumulation import Accumulation
from shardwise._deepspeed.labels import label, unlabel
from shardwise._deepspeed.masters import Masters
from shardwise._deepspeed.shim import _transformers
from shardwise_zero_partition import Segment, Sharding


class EngineModel(ShardedModel):
    """Its parameters have `ds_*` attributes at stage 3, and its gradients follow the engine's accumulation."""

    def __init__(self, module: nn.Module, *args: Any, accumulation: Accumulation, **kwargs: Any) -> None:
        held.release(module.parameters())
        self.masters = Masters(self)
        self.uncounted = kwargs["uncounted"]
        self.leaves_gradients = False
        self.keeps_sums = False  # Whether `zero_grad` leaves the finished micro-batches alone below stage 2 as well.
        self.handed_over: int | None = None  # `gradients_taken`, when the script last had them added to the sums.
        super().__init__(module, *args, parameter_classes=Sharding.parameter_classes, **kwargs)
        self._accumulation = accumulation
        self._warned_of_zero_grad = False
        if self.policy.shards_parameters:
            label(module.parameters())
            _transformers.adapt()
        else:
            unlabel(module.parameters())
        self.rescale_others(self._rescale)

    def discard_gradients(self, segments: Sequence[Segment]) -> bool:
        """Loops that call zero_grad() for every micro-batch accumulate at DeepSpeed's stages 2 and 3, so here too."""
        if self.handed_over == self.gradients_taken:
            return self._keep_sums(segments)
        if self._accumulation.gradients_at_pause != self.gradients_taken:
            return super().discard_gradients(segments)
        keep = self.policy.shards_gradients or self.keeps_sums
        if not self._warned_of_zero_grad:
            self._warned_of_zero_grad = True
            logger.warning(
                "zero_grad() in the middle of accumulation %s the gradients of the finished micro-batches, as "
                "DeepSpeed does at this stage. The call is not needed: engine.step() clears them after each update.",
                "keeps" if keep else "throws away",
            )
        return self._keep_sums(segments) if keep else super().discard_gradients(segments)

    def throw_away_gradients(self, segments: Sequence[Segment]) -> None:
        """Also in the middle of accumulation."""
        super().discard_gradients(segments)

    def leave_gradients(self, take: Any) -> None:
        super().leave_gradients(take)
        self.leaves_gradients = True

    def release_held(self) -> None:
        """Undo every `param.all_gather()`. Every rank must call it."""
        held.release(self._parameters())

    def prepare_save(self) -> None:
        self.masters.apply_edits()
        super().prepare_save()

    def close(self) -> None:
        held.forget(self._parameters())
        self.masters.close()
        super().close()

    def _check_open(self) -> None:
        try:
            super()._check_open()
        except RuntimeError as error:
            if "transformers.trainer" not in sys.modules:
                raise
            raise RuntimeError(
                f"{error} Trainer.train() destroys the engine of an earlier train, evaluate or predict, and builds no "
                "other: give the model to a new Trainer, with new TrainingArguments."
            ) from None

    def _keep_sums(self, segments: Sequence[Segment]) -> bool:
        for segment in segments if self.leaves_gradients else ():
            if segment.param.grad is not None:
                segment.param.grad = None
        return False

    def _parameters(self) -> Iterator[Tensor]:
        return (segment.param for unit in self.units for segment in unit.segments)

    def _rescale(self, loss_factor: float | None) -> float:
        """Brings the gradients of a script's own `loss.backward()` to the scale of the engine's."""
        updater = self.updater
        if updater is None or updater.is_closed:
            return 1.0
        if loss_factor is None and updater.loss_scale != 1:
            raise RuntimeError("fp16 needs a scaled loss. Call engine.backward(loss) or engine.scale(loss).backward().")
        return updater.loss_scale / self._accumulation.steps / (loss_factor or 1)
