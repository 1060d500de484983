"""Every key and its support. Validation, the start-up notes and docs/config.md all follow this table.

To honour a key, replace its row with `honoured(...)` (one row for each member of a section) and add the field of
the same name in `models.py`. Then regenerate the docs; `reference.py` says how.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal

from shardwise._deepspeed.config.rules import Rule, Support, honoured, key, section
from shardwise._deepspeed.config.values import Amount, AnyCase, Count, Dtype, PositiveCount, Size

TUNING = Support.TUNING
NO_EFFECT = Support.NO_EFFECT
REFUSED = Support.REFUSED
Z = "zero_optimization."
_OPTIMIZER = Z + "offload_optimizer."
_PARAM = Z + "offload_param."
_LOCO = Z + "zeropp_loco_param."

_ReduceOp = Annotated[Literal["mean", "sum"], AnyCase]

_NO_MASTERS = "keep [no masters](optimizer-state.md), and round the weights stochastically"
_SECONDARY = "stage 3: so many consecutive ranks share a second copy of the weights, for a step's later gathers"
_HYBRID = "shard all state inside groups of so many consecutive ranks, with replicas across groups"
_OUTPUT_PATH = "the folder of all jobs; empty means the working directory"
_JOB_NAME = "this job's folder inside it"
_BUCKETS = "gradients and weights always travel in flat buffers"
_ONCE_PER_HOST = "CPU ranks gather a shard once for each host anyway, and on GPUs NCCL chooses the route"
_AIO = "reads and writes always overlap"
_GATHER_BUFFERS = "weights are read straight into gather buffers, which the stage 3 limits bound"
_NVME_PATH = "an existing folder on the disk"
_PIN = "use page-locked host memory, which a GPU copies faster"
_CHECKPOINTS = "every checkpoint loads on any layout"
_NO_QUANTISING = "quantised training is not supported; remove the section to train unquantised"
_NO_CURRICULUM = "the data would not be scheduled or sampled as asked; do that in your own sampler"
_OWN_LAYERS = "the model's own plan and layers are used"
_OWN_PLAN = "the model's `tp_plan` says what to split, and `autotp_size` over how many ranks"
_OWN_ROUTER = "the model's own router and experts compute what they did"
_TENSOR_TUNING = """dtype tp_overlap_comm vocab_parallel_ce_backend preset_model keep_module_on_host kernel_inject
    replace_with_kernel_inject"""
_TENSOR_PLANS = "tp tensor_parallel injection_policy_tuple partition_config"
_EXPERT_TUNING = """preset_model moe_layer_pattern expert_pattern router_pattern use_grouped_mm
    disable_triton_grouped_mm validate_folding_routing async_split_plan combine_impl row_weighting_impl gate_up_impl
    overlap_weight_grad deferred_dw_flush_period deferred_dw_rows_per_expert comm_backend comm_num_sm comm_qp_margin
    comm_max_tokens_per_rank skip_recompute_combine num_experts_attr top_k_attr has_shared_experts
    shared_experts_pattern shared_experts_gate_pattern"""
_ROUTING = """route_norm route_scale score_apply score_func top_k num_expert_groups num_limited_groups
    load_balance_coeff routed_scaling_factor expert_activation"""

_HONOURED = (
    honoured("train_batch_size", "samples in one optimizer step: micro-batch x accumulation steps x ranks"),
    honoured("train_micro_batch_size_per_gpu", "samples in one forward pass of one rank"),
    honoured("gradient_accumulation_steps", "micro-batches in one optimizer step"),
    honoured(
        "gradient_clipping", "largest global gradient norm; true means 1; 0, false or infinity turns clipping off"
    ),
    honoured("steps_per_print", "optimizer steps between progress lines; infinity means none", auto=True),
    honoured("dataloader_drop_last", "the loader from `initialize` drops an incomplete last batch"),
    honoured("elasticity.enabled", "keep [one batch size](elastic.md) on any number of ranks that can"),
    honoured("elasticity.max_train_batch_size", "choose the batch up to this; without it, `train_batch_size` is kept"),
    honoured("elasticity.micro_batch_sizes", "those that fit a rank; the largest that keeps the batch is used"),
    honoured("elasticity.min_gpus", "the fewest ranks to allow for"),
    honoured("elasticity.max_gpus", "the most ranks to allow for"),
    honoured("elasticity.prefer_larger_batch", "among batches that suit equally many numbers of ranks"),
    honoured("elasticity.ignore_non_elastic_batch_info", "override the three batch keys, which are otherwise an error"),
    honoured("elasticity.num_gpus_per_node", "ranks come and go in groups of so many"),
    honoured("elasticity.model_parallel_size", "so many ranks of a node have the same samples"),
    honoured("elasticity.version", "0.1 counts single ranks, whatever `num_gpus_per_node` is"),
    honoured("communication_data_type", "the dtype in which gradients are reduced"),
    honoured("prescale_gradients", "divide gradients by the number of ranks before they are sent"),
    honoured("gradient_predivide_factor", "divide gradients by this before they are sent, and multiply afterwards"),
    honoured("sparse_gradients", "an embedding's gradient travels as the rows that were touched"),
    honoured("graph_harvesting", "the fused update replays as a CUDA graph"),
    honoured("tensor_parallel.autotp_size", "so many consecutive ranks [split](splitting.md) one model", auto=True),
    honoured("tensor_parallel.vocab_parallel_lm_head", "split the output head too", auto=True),
    honoured("tensor_parallel.vocab_parallel_embedding", "split the embedding too", auto=True),
    honoured("sequence_parallel_size", "so many ranks [split the tokens](sequence-parallelism.md) of one batch"),
    honoured("expert_parallel.enabled", "turns the section on"),
    honoured(
        "expert_parallel.autoep_size", "so many consecutive ranks [share out](splitting.md) the experts", auto=True
    ),
    honoured("pipeline.stages", "so many groups of ranks [share out](pipeline.md) the layers", auto=True),
    honoured(
        "pipeline.partition",
        "balance their work (`best`), `parameters` or layers (`uniform`)",
        auto=True,
    ),
    honoured("pipeline.activation_checkpoint_interval", "as `PipelineModule`'s argument", auto=True),
    honoured("use_data_before_expert_parallelism", "ranks that hold the same experts are consecutive"),
    honoured("torch_autocast.enabled", "run forward under `torch.autocast`"),
    honoured("torch_autocast.dtype", "autocast's dtype; unset, torch's default for the device"),
    honoured("zero_allow_untested_optimizer", "vouches that your own optimizer is element-wise, so it is sharded"),
    honoured("optimizer.type", "see [Optimizers](optimizers.md)"),
    honoured("optimizer.params", "the optimizer's keyword arguments"),
    honoured("scheduler.type", "see [Schedules](helpers.md#schedules)"),
    honoured("scheduler.params", "the schedule's keyword arguments"),
    honoured("fp16.enabled", "train in fp16, with fp32 master weights and a loss scale"),
    honoured("fp16.auto_cast", "cast floating-point inputs to fp16"),
    honoured("fp16.loss_scale", "a fixed loss scale; 0 makes it dynamic"),
    honoured("fp16.initial_scale_power", "the dynamic scale starts at 2 to this power"),
    honoured("fp16.loss_scale_window", "steps without overflow before the scale doubles"),
    honoured("fp16.hysteresis", "overflows before the scale halves"),
    honoured("fp16.consecutive_hysteresis", "count only overflows that follow one another"),
    honoured("fp16.min_loss_scale", "the floor of the dynamic scale"),
    honoured("fp16.fp16_master_weights_and_grads", _NO_MASTERS, auto=True),
    honoured("bf16.enabled", "train in bf16, with fp32 master weights"),
    honoured("bf16.bf16_master_weights_and_grads", _NO_MASTERS, auto=True),
    honoured("bf16.bf16_optimizer_states", "keep the moments in bf16, rounded stochastically", auto=True),
    honoured(
        "bf16.immediate_grad_update",
        "under a [`BF16_Optimizer`](bf16-optimizer.md), a written `false` keeps `.grad` until the next backward pass",
    ),
    honoured("data_types.grad_accum_dtype", "the dtype in which gradients are accumulated"),
    honoured("data_types.buffer_dtype", "cast the model's floating-point buffers; unset, they keep their dtype"),
    honoured(
        "data_types.keep_in_fp32_modules",
        "parameters and buffers whose names contain one of these stay fp32; unset, a Transformers model's own lists",
        auto=True,
    ),
    honoured("data_types.param_dtype", "must agree with `fp16.enabled` and `bf16.enabled`"),
    honoured(
        Z + "stage",
        "0 shards nothing, 1 optimizer state, 2 also gradients, 3 also parameters; see [Planning](plan.md) for auto",
        auto=True,
    ),
    honoured(Z + "overlap_comm", "reduce during backward; false waits for each reduction at once", auto=True),
    honoured(Z + "reduce_bucket_size", "elements reduced together", auto=True),
    honoured(Z + "allgather_bucket_size", "elements gathered together", auto=True),
    honoured(Z + "prefetch_bucket_size", "stage 3: elements gathered ahead of their use", auto=True),
    honoured(Z + "param_persistence_threshold", "stage 3: smaller parameters stay whole on each rank", auto=True),
    honoured(Z + "model_persistence_threshold", "stage 3: most elements that stay whole in that way", auto=True),
    honoured(
        Z + "max_live_parameters", "stage 3: most elements gathered at one time, but for one gather ahead", auto=True
    ),
    honoured(Z + "max_reuse_distance", "stage 3: keep a parameter that is reused within so many elements", auto=True),
    honoured(Z + "zero_quantized_weights", "stage 3: a pass gathers weights [in 8 bits](fewer-bytes.md)", auto=True),
    honoured(Z + "zero_quantized_nontrainable_weights", "stage 3: the same for only the frozen weights", auto=True),
    honoured(Z + "zero_quantized_gradients", "stage 3: gradients are sent [in 4 bits](fewer-bytes.md)", auto=True),
    honoured(_LOCO + "err_beta", "with this section, quantised gradients get error feedback; the decay of that error"),
    honoured(_LOCO + "reset_T", "the error starts from zero again after so many optimizer steps"),
    honoured(Z + "zero_hpz_partition_size", _SECONDARY),
    honoured(Z + "mics_shard_size", _HYBRID),
    honoured(Z + "gather_16bit_weights_on_model_save", "stage 3: let `save_16bit_model` gather the model", auto=True),
    honoured(Z + "load_from_fp32_weights", "false: a load rebuilds the masters from the 16-bit weights"),
    honoured(Z + "sub_group_size", "most elements in one window of an offloaded step", auto=True),
    honoured(_OPTIMIZER + "device", "where masters, optimizer state and reduced gradients are kept", auto=True),
    honoured(_OPTIMIZER + "nvme_path", _NVME_PATH, auto=True),
    honoured(_OPTIMIZER + "pin_memory", _PIN, auto=True),
    honoured(_OPTIMIZER + "ratio", "the part of the state that is offloaded", auto=True),
    honoured(_OPTIMIZER + "buffer_count", "windows that are in memory at one time", auto=True),
    honoured(_OPTIMIZER + "pipeline_read", "read the next window during the update"),
    honoured(_OPTIMIZER + "pipeline_write", "write the last window during the update"),
    honoured(_OPTIMIZER + "super_offload", "the host updates during backward, in spare memory", auto=True),
    honoured(_OPTIMIZER + "cpuadam_cores_perc", "the share of torch's threads for `super_offload`", auto=True),
    honoured(Z + "reflow", "as `super_offload`, on `num_threads` threads. Its other keys are named", auto=True),
    honoured(_PARAM + "device", "stage 3: where each rank's part of the weights is kept", auto=True),
    honoured(_PARAM + "nvme_path", _NVME_PATH, auto=True),
    honoured(_PARAM + "pin_memory", _PIN, auto=True),
    honoured(_PARAM + "max_in_cpu", "with `nvme`, so many elements of each rank stay in host memory", auto=True),
    honoured("aio.block_size", "bytes in one read or write of the disk", auto=True),
    honoured("aio.queue_depth", "reads and writes in flight", auto=True),
    honoured("aio.intra_op_parallelism", "threads that read and write", auto=True),
    honoured("checkpoint.use_node_local_storage", "ranks need not share a file system"),
    honoured("checkpoint.load_universal", "with no tag, load the one that `latest_universal` names"),
    honoured("wall_clock_breakdown", "time forward, backward, step and the waits for communication"),
    honoured("memory_breakdown", "log the memory in use after each phase"),
    honoured("dump_state", "log the settings in effect at start-up"),
    honoured("log_level", "the level of the logger `shardwise`; unset, it is left as it is", auto=True),
    honoured(
        "disable_python_gc",
        "no automatic [garbage collection](helpers.md#the-process) while the engine lives",
        auto=True,
    ),
    honoured(
        "deterministic_mode",
        "torch uses only [deterministic algorithms](helpers.md#the-process), and no TF32",
        auto=True,
    ),
    honoured("tensorboard.enabled", "write metrics for TensorBoard"),
    honoured("tensorboard.output_path", _OUTPUT_PATH, text=True),
    honoured("tensorboard.job_name", _JOB_NAME, text=True),
    honoured("csv_monitor.enabled", "write metrics to CSV files"),
    honoured("csv_monitor.output_path", _OUTPUT_PATH, text=True),
    honoured("csv_monitor.job_name", _JOB_NAME, text=True),
    honoured("wandb.enabled", "send metrics to Weights & Biases"),
    honoured("wandb.group", "the run's group", text=True),
    honoured("wandb.team", "the run's entity", text=True),
    honoured("wandb.project", "the run's project", text=True),
    honoured("flops_profiler.enabled", "print one step's [FLOPs by module](monitoring.md#flops-by-module)", auto=True),
    honoured("flops_profiler.profile_step", "the number of updates before that step"),
    honoured("flops_profiler.recompute_fwd_factor", "how many forward passes the printed rates add to backward"),
    honoured("flops_profiler.module_depth", "how many levels of modules are summed up; -1 means all"),
    honoured("flops_profiler.top_modules", "how many kinds of module are named at each level"),
    honoured("flops_profiler.detailed", "also print every module"),
    honoured("flops_profiler.output_file", "write to this file, and not to standard output", text=True),
    honoured(
        "comms_logger.enabled", "time [collectives](monitoring.md#collectives) for `comm.log_summary()`", auto=True
    ),
    honoured("comms_logger.verbose", "log each as it ends"),
    honoured("comms_logger.prof_all", "time all of them"),
    honoured("comms_logger.prof_ops", "or else those with these names", auto=True),
    honoured("comms_logger.debug", "add to each name who asked for it"),
    honoured("compile.deepcompile", "`engine.compile()` schedules communication; see [Compiling](compile.md)"),
    honoured("compile.free_activation", "free large saved activations right after their last use"),
    honoured("compile.free_activation_threshold", "the bytes from which an activation counts as large"),
    honoured("compile.offload_activation", "keep on the host the saved activations that the budget has no room for"),
    honoured("compile.offload_activation_pin_memory", _PIN),
    honoured("compile.offload_opt_states", "keep on the host the optimizer state that the budget has no room for"),
    honoured("compile.offload_parameters", "keep stage 3 shards on the host, as `offload_param` does"),
    honoured("compile.double_buffer", "fill one gradient buffer while another is reduced"),
    honoured("compile.symmetric_memory", "gather through torch's symmetric memory, on the GPUs of one host"),
    honoured("compile.debug_log", "write graphs, plans and pictures into `compile_log/`"),
    honoured("compile.sync_before_reduce", "wait for the device and all collectives before a reduction"),
    honoured("compile.sync_after_reduce", "the same after a reduction"),
    honoured("compile.sync_before_allgather", "the same before a gather"),
    honoured("compile.sync_after_allgather", "the same after a gather"),
    honoured(
        "shardwise.memory_budget",
        'what a rank may use, such as `"60GB"`, `"min"` or `"auto"`; see [the memory budget](memory.md)',
        text=True,
    ),
    honoured(
        "shardwise.compile_memory_budget", "bytes that a compiled rank may use; 0 means 90% of what it could have"
    ),
    honoured("shardwise.optimizer_state", 'keep [the moments](optimizer-state.md) in `"fp32"`, `"bf16"` or `"8bit"`'),
    honoured("shardwise.reduce_after_backward", "keep whole gradients until backward ends, then reduce them"),
    honoured("shardwise.async_save", "`save_checkpoint` returns once the state is copied to host memory"),
    honoured("shardwise.keep_last_checkpoints", "after a save, remove all but so many in its folder; 0 keeps all"),
    honoured("shardwise.save_on_signal", "the folder in which [a signal](preemption.md) has all ranks save and exit"),
    honoured("shardwise.allow_pickle", "load pickled objects from checkpoints, which can run any code"),
    honoured("shardwise.tokens", 'the length of a sequence, so that `"stage": "auto"` can count activations'),
    honoured("shardwise.device_memory", 'what `"stage": "auto"` may use on each rank, such as `"40GB"`', auto=True),
    honoured("shardwise.peak_tflops", "one device's peak, for the [MFU](monitoring.md#tokens-a-second-and-mfu)"),
    honoured("shardwise.profile", 'write [a report](profile.md) of a few steps to this page, such as `"run.html"`'),
    honoured("shardwise.profile_after", "the step after which the profile begins"),
    honoured("shardwise.profile_steps", "how many steps the profile times"),
    honoured("shardwise.strict", "an unknown key is an error"),
)

_TUNING = (
    key(Z + "contiguous_gradients", TUNING, _BUCKETS),
    key(Z + "reduce_scatter", TUNING, _BUCKETS),
    key(Z + "allgather_partitions", TUNING, _BUCKETS),
    key(Z + "use_multi_rank_bucket_allreduce", TUNING, _BUCKETS),
    key(Z + "use_all_reduce_for_fetch_params", TUNING, _BUCKETS),
    key(Z + "allgather_sequential", TUNING, _BUCKETS),
    key(Z + "parameter_alignment", TUNING, _BUCKETS),
    key("disable_allgather", TUNING, _BUCKETS),
    key(Z + "mics_hierarchical_params_gather", TUNING, _ONCE_PER_HOST),
    key(Z + "round_robin_gradients", TUNING, "each rank owns an equal part of every buffer"),
    key(Z + "module_granularity_threshold", TUNING, "parameters are always gathered by whole blocks", Size),
    section(Z + "leaf_module", TUNING, "ranks may take different branches", "classes names name_suffixes", switch=None),
    key(Z + "ignore_unused_parameters", TUNING, "unused parameters are always allowed"),
    key(Z + "compute_grad_norm", TUNING, "the norm comes with the check for non-finite gradients"),
    key(Z + "memory_efficient_linear", TUNING, "autograd never keeps a released weight in memory"),
    key(Z + "override_module_apply", TUNING, "tunes DeepSpeed's patching of modules"),
    key(Z + "legacy_stage1", TUNING, "there is one implementation of every stage"),
    key(Z + "log_trace_cache_warnings", TUNING, "there is no trace cache to warn of"),
    key(Z + "retain_gpu_grad_partition_until_step", TUNING, "reduced gradients go where the optimizer's state is"),
    key(Z + "save_muon_momentum_buffer_in_memory", TUNING, "Muon's momentum goes where all optimizer state is"),
    key("checkpoint.tag_validation", TUNING, "ranks must always give the same tag", Any, off=()),
    section("checkpoint.parallel_write", TUNING, "all ranks always share the writing", "pipeline_stage", switch=None),
    *(key(f"tensor_parallel.{name}", TUNING, _OWN_LAYERS, Any, ()) for name in _TENSOR_TUNING.split()),
    *(key(f"expert_parallel.{name}", TUNING, _OWN_LAYERS, Any, ()) for name in _EXPERT_TUNING.split()),
    *(key(f"pipeline.{name}_partitioned", TUNING, "activations travel whole", Any, ()) for name in ("pipe", "grad")),
    key("pipeline.use_reentrant", TUNING, "recomputation is never reentrant", Any, ()),
    key("elasticity.min_time", TUNING, "it is a hint for a scheduler", Amount, off=(0,)),
    key(Z + "elastic_checkpoint", TUNING, _CHECKPOINTS),
    key(Z + "pipeline_loading_checkpoint", TUNING, _CHECKPOINTS),
    key("bf16.check_grad_overflow", TUNING, "non-finite gradients are always checked for"),
    key("optimizer.legacy_fusion", TUNING, "there is one fused update"),
    key("zero_force_ds_cpu_optimizer", TUNING, "no optimizer is turned down for being the caller's own"),
    key("vocabulary_size", TUNING, "DeepSpeed only warns when it is no multiple of 8", Count),
    key("seq_parallel_communication_data_type", TUNING, "gradients travel in `communication_data_type`", Dtype),
    key("data_parallel_size", TUNING, "it follows from the number of ranks", PositiveCount),
    section("timers", TUNING, "tunes DeepSpeed's throughput timer", "throughput", switch=None),
    key("aio.single_submit", TUNING, _AIO),
    key("aio.overlap_events", TUNING, _AIO),
    key(_OPTIMIZER + "fast_init", TUNING, "offloaded state is always made in place"),
    key(_PARAM + "buffer_count", TUNING, _GATHER_BUFFERS, Count),
    key(_PARAM + "buffer_size", TUNING, _GATHER_BUFFERS, Size),
)

_NO_EFFECT = (
    key("aio.use_gds", NO_EFFECT, "GPUDirect Storage is not used"),
    section(Z + "zenflow", NO_EFFECT, "every gradient is applied at every step", switch=None),
    key(
        "torch_autocast.lower_precision_safe_modules",
        NO_EFFECT,
        "communication_data_type chooses the dtype in which all gradients travel",
        list[str],
        off=([],),
    ),
    key(Z + "enable_sanity_checks", NO_EFFECT, "no extra checks are run"),
    *(key(f"tensor_parallel.{name}", NO_EFFECT, _OWN_PLAN, Any, ()) for name in _TENSOR_PLANS.split()),
    *(key(f"expert_parallel.{name}", NO_EFFECT, _OWN_ROUTER, Any, ()) for name in _ROUTING.split()),
    key("pipeline.seed_layers", NO_EFFECT, "give it to `PipelineModule` itself", Any, (False,)),
    key("compile.autoep_non_moe", NO_EFFECT, "`engine.compile()` compiles the layers with their experts"),
    key(
        "compile.passes",
        NO_EFFECT,
        "passes follow from the stage; autosp and autotp are missing",
        list[str],
        ([], ["z1"], ["z3"]),
    ),
    key("compile.enabled", NO_EFFECT, "call `engine.compile()`"),
    key("compile.disable", NO_EFFECT, "the model is compiled if the script calls `engine.compile()`"),
    key("compile.backend", NO_EFFECT, "pass it to `engine.compile()`", str, ("inductor",)),
    key("compile.kwargs", NO_EFFECT, "pass them to `engine.compile()`", Any, ({},)),
    key("compile.keep_int_input_tensors", TUNING, "the profiler measures real steps"),
    key("compile.keep_all_input_tensors", TUNING, "the profiler measures real steps"),
    section(
        "activation_checkpointing",
        NO_EFFECT,
        "only checkpointing.configure reads it, and of its options honours cpu_checkpointing",
        switch=None,
        partition_activations=bool,
        cpu_checkpointing=bool,
        contiguous_memory_optimization=bool,
        number_checkpoints=Count,
        synchronize_checkpoint_boundary=bool,
        profile=bool,
    ),
    section("checkpoint.writer", NO_EFFECT, "there is one writer; see shardwise.async_save", switch=None),
    key("checkpoint.checkpoint_serialization", NO_EFFECT, "checkpoints are always written", off=(True,)),
    section("nebula", NO_EFFECT, "nothing is saved through Nebula"),
    section("datastates_ckpt", NO_EFFECT, "nothing is saved through DataStates", switch=None),
    section(
        "comet",
        NO_EFFECT,
        "nothing is sent to Comet; use tensorboard, csv_monitor or wandb",
        "samples_log_interval project workspace api_key experiment_name experiment_key online mode",
    ),
    section("autotuning", NO_EFFECT, "the config runs as written, with no search"),
    section("sparse_attention", NO_EFFECT, "the model's attention layers are left as they are", switch=None),
    section("eigenvalue", NO_EFFECT, "no eigenvalues are computed"),
)

_REFUSED = (
    key("expert_parallel.expert_tensor_parallel_size", REFUSED, "an expert is never split; remove it", Count, (0, 1)),
    section("hybrid_engine", REFUSED, "the hybrid engine is not supported; remove it and generate with the model"),
    section("amp", REFUSED, "Apex AMP is not supported; enable bf16 or fp16 instead"),
    key(
        "managed_gradient_accumulation",
        REFUSED,
        "false is not supported; remove the key and call set_gradient_accumulation_boundary() to choose when to step",
        off=(True,),
    ),
    key(
        "gradient_allreduce_op",
        REFUSED,
        "gradients are always averaged; remove the key and multiply the loss by the number of ranks to get a sum",
        _ReduceOp,
        off=("mean",),
    ),
    section("data_efficiency", REFUSED, _NO_CURRICULUM),
    section("curriculum_learning", REFUSED, _NO_CURRICULUM),
    section("progressive_layer_drop", REFUSED, "no layers would be dropped; remove the section to train all of them"),
    section("compression_training", REFUSED, _NO_QUANTISING, switch=None),
    section("quantize_training", REFUSED, _NO_QUANTISING),
    section("quantization", REFUSED, _NO_QUANTISING, switch=None),
    section("weight_quantization", REFUSED, _NO_QUANTISING, switch=None),
)

RULES: Mapping[str, Rule] = MappingProxyType({rule.path: rule for rule in _HONOURED + _TUNING + _NO_EFFECT + _REFUSED})
