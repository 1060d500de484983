"""The settings that the engine honours, with their types and DeepSpeed's defaults."""

from __future__ import annotations

import os
import sys
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from shardwise._core.settings import OptimizerStateForm
from shardwise._deepspeed.config.values import (
    Amount,
    AnyCase,
    Budget,
    Bytes,
    Clipping,
    Count,
    Dtype,
    Fraction,
    Integer,
    Interval,
    JobName,
    PositiveAmount,
    PositiveCount,
    PositiveSize,
    Size,
    Sizes,
    Text,
)
from shardwise._profile.output import page_path


class Choice(NamedTuple):
    """An optimizer or a scheduler: its name and its keyword arguments."""

    type: str
    params: dict[str, Any]


class Fp16(BaseModel):
    enabled: bool = False
    auto_cast: bool = False
    loss_scale: Amount = 0.0
    initial_scale_power: Annotated[Count, Field(le=127)] = 16  # Beyond this the scale is no finite fp32 number.
    loss_scale_window: Count = 1000
    hysteresis: Count = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: Amount = 1.0
    fp16_master_weights_and_grads: bool = False


class Bf16(BaseModel):
    enabled: bool = False
    immediate_grad_update: bool = False
    bf16_master_weights_and_grads: bool = False
    bf16_optimizer_states: bool = False

    @property
    def keeps_gradients(self) -> bool:
        """Only a false that is written out does: few scripts read `.grad`, and it takes memory."""
        return not self.immediate_grad_update and "immediate_grad_update" in self.model_fields_set


class DataTypes(BaseModel):
    grad_accum_dtype: Dtype | None = None
    buffer_dtype: Dtype | None = None
    param_dtype: Dtype | None = None
    keep_in_fp32_modules: list[str] | None = None


class Offload(BaseModel):
    device: Annotated[Literal["none", "cpu", "nvme"], AnyCase] = "none"
    nvme_path: Text | None = None
    pin_memory: bool = False


class OffloadOptimizer(Offload):
    ratio: Fraction = 1.0
    buffer_count: Count = 4
    pipeline_read: bool = True
    pipeline_write: bool = True
    super_offload: bool = False
    cpuadam_cores_perc: Fraction = 0.8


class Reflow(BaseModel):
    num_threads: PositiveCount | None = None


class OffloadParam(Offload):
    max_in_cpu: Size = 0


class Aio(BaseModel):
    block_size: PositiveSize | None = None
    queue_depth: PositiveCount | None = None
    intra_op_parallelism: PositiveCount | None = None


class Loco(BaseModel):
    err_beta: Fraction = 0.8
    reset_T: Count = 1024


class Zero(BaseModel):
    stage: Annotated[Count, Field(le=3)] = 0
    overlap_comm: bool = True
    reduce_bucket_size: PositiveSize = 500_000_000
    allgather_bucket_size: Size = 500_000_000
    prefetch_bucket_size: Size = 50_000_000
    param_persistence_threshold: Size = 100_000
    model_persistence_threshold: Size = sys.maxsize
    max_live_parameters: Size = 1_000_000_000
    max_reuse_distance: Size = 1_000_000_000
    zero_hpz_partition_size: Count = 1
    zero_quantized_weights: bool = False
    zero_quantized_nontrainable_weights: bool = False
    zero_quantized_gradients: bool = False
    zeropp_loco_param: Loco = Field(default_factory=Loco)
    mics_shard_size: Annotated[Integer, Field(ge=-1)] = -1
    gather_16bit_weights_on_model_save: bool = False
    load_from_fp32_weights: bool = True
    sub_group_size: Size = 1_000_000_000
    offload_optimizer: OffloadOptimizer = Field(default_factory=OffloadOptimizer)
    offload_param: OffloadParam = Field(default_factory=OffloadParam)
    reflow: Reflow | None = None

    @property
    def has_error_feedback(self) -> bool:
        return "zeropp_loco_param" in self.model_fields_set


class Autocast(BaseModel):
    enabled: bool = False
    dtype: Dtype | None = None


class FileMonitor(BaseModel):
    enabled: bool = False
    output_path: Text = ""
    job_name: JobName = "DeepSpeedJobName"


class Wandb(BaseModel):
    enabled: bool = False
    group: Text | None = None
    team: Text | None = None
    project: Text = "deepspeed"


class FlopsProfiler(BaseModel):
    enabled: bool = False
    recompute_fwd_factor: Amount = 0.0
    profile_step: Integer = 1
    module_depth: Integer = -1
    top_modules: Integer = 1
    detailed: bool = True
    output_file: Text | None = None


class CommsLogger(BaseModel):
    enabled: bool = False
    verbose: bool = False
    prof_all: bool = True
    prof_ops: list[str] = Field(default_factory=list)
    debug: bool = False


class Checkpoint(BaseModel):
    use_node_local_storage: bool = False
    load_universal: bool = False


class Compile(BaseModel):
    deepcompile: bool = False
    free_activation: bool = False
    free_activation_threshold: Size = 10 << 20
    offload_activation: bool = False
    offload_activation_pin_memory: bool = True
    offload_opt_states: bool = False
    offload_parameters: bool = False
    double_buffer: bool = True
    symmetric_memory: bool = False
    debug_log: bool = False
    sync_before_reduce: bool = False
    sync_after_reduce: bool = False
    sync_before_allgather: bool = False
    sync_after_allgather: bool = False


def _folder_or_switch(value: object) -> object:
    if value is None or isinstance(value, bool):
        return value
    if not isinstance(value, str | os.PathLike) or os.fspath(value).strip().lower() in ("", "true", "false"):
        raise ValueError("must be a folder, or true or false without quotes")
    return os.fspath(value)


