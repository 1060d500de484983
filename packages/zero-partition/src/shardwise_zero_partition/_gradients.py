"""Collect gradients as autograd makes them, and reduce each unit as soon as it is complete.

Hazard: completeness cannot be known. A parameter may get no gradient, or several. So a reduction takes whatever has
arrived, with zeros for the rest, and whatever comes later is reduced again: sums add.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from shardwise_comm import Group, Phase, RankError, Work, allocate

from . import _torch_private
from ._layout import Options
from ._passes import Passes
from ._unit import Segment, Unit

_IN_FLIGHT = 2  # Reductions. One runs while the next is filled.
_OPEN_BLOCKS = 4  # Stage 3 units that may hold whole gradients while they wait for a parameter that may never come.


@dataclass
class _Started:
    useful: bool

    def discard(self) -> None:
        return None


class Accumulator:
    """One unit's gradients: whole and local until they are reduced, then this rank's range of their mean."""

    def __init__(self, unit: Unit, owner: Gradients, sumsq: Tensor) -> None:
        self.unit, self.sumsq, self._owner = unit, sumsq, owner
        self.label = f"the reduction of {unit._block.name if unit._block else unit.segments[0].name}"
        self.op = owner.registration.add(self)
        self.got = bytearray(len(unit.segments))
        self.unreduced = False
        self.arrived = 0  # In this backward pass.
        self.expected = 0  # The most that ever arrived in one.
        self.trainable = sum(segment.param.requires_grad for segment in unit.segments)
        self.sumsq_is_current = False
        options = owner.options
        self._dtype = unit.dtype if unit.dtype.itemsize > 4 else options.accumulate_dtype or unit.dtype
        # Sums over micro-batches are made locally where reduction waits for the last one.
        self._local_dtype = self._dtype if options.stage < 2 else unit.dtype
        self._wire_dtype = (options.wire_dtype if unit.dtype.itemsize <= 4 else None) or self._local_dtype
        self._local: Tensor | None = None
        self._filled = bytearray(len(unit.segments))
        self._shard: Tensor | None = None
        self._reduced = False
        self._work = Work()
        ends = [(s._offset + s._numel) for s in unit.segments]
        starts = [*(s._offset for s in unit.segments[1:]), unit.numel]
        padding = [index for end, start in zip(ends, starts, strict=True) for index in range(end, start)]
        self._padding = torch.tensor(padding, dtype=torch.int64, device=sumsq.device) if padding else None

    def add(self, segment: Segment, gradient: Tensor, scale: float) -> None:
        if self.unit.stage == 0:
            self._work.wait()  # It is averaged in place.
        if self._local is None:
            self._local = self._owner.group.pool.take(self.unit.numel, self._local_dtype)
        view = segment.view(self._local)
        if self._filled[segment._index]:
            view.add_(gradient, alpha=scale)
        elif gradient.layout != torch.strided:
            view.zero_().add_(gradient, alpha=scale)
        elif scale == 1:
            view.copy_(gradient)
        else:
            view.copy_(gradient).mul_(scale)
        self._filled[segment._index] = self.got[segment._index] = self.unreduced = True

    def start(self) -> _Started:
        owner, transport, useful = self._owner, self._owner.group.transport, self.unreduced
        self._work.wait()
        owner.make_room(self.unit.numel)
        local = self._complete()
        wire = local if local.dtype == self._wire_dtype else local.to(self._wire_dtype)
        if self.unit.stage == 0:
            # The mean stays in the buffer. Adding to it and averaging again gives the mean of the sums.
            self._work = transport.average(wire)
            if wire is not local:
                self._work.wait()
                local.copy_(wire)
        else:
            if self._shard is None:
                self._shard = allocate(len(self.unit.weights), self._dtype, local.device)
            self._work = transport.reduce(self._shard, wire, accumulate=self._reduced, sumsq=self.sumsq.zero_())
            self._local, self._filled = None, bytearray(len(self._filled))
        self.unreduced, self._reduced, self.sumsq_is_current = False, True, self.unit.stage > 0
        owner.started(self.unit.numel, self._work)
        return _Started(useful)

    def result(self) -> Tensor | None:
        self._work.wait()
        if not self._reduced:
            return None
        return self._shard if self.unit.stage else self._local

    def clear(self) -> None:
        self._work.wait()
        self._local, self._reduced, self.unreduced = None, False, False
        self.got, self._filled = bytearray(len(self.got)), bytearray(len(self.got))
        if self._shard is not None and self._shard.device.type != "cpu":
            self._shard = None  # The next forward pass can use the room. On the host, new pages would cost too much.

    def expose(self) -> dict[Segment, Tensor]:
        """Stage 0: views to serve as `.grad`."""
        self._work.wait()
        if self._local is None or self._local.dtype != self.unit.dtype:
            return {}
        views = {s: s.view(self._local) for s in self.unit.segments if self._filled[s._index]}
        return {s: v for s, v in views.items() if self.got[s._index] or (s.param.requires_grad and v.any())}

    def forget(self, segment: Segment) -> None:
        """Throw away one parameter's gradient."""
        self._work.wait()
        self.got[segment._index] = False
        if self._local is not None:
            segment.view(self._local).zero_()
        if self._reduced and self._shard is not None:
            self._shard[segment.start : segment.stop].zero_()
            self.sumsq_is_current = False

    def _complete(self) -> Tensor:
        if self._local is None:
            self._local = self._owner.group.pool.take(self.unit.numel, self._local_dtype).zero_()
        else:
            if not all(self._filled):
                for segment in self.unit.segments:
                    if not self._filled[segment._index]:
                        segment.view(self._local).zero_()
            if self._padding is not None:
                self._local.index_fill_(0, self._padding, 0)
        self._filled = bytearray([1]) * len(self._filled)
        return self._local


