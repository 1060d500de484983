"""The finished gradients, as the user's code reads and edits them between backward and the step.

Hazard: a rank that reads alone. The others serve it from wherever they wait, and may have edited their parts by then.
So a multiplication only changes a factor that each rank keeps for itself, and every other edit is counted. A read
compares the counts, and fails rather than mix old parts with new ones.
"""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_comm import Phase, RankError, Transport
from shardwise_zero_partition._grads.reducer import Reducer
from shardwise_zero_partition._grads.source import Norm
from shardwise_zero_partition._grads.split_norms import SplitNorms
from shardwise_zero_partition._storage.unit import Segment

T = TypeVar("T")

_USUAL_ORDERS = (2.0, 1.0, math.inf)  # One rank may ask for these norms alone.
_MOVED_ON = -1  # The count of edits on a rank whose next backward pass has begun.


@dataclass
class _Result:
    """The sequencer's ticket. `values` is None if the ranks' parts are of different times."""

    values: Any
    useful = False

    def discard(self) -> None:
        return None


@dataclass
class _Read:
    label: str
    read: Callable[[], Any]

    def start(self) -> _Result:
        return _Result(self.read())


class FinishedGradients:
    """A gradient's value is what its accumulator holds, times its `factor`. The reducer must be sealed."""

    def __init__(self, reducer: Reducer) -> None:
        self.common_factor = 1.0  # Undoes the loss scale.
        self.factors: dict[Segment, float] = {}  # Multiplications that have not been carried out yet.
        self.has_applied_factors = False  # Whether some have been, since the last step.
        self.edits: Counter[Segment] = Counter()
        self.split: SplitNorms | None = None
        self._reducer = reducer
        self._sequencer = reducer.group.sequencer
        self._segments = [segment for unit in reducer.accumulators for segment in unit.segments]
        self._norms: dict[float, dict[Segment, float | None]] = {}  # By order, for segments unedited since.
        self._whole_norms: dict[float, dict[Segment, float]] = {}  # The same, of the tensors that slices belong to.
        self._partials: dict[float, dict[Segment, Tensor]] = {}  # This rank's share of each.
        self._usual_norm = 0  # One more than the place of the usual order that was last read before any edit.
        self._zero = torch.zeros((), dtype=torch.float64, device=reducer.group.device)
        self._norm_ops = {
            order: self._register("the gradients' norms", self._reduce_norms, order) for order in _USUAL_ORDERS
        }
        self._gather_ops = {
            segment: self._register(f"the gather of the gradient of {segment.slot.common_name}", self._gather, segment)
            for segment in self._segments
        }

    def factor(self, segment: Segment) -> float:
        return self.factors.get(segment, 1.0) * self.common_factor

    def part(self, segment: Segment) -> Tensor:
        return _times(self._stored_part(segment), self.factor(segment))

    def whole(self, segment: Segment) -> Tensor:
        if segment.unit.policy.shards_state:
            stored = self._sequencer.need(self._gather_ops[segment], Phase.OUTSIDE).values
        else:
            stored = segment.shaped(self._stored_part(segment).clone())
        return _times(_checked(stored, segment), self.factor(segment))

    def norm(self, segment: Segment, order: float) -> Norm | None:
        """One collective gives those of all parameters. None if it takes the whole gradient."""
        if not order > 0 or (segment.param.dtype.is_complex and order != 2):
            if self.split is not None:
                raise NotImplementedError(
                    f"In a split model, the gradient of {segment.name} has no {order}-norm. Take the 2-norm, or clip "
                    "by max_norm."
                )
            return None
        if self.split is None or segment not in self.split.slices:
            return self._stored_norm(segment, order) * abs(self.factor(segment))
        if segment not in self._whole_norms.get(order, ()):
            self._whole_norms[order] = self.split.of_wholes(lambda each: self._stored_norm(each, order), order)
        return self._whole_norms[order][segment] * abs(self.factor(segment))

    def _stored_norm(self, segment: Segment, order: float) -> Norm:
        if not segment.unit.policy.shards_state:
            whole: Tensor = _root(self._partial(segment, order), order)
            return whole
        if order in self._norm_ops and not self.edits:
            self._usual_norm = 1 + _USUAL_ORDERS.index(order)
        if segment not in self._norms.get(order, ()):
            if order in self._norm_ops:
                self._norms[order] = self._sequencer.need(self._norm_ops[order], Phase.OUTSIDE).values
            else:
                self._sequencer.meet(f"the gradients' {order}-norms")
                self._norms[order] = self._reduce_norms(order)
        return _checked(self._norms[order][segment], segment)

    def take_usual_norm(self) -> int:
        """For the vote that finishes the gradients: which norm this rank has read of the last ones, or 0."""
        usual, self._usual_norm = self._usual_norm, 0
        return usual

    def prepare_norms(self, usual: int) -> None:
        """Right after that vote, with its result. A loop that clips then needs no vote to ask for the norms."""
        if usual:
            order = _USUAL_ORDERS[usual - 1]
            self._norms[order] = self._reduce_norms(order)

    def scale(self, segment: Segment, factor: float) -> None:
        self.factors[segment] = self.factors.get(segment, 1.0) * factor

    def edit(self, segment: Segment, change: Callable[[Tensor], object]) -> None:
        """Have `change` write this rank's part, on the device and without the loss scale."""
        unit = segment.unit
        stored = self._reducer.accumulators[unit].result_to_edit()[segment.start : segment.stop]
        values = unit.on_device(stored)
        if self.common_factor != 1:  # Without the loss scale, 16 bits would lose small values.
            values = values.to(torch.promote_types(values.dtype, torch.float32))
        if (factor := self.factor(segment)) != 1:
            values.mul_(factor)
        self.note_edit(segment)
        try:
            change(values)
        finally:
            if self.common_factor != 1:
                values.div_(self.common_factor)
            if values is not stored:
                unit.stores.evict(stored.copy_(values))

    def note_edit(self, segment: Segment) -> None:
        """The stored values have changed, and have taken in the segment's own factor."""
        self.has_applied_factors |= self.factors.pop(segment, 1) != 1
        self.edits[segment] += 1
        for norms in self._norms.values():
            norms.pop(segment, None)
        for wholes in self._whole_norms.values():
            wholes.pop(segment, None)
        for partials in self._partials.values():
            partials.pop(segment, None)

    def apply_factors(self) -> None:
        """Carry out the multiplications that are pending."""
        for segment, factor in list(self.factors.items()):
            if factor != 1:
                stored = self._reducer.accumulators[segment.unit].result_to_edit()[segment.start : segment.stop]
                segment.unit.stores.evict(stored.mul_(factor))
            self.note_edit(segment)

    def reset(self) -> None:
        """The gradients are new."""
        self.factors.clear()
        self.edits.clear()
        self._norms.clear()
        self._whole_norms.clear()
        self._partials.clear()

    def _register(self, label: str, read: Callable[[Any], Any], argument: object) -> int:
        return self._reducer.registration.add(_Read(label, lambda: read(argument)))

    def _count(self, segment: Segment) -> int:
        return self.edits[segment] if self._reducer.is_sealed else _MOVED_ON

    def _stored_part(self, segment: Segment) -> Tensor:
        unit = segment.unit
        accumulator = self._reducer.accumulators[unit]
        if (result := accumulator.result()) is None:
            return torch.zeros(segment.stop - segment.start, dtype=accumulator.dtype, device=unit.device)
        return unit.on_device(result[segment.start : segment.stop])

    def _gather(self, segment: Segment) -> Tensor | None:
        count = self._count(segment)
        most, least = segment.unit.transport.vote([count, -count])
        return segment.assemble(self._stored_part(segment)) if most == -least else None

    def _partial(self, segment: Segment, order: float) -> Tensor:
        """Of this rank's part: the sum of |x| ** order, or the greatest |x|."""
        partials = self._partials.setdefault(order, {})
        if segment not in partials:
            partial = self._zero
            if segment.stop > segment.start:
                partial = partial.clone()
                part = self._stored_part(segment)
                if order == 2:
                    kernels.sum_of_squares(part, partial)
                else:
                    precise = torch.promote_types(part.dtype, torch.float32)
                    norm = torch.linalg.vector_norm(part, order, dtype=precise).double()
                    partial.copy_(norm if order == math.inf else norm**order)
            partials[segment] = partial
        return partials[segment]

    def _reduce_norms(self, order: float) -> dict[Segment, float | None]:
        by_transport: dict[Transport, list[Segment]] = {}
        for segment in self._segments:
            by_transport.setdefault(segment.unit.transport, []).append(segment)
        norms: dict[Segment, float | None] = {}
        for transport, segments in by_transport.items():
            partials = torch.stack([self._partial(segment, order) for segment in segments])
            reduce = _all_reduce_max if order == math.inf else _all_reduce_sum
            totals, agreed = reduce(transport, partials, [self._count(segment) for segment in segments])
            for segment, total, agrees in zip(segments, totals, agreed, strict=True):
                norms[segment] = _root(total, order) if agrees else None
        return norms