def _page(value: object) -> object:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise ValueError('must be the name of a file, such as "run.html"')
    page_path(value)
    return os.fspath(value)


class Own(BaseModel):
    """Settings that DeepSpeed does not have."""

    strict: bool = False
    optimizer_state: Annotated[OptimizerStateForm, AnyCase] | None = None
    reduce_after_backward: bool = False
    async_save: bool = False
    keep_last_checkpoints: Count = 0
    allow_pickle: bool = False
    save_on_signal: Annotated[bool | str | None, BeforeValidator(_folder_or_switch)] = False
    tokens: PositiveCount | None = None
    device_memory: Bytes | None = None
    memory_budget: Budget | None = None
    compile_memory_budget: Size = 0
    peak_tflops: PositiveAmount | None = None
    profile: Annotated[str | None, BeforeValidator(_page)] = None
    profile_after: Count = 0
    profile_steps: PositiveCount = 5

    @model_validator(mode="after")
    def _profile_has_a_file(self) -> Own:
        if self.profile is None and (self.profile_after, self.profile_steps) != (0, 5):
            raise ValueError('has profile_after or profile_steps without a file; add "profile": "run.html"')
        return self


class Elasticity(BaseModel):
    enabled: bool = False
    max_train_batch_size: PositiveCount | None = None
    micro_batch_sizes: Sizes | None = None
    min_gpus: PositiveCount = 1
    max_gpus: PositiveCount = 10_000
    prefer_larger_batch: bool = True
    ignore_non_elastic_batch_info: bool = False
    num_gpus_per_node: PositiveCount = 1
    model_parallel_size: PositiveCount = 1
    version: Annotated[float, Field(ge=0.1, le=0.2)] = 0.2


class TensorParallel(BaseModel):
    autotp_size: Count = 0
    vocab_parallel_lm_head: bool | None = None
    vocab_parallel_embedding: bool = False

    @property
    def size(self) -> int:
        return max(self.autotp_size, 1)


class ExpertParallel(BaseModel):
    enabled: bool = False
    autoep_size: Count = 1

    @property
    def size(self) -> int:
        return max(self.autoep_size, 1) if self.enabled else 1


class Pipeline(BaseModel):
    stages: PositiveCount = 1
    # These are checked where they are used, since they mean nothing without a pipeline.
    partition: Any = "best"
    activation_checkpoint_interval: Any = 0


class Config(BaseModel):
    """A validated config. `load_config` makes one."""

    train_batch_size: PositiveCount = 1
    train_micro_batch_size_per_gpu: PositiveCount = 1
    gradient_accumulation_steps: PositiveCount = 1
    gradient_clipping: Clipping = 1.0
    steps_per_print: Interval = None
    dataloader_drop_last: bool = False
    zero_allow_untested_optimizer: bool = False
    communication_data_type: Dtype | None = None
    prescale_gradients: bool = False
    gradient_predivide_factor: PositiveAmount = 1.0
    sparse_gradients: bool = False
    graph_harvesting: bool = False
    use_data_before_expert_parallelism: bool = False
    wall_clock_breakdown: bool = False
    memory_breakdown: bool = False
    dump_state: bool = False
    log_level: Annotated[Literal["debug", "info", "warning", "error", "critical"], AnyCase] | None = None
    disable_python_gc: bool = False
    deterministic_mode: bool = False
    tensorboard: FileMonitor = Field(default_factory=FileMonitor)
    csv_monitor: FileMonitor = Field(default_factory=FileMonitor)
    wandb: Wandb = Field(default_factory=Wandb)
    flops_profiler: FlopsProfiler = Field(default_factory=FlopsProfiler)
    comms_logger: CommsLogger = Field(default_factory=CommsLogger)
    torch_autocast: Autocast = Field(default_factory=Autocast)
    fp16: Fp16 = Field(default_factory=Fp16)
    bf16: Bf16 = Field(default_factory=Bf16)
    data_types: DataTypes = Field(default_factory=DataTypes)
    zero_optimization: Zero = Field(default_factory=Zero)
    sequence_parallel_size: Count = 1
    tensor_parallel: TensorParallel = Field(default_factory=TensorParallel)
    expert_parallel: ExpertParallel = Field(default_factory=ExpertParallel)
    elasticity: Elasticity = Field(default_factory=Elasticity)
    pipeline: Pipeline = Field(default_factory=Pipeline)
    aio: Aio = Field(default_factory=Aio)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    compile: Compile = Field(default_factory=Compile)
    shardwise: Own = Field(default_factory=Own)
    optimizer: Choice | None = None
    scheduler: Choice | None = None

    raw: dict[str, Any] = Field(default_factory=dict, repr=False)  # It may hold a monitor's API key.
    notes: list[str] = Field(default_factory=list)

    @property
    def compile_config(self) -> Compile:
        """DeepSpeed's name for the section, which scripts take from their engine for `init_z3`."""
        return self.compile

    @property
    def dtype(self) -> torch.dtype | None:
        """What the model is cast to; None leaves it as it is."""
        if self.bf16.enabled:
            return torch.bfloat16
        return torch.float16 if self.fp16.enabled else None

    @property
    def has_bf16_optimizer(self) -> bool:
        """Whether DeepSpeed's optimizer would be a `BF16_Optimizer`."""
        zero = self.zero_optimization
        sums_in_fp32 = self.dtype == torch.bfloat16 and self.data_types.grad_accum_dtype == torch.float32
        return zero.stage == 1 and sums_in_fp32 and zero.offload_optimizer.device == "none"

    @property
    def optimizer_name(self) -> str | None:
        """As DeepSpeed spells it."""
        return self.optimizer.type.removeprefix("torch.").lower() if self.optimizer else None