class Gradients:
    """All of one model's accumulators, and when to reduce them."""

    def __init__(self, units: Sequence[Unit], group: Group, options: Options, keep: bool) -> None:
        self.group, self.options = group, options
        self.registration = group.sequencer.register()
        self.defer = False  # Below stage 2: keep gradients local for now.
        self.factor: Callable[[], float] = lambda: (
            1.0
        )  # What this model's optimizer expects losses to be multiplied by.
        self._passes = group.companion(Passes)
        units = [unit for unit in units if unit.dtype.is_floating_point]
        sums = torch.zeros(len(units), 1, dtype=torch.float64, device=group.device)
        self.accumulators = [Accumulator(unit, self, sums[i].data) for i, unit in enumerate(units)] if keep else []
        for accumulator in self.accumulators:
            accumulator.unit._accumulator = accumulator
        self._flying: deque[tuple[int, Work]] = deque()
        self._discards = 0  # Of reduced gradients, which all ranks must throw away together.
        self._open: dict[Accumulator, None] = {}
        self._exposed: dict[Segment, Tensor] = {}
        self._handles = [handle for unit in units for segment in unit.segments for handle in self._hook(segment)]
        self._passes.listen(self)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.clear()
        for accumulator in self.accumulators:
            accumulator.unit._accumulator = accumulator._shard = None

    def clear(self) -> None:
        self.wait()
        self._exposed, self._open = {}, {}
        for accumulator in self.accumulators:
            accumulator.clear()
            for segment in accumulator.unit.segments:
                segment.param.grad = None

    def discard(self, segments: Sequence[Segment]) -> bool:
        """What `zero_grad` does to these parameters. True if there was anything to throw away."""
        busy = {a: a.result() is not None for a in self.accumulators if a.unreduced or a.result() is not None}
        doomed = [s for s in segments if s.unit._accumulator in busy]
        self._discards += any(busy[s.unit._accumulator] for s in doomed if s.unit._accumulator)
        counts = Counter(segment.unit for segment in doomed)
        for segment in doomed:
            assert segment.unit._accumulator is not None
            self._exposed.pop(segment, None)
            if counts[segment.unit] < len(segment.unit.segments):
                segment.unit._accumulator.forget(segment)
            elif segment is segment.unit.segments[0]:
                segment.unit._accumulator.clear()
        for segment in segments:
            segment.param.grad = None
        return bool(doomed)

    def finish(self, label: str) -> None:
        """Reduce what is left, meet the other ranks, and agree on which parameters have a gradient."""
        self._withdraw()
        for accumulator in self.accumulators:
            for segment in accumulator.unit.segments:
                if (assigned := segment.param.grad) is not None:
                    segment.param.grad = None
                    accumulator.add(segment, assigned, 1.0)
        self._flush(Phase.BACKWARD)
        self.group.sequencer.meet(label, self.registration.number)
        self.wait()
        trained = [a for a in self.accumulators if a.result() is not None]
        discards, self._discards = self._discards, 0
        ballot = [int(all(all(a.got) for a in trained)), discards, -discards]
        one_has_all, most, least = self.group.transport.vote(ballot)
        if most != -least:
            raise RankError(
                "Only some ranks called zero_grad() on gradients that were already averaged. "
                "Call it on every rank; to drop one rank's batch, multiply its loss by zero."
            )
        if not one_has_all:
            flags = iter(self.group.transport.vote([flag for a in trained for flag in a.got]))
            for accumulator in trained:
                accumulator.got = bytearray(next(flags) for _ in accumulator.got)
        else:
            for accumulator in trained:
                accumulator.got = bytearray([1]) * len(accumulator.got)

    def expose(self) -> None:
        for accumulator in self.accumulators if self.options.stage == 0 else ():
            self._exposed.update(accumulator.expose())
        for segment, view in self._exposed.items():
            segment.param.grad = view

    def make_room(self, numel: int) -> None:
        while self._flying and (
            len(self._flying) >= _IN_FLIGHT
            or numel + sum(size for size, _ in self._flying) > self.options.reduce_bucket
        ):
            self._flying.popleft()[1].wait()

    def started(self, numel: int, work: Work) -> None:
        self._flying.append((numel, work))
        if not self.options.overlap:
            self.wait()

    def wait(self) -> None:
        while self._flying:
            self._flying.popleft()[1].wait()

    def pass_begins(self, phase: Phase) -> None:
        if phase == Phase.BACKWARD:
            self._withdraw()

    def pass_ends(self, phase: Phase) -> None:
        if phase != Phase.BACKWARD:
            return
        for accumulator in self.accumulators:
            accumulator.expected, accumulator.arrived = max(accumulator.expected, accumulator.arrived), 0
        if self.is_reducing:
            self._flush(phase)

    def pass_is_over(self, phase: Phase) -> None:
        if phase == Phase.BACKWARD:
            self.wait()
            self.expose()

    @property
    def is_reducing(self) -> bool:
        return self.options.stage >= 2 or not self.defer

    def _hook(self, segment: Segment) -> list[RemovableHandle]:
        # Frozen parameters get the hook too, since they may be unfrozen later.
        param, trainable = segment.param, segment.param.requires_grad
        param.requires_grad_(True)
        # Weakly: the garbage collector cannot see through these hooks.
        hook = functools.partial(_on_gradient, weakref.ref(self), weakref.ref(segment))
        handles = [param.register_post_accumulate_grad_hook(hook)]
        if self.options.stage == 0:  # The exposed `.grad` must be withdrawn before autograd adds to it.
            handles.append(param.register_hook(unserializable_hook(functools.partial(_before_gradient, self._passes))))
        param.requires_grad_(trainable)
        return handles

    def _take(self, segment: Segment) -> None:
        passes, accumulator = self._passes, segment.unit._accumulator
        phase = passes.phase()
        with _torch_private.bookkeeping():
            gradient, segment.param.grad = segment.param.grad, None
            if accumulator is None or gradient is None:
                return
            accumulator.add(segment, gradient, 1.0 if passes.driver is self else self.factor() / passes.loss_factor)
            accumulator.arrived += 1
            if not self.is_reducing:
                return
            if accumulator.arrived == (accumulator.expected or accumulator.trainable):
                self._reduce(accumulator, phase)
            elif accumulator.unit.stage == 3:
                self._open = {other: None for other in (*self._open, accumulator) if other.unreduced}
                if len(self._open) > _OPEN_BLOCKS:
                    self._reduce(next(iter(self._open)), phase)

    def _reduce(self, accumulator: Accumulator, phase: Phase) -> None:
        self._passes.serve = True
        while accumulator.unreduced:
            self.group.sequencer.need(accumulator.op, phase)

    def _flush(self, phase: Phase) -> None:
        for accumulator in self.accumulators:
            if accumulator.unreduced:
                self._reduce(accumulator, phase)

    def _withdraw(self) -> None:
        """Take back the exposed gradients, with whatever the user did to them."""
        exposed, self._exposed = self._exposed, {}
        for segment, view in exposed.items():
            if segment.param.grad is view:
                segment.param.grad = None
            elif segment.unit._accumulator is not None:
                segment.unit._accumulator.forget(segment)


def _before_gradient(passes: Passes, gradient: Tensor) -> None:
    passes.phase()


def _on_gradient(owner: weakref.ref[Gradients], place: weakref.ref[Segment], param: nn.Parameter) -> None:
    gradients, segment = owner(), place()
    if gradients is not None and segment is not None:
        gradients._take(segment)
