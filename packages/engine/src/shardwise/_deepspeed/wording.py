"""DeepSpeed's names for what the core's messages mention."""

from shardwise._core.wording import Wording

WORDING = Wording(
    save="save_checkpoint",
    load="load_checkpoint",
    train="engine.train()",
    auto_stage='"stage": "auto"',
    tokens="shardwise.tokens",
    device_memory="shardwise.device_memory",
    autocast="torch_autocast",
    model_call="engine(...)",
    sparse_embeddings="sparse_gradients",
    wait_for_save="wait_for_checkpoint",
    reload_states="engine.reload_states()",
    loading_other_files="For DeepSpeed's files, call engine.load_checkpoint.",
    not_strict="load_module_strict=False",
    without_optimizer="load_optimizer_states=False",
    without_scheduler="load_lr_scheduler_states=False",
    background_save="async_save",
    vouch='set "zero_allow_untested_optimizer"',
    cuda_graph="graph_harvesting",
    keeping_gradients_needs="the optimizer's state and the same gradient_accumulation_steps",
    closed="This optimizer's engine was destroyed. Call initialize again.",
    scheduling="DeepCompile",
    turn_on_scheduling='"compile": {"deepcompile": true} in the config',
    compile_options="compile_kwargs",
    gather_pass="zero3_compile",
    memory_budget="shardwise.compile_memory_budget",
    symmetric_memory="compile.symmetric_memory",
    offload_optimizer="compile.offload_opt_states",
    offload_activations="compile.offload_activation",
)
