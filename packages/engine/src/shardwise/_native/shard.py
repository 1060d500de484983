"""The one line that shards a plain PyTorch loop."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from shardwise._core._torch_private import uncompiled
from shardwise._core.distributed import start_distributed
from shardwise._core.settings import (
    Checkpoints,
    Compile,
    LossScale,
    MasterForm,
    Offloading,
    OptimizerStateForm,
    Precision,
    Settings,
    Step,
    Telemetry,
)
from shardwise._core.trainer import trained_parameters
from shardwise._core.updater import optimizer_lines
from shardwise._native import earlier, idle, keywords
from shardwise._native.keywords import WORDING, checked, checked_dtype
from shardwise._native.model import Binding, NativeModel
from shardwise._native.optimizer import NativeOptimizer, check_optimizer, twin_of
from shardwise._native.other_optimizers import watch
from shardwise._native.splitting import Splitting, checked_sizes
from shardwise._planner import layouts
from shardwise._planner.budget import Budget, as_built
from shardwise._planner.candidates import SearchSpace
from shardwise._planner.choice import choose
from shardwise._planner.optimizers import PlannedOptimizer
from shardwise._planner.out_of_memory import ExplainingTrainer
from shardwise._planner.workload import Workload
from shardwise._profile import recording
from shardwise_comm import Mesh
from shardwise_parallel import Layout, PlannedStage, stage_of
from shardwise_zero_partition import FusedUpdate, Options, Quantise

Model = TypeVar("Model", bound=nn.Module)
Stepper = TypeVar("Stepper", bound=Optimizer | None)


def shard(
    model: Model,
    optimizer: Stepper = None,  # type: ignore[assignment]
    *,
    stage: int | Literal["auto"] = 3,
    mesh: DeviceMesh | None = None,
    tensor_parallel: int = 1,
    sequence_parallel: int = 1,
    expert_parallel: int = 1,
    pipeline_stages: int = 1,
    split_vocabulary: bool = False,
    min_shard_size: int = 100_000,
    dtype: torch.dtype | None = None,
    grad_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    quantise: bool | Quantise = False,
    buffer_dtype: torch.dtype | None = None,
    cast_inputs: bool = True,
    autocast: torch.dtype | None = None,
    loss_scale: float | LossScale | None = None,
    optimizer_state: OptimizerStateForm = "fp32",
    master_weights: MasterForm = "split",
    offload_optimizer: Literal["cpu", "nvme"] | None = None,
    offload_params: Literal["cpu", "nvme"] | None = None,
    offload_path: str | os.PathLike[str] | None = None,
    offloading: Offloading | None = None,
    compile: bool | Compile = False,
    compile_options: Mapping[str, Any] | None = None,
    compile_schedule: Iterable[Any] | None = None,
    max_norm: float = 0.0,
    skip_non_finite: bool = False,
    fused: bool = True,
    element_wise: bool = False,
    cuda_graph: bool = False,
    experts: Mapping[Tensor, dist.ProcessGroup] | None = None,
    uncounted: Collection[Tensor] = (),
    checkpoints: Checkpoints | None = None,
    telemetry: Telemetry | None = None,
    batch_size: int = 1,
    tokens: int | None = None,
    device_memory: int | str | None = None,
    memory_budget: int | str | None = None,
    **tuning: Any,
) -> tuple[Model, Stepper]:
    """Shard a model and its optimizer in place, and keep the training loop as it is. Every rank must call it.

    The model moves to this rank's device, and starts from the first rank's values. torch.distributed is started if it
    is not running. Afterwards `p.grad` is the mean gradient over the ranks. docs/shard.md has the details.

    Args:
        model: The model to shard. It may be on the meta device.
        optimizer: A torch optimizer on the model's parameters, or None for a model that is not trained.
        stage: 1 shards the optimizer's state, 2 the gradients too, and 3 the parameters too. "auto" chooses.
        mesh: The ranks to shard over, as one axis or as (replicate, shard). By default, all ranks.
        tensor_parallel: How many ranks split the linear layers, by the model's `tp_plan`. See `data_share`.
        sequence_parallel: How many ranks split the tokens of a batch, in a decoder of Transformers.
        expert_parallel: How many ranks share out the experts of each layer, by the `ep_plan`.
        pipeline_stages: How many stages share out the layers, by the `pp_plan`. See `forward_backward`.
        split_vocabulary: Whether `tensor_parallel` splits the embedding and the output head too.
        min_shard_size: At stage 3, a parameter with fewer elements stays whole.
        dtype: Weights are cast to this. 16-bit ones get fp32 masters.
        grad_dtype: The dtype of gradients and their sums. By default that of the weights.
        reduce_dtype: The dtype in which gradients travel between ranks.
        quantise: At stage 3, send weights in 8 bits and gradients in 4. docs/fewer-bytes.md has the details.
        buffer_dtype: Floating-point buffers are cast to this.
        cast_inputs: Whether the model's floating-point inputs are cast to `dtype`.
        autocast: The model's forward runs under `torch.autocast` with this dtype.
        loss_scale: A fixed scale, or how it changes. With fp16 it is dynamic by default. See `scale_loss`.
        optimizer_state: How a fused step keeps the moments. docs/optimizer-state.md compares the forms.
        master_weights: "split" keeps only the 16 bits that a bf16 weight lacks. "none" rounds weights stochastically.
        offload_optimizer: Where masters, optimizer state and gradients are kept, if not on the device.
        offload_params: Where the shards of the weights are kept at stage 3, if not on the device.
        offload_path: The folder for "nvme".
        offloading: Every setting of offload, in place of the three above.
        compile: Compile the model, with passes that schedule its communication.
        compile_options: Arguments of `torch.compile`, such as "backend" and "mode".
        compile_schedule: Pairs of a step and the passes that apply from it on, in place of the default passes.
        max_norm: The step clips the gradients to this norm. 0 does not clip.
        skip_non_finite: Skip a step whose gradients are not finite. A loss scale always does.
        fused: Whether our kernels do the step of torch's Adam and AdamW, and of `shardwise.ops`' optimizers.
        element_wise: Promise that an unknown optimizer updates each element by itself, so its state is sharded.
        cuda_graph: Replay a fused step as one CUDA graph.
        experts: For each parameter that differs among the ranks, the process group of those that hold it.
        uncounted: Parameters that another model-parallel rank counts in the norm for `max_norm`.
        checkpoints: How `save` and `load` work.
        telemetry: What the first rank logs and writes.
        batch_size: The samples in one rank's forward pass, for "auto" and for telemetry.
        tokens: The length of a sample, for "auto".
        device_memory: What "auto" may use, in bytes or as "60GB". By default, what is free.
        memory_budget: What a rank may use: bytes, "60GB", "min" or "auto". Activations are recomputed to fit it,
            and what it leaves over keeps weights and gradients whole through a step, so that less is sent.
        tuning: Further keywords that tune the communication, which docs/shard.md lists.

    Returns:
        The same two objects.

    Raises:
        TypeError: An argument is unknown, or of the wrong kind.
        ValueError: A value is out of range, or the model or the optimizer cannot be sharded or split.
        RankError: The ranks have different models, optimizers or keywords.
    """
    uncounted = tuple(uncounted)
    given = idle.given_keywords(shard, locals())
    if not isinstance(model, nn.Module):
        raise TypeError(f"shard() takes a torch.nn.Module first, and got a {type(model).__name__}.")
    if optimizer is not None:
        check_optimizer(optimizer)
    module = uncompiled(model)
    if compile and module is not model:
        raise ValueError("The model comes from torch.compile already. Pass the plain model, or leave out compile.")
    if (built := stage_of(module)) is not None and built.axis.size > 1 and not isinstance(built, PlannedStage):
        raise ValueError(
            "shard() cannot run a PipelineModule. Give it to shardwise.initialize, or give shard() a whole model "
            "with a pp_plan, and pipeline_stages."
        )
    params = [*module.parameters(), *(() if optimizer is None else trained_parameters(optimizer))]
    keywords.check_members(params, experts=experts or (), uncounted=uncounted)
    if mesh is not None and not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, as init_device_mesh gives, and is {mesh!r}.")
    keywords.check_switches(
        cast_inputs=cast_inputs,
        skip_non_finite=skip_non_finite,
        fused=fused,
        element_wise=element_wise,
        cuda_graph=cuda_graph,
        split_vocabulary=split_vocabulary,
    )
    is_auto = stage == "auto"
    sizes = checked_sizes(
        given | ({'stage="auto"'} if is_auto else set()),
        tensor_parallel=tensor_parallel,
        sequence_parallel=sequence_parallel,
        expert_parallel=expert_parallel,
        pipeline_stages=pipeline_stages,
    )
    if not is_auto and (type(stage) is not int or not 0 <= stage <= 3):
        raise ValueError(f'stage is {stage!r}. Choose 0, 1, 2, 3 or "auto".')
    offloading = keywords.to_offloading(offload_optimizer, offload_params, offload_path, offloading)
    options = Options(
        stage=3 if is_auto else int(stage),
        dtype=checked_dtype("dtype", dtype),
        accumulate_dtype=checked_dtype("grad_dtype", grad_dtype),
        wire_dtype=checked_dtype("reduce_dtype", reduce_dtype),
        quantise=keywords.to_quantise(quantise),
        resident_size=max(checked("min_shard_size", min_shard_size, int) - 1, 0),
        fixed_gradients=cuda_graph,
    )
    settings = Settings(
        sharding=keywords.tuned(options, tuning, offloading),
        precision=Precision(
            buffer_dtype=checked_dtype("buffer_dtype", buffer_dtype),
            input_dtype=dtype if cast_inputs else None,
            autocast=checked_dtype("autocast", autocast),
            loss_scale=keywords.to_loss_scale(loss_scale, (dtype, autocast)),
            optimizer_state=keywords.chosen("optimizer_state", optimizer_state, get_args(OptimizerStateForm)),
            master_weights=keywords.chosen("master_weights", master_weights, get_args(MasterForm)),
        ),
        offload=offloading,
        step=Step(
            max_norm=checked("max_norm", max_norm, float),
            skip_non_finite=skip_non_finite,
            element_wise=element_wise,
            cuda_graph=cuda_graph,
        ),
        compile=keywords.to_compile(compile),
        checkpoints=checked("checkpoints", checkpoints or Checkpoints(), Checkpoints),
        telemetry=keywords.to_telemetry(telemetry),
        memory_budget=keywords.to_budget(memory_budget),
    )
    batch_size = checked("batch_size", batch_size, int)
    memory = keywords.to_size("device_memory", device_memory)
    late_state = earlier.state_for_meta(optimizer)

    start_distributed()
    roles = Mesh.over() if mesh is None else Mesh(mesh)
    splitting = Splitting(Layout(**sizes)) if sizes else None
    is_fused = fused and optimizer is not None and FusedUpdate.accepts(optimizer)
    gradients = earlier.gradients_of(params)
    if gradients and sizes.keys() - {"sequence"}:
        raise ValueError("The model has gradients, which a split would lose. Call model.zero_grad() before shard().")
    caveats: Sequence[str] = ()
    planned = PlannedOptimizer()
    if optimizer is not None and (is_auto or memory_budget is not None):
        planned = PlannedOptimizer.like(optimizer, fused=is_fused, element_wise=element_wise)
    if is_auto:
        folder = None if offload_path is None else os.fspath(offload_path)
        space = dataclasses.replace(SearchSpace.around(settings), default_path=folder)
        settings, caveats, _ = choose(
            module,
            planned,
            space,
            roles,
            batch_size=batch_size,
            tokens=tokens,
            micro_batches=None,
            device_memory=memory,
            wording=WORDING,
        )
    settings = idle.without_idle_offload(settings, optimizer)
    roles.data.agree("keywords of shard()", _describe(settings, optimizer, is_fused, bool(compile)))
    workload = None
    if settings.memory_budget is not None:
        cuts = layouts.Splitting(layouts.Sizes(**sizes), head=split_vocabulary, embedding=split_vocabulary)
        # The loop may accumulate, and gradients then stay through the forward pass.
        workload = as_built(Workload(module, optimizer=planned, micro_batches=max(2, pipeline_stages), splitting=cuts))
    if splitting is not None:
        roles.data.agree("keywords of shard()", [str(settings.sharding), f"split_vocabulary={split_vocabulary}"])
        splitting.split(module, optimizer, settings, fused=is_fused, head=split_vocabulary, embedding=split_vocabulary)
        late_state = earlier.state_for_meta(optimizer)  # In the shapes of the slices.

    trainer = ExplainingTrainer(
        module,
        None if optimizer is None else twin_of(optimizer, without=late_state),
        settings,
        roles if splitting is None else splitting.mesh,
        experts=_expert_meshes(experts, roles) if splitting is None else splitting.experts,
        uncounted=uncounted if splitting is None else splitting.uncounted,
        layout=None if splitting is None else splitting.layout,
        fused=is_fused,
        wording=WORDING,
        make_model=NativeModel,
    )
    if splitting is not None:
        splitting.finish(trainer)
    sharers = roles.data if splitting is None else splitting.layout.batches
    binding = Binding(trainer, (sharers.rank, len(sharers.ranks)), compiles=bool(compile))
    if workload is not None:
        Budget(trainer, workload, None if splitting is None else splitting.layout)
    if optimizer is not None:
        NativeOptimizer(optimizer, binding, batch_size)
        optimizer.state.update(late_state)
    binding.model.closing.callback(watch(trainer).close)
    binding.model.closing.callback(trainer.stopping.close)
    earlier.restore_gradients(gradients)
    for note in (*caveats, *idle.idle_notes(given, trainer, is_auto=is_auto, is_fused=is_fused)):
        trainer.warn(note)
    if compile:
        arguments = dict(compile_options or {})
        trainer.compile(arguments.pop("backend", "inductor"), arguments, schedule=compile_schedule)
    trainer.checkpoints.last_step.mark()
    trainer.observer.started()
    recording.start(trainer, knows_samples="batch_size" in given)
    return model, optimizer


def _describe(settings: Settings, optimizer: Optimizer | None, fused: bool, compiles: bool) -> list[str]:
    """What must be alike on all ranks, beyond the model and its sharding. Hosts may keep their disks elsewhere."""
    places = [place and place.device for place in (settings.offload.optimizer, settings.offload.parameters)]
    return [
        str(settings.precision),
        str(settings.step),
        f"offload to {places}",
        f"compile={compiles and settings.compile}",
        f"fused={fused}",
        f"hears signals: {bool(settings.checkpoints.save_on_signal)}",
        f"has a memory_budget: {settings.memory_budget is not None}",
        *optimizer_lines(optimizer),
    ]


def _expert_meshes(experts: Mapping[Tensor, dist.ProcessGroup] | None, mesh: Mesh) -> dict[Tensor, Mesh]:
    if experts is None:
        return {}
    rank_lists = [dist.get_process_group_ranks(group) for group in experts.values()]
    for ranks in rank_lists:
        if not set(ranks) <= set(mesh.data.ranks):
            raise ValueError(f"Ranks {ranks} share an expert, but are not all in the data-parallel {mesh.data.ranks}.")
    return dict(zip(experts, mesh.submeshes(rank_lists), strict=True))