def _all_reduce_sum(transport: Transport, values: Tensor, counts: list[int]) -> tuple[list[float], list[bool]]:
    """Also gives whether all ranks have the same of each count: just then its variance is zero."""
    moments = torch.tensor([counts, [count * count for count in counts]], dtype=torch.float64, device="cpu")
    table = torch.cat([values[None], moments.to(values.device)])
    transport.all_reduce_sum(table.view(-1))
    totals, sums, squares = table.tolist()
    agreed = [total * total == square * transport.world_size for total, square in zip(sums, squares, strict=True)]
    return totals, agreed


def _all_reduce_max(transport: Transport, values: Tensor, counts: list[int]) -> tuple[list[float], list[bool]]:
    """The bits of floats that are not negative are in the order of their values, with NaN last."""
    size = len(counts)
    bits = struct.unpack(f"{size}q", struct.pack(f"{size}d", *map(abs, values.tolist())))
    votes = transport.vote([*bits, *counts, *(-count for count in counts)])
    greatest = struct.unpack(f"{size}d", struct.pack(f"{size}q", *votes[:size]))
    return list(greatest), [votes[size + i] == -votes[2 * size + i] for i in range(size)]


def _root(total: Any, order: float) -> Any:
    return total if order == math.inf else total ** (1 / order)


def _times(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values * factor


def _checked(values: T | None, segment: Segment) -> T:
    if values is None:
        raise RankError(
            f"This rank reads the gradient of {segment.name}, but other ranks have changed or cleared their parts "
            "of it by now. Read it on every rank, and log it on one."
        )
    return values
