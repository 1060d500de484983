"""What a tensor of logits holds, with no values: a formula, and which of its rows lies where."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardwise._core.savings.formula import Formula, Step, evaluate, project, without_autocast

VIEWS = frozenset({"view", "_unsafe_view", "alias", "detach", "slice", "transpose", "permute"})
ELEMENT_WISE = frozenset({"add", "sub", "mul", "div", "neg", "tanh", "sigmoid", "clamp", "clone", "_to_copy"})


@dataclass(frozen=True, eq=False)
class Recipe:
    """`viewed` and `mapped` take an operator of ATen with its name, and give None if no recipe can say the result."""

    formula: Formula
    rows: Tensor  # The formula's row at each place. It has the shape of the logits, but 1 along `axis`.
    axis: int  # That of the vocabulary.
    is_in_order: bool  # Whether it has all rows, as the head gave them.
    follows_graph: bool  # Whether the formula's derivative is the one that autograd has recorded.

    def whole(self) -> Tensor:
        rows = self.rows.squeeze(self.axis)
        with torch.no_grad(), without_autocast(rows.device):
            projected = project(self.formula, None if self.is_in_order else rows.flatten())
            values: Tensor = evaluate(self.formula, projected)
            return values.view(*rows.shape, -1).movedim(-1, self.axis)

    def viewed(
        self, name: str, operator: Callable[..., Tensor], args: Sequence[Any], before: torch.Size, after: torch.Size
    ) -> Recipe | None:
        """`args` are those after the tensor. `before` and `after` are its shapes."""
        axis = self.axis
        ndim = len(before)
        if name in ("alias", "detach"):
            return self
        if name in ("view", "_unsafe_view"):
            if axis != ndim - 1 or len(after) < 2 or after[-1] != before[-1]:
                return None
            return replace(self, rows=self.rows.reshape(*after[:-1], 1), axis=len(after) - 1)
        if name == "slice" and before == after:
            return self
        if name == "slice" and (args[0] if args else 0) % ndim == axis:
            return replace(self, formula=Step(operator, (self.formula, 1, *args[1:]), {}))
        if name == "permute":
            axis = [dim % ndim for dim in args[0]].index(axis)
        elif name == "transpose":
            first, second = (dim % ndim for dim in args)
            axis = {first: second, second: first}.get(axis, axis)
        return replace(self, rows=operator(self.rows, *args), axis=axis, is_in_order=False)

    def mapped(
        self, name: str, operator: Callable[..., Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Recipe | None:
        """`args` has recipes in place of the logits, this one among them."""
        if name == "clone":
            return self
        parts: list[Any] = []
        for arg in args:
            if isinstance(arg, Recipe):
                is_alike = arg.rows.shape == self.rows.shape and arg.is_in_order and self.is_in_order
                if arg is not self and not is_alike:
                    return None
                parts.append(arg.formula)
            elif isinstance(arg, Tensor):
                is_row = self.axis == self.rows.ndim - 1 and arg.shape[-1:] == (arg.numel(),)
                if arg.requires_grad or not (arg.ndim == 0 or is_row):  # Below autograd, a copy gets no gradient.
                    return None
                parts.append(arg.reshape(arg.shape[-1:]).clone())
            else:
                parts.append(arg)
        options = {key: value for key, value in kwargs.items() if key != "memory_format"}
        return replace(self, formula=Step(operator, tuple(parts), options))
