"""DeepSpeed's read-only questions to an engine, answered from the config."""

from __future__ import annotations

from typing import Any

import torch

from shardwise._deepspeed.config import Config
from shardwise._deepspeed.config.models import OffloadOptimizer, OffloadParam


class Accessors:
    _config: Config

    def gradient_clipping(self) -> float:
        """The global norm to which gradients are clipped. 0 means no clipping."""
        return self._config.gradient_clipping

    def steps_per_print(self) -> int | None:
        """The updates between progress lines, or None if none are logged."""
        return self._config.steps_per_print

    def optimizer_name(self) -> str | None:
        """The type of the config's optimizer, or None if it has none."""
        return self._config.optimizer_name

    def optimizer_params(self) -> dict[str, Any] | None:
        """A copy of the config's `optimizer.params`, or None."""
        return dict(self._config.optimizer.params) if self._config.optimizer else None

    def scheduler_name(self) -> str | None:
        """The type of the config's scheduler, or None if it has none."""
        return self._config.scheduler.type if self._config.scheduler else None

    def scheduler_params(self) -> dict[str, Any] | None:
        """A copy of the config's `scheduler.params`, or None."""
        return dict(self._config.scheduler.params) if self._config.scheduler else None

    def fp16_enabled(self) -> bool:
        return self._config.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self._config.bf16.enabled

    def loss_scale(self) -> float:
        """As configured: 0 means dynamic. The current one is `engine.optimizer.loss_scale`."""
        return self._config.fp16.loss_scale

    def dynamic_loss_scale(self) -> bool:
        """Whether the config leaves fp16's loss scale to adapt itself."""
        return self._config.fp16.loss_scale == 0

    def initial_dynamic_scale(self) -> int:
        """The value at which a dynamic loss scale starts."""
        return 1 << self._config.fp16.initial_scale_power

    def dynamic_loss_scale_args(self) -> dict[str, Any]:
        """The config's `fp16` section, as the arguments of DeepSpeed's loss scaler."""
        fp16 = self._config.fp16
        return {
            "init_scale": self.initial_dynamic_scale(),
            "scale_window": fp16.loss_scale_window,
            "delayed_shift": fp16.hysteresis,
            "consecutive_hysteresis": fp16.consecutive_hysteresis,
            "min_scale": fp16.min_loss_scale,
        }

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the weights, and of gradient sums."""
        dtype = self._config.dtype or torch.float32
        return dtype, self._config.data_types.grad_accum_dtype or dtype

    def torch_autocast_enabled(self) -> bool:
        return self._config.torch_autocast.enabled

    def sparse_gradients_enabled(self) -> bool:
        return self._config.sparse_gradients

    def postscale_gradients(self) -> bool:
        """Whether `prescale_gradients` is off."""
        return not self._config.prescale_gradients

    def gradient_predivide_factor(self) -> float:
        return self._config.gradient_predivide_factor

    def wall_clock_breakdown(self) -> bool:
        return self._config.wall_clock_breakdown

    def memory_breakdown(self) -> bool:
        return self._config.memory_breakdown

    def log_level(self) -> str | None:
        return self._config.log_level

    def dump_state(self) -> bool:
        return self._config.dump_state

    def dataloader_drop_last(self) -> bool:
        return self._config.dataloader_drop_last

    def zero_optimization_stage(self) -> int:
        return self._config.zero_optimization.stage

    def zero_optimization(self) -> bool:
        """Whether anything is sharded, as it is from stage 1 on."""
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        """Whether the stage is 2 or 3."""
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        """Whether the stage is 3."""
        return self.zero_optimization_stage() == 3

    def zero_offload_optimizer(self) -> OffloadOptimizer | None:
        """The config's section, or None if it offloads nothing."""
        section = self._config.zero_optimization.offload_optimizer
        return None if section.device == "none" else section

    def zero_offload_param(self) -> OffloadParam | None:
        """The config's section, or None if it offloads nothing."""
        section = self._config.zero_optimization.offload_param
        return None if section.device == "none" else section

    def zero_use_cpu_optimizer(self) -> bool:
        """Whether the optimizer's state is offloaded, to the host or to disk."""
        return self.zero_offload_optimizer() is not None

    def zero_hpz_partition_size(self) -> int:
        return self._config.zero_optimization.zero_hpz_partition_size

    def zero_quantized_weights(self) -> bool:
        return self._config.zero_optimization.zero_quantized_weights

    def zero_quantized_nontrainable_weights(self) -> bool:
        return self._config.zero_optimization.zero_quantized_nontrainable_weights

    def zero_quantized_gradients(self) -> bool:
        return self._config.zero_optimization.zero_quantized_gradients

    def zero_cpu_offload(self) -> bool:
        """Whether the optimizer's state is offloaded to host memory, and not to disk."""
        return self._config.zero_optimization.offload_optimizer.device == "cpu"

    @property
    def communication_data_type(self) -> torch.dtype:
        """The dtype in which gradients travel between ranks."""
        weights, sums = self.get_data_types()
        return self._config.communication_data_type or (sums if self.zero_optimization_stage() < 2 else weights)

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._config.zero_optimization.gather_16bit_weights_on_model_save

    def zero_load_from_fp32_weights(self) -> bool:
        return self._config.zero_optimization.load_from_fp32_weights

    def use_node_local_storage(self) -> bool:
        return self._config.checkpoint.use_node_local_storage

    def load_universal_checkpoint(self) -> bool:
        return self._config.checkpoint.load_universal

    def zero_overlap_comm(self) -> bool:
        return self._config.zero_optimization.overlap_comm

    def zero_reduce_bucket_size(self) -> int:
        return self._config.zero_optimization.reduce_bucket_size

    def zero_allgather_bucket_size(self) -> int:
        return self._config.zero_optimization.allgather_bucket_size

    def zero_prefetch_bucket_size(self) -> int:
        return self._config.zero_optimization.prefetch_bucket_size

    def zero_param_persistence_threshold(self) -> int:
        return self._config.zero_optimization.param_persistence_threshold

    def zero_max_live_parameters(self) -> int:
        return self._config.zero_optimization.max_live_parameters

    def zero_max_reuse_distance(self) -> int:
        return self._config.zero_optimization.max_reuse_distance
