"""Plan the split of a model, and then make it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise_comm import connect
from shardwise_parallel._agreement import SameBatch, SameGradient
from shardwise_parallel._collectives import from_first
from shardwise_parallel._cuts import Cut, cuts_of, record
from shardwise_parallel._experts import plan_experts
from shardwise_parallel._layout import Axis, Layout
from shardwise_parallel._pipeline import PlannedStage
from shardwise_parallel._plans import Changes, down_to, has_forward
from shardwise_parallel._stage import Stage, stage_of
from shardwise_parallel._stage_plan import Partition, Placement, plan_stages
from shardwise_parallel._tensor import TensorPlanner, refuse_late_adapters, summed_parameters


def plan_split(
    model: nn.Module, layout: Layout, *, head: bool = False, embedding: bool = False, partition: Partition = "best"
) -> Split:
    """Find out how a model is to be split, and change nothing. Every rank must call it.

    Args:
        model: It, or a module inside it, has a plan for each axis: `tp_plan`, `ep_plan` and `pp_plan`. It may be split
            already, on this layout.
        layout: The ranks.
        head: Whether tensor parallelism splits what `get_output_embeddings()` gives.
        embedding: The same for `get_input_embeddings()`. If the two are tied, either flag splits both.
        partition: What the stages of a pipeline have about equally much of: "uniform" layers, "parameters", or for
            "best" the parameters outside the first stage's embedding tables, which is about their work.

    Raises:
        ValueError: Something cannot be split. The message names it.
        RankError: The ranks have different models.
    """
    changes = Changes()
    named = dict(model.named_parameters())
    earlier = cuts_of(model)
    stage = stage_of(model)
    shapes = {name: earlier[param].shape if param in earlier else tuple(param.shape) for name, param in named.items()}
    lines = [f"{name} {shapes[name]} {param.dtype}" for name, param in named.items()]
    connect().agree("models", lines if stage is None else ["a stage of a pipeline"])
    if earlier or stage is not None:
        _require_layout(earlier.values(), stage, layout)
        refuse_late_adapters(model)
        return Split(model, layout, earlier, changes)  # Its whole parameters may be new, or edited.
    experts = plan_experts(model, layout, changes) if layout.experts.size > 1 else set()
    if layout.tensor.size > 1:
        TensorPlanner(layout.tensor, changes, experts).plan(model, head=head, embedding=embedding)
    placement = plan_stages(model, layout.pipeline.size, partition) if layout.pipeline.size > 1 else None
    for path, module in model.named_modules():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if param in changes.cuts and (module, name) not in changes.cut_by:
                raise ValueError(
                    f"{path}.{name} is tied to a parameter that is split, and has no rule of its own. "
                    "Give the plan one for it, or untie it."
                )
    return Split(model, layout, changes.cuts, changes, placement)


class Split:
    """What `plan_split` has found.

    Attributes:
        cuts: The parameters of which this rank is to keep a slice.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        cuts: dict[Tensor, Cut],
        changes: Changes,
        placement: Placement | None = None,
    ) -> None:
        self.cuts = cuts
        self._model = model
        self._layout = layout
        self._changes: Changes | None = changes  # None once they are made.
        self._placement = placement

    @property
    def takes_values(self) -> bool:
        """Whether `apply` is going to cut or drop any, which must not be on the meta device by then."""
        is_due = self._changes is not None and bool(self._changes.cuts or self._placement)
        return is_due and not self._layout.tensor.is_simulated

    def apply(
        self,
        optimizer: Optimizer | None = None,
        *,
        fetch: Callable[[Tensor], object] | None = None,
        keep: Callable[[str, Tensor], object] | None = None,
    ) -> None:
        """Split the model in place, from the values of each group's first rank. Every rank must call it.

        The parameters stay the same objects. A rank's gradient of an expert sums over the tokens of its whole group.
        Those of other stages leave the model and the optimizer, and lose their memory.

        Args:
            optimizer: One that is built already. Its parameters outside the model and its state are seen to as well.
            fetch: Is called with each parameter that is about to be read, to give one that is sharded its values.
            keep: Is called with its name and with it before the next is fetched, unless it goes to another stage.

        Raises:
            ValueError: A parameter is on the meta device.
        """
        model = self._model
        if self.takes_values and (empty := next((name for name, p in model.named_parameters() if p.is_meta), None)):
            raise ValueError(f"{empty} is on the meta device, and so cannot be split. Give the model its values first.")
        changes = self._changes
        self._changes = None
        if changes is None:
            return
        tensor = self._layout.tensor
        named: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
        for group in () if optimizer is None else optimizer.param_groups:
            named |= {param: "a parameter of the optimizer" for param in group["params"] if param not in named}
        summed = summed_parameters(model) if tensor.size > 1 else set()
        pipeline = self._layout.pipeline
        holders = self._holders(list(named))
        for param, name in named.items():
            cut = changes.cuts.get(param)
            if cut is None and param in self.cuts:  # A slice from an earlier split.
                continue
            is_read = cut is not None or tensor.size > 1
            if not is_read and param not in holders:
                continue
            if fetch is not None:
                fetch(param)
            if param in holders:
                _give_to_stages(param, holders[param], pipeline)
                if pipeline.rank not in holders[param]:
                    continue
            if is_read:
                _take_values(param, cut, tensor, optimizer)
            if cut is None and tensor.size > 1 and param.requires_grad and param not in summed:
                SameGradient(name, param, tensor)
            if keep is not None:
                keep(name, param)
        record(model, changes.cuts)
        for patch in changes.patches:
            patch()
        for axis in (pipeline, tensor) if self._placement else (tensor,):
            for buffer in model.buffers() if axis.size > 1 else ():
                if buffer.layout == torch.strided and not buffer.is_meta:
                    buffer.data = from_first(buffer.data, axis)
        if tensor.size > 1:
            same_batch = SameBatch(tensor)
            if changes.cuts:
                _backbone(model, changes.split_names).register_forward_pre_hook(same_batch, with_kwargs=True)
        if pipeline.size > 1:
            self._keep_stage({param: holders[param] for param in named if param in holders}, optimizer)

    def _holders(self, params: list[Tensor]) -> dict[Tensor, tuple[int, ...]]:
        """The stages that are to have each parameter that has not been given to any yet."""
        everywhere = tuple(range(self._layout.pipeline.size))
        if self._placement is not None:
            return dict.fromkeys(params, everywhere) | self._placement.holders(self._model)
        stage = stage_of(self._model)
        return dict.fromkeys(stage.unplaced(params), everywhere) if isinstance(stage, PlannedStage) else {}

    def _keep_stage(self, holders: dict[Tensor, tuple[int, ...]], optimizer: Optimizer | None) -> None:
        rank = self._layout.pipeline.rank
        tied = {param: stages for param, stages in holders.items() if rank in stages and len(stages) > 1}
        if self._placement is not None:
            PlannedStage(self._model, self._layout, self._placement, tied)
        stage = stage_of(self._model)
        assert stage is not None
        stage.tied.update(tied)
        absent = {param for param, stages in holders.items() if rank not in stages}
        self.cuts = {param: cut for param, cut in self.cuts.items() if param not in absent}
        if optimizer is not None:
            stage.remove_from(optimizer, absent)


