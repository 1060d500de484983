"""What is planned: a model, its inputs and its optimizer. Each simulation gets a copy without values."""

from __future__ import annotations

import copy
import functools
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise._core._torch_private import hook_tables
from shardwise._planner import _torch_private, quantised, values
from shardwise._planner.attention import stand_in_for_kernels
from shardwise._planner.errors import PlanError
from shardwise._planner.layouts import Splitting, count_parameters
from shardwise._planner.optimizers import PlannedOptimizer
from shardwise._planner.saving import Saving
from shardwise._planner.sites import STACKS, stacks

_NOT_REENTRANT: Final = {"use_reentrant": False}  # Not the default before Transformers 5.
_LIBRARIES = ("torch", "transformers", "peft")


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """With no `inputs`, only the parameters are planned: each is read and gets a gradient, and nothing else is kept."""

    model: nn.Module
    inputs: Any = None  # One micro-batch: a tensor, a tuple, a dict or a `Call`.
    caveats: tuple[str, ...] = ()  # Sentences for the plan's notes.
    optimizer: PlannedOptimizer = field(default_factory=PlannedOptimizer)
    micro_batches: int = 1  # For one optimizer step.
    why_no_inputs: str = "neither tokens nor inputs were given"
    splitting: Splitting = field(default_factory=Splitting)
    saving: Saving | None = None  # What a memory budget has chosen.

    @functools.cached_property
    def recomputes(self) -> bool:
        return any(getattr(module, "gradient_checkpointing", False) is True for module in self.model.modules())

    @property
    def has_switch(self) -> bool:
        """Whether it turns on recomputation by itself, as Transformers' models do."""
        supported = getattr(self.model, "supports_gradient_checkpointing", False)
        return bool(supported) and hasattr(self.model, _switch(self.model))

    @property
    def how_to_recompute(self) -> str | None:
        """What the user must do to recompute as the plan does. None if there is nothing more to recompute."""
        if self.inputs is None or self.recomputes:
            return None
        if self.has_switch:
            return f"call model.{_switch(self.model)}({_NOT_REENTRANT})"
        names = [name or "the model" for name, _ in stacks("", self.model)]
        return f"call each layer of {', '.join(names)} through torch.utils.checkpoint" if names else None

    def copy(self, recompute: bool) -> nn.Module:
        if self.inputs is None:
            return _outline(self.model, {})
        model = _without_values(self.model)
        stand_in_for_kernels(model)
        model.train()
        if recompute and self.has_switch:
            turn_on_recomputation(model)
        elif recompute:
            for layer in {layer for _, stack in stacks("", model) for layer in stack.children()}:
                layer.__class__ = type(type(layer).__name__, (_Recomputed, type(layer)), {})
        return model

    def blank(self) -> nn.Module:
        """A copy without values."""
        return _without_values(self.model)

    def shortened(self, layers: int) -> nn.Module:
        """A copy with only the first few of `layers_of`."""
        model = _without_values(self.model)
        del layers_of(model)[layers:]
        return model

    def loss(self, model: nn.Module, dtype: torch.dtype | None, track: Callable[[Tensor], Tensor]) -> Tensor:
        """Run forward on a new batch. The output is dropped, as by `loss = model(**batch).loss`."""
        if self.inputs is None:
            return _visit(model, torch.empty((), device="meta", requires_grad=True))
        return loss_of(self.output(model, dtype, track))

    def output(self, model: nn.Module, dtype: torch.dtype | None, track: Callable[[Tensor], Tensor]) -> Any:
        """Run forward on a new batch."""

        def place(tensor: Tensor) -> Tensor:
            return track(values.stand_in(tensor, dtype if tensor.is_floating_point() else None))

        given = dict(self.inputs) if isinstance(self.inputs, Mapping) else self.inputs  # Such as a tokenizer's.
        inputs = _torch_private.map_only(Tensor, place, given)
        if isinstance(inputs, Call):
            return model(*inputs.args, **inputs.kwargs)
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def layers_of(model: nn.Module) -> Any:
    """The list of layers that has the most parameters. It is empty if there is none."""
    return max((stack for _, stack in stacks("", model)), key=count_parameters, default=[])


def turn_on_recomputation(model: Any) -> None:
    getattr(model, _switch(model))(dict(_NOT_REENTRANT))


