"""What a DeepSpeed config means for the trainer."""

from __future__ import annotations

import dataclasses
import os

import torch

from shardwise._core import settings
from shardwise._deepspeed.config import Config, models
from shardwise_zero_partition import Options, Quantise


def to_settings(config: Config, world_size: int, device: torch.device) -> settings.Settings:
    """The trainer's settings on `world_size` data-parallel ranks, each of which computes on a device like `device`."""
    return settings.Settings(
        sharding=_sharding(config, world_size),
        precision=_precision(config, device),
        offload=to_offloading(config),
        step=settings.Step(
            max_norm=config.gradient_clipping,
            skip_non_finite=True,
            element_wise=config.zero_allow_untested_optimizer,
            cuda_graph=config.graph_harvesting,
        ),
        compile=to_compile(config.compile, config.shardwise.compile_memory_budget),
        checkpoints=settings.Checkpoints(
            background=config.shardwise.async_save,
            keep_last=config.shardwise.keep_last_checkpoints,
            node_local=config.checkpoint.use_node_local_storage,
            allow_pickle=config.shardwise.allow_pickle,
            load_masters=config.zero_optimization.load_from_fp32_weights,
            save_on_signal=config.shardwise.save_on_signal or False,
        ),
        telemetry=to_telemetry(config),
        memory_budget=config.shardwise.memory_budget,
    )


def shard_size(config: Config) -> int:
    """How many ranks hold one copy of the state between them; 0 means all."""
    return max(config.zero_optimization.mics_shard_size, 0)


def secondary_size(config: Config) -> int:
    """How many ranks hold a secondary copy of the weights between them; 0 means none."""
    size = config.zero_optimization.zero_hpz_partition_size
    return 0 if size == 1 or 0 < shard_size(config) <= size else size


def kept_in_fp32(config: Config) -> tuple[str, ...] | None:
    names = config.data_types.keep_in_fp32_modules
    return None if names is None else tuple(names)


def state_forms(config: Config) -> settings.Precision:
    """With only the forms of masters and moments set."""
    bf16 = config.bf16
    fp16 = config.fp16
    masters: settings.MasterForm = "fp32" if config.has_bf16_optimizer else "split"
    if (bf16.enabled and bf16.bf16_master_weights_and_grads) or (fp16.enabled and fp16.fp16_master_weights_and_grads):
        masters = "none"
    state = config.shardwise.optimizer_state or ("bf16" if bf16.enabled and bf16.bf16_optimizer_states else "fp32")
    return settings.Precision(optimizer_state=state, master_weights=masters)


def to_offloading(config: Config) -> settings.Offloading:
    zero = config.zero_optimization
    optimizer = zero.offload_optimizer
    parameters = zero.offload_param
    threads = max(round(optimizer.cpuadam_cores_perc * torch.get_num_threads()), 1) if optimizer.super_offload else 0
    return settings.Offloading(
        optimizer=_place(optimizer),
        optimizer_ratio=optimizer.ratio,
        parameters=_place(parameters) if zero.stage == 3 else None,
        parameters_in_memory=parameters.max_in_cpu if parameters.device == "nvme" else 0,
        window=zero.sub_group_size,
        buffer_count=optimizer.buffer_count,
        pin_buffers=optimizer.pin_memory or parameters.pin_memory,
        pipeline_read=optimizer.pipeline_read,
        pipeline_write=optimizer.pipeline_write,
        block_size=config.aio.block_size,
        queue_depth=config.aio.queue_depth,
        threads=config.aio.intra_op_parallelism,
        update_in_backward=optimizer.super_offload or zero.reflow is not None,
        update_threads=(zero.reflow and zero.reflow.num_threads) or threads,
    )


def to_telemetry(config: Config) -> settings.Telemetry:
    wandb = config.wandb
    return settings.Telemetry(
        log_every=config.steps_per_print,
        timings=config.wall_clock_breakdown,
        memory=config.memory_breakdown,
        profile=config.shardwise.profile,
        profile_after=config.shardwise.profile_after,
        profile_steps=config.shardwise.profile_steps,
        tensorboard=_folder(config.tensorboard),
        csv=_folder(config.csv_monitor),
        wandb=settings.Wandb(project=wandb.project, team=wandb.team, group=wandb.group) if wandb.enabled else None,
        peak_tflops=config.shardwise.peak_tflops,
    )


