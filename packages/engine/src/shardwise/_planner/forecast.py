"""The needs of a model's calls as their shapes change. Few are simulated, and the others are bounded by those."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._core.savings.choice import Savings
from shardwise._planner import _torch_private, values
from shardwise._planner.errors import PlanError
from shardwise._planner.ladder import Footprint, Ladder, Need, Rung
from shardwise._planner.workload import Call

_NEAR = 1.25  # The ratio of sizes within which one simulation stands for another.
_PLAIN = (type(None), bool, int, float, str, slice, torch.dtype, torch.device)

Estimate = Callable[[Rung], Need]


class Shapes(NamedTuple):
    """Of the tensors in a call."""

    kind: Hashable  # All else that decides its memory.
    each: tuple[torch.Size, ...]

    @classmethod
    def of(cls, call: Call) -> Shapes:
        """Raises PlanError if an argument is an object, which a simulation might change."""
        leaves, structure = _torch_private.flatten(call)
        marks: list[Hashable] = []
        for leaf in leaves:
            if isinstance(leaf, Tensor) and not leaf.is_nested and leaf.layout == torch.strided:
                marks.append((leaf.dtype, leaf.ndim))
            elif isinstance(leaf, _PLAIN):
                marks.append(leaf if isinstance(leaf, bool) else type(leaf).__name__)
            else:
                raise PlanError(f"The plan cannot follow an argument that is a {type(leaf).__name__}.")
        kind = (str(structure), *marks, _needs_mask(call.kwargs))
        return cls(kind, tuple(leaf.shape for leaf in leaves if isinstance(leaf, Tensor)))

    @property
    def sizes(self) -> list[int]:
        return [size for shape in self.each for size in shape]

    @property
    def elements(self) -> int:
        return max(sum(shape.numel() for shape in self.each), 1)

    def beyond(self, other: Shapes) -> float:
        """The most by which a tensor outgrows its counterpart, with no credit where it is shorter."""
        pairs = zip(self.each, other.each, strict=True)
        ratios = [math.prod(max(a / max(b, 1), 1) for a, b in zip(*pair, strict=True)) for pair in pairs]
        return max(ratios, default=1)


class Forecast:
    """For calls of one kind. `simulate` takes arguments without values."""

    def __init__(self, simulate: Callable[[Call, Savings], Sequence[Footprint]]) -> None:
        self._simulate = simulate
        self._ladders: dict[Shapes, Ladder] = {}

    def exact(self, shapes: Shapes, call: Call) -> Estimate:
        if shapes not in self._ladders:
            blank = _torch_private.map_only(Tensor, lambda tensor: values.stand_in(tensor.detach()), call)
            self._ladders[shapes] = Ladder(lambda savings: self._simulate(blank, savings))
        return self._ladders[shapes].need

    def covering(self, shapes: Shapes) -> Estimate | None:
        """That of the smallest simulated call which is at least as large."""
        larger = self._larger(shapes)
        return None if larger is None else self._ladders[larger].need

    def near(self, shapes: Shapes) -> Estimate | None:
        """A close upper bound, if the simulated calls give one. Memory is taken to grow at most with the square."""
        larger = self._larger(shapes)
        covered = [known for known in self._ladders if known.beyond(shapes) == 1]
        smaller = max(covered, key=lambda known: known.elements, default=None)
        if larger is not None and smaller is not None and (share := _share(smaller, shapes, larger)) is not None:
            low, high = self._ladders[smaller].need, self._ladders[larger].need
            return lambda rung: Need(*(a + share * (b - a) for a, b in zip(low(rung), high(rung), strict=True)))
        if larger is not None and larger.elements <= _NEAR * shapes.elements:
            return self._ladders[larger].need
        close = [known for known in self._ladders if known.elements <= _NEAR * shapes.elements]
        nearest = min(close, key=shapes.beyond, default=None)
        if nearest is None or shapes.beyond(nearest) > _NEAR:
            return None
        return lambda rung: _grown(self._ladders[nearest].need(rung), shapes.beyond(nearest) ** 2)

    def _larger(self, shapes: Shapes) -> Shapes | None:
        covering = [known for known in self._ladders if shapes.beyond(known) == 1]
        return min(covering, key=lambda known: known.elements, default=None)


def _share(smaller: Shapes, shapes: Shapes, larger: Shapes) -> float | None:
    """How far it is from one to the other, if they differ in one length alone. Memory is convex in that."""
    lengths = {sizes for sizes in zip(smaller.sizes, shapes.sizes, larger.sizes, strict=True) if sizes[0] != sizes[2]}
    if len(lengths) != 1:
        return None
    low, length, high = lengths.pop()
    return (length - low) / (high - low)


def _grown(need: Need, factor: float) -> Need:
    return Need(need.resting + factor * (need.peak - need.resting), need.resting, factor * need.kept)


def _needs_mask(kwargs: dict[str, Any]) -> bool:
    """With padding or packing, a model of Transformers makes a mask of every token against every other."""
    mask = kwargs.get("attention_mask")
    if isinstance(mask, Tensor):
        return mask.ndim == 2 and not bool(mask.all())
    positions = kwargs.get("position_ids")
    return isinstance(positions, Tensor) and positions.ndim == 2 and bool((positions.diff() != 1).any())
