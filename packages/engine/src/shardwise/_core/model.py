"""Shard a model as the config says."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from shardwise._core.logging import logger
from shardwise._core.offload.states import OffloadedStates
from shardwise._core.offload.stores import ConfiguredStores, open_stores
from shardwise._core.offload.tensors import StateKind, StateTensors
from shardwise._core.settings import Settings
from shardwise._deepspeed.config import Config
from shardwise._deepspeed.labels import label, unlabel
from shardwise_comm import Group
from shardwise_zero_partition import Segment, Sharding

if TYPE_CHECKING:
    from shardwise._core.optimizer import ShardedOptimizer


class ShardedModel(Sharding):
    """The parameters lead here, so this must not keep the engine or the optimizer's state alive."""

    stores: ConfiguredStores

    def __init__(
        self,
        module: nn.Module,
        settings: Settings,
        trained: Sequence[Tensor] | None,
        group: Group,
        experts: Mapping[Tensor, Group],
        stores: ConfiguredStores | None = None,
        *,
        config: Config,
    ) -> None:
        if (dtype := settings.precision.buffer_dtype) is not None:
            for buffer in module.buffers():
                if buffer.is_floating_point():
                    buffer.data = buffer.data.to(dtype)
        self.settings = settings
        self.config = config
        stores = stores or open_stores(settings.offload, group, state=trained is not None)
        self.state_tensors = StateTensors(self)
        self.offloaded = OffloadedStates(self, stores, self.state_tensors)
        super().__init__(
            module,
            settings.sharding,
            extra=trained or (),
            gradients=trained is not None,
            group=group,
            experts=experts,
            stores=stores,
        )
        self.optimizer: weakref.ref[ShardedOptimizer] | None = None
        self._taken_at_step: int | None = None
        self.experts = experts
        self._warned = False
        (label if self.options.stage == 3 else unlabel)(module.parameters())

    def require_loaded(self, call: str) -> None:
        self.offloaded.require_loaded(call)

    def forward(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        if StateKind.WEIGHTS in self.offloaded.kinds:
            self.require_loaded("the forward pass")
        return super().forward()

    def rescale_others(self, rescale: Callable[[float | None], float]) -> None:
        def guarded(loss_factor: float | None) -> float:
            self.require_loaded("the backward pass")
            return rescale(loss_factor)

        super().rescale_others(guarded)

    def backward(self, loss: Tensor, factor: float = 1.0, **options: Any) -> None:
        self.require_loaded("the backward pass")
        super().backward(loss, factor, **options)

    def finish_gradients(self, label: str = "the optimizer step", *, step_follows: bool = True) -> None:
        self.require_loaded(label)
        super().finish_gradients(label, step_follows=step_follows)

    def close(self) -> None:
        self.state_tensors.forget_optimizer()
        self.offloaded.close()
        super().close()
        self.stores.close()

    def end_micro_batch(self, is_boundary: bool) -> None:
        self._taken_at_step = None if is_boundary else self.gradients_taken

    def discard_gradients(self, segments: Sequence[Segment]) -> bool:
        """Loops that call zero_grad() for every micro-batch accumulate at DeepSpeed's stages 2 and 3, so here too."""
        if self._taken_at_step != self.gradients_taken:
            return super().discard_gradients(segments)
        keep = self.options.stage >= 2
        if not self._warned:
            self._warned = True
            logger.warning(
                "zero_grad() in the middle of accumulation %s the gradients of the finished micro-batches, as "
                "DeepSpeed does at this stage. The call is not needed: engine.step() clears them after each update.",
                "keeps" if keep else "throws away",
            )
        return not keep and super().discard_gradients(segments)