def _sharding(config: Config, world_size: int) -> Options:
    zero = config.zero_optimization
    # The default distance keeps a billion weights in memory, which whoever sends them to disk does not have.
    keep_none = zero.offload_param.device == "nvme" and "max_reuse_distance" not in zero.model_fields_set
    return Options(
        stage=zero.stage,
        dtype=config.dtype,
        keep_in_fp32=kept_in_fp32(config),
        accumulate_dtype=config.data_types.grad_accum_dtype,
        wire_dtype=config.communication_data_type,
        quantise=Quantise(
            weights=zero.zero_quantized_weights,
            frozen_weights=zero.zero_quantized_nontrainable_weights,
            gradients=zero.zero_quantized_gradients,
            error_feedback=zero.zeropp_loco_param.err_beta if zero.has_error_feedback else None,
            feedback_steps=max(zero.zeropp_loco_param.reset_T, 1),
        ),
        predivide=world_size if config.prescale_gradients else config.gradient_predivide_factor,
        sparse_embeddings=config.sparse_gradients,
        shard_size=shard_size(config),
        secondary_size=secondary_size(config),
        fixed_gradients=config.graph_harvesting,
        reduce_bucket=zero.reduce_bucket_size,
        gather_bucket=zero.allgather_bucket_size,
        overlap=zero.overlap_comm,
        reduce_late=config.shardwise.reduce_after_backward,
        prefetch=zero.prefetch_bucket_size,
        resident_size=zero.param_persistence_threshold,
        resident_total=zero.model_persistence_threshold,
        max_live=zero.max_live_parameters,
        max_reuse_distance=0 if keep_none else zero.max_reuse_distance,
    )


def _precision(config: Config, device: torch.device) -> settings.Precision:
    fp16 = config.fp16
    autocast = None
    if config.torch_autocast.enabled:
        autocast = config.torch_autocast.dtype or torch.get_autocast_dtype(device.type)
    return dataclasses.replace(
        state_forms(config),
        buffer_dtype=config.data_types.buffer_dtype,
        input_dtype=torch.float16 if fp16.enabled and fp16.auto_cast else None,
        autocast=autocast,
        loss_scale=_loss_scale(fp16) if fp16.enabled or autocast == torch.float16 else None,
    )


def _loss_scale(fp16: models.Fp16) -> settings.LossScale:
    if fp16.loss_scale:
        return settings.LossScale(initial=fp16.loss_scale, dynamic=False)
    return settings.LossScale(
        initial=2.0**fp16.initial_scale_power,
        window=fp16.loss_scale_window,
        hysteresis=fp16.hysteresis,
        consecutive_hysteresis=fp16.consecutive_hysteresis,
        minimum=fp16.min_loss_scale,
    )


def _place(section: models.Offload) -> settings.Offload | None:
    if section.device == "none":
        return None
    return settings.Offload(device=section.device, path=section.nvme_path, pin_memory=section.pin_memory)


def to_compile(section: models.Compile, memory_budget: int) -> settings.Compile:
    return settings.Compile(
        schedule_communication=section.deepcompile,
        memory_budget=memory_budget,
        free_activations=section.free_activation,
        free_activation_threshold=section.free_activation_threshold,
        offload_activations=section.offload_activation,
        pin_activations=section.offload_activation_pin_memory,
        offload_optimizer=section.offload_opt_states,
        offload_parameters=section.offload_parameters,
        double_buffer=section.double_buffer,
        symmetric_memory=section.symmetric_memory,
        debug_log=section.debug_log,
        sync_before_reduce=section.sync_before_reduce,
        sync_after_reduce=section.sync_after_reduce,
        sync_before_all_gather=section.sync_before_allgather,
        sync_after_all_gather=section.sync_after_allgather,
    )


def _folder(monitor: models.FileMonitor) -> str | None:
    return os.path.join(monitor.output_path, monitor.job_name) if monitor.enabled else None