def _switch(model: nn.Module) -> str:
    """Transformers 5 renamed it."""
    name = "activation_checkpointing_enable"
    return name if hasattr(model, name) else "gradient_checkpointing_enable"


def loss_of(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    for leaf in [loss, *_torch_private.leaves(output)]:
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            return leaf.sum() if leaf.ndim else leaf
    raise PlanError("no output of the model has a gradient. Return the loss, and leave some parameters trainable")


class _Recomputed:
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(super().__call__, *args, use_reentrant=False, **kwargs)  # type: ignore[misc]


def _empty_parameter(param: Tensor) -> nn.Parameter:
    """It reads only metadata, so a sharded parameter is not gathered."""
    if isinstance(param, nn.UninitializedParameter):
        raise PlanError("the model has a lazy module, whose parameters have no shape yet. Run one forward pass first")
    return nn.Parameter(torch.empty(param.shape, dtype=param.dtype, device="meta"), param.requires_grad)


def _without_values(model: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {id(param): _empty_parameter(param) for param in model.parameters()}
    for module in model.modules():
        for tensor in (*module.buffers(recurse=False), *vars(module).values()):
            if isinstance(tensor, Tensor) and id(tensor) not in memo:
                memo[id(tensor)] = values.stand_in(tensor.detach())
        for table in hook_tables(module):  # The user's own hooks must not see the simulation.
            kept = [(key, hook) for key, hook in table.items() if _package(hook) in _LIBRARIES]
            memo[id(table)] = type(table)(copy.deepcopy(kept, memo) if kept else ())
    quantised.copy_into(memo, model)
    try:
        return copy.deepcopy(model, dict(memo))
    except Exception:
        memo.update({id(module): module for module in model.modules()})
        for module in model.modules():
            for value in vars(module).values():
                _share_uncopyable(value, memo)
    for module in model.modules():
        del memo[id(module)]
    return copy.deepcopy(model, memo)


def _share_uncopyable(value: object, memo: dict[int, Any]) -> None:
    """Such as a process group, a lock or a file, or an object that holds one."""
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _share_uncopyable(each, memo)
    elif id(value) not in memo:
        try:
            copy.deepcopy(value, ChainMap({}, memo))  # type: ignore[arg-type]
        except Exception:
            memo[id(value)] = values.stand_in(value.detach()) if isinstance(value, Tensor) else value


def _package(hook: Any) -> str:
    return str(getattr(hook, "__module__", "")).partition(".")[0]


class _Outline(nn.Module):
    def forward(self, carried: Tensor) -> Tensor:
        return _through(self, carried)


def _outline(module: nn.Module, made: dict[int, Any]) -> nn.Module:
    """The same tree of modules and parameters, with none of the model's code."""
    if id(module) not in made:
        is_stack = isinstance(module, (*STACKS, nn.ModuleDict))
        made[id(module)] = outline = nn.ModuleDict() if is_stack else _Outline()
        for index, param in enumerate(module.parameters(recurse=False)):
            packed = quantised.as_bytes(param)
            empty = _empty_parameter(param) if packed is None else packed
            outline.register_parameter(f"p{index}", made.setdefault(id(param), empty))
        for index, buffer in enumerate(module.buffers(recurse=False)):
            outline.register_buffer(f"b{index}", made.setdefault(id(buffer), torch.empty_like(buffer, device="meta")))
        for index, child in enumerate(module.children()):
            outline.add_module(str(index), _outline(child, made))
    found: nn.Module = made[id(module)]
    return found


def _visit(module: nn.Module, carried: Tensor) -> Tensor:
    result: Tensor = module(carried) if isinstance(module, _Outline) else _through(module, carried)
    return result


def _through(module: nn.Module, carried: Tensor) -> Tensor:
    for param in module.parameters(recurse=False):
        carried = _Use.apply(carried, param)  # type: ignore[no-untyped-call]
    for child in module.children():
        carried = _visit(child, carried)
    return carried


class _Use(torch.autograd.Function):
    """Reads a weight in forward and in backward, as a linear layer does."""

    @staticmethod
    def forward(ctx: Any, carried: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.empty_like(carried)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        (weight,) = ctx.saved_tensors
        return gradient, torch.empty_like(weight) if ctx.needs_input_grad[1] else None
