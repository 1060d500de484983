"""Shard a model as the config says."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from shardwise._config import Config, ConfigError
from shardwise._logging import logger
from shardwise_comm import Group
from shardwise_zero_partition import Options, Segment, Sharding, segment_of

if TYPE_CHECKING:
    from shardwise._optimizer import ShardedOptimizer


class ShardedModel(Sharding):
    """The parameters lead here, so this must not keep the engine or the optimizer's state alive."""

    def __init__(
        self,
        module: nn.Module,
        config: Config,
        trained: Sequence[Tensor] | None,
        group: Group,
        experts: Mapping[Tensor, Group],
    ) -> None:
        if (dtype := config.data_types.buffer_dtype) is not None:
            for buffer in module.buffers():
                if buffer.is_floating_point():
                    buffer.data = buffer.data.to(dtype)
        super().__init__(
            module,
            _options(config, group.world),
            extra=trained or (),
            gradients=trained is not None,
            group=group,
            experts=experts,
        )
        self.optimizer: weakref.ref[ShardedOptimizer] | None = None
        self.mid_accumulation = False
        self._warned = False
        label_sharded(module.parameters())

    def discard_gradients(self, segments: Sequence[Segment]) -> bool:
        discarded = super().discard_gradients(segments)
        if discarded and self.mid_accumulation and not self._warned:
            self._warned = True
            logger.warning(
                "zero_grad() threw away gradients in the middle of accumulation. If that was not meant, "
                "remove the call: engine.step() clears the gradients after each update."
            )
        return discarded


def label_sharded(params: Iterable[Tensor]) -> None:
    """DeepSpeed's names for the true size of a stage 3 parameter, whose `numel()` is 0 while it is released."""
    for param in params:
        segment = segment_of(param)
        if segment is not None and segment.unit.stage == 3:
            param.__dict__.update(ds_shape=param.shape, ds_numel=param.shape.numel())
        else:
            param.__dict__.pop("ds_shape", None)
            param.__dict__.pop("ds_numel", None)


def shard_size(config: Config) -> int:
    """How many ranks hold one copy of the state between them; 0 means all."""
    zero = config.zero_optimization
    sizes = {zero.zero_hpz_partition_size} - {0, 1} | {zero.mics_shard_size} - {-1, 0}
    if len(sizes) > 1:
        raise ConfigError("zero_hpz_partition_size and mics_shard_size differ, but mean the same. Keep one.")
    return max(sizes, default=0)


def _options(config: Config, world: int) -> Options:
    zero = config.zero_optimization
    return Options(
        stage=zero.stage,
        dtype=config.dtype,
        accumulate_dtype=config.data_types.grad_accum_dtype,
        wire_dtype=config.communication_data_type,
        predivide=world if config.prescale_gradients else config.gradient_predivide_factor,
        sparse_embeddings=config.sparse_gradients,
        shard_size=shard_size(config),
        fixed_gradients=config.graph_harvesting,
        reduce_bucket=zero.reduce_bucket_size,
        gather_bucket=zero.allgather_bucket_size,
        overlap=zero.overlap_comm,
        prefetch=zero.prefetch_bucket_size,
        resident_size=zero.param_persistence_threshold,
        resident_total=zero.model_persistence_threshold,
        max_live=zero.max_live_parameters,
        max_reuse_distance=zero.max_reuse_distance,
    )