def _give_to_stages(param: Tensor, stages: tuple[int, ...], pipeline: Axis) -> None:
    """From the first stage's values."""
    if not param.is_floating_point() or hasattr(param, "__tensor_flatten__"):  # Its scales would not follow.
        return
    if stages != (0,):
        param.data = from_first(param.data, pipeline)
    if pipeline.rank not in stages:
        param.grad = None
        param.data = param.data.new_full((), torch.nan).expand(param.shape)  # The script may still refer to it.


def _take_values(param: Tensor, cut: Cut | None, tensor: Axis, optimizer: Optimizer | None) -> None:
    if cut is None:
        param.data = from_first(param.data, tensor)
        return
    param.grad = None
    param.data = cut.slice_of(from_first(param.data, cut.axis))
    state = {} if optimizer is None else optimizer.state.get(param, {})
    state.update({key: cut.slice_of(v) for key, v in state.items() if isinstance(v, Tensor) and v.shape == cut.shape})


def _backbone(model: nn.Module, names: list[str]) -> nn.Module:
    """The innermost module with a forward that has all of these inside. Callers often skip the ones around it."""
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    common = [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)]
    return next(filter(has_forward, reversed(down_to(model, ".".join(common)))), model)


def _require_layout(cuts: Iterable[Cut], stage: Stage | None, layout: Layout) -> None:
    sizes = {False: 1, True: 1} | {cut.is_expert: cut.axis.size for cut in cuts}
    if isinstance(stage, PlannedStage):  # Only other stages may have experts.
        sizes = {False: stage.layout.tensor.size, True: stage.layout.experts.size}
    stages = 1 if stage is None else stage.axis.size
    if (sizes[False], sizes[True], stages) != (layout.tensor.size, layout.experts.size, layout.pipeline.size):
        raise ValueError(
            f"The model is split already, with a tensor-parallel size of {sizes[False]}, an expert-parallel size of "
            f"{sizes[True]} and {stages} stage(s). Ask for the same, or build it anew and load a checkpoint."
        )
