"""What a `ShardedTensor` stands for: values in a parameter's shape, of which each rank has its part."""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shardwise_zero_partition._grads.edit_log import Edits, compare_operands, summary
from shardwise_zero_partition._storage.unit import Segment

Norm = Tensor | float  # A float64 scalar on the device, unless the host knows the value anyway.


class Source(ABC):
    """It plays the role of a storage: tensors that are views of each other have one source.

    A source follows something that lives elsewhere, until it is *frozen*. Then it has this rank's part to itself.
    """

    is_nonnegative = False  # Whether that is known.

    def __init__(self, segment: Segment, dtype: torch.dtype) -> None:
        self.segment = segment
        self.dtype = dtype
        self.edits = Edits()  # What has made these values of a gradient, if they are not the gradient itself.
        self._frozen: Tensor | None = None
        self._dependents: weakref.WeakSet[Source] = weakref.WeakSet()

    def part(self) -> Tensor:
        """This rank's part, flat and on the device, only to be read. It may finish the gradients."""
        return self._live_part() if self._frozen is None else self._frozen

    def whole(self) -> Tensor:
        """All the values, in a new tensor. It communicates."""
        if self._frozen is None:
            return self._live_whole()
        self.segment.meet(f"the reading of sharded values, which all must have edited alike ({self.edits.calls})")
        unit = self.segment.unit
        if unit.policy.shards_state and not unit.storage.mesh_info.is_expert:
            operands = self.edits.operands
            compare_operands(unit.storage.group, [self.segment] * len(operands), operands)
        return self.segment.assemble(self._frozen)

    def norm(self, order: float) -> Norm | None:
        """If it can be had without gathering."""
        return self._live_norm(order) if self._frozen is None else None

    def shown(self, norm: Tensor) -> Tensor:
        """What the user's code gets for a result of `norm`."""
        return norm

    def edit(self, change: Callable[[Tensor], object]) -> None:
        """Have `change` write this rank's part in place. Every rank must do so."""
        self.freeze_dependents()
        self.freeze()
        assert self._frozen is not None
        self.is_nonnegative = False
        change(self._frozen)

    def overwrite(self, part: Tensor) -> None:
        self.edit(lambda values: values.copy_(part))

    def scale(self, factor: Tensor | float) -> None:
        self.edit(lambda part: part.mul_(factor))
        self.note_edit("aten::mul_", [factor])

    def note_edit(self, operator: str, operands: Sequence[object]) -> None:
        """Hear of an operator that has changed the values, and of its other arguments. A sharded one is its source."""
        self.edits += self._describe(operator, operands)

    def history(self) -> Edits:
        return self.edits

    def set_data(self, tensor: Tensor, value: Tensor) -> bool:
        """Carry out `tensor.data = value`. False leaves it to the caller, who copies the values."""
        return False

    def derive(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype, magnitude: Magnitude) -> Source | None:
        """The result of an element-wise function. It is computed only if more than a norm is asked of it.

        None if it has to be computed at once.
        """
        derived = _Derived(self, function, dtype, magnitude)
        self._dependents.add(derived)
        return derived

    def freeze(self) -> None:
        if self._frozen is None:
            self._frozen = self._live_part().clone()

    def freeze_dependents(self) -> None:
        """Call it before the values change."""
        for dependent in list(self._dependents):
            dependent.freeze()
        self._dependents.clear()

    def _describe(self, operator: str, operands: Sequence[object]) -> Edits:
        edits = Edits([operator])
        for operand in operands:
            if isinstance(operand, Source):
                edits += operand.history()
            elif isinstance(operand, Tensor):
                edits.operands.append(summary(operand, self.segment.unit.device))
            elif isinstance(operand, int | float):
                edits.calls.append(operand)
        return edits

    @abstractmethod
    def _live_part(self) -> Tensor: ...

    @abstractmethod
    def _live_whole(self) -> Tensor: ...

    @abstractmethod
    def _live_norm(self, order: float) -> Norm | None: ...


class Magnitude(NamedTuple):
    """Says of a function f that |f(x)| = factor * |x| ** power."""

    power: Literal[1, 2] = 1
    factor: float = 1.0
    is_nonnegative: bool = False  # Whether f(x) is.


class _Derived(Source):
    def __init__(
        self, parent: Source, function: Callable[[Tensor], Tensor], dtype: torch.dtype, magnitude: Magnitude
    ) -> None:
        super().__init__(parent.segment, dtype)
        self.is_nonnegative = magnitude.is_nonnegative
        self.edits = parent.history()
        self._parent = parent
        self._function = function
        self._magnitude = magnitude

    def shown(self, norm: Tensor) -> Tensor:
        return self._parent.shown(norm)

    def _live_part(self) -> Tensor:
        return self._function(self._parent.part())

    def _live_whole(self) -> Tensor:
        return self._function(self._parent.whole())

    def _live_norm(self, order: float) -> Norm | None:
        power, factor, _ = self._magnitude
        norm = self._parent.norm(order * power) if 0 < order <= math.inf else None
        if norm is None:
            return None
        return norm * norm * factor if power == 2 else norm * factor
