"""What a face calls the things that the core's messages name."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Wording:
    """A message that names a cure takes it from here. The defaults are the trainer's own names."""

    save: str = "save"
    load: str = "load"
    train: str = "model.train()"
    auto_stage: str = 'stage="auto"'
    tokens: str = "tokens"
    device_memory: str = "device_memory"
    budget: str = "memory_budget"
    autocast: str = "autocast"
    model_call: str = "model(...)"
    sparse_embeddings: str = "sparse_embeddings"
    wait_for_save: str = "wait_for_save"
    reload_states: str = "reload_states()"
    loading_other_files: str = "For the files of a checkpoint, call load."
    not_strict: str = "strict=False"
    without_optimizer: str = "optimizer=False"
    without_scheduler: str = "scheduler=None"
    background_save: str = "Saving in the background"
    save_on_signal: str = "Checkpoints.save_on_signal"
    true: str = "True"
    cuda_graph: str = "cuda_graph"
    update_in_backward: str = "offloading.update_in_backward"
    optimizer_state: str = "optimizer_state"
    without_masters: str = 'master_weights="none"'
    vouch: str = "pass element_wise=True"
    keeping_gradients_needs: str = "the optimizer's state"
    closed: str = "This optimizer's model is no longer trained here. Shard it again."

    # For the advice of a profile.
    stage: str = "stage"
    larger_batch: str = "a larger batch"
    reuse_distance: str = "max_reuse_distance"
    max_live: str = "max_live"
    overlap: str = "overlap"
    wire_dtype: str = "reduce_dtype"
    shard_groups: str = "a mesh of (replicate, shard)"
    offloaded_state: str = "offload_optimizer"

    # Changes that save memory.
    set_stage: str = "stage={}"
    set_budget: str = 'memory_budget="{}"'
    set_optimizer_offload: str = 'offload_optimizer="cpu"'
    set_parameter_offload: str = 'offload_params="cpu"'
    keep_no_weights: str = "max_reuse_distance=0"

    # About compiling.
    scheduling: str = "Compile.schedule_communication"
    turn_on_scheduling: str = "Compile(schedule_communication=True)"
    compile_options: str = "torch.compile's arguments"
    gather_pass: str = "gather_and_release"
    memory_budget: str = "Compile.memory_budget"
    symmetric_memory: str = "Compile.symmetric_memory"
    offload_optimizer: str = "Compile.offload_optimizer"
    offload_activations: str = "Compile.offload_activations"
