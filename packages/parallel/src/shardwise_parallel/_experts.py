"""Share out the experts of a layer, and send each token to the ranks that have its experts."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise_parallel._collectives import all_to_all, exchange, gather, own_slice, scatter
from shardwise_parallel._layout import Axis, Layout, group_of, link
from shardwise_parallel._plans import Changes, Rule, rules_of

_STYLE = "ep_dispatch_experts"
_WITHOUT = "Train it with stage 3 alone."


def plan_experts(model: nn.Module, layout: Layout, changes: Changes) -> set[nn.Module]:
    """Adds to `changes`, and returns the modules that hold experts."""
    rules = list(rules_of(model, "ep_plan"))
    modules = {rule.module for rule in rules if rule.style == _STYLE}
    if not modules:
        raise ValueError(
            f'{type(model).__name__} has no ep_plan that gives any of its modules the style "{_STYLE}", so expert '
            "parallelism would split nothing. Give it one, or train it with stage 3 alone."
        )
    changes.patches.append(functools.partial(link, layout.data))
    for rule in rules:
        if rule.style == _STYLE:
            _add(rule, layout, changes)
        elif rule.style != "grouped_gemm" or rule.module not in modules:
            rule.refuse(f'its style in the ep_plan is "{rule.style}", and only "{_STYLE}" is known', _WITHOUT)
    return modules


def _add(rule: Rule, layout: Layout, changes: Changes) -> None:
    module = rule.module
    params = dict(module.named_parameters())
    counts = {param.shape[0] if param.ndim else 0 for param in params.values()}
    if len(counts) != 1 or any("." in name for name in params) or "forward" in vars(module):
        rule.refuse("it is wrapped, or not all of its own parameters have one row for each expert", _WITHOUT)
    (count,) = counts
    if any(buffer.shape[:1] == (count,) for buffer in module.buffers()):
        rule.refuse("it has a buffer with one row for each expert", _WITHOUT)
    if count % layout.experts.size:
        rule.refuse(f"it has {count} experts", "Choose an expert-parallel size that divides that.")
    for name in params:
        changes.cut(rule, name, 0, layout.experts, is_expert=True)
    local = count // layout.experts.size
    dispatch = _Dispatch(module, rule.name, local, layout.experts, layout.tensor, layout.data)
    changes.patches.append(functools.partial(setattr, module, "forward", dispatch))
    if hasattr(module, "num_experts"):
        changes.patches.append(functools.partial(setattr, module, "num_experts", local))


@dataclass(eq=False)
class _Dispatch:
    """The forward of a module of experts, around its class's own: (tokens, their experts, the weights of those)."""

    module: nn.Module
    name: str
    local: int  # How many experts each rank has.
    axis: Axis
    tensor: Axis
    data: Axis

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs:
            args = inspect.signature(type(self.module).forward).bind(self.module, *args, **kwargs).args[1:]
        if len(args) != 3 or any(each.ndim != 2 for each in args):
            raise TypeError(
                f"{self.name} is split by experts, and so must be called with three matrices, of a row for each token: "
                "its input, the numbers of its experts, and their weights."
            )
        x, chosen, weights = args
        if self.tensor.size == 1:
            return self._combined(x, chosen, weights)
        # These ranks have the same tokens, so each sends a part.
        own = scatter(x, 0, self.tensor), own_slice(chosen, 0, self.tensor), scatter(weights, 0, self.tensor)
        return gather(self._combined(*own), 0, len(x), self.tensor)

    def _combined(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        axis = self.axis
        numbers = chosen.flatten().long()
        order = numbers.argsort(stable=True)
        leaving = numbers.new_zeros(axis.size * self.local).scatter_add_(0, numbers, torch.ones_like(numbers))
        evenly = [self.local] * axis.size
        self._meet("forward", x.requires_grad and torch.is_grad_enabled())
        coming = all_to_all(leaving, evenly, evenly, axis)
        sends, receives = torch.stack([leaving, coming]).view(2, axis.size, -1).sum(2).tolist()  # The one wait.

        rows = exchange(x.index_select(0, order // chosen.shape[1]), sends, receives, axis)
        if rows.requires_grad:  # The ranks need not have got gradients for the same parameters in between.
            rows.register_hook(lambda _: self._meet("end of the backward"))
        experts = torch.arange(self.local, device=x.device).repeat(axis.size)
        results = self._run(rows, experts.repeat_interleave(coming, output_size=len(rows)))
        results = exchange(results, receives, sends, axis)
        if results.requires_grad:
            results.register_hook(lambda _: self._meet("backward"))
        results = results.index_select(0, order.argsort())
        return (torch.unflatten(results, 0, chosen.shape) * weights.unsqueeze(-1)).sum(1).to(x.dtype)

    def _meet(self, direction: str, detail: object = "") -> None:
        """A rank that has run a branch of its own needs this one for its weights and gradients, before the exchange."""
        group_of(self.data).sequencer.meet(f"the {direction} pass of the experts {self.name}", detail)

    def _run(self, rows: Tensor, experts: Tensor) -> Tensor:
        """A rank that got no row runs a blank one. Its backward pass would otherwise skip the exchanges."""
        count = len(rows)
        if not count:
            rows = F.pad(rows, (0, 0, 0, 1))
            experts = experts.new_zeros(1)
        results: Tensor = type(self.module).forward(self.module, rows, experts[:, None], rows.new_ones(len(rows), 1))
        return results if count else results[:0]
