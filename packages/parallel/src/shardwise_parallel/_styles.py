"""What the modules of a tensor-parallel model do in forward. As objects, they follow a deep copy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwise_parallel._collectives import all_reduce, gather, scatter, sum_backward, sum_forward
from shardwise_parallel._layout import Axis

_summed: WeakIdKeyDictionary = WeakIdKeyDictionary()  # The parameters that have the hook of `SumGradients`.


class Entrance:
    """Sibling layers that read one tensor, as q, k and v do, share one all-reduce in backward."""

    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self._last: tuple[Tensor, Tensor] | None = None

    def enter(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if self._last is None or self._last[0] is not x:
            self._last = x, sum_backward(x, self.axis)
        return self._last[1]

    def __call__(self, *_: object) -> None:
        """A hook for the end of their parent's forward."""
        self._last = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Entrance:
        return Entrance(self.axis)


@dataclass(eq=False)
class Colwise:
    """The forward of a linear layer that computes this rank's slice of the outputs."""

    layer: nn.Linear
    entrance: Entrance
    gathered: int | None  # How many outputs there are, if every rank is to get all.

    def __call__(self, input: Tensor) -> Tensor:
        output = F.linear(self.entrance.enter(input), self.layer.weight, self.layer.bias)
        return output if self.gathered is None else gather(output, -1, self.gathered, self.entrance.axis)

    def whole_weights(self) -> tuple[Tensor, Tensor | None]:
        """For a caller who works out the `gathered` outputs itself, alike on every rank."""
        assert self.gathered is not None
        weight = gather(self.layer.weight, 0, self.gathered, self.entrance.axis)
        bias = self.layer.bias
        return weight, None if bias is None else gather(bias, 0, self.gathered, self.entrance.axis)


@dataclass(eq=False)
class Rowwise:
    """The forward of a linear layer that reads this rank's slice of the inputs. Every rank has the whole bias."""

    layer: nn.Linear
    axis: Axis
    splits_input: bool

    def __call__(self, input: Tensor) -> Tensor:
        own = scatter(input, -1, self.axis) if self.splits_input else input
        output = sum_forward(F.linear(own, self.layer.weight), self.axis)
        return output if self.layer.bias is None else output + self.layer.bias.to(output.dtype)


@dataclass(eq=False)
class Lookup:
    """The forward of an embedding that has this rank's rows. It wraps the class's own, which may scale them."""

    table: nn.Embedding
    axis: Axis
    start: int
    length: int

    def __call__(self, input: Tensor) -> Tensor:
        # The ends are open, so that an id outside the vocabulary fails in the lookup as ever.
        before = (input < self.start) & (self.axis.rank > 0)
        foreign = before | (input >= self.start + self.length) & (self.axis.rank < self.axis.size - 1)
        rows = type(self.table).forward(self.table, (input - self.start).masked_fill(foreign, 0))
        return sum_forward(rows.masked_fill(foreign.unsqueeze(-1), 0), self.axis)


@dataclass(eq=False)
class OwnHead:
    """A hook for keys or values with fewer heads than there are ranks. Each rank computes all, and keeps one."""

    axis: Axis
    heads: int

    def __call__(self, module: nn.Module, args: object, output: Tensor) -> Tensor:
        head = self.axis.rank * self.heads // self.axis.size
        return sum_backward(output, self.axis).chunk(self.heads, -1)[head].contiguous()


@dataclass(eq=False)
class SharedRotaryKey:
    """A hook for latent attention's first projection, whose last outputs go straight to every rank's heads."""

    axis: Axis
    width: int

    def __call__(self, module: nn.Module, args: object, output: Tensor) -> Tensor:
        latent, rotary = output.split([output.shape[-1] - self.width, self.width], -1)
        return torch.cat([latent, sum_backward(rotary, self.axis)], -1)


@dataclass(eq=False)
class SumGradients:
    """A pre-hook for a whole module that sees only this rank's heads. It serves what is unfrozen later, too."""

    axis: Axis

    def __call__(self, module: nn.Module, args: object) -> None:
        for param in module.parameters():
            if param.requires_grad and param not in _summed:
                _summed[param] = True
                hook: Callable[[Tensor], Tensor] = functools.partial(all_reduce, axis=self.axis)
                param.register_hook(unserializable_hook(hook))


PATCHES = (Colwise, Rowwise, Lookup)
