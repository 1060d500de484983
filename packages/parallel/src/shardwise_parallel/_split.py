"""Plan the split of a model, and then make it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise_comm import connect
from shardwise_parallel._agreement import SameBatch, SameGradient
from shardwise_parallel._cuts import Cut, cuts_of, record
from shardwise_parallel._experts import plan_experts
from shardwise_parallel._layout import Axis, Layout
from shardwise_parallel._plans import Changes
from shardwise_parallel._tensor import TensorPlanner, refuse_late_adapters, summed_parameters


def plan_split(model: nn.Module, layout: Layout, *, head: bool = False, embedding: bool = False) -> Split:
    """Find out how a model is to be split, and change nothing. Every rank must call it.

    Args:
        model: It, or a module inside it, has a `tp_plan` or an `ep_plan`. It may be split already, on this layout.
        layout: The ranks.
        head: Whether tensor parallelism splits what `get_output_embeddings()` gives.
        embedding: The same for `get_input_embeddings()`. If the two are tied, either flag splits both.

    Raises:
        ValueError: Something cannot be split. The message names it.
        RankError: The ranks have different models.
    """
    changes = Changes()
    named = dict(model.named_parameters())
    earlier = cuts_of(model)
    shapes = {name: earlier[param].shape if param in earlier else tuple(param.shape) for name, param in named.items()}
    connect().agree("models", [f"{name} {shapes[name]} {param.dtype}" for name, param in named.items()])
    if earlier:
        _require_layout(earlier.values(), layout)
        refuse_late_adapters(model)
        return Split(model, layout, earlier, changes)  # Its whole parameters may be new, or edited.
    experts = plan_experts(model, layout, changes) if layout.experts.size > 1 else set()
    if layout.tensor.size > 1:
        TensorPlanner(layout.tensor, changes, experts).plan(model, head=head, embedding=embedding)
    if changes.cuts and (empty := next((name for name, param in named.items() if param.is_meta), None)):
        raise ValueError(f"{empty} is on the meta device, and so cannot be split. Give the model its values first.")
    for path, module in model.named_modules():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if param in changes.cuts and (module, name) not in changes.cut_by:
                raise ValueError(
                    f"{path}.{name} is tied to a parameter that is split, and has no rule of its own. "
                    "Give the plan one for it, or untie it."
                )
    return Split(model, layout, changes.cuts, changes)


class Split:
    """What `plan_split` has found.

    Attributes:
        cuts: The parameters of which this rank is to keep a slice.
    """

    def __init__(self, model: nn.Module, layout: Layout, cuts: dict[Tensor, Cut], changes: Changes) -> None:
        self.cuts = cuts
        self._model = model
        self._layout = layout
        self._changes: Changes | None = changes  # None once they are made.

    def apply(self, optimizer: Optimizer | None = None, *, fetch: Callable[[Tensor], object] | None = None) -> None:
        """Split the model in place, from the values of each group's first rank. Every rank must call it.

        The parameters stay the same objects. A rank's gradient of an expert sums over the tokens of its whole group.

        Args:
            optimizer: One that is built already. Its parameters outside the model and its state are seen to as well.
            fetch: Is called with each parameter that is about to be read, to give one that is sharded its values.
        """
        changes = self._changes
        self._changes = None
        if changes is None:
            return
        model = self._model
        tensor = self._layout.tensor
        named: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
        for group in () if optimizer is None else optimizer.param_groups:
            named |= {param: "a parameter of the optimizer" for param in group["params"] if param not in named}
        summed = summed_parameters(model) if tensor.size > 1 else set()
        for param, name in named.items():
            cut = changes.cuts.get(param)
            if cut is None and param in self.cuts:  # A slice from an earlier split.
                continue
            if cut is not None or tensor.size > 1:
                if fetch is not None:
                    fetch(param)
                _take_values(param, cut, tensor, optimizer)
            if cut is None and tensor.size > 1 and param.requires_grad and param not in summed:
                SameGradient(name, param, tensor)
        record(model, changes.cuts)
        for patch in changes.patches:
            patch()
        if tensor.size > 1:
            for buffer in model.buffers():
                if buffer.layout == torch.strided and not buffer.is_meta:
                    buffer.data = _from_first(buffer.data, tensor)
            same_batch = SameBatch(tensor)
            if changes.cuts:
                _backbone(model, changes.split_names).register_forward_pre_hook(same_batch, with_kwargs=True)


def _take_values(param: Tensor, cut: Cut | None, tensor: Axis, optimizer: Optimizer | None) -> None:
    if cut is None:
        param.data = _from_first(param.data, tensor)
        return
    param.grad = None
    param.data = cut.slice_of(_from_first(param.data, cut.axis))
    state = {} if optimizer is None else optimizer.state.get(param, {})
    state.update({key: cut.slice_of(v) for key, v in state.items() if isinstance(v, Tensor) and v.shape == cut.shape})


def _from_first(value: Tensor, axis: Axis) -> Tensor:
    """It passes through the device, and ends where it was. A model that is on the host may not fit there whole."""
    flat = value.to(connect().device).contiguous().view(-1)
    dist.broadcast(flat.view(torch.uint8), axis.ranks[0], group=axis.process_group)
    return value if axis.rank == 0 else torch.empty_like(value).copy_(flat.view(value.shape))


def _backbone(model: nn.Module, names: list[str]) -> nn.Module:
    """The innermost module with a forward that has all of these inside. Callers often skip the ones around it."""
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    common = [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)]
    inward = [model.get_submodule(".".join(common[:depth])) for depth in range(len(common) + 1)]
    return next((module for module in reversed(inward) if type(module).forward is not nn.Module.forward), model)


def _require_layout(cuts: Iterable[Cut], layout: Layout) -> None:
    sizes = {False: 1, True: 1} | {cut.is_expert: cut.axis.size for cut in cuts}
    if sizes != {False: layout.tensor.size, True: layout.experts.size}:
        raise ValueError(
            f"The model is split already, with a tensor-parallel size of {sizes[False]} and an expert-parallel size "
            f"of {sizes[True]}. Ask for the same, or build it anew and load a checkpoint."
        )
