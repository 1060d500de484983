"""Let Accelerate see CPU ranks and split models, and keep it from overwriting what a config asks to be printed."""

from __future__ import annotations

import copy
import functools
import sys
from typing import Any

import torch.distributed as dist

from shardwise._deepspeed.shim import _trl
from shardwise_parallel import cuts_of, stage_of


def adapt() -> None:
    """Call this once the ranks run. Accelerate starts them before it reads a Trainer's config."""
    _note_backend()
    if plugin_class := getattr(sys.modules.get("accelerate.utils.dataclasses"), "DeepSpeedPlugin", None):
        _keep_steps_per_print(plugin_class)
    if accelerator_class := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        _count_tensor_groups_once(accelerator_class)
        _refuse_loaders_of_pipelines(accelerator_class)


def adapt_to_splitting() -> None:
    """Call this when a model has been split."""
    if accelerator_class := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        _save_whole_models(accelerator_class)


@functools.cache
def _save_whole_models(accelerator_class: Any) -> None:
    """Below stage 3, `get_state_dict` knows nothing of split experts, and would give rank 0's to be saved as all."""
    original = accelerator_class.get_state_dict

    @functools.wraps(original)
    def get_state_dict(accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        gather = getattr(model, "_consolidated_16bit_state_dict", None)
        if gather is not None and model.zero_optimization_stage() < 3 and (cuts_of(model) or stage_of(model)):
            return gather()
        return original(accelerator, model, *args, **kwargs)

    accelerator_class.get_state_dict = get_state_dict


@functools.cache
def _refuse_loaders_of_pipelines(accelerator_class: Any) -> None:
    original = accelerator_class.prepare_data_loader

    @functools.wraps(original)
    def prepare_data_loader(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        config = getattr(accelerator.deepspeed_plugin, "deepspeed_config", {})
        if isinstance(stages := (config.get("pipeline") or {}).get("stages"), int) and stages > 1:
            raise ValueError(
                f"pipeline.stages is {stages}, but Trainer and Accelerate give each rank other batches, and the stages "
                "need the same. Leave it out, or train with shardwise.initialize and engine.train_batch()."
            )
        return original(accelerator, *args, **kwargs)

    accelerator_class.prepare_data_loader = prepare_data_loader


@functools.cache
def _count_tensor_groups_once(accelerator_class: Any) -> None:
    """The ranks of a tensor group have the same samples, so predictions and metrics would have each several times."""
    begin, original = accelerator_class.__init__, accelerator_class.gather_for_metrics

    @functools.wraps(begin)
    def begin_and_tell_trl(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        begin(accelerator, *args, **kwargs)
        config = getattr(accelerator.deepspeed_plugin, "deepspeed_config", {})
        if (config.get("tensor_parallel") or {}).get("autotp_size") not in (None, 0, 1):
            _trl.adapt_to_tensor_groups()

    @functools.wraps(original)
    def gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        mesh = vars(accelerator.state).get("ds_device_mesh")  # By this it has shared out the data.
        if mesh is None:
            return original(accelerator, input_data, use_gather_object)
        size, each = mesh.size(), sys.modules["accelerate.utils.operations"].recursively_apply
        try:
            each(lambda x: x, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object:
            return original(accelerator, [] if accelerator.process_index % size else input_data, True)

        def of_first_ranks(rows: Any) -> Any:
            by_rank = rows.unflatten(0, (accelerator.num_processes, len(rows) // accelerator.num_processes))
            return by_rank[::size].flatten(0, 1)

        view = copy.copy(accelerator)
        view.gather = lambda data: each(of_first_ranks, accelerator.gather(data))
        return original(view, input_data)

    accelerator_class.__init__ = begin_and_tell_trl
    accelerator_class.gather_for_metrics = gather_for_metrics


def _note_backend() -> None:
    """Name the running backend to a `PartialState` that is being built for DeepSpeed and has found none.

    Accelerate knows no backend for DeepSpeed on CPUs. It starts the ranks through `deepspeed.comm` all the same, but
    then counts one process, so that every rank would read the same data and write the same files.
    """
    partial_state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    state = getattr(partial_state, "_shared_state", None)
    if isinstance(state, dict) and state.get("backend", "") is None and "num_processes" not in state:
        state["backend"] = str(dist.get_backend())


@functools.cache
def _keep_steps_per_print(plugin_class: Any) -> None:
    """A plugin sets it to infinity. That drops the progress lines, and has the breakdowns logged at every update."""
    finish = plugin_class.__post_init__

    @functools.wraps(finish)
    def finish_and_restore(plugin: Any) -> None:
        asked = getattr(plugin.hf_ds_config, "config", {}).get("steps_per_print")
        finish(plugin)
        if asked is not None:
            plugin.deepspeed_config["steps_per_print"] = asked

    plugin_class.__post_init__ = finish_and_restore
