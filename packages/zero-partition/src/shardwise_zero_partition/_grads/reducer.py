"""Collect gradients as autograd makes them, and reduce each unit as soon as it is complete.

Hazard: completeness cannot be known. A parameter may get no gradient, or several. So a reduction takes whatever has
arrived, with zeros for the rest, and whatever comes later is reduced again: sums add.

Hazard: ranks that are ahead. While this rank still reads, edits or clears the gradients of one step, it may have to
serve the reductions of another rank's next backward pass. A *sealed* reducer keeps those apart until it is reopened.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise_comm import Group, Phase, RankError
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.accumulator import Accumulator
from shardwise_zero_partition._grads.edit_log import digest
from shardwise_zero_partition._grads.half import HalfGradients
from shardwise_zero_partition._grads.in_flight import InFlight
from shardwise_zero_partition._grads.notices import HOOK_SEES_ONE_PASS, Notices
from shardwise_zero_partition._grads.stages import TiedGradients
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._layout.policy import Policy
from shardwise_zero_partition._params.cache import find_block
from shardwise_zero_partition._params.passes import Passes
from shardwise_zero_partition._storage.unit import Segment, Unit, all_gather_now, check_replacement

# Units may hold whole gradients while they wait for a parameter that may never come.
_OPEN_UNITS = 2  # This many at most, once they exceed the bucket size.
_OPEN_BLOCKS = 4  # And this many whose parameters are sharded, whatever that size.


class _Started(NamedTuple):
    """The sequencer's ticket for a reduction."""

    useful: bool
    undo: Callable[[], None]

    def discard(self) -> None:
        return None


@dataclass(eq=False)
class _Reduction:
    """The sequencer's operation for one unit, and the counts that tell when to ask for it."""

    accumulator: Accumulator
    label: str
    trainable: int
    op: int = 0
    arrived: int = 0  # Gradients in this backward pass.
    expected: int = 0  # The most that ever arrived in one.
    is_sealed: bool = False
    early: Accumulator | None = None  # What other ranks have reduced since the seal.
    started: int = 0  # Since the gradients were last finished, like the next. It is the same on all ranks.
    discarded: int = 0  # How many of those this rank has thrown away.

    @property
    def is_pending(self) -> bool:
        return not self.is_sealed and self.accumulator.has_unreduced

    def start(self) -> _Started:
        useful = self.is_pending
        was_empty = self.early is None if self.is_sealed else not (useful or self.accumulator.has_result)
        if self.is_sealed:
            self.early = self.early or self.accumulator.twin()
            self.early.reduce()
        else:
            self.accumulator.reduce()
        self.started += 1
        return _Started(useful, functools.partial(self._undo, was_empty))

    def _undo(self, was_empty: bool) -> None:
        """All ranks have sent zeros. Those must not count as gradients."""
        self.started -= 1
        if was_empty and self.is_sealed and self.early is not None:
            self.early.close()
            self.early = None
        elif was_empty:
            self.accumulator.clear()


class Reducer:
    """All of one model's accumulators, and when to reduce them. Unless `trains`, gradients are thrown away."""

    def __init__(self, units: Sequence[Unit], group: Group, options: Options, trains: bool) -> None:
        self.group = group
        self.registration = group.sequencer.register()
        self.in_flight = InFlight(options)
        self.defer = False  # Whether more backward passes come before the step.
        self.coalesces = False  # Whether backward passes reduce nothing, whatever the stage.
        self.hurried: set[Unit] = set()  # Those whose sums this rank has no room for, whatever their policy.
        self.rescale: Callable[[float | None], float] = lambda factor: 1 / (factor or 1)
        self.leaves_gradients = False  # Whether they stay in `.grad`, for someone else to add.
        self.before_last_reductions: Callable[[], None] | None = None  # Of a backward pass.
        self.taken = 0  # Counts gradients.
        self.is_in_pass = False  # Whether the running backward pass is this model's, or has given it a gradient.
        self._has_left_sums = False  # Whether another model's pass has found some due, and left them.
        self.has_dropped_graph = False  # Whether one of them came from a backward pass with `create_graph`.
        self.accumulators: dict[Unit, Accumulator] = {}
        self.notices = Notices()
        self.half = HalfGradients()
        self.splits_samples = options.sequence_size > 1
        self._options = options
        self._policy = Policy.of_stage(options.stage)
        self._passes = group.companion(Passes)
        self._reductions: dict[Unit, _Reduction] = {}
        self._open: dict[_Reduction, None] = {}  # Those that wait for more gradients, oldest first.
        self._coalescing_end: str | None = None  # The label of that `finish`, until this rank has made it.
        self._discards = 0  # Of reduced gradients, which all ranks must throw away together.
        self._before_reopening: Callable[[], None] | None = None  # Set while sealed.
        self._hooks: dict[Segment, Sized] = {}  # All that follow the accumulation of its gradient, with ours.
        self._seen_by_hooks: set[Segment] = set()  # By the user's, since the gradients were last finished.

        units = [unit for unit in units if unit.dtype.is_floating_point]
        if trains:
            sums = torch.zeros(len(units), 1, dtype=torch.float64, device=group.device)
            for unit, sumsq in zip(units, sums, strict=True):
                self._add_unit(Accumulator(unit, options, self.in_flight, sumsq.data))
        self.tied = TiedGradients(self.accumulators.values())
        self._handles = {segment: self._hook(segment) for unit in units for segment in unit.segments}
        self._passes.listen(self)

    @property
    def is_reducing(self) -> bool:
        """Whether a backward pass that began now could reduce anything."""
        return not (self.defer and self._policy.accumulates_locally)

    @property
    def is_sealed(self) -> bool:
        return self._before_reopening is not None

    @property
    def has_gradients(self) -> bool:
        return not all(accumulator.is_empty for accumulator in self.accumulators.values())

    def arrival_scale(self) -> float:
        """What a gradient that arrives now must be multiplied by."""
        passes = self._passes
        return 1.0 if passes.driver is self else self.rescale(passes.loss_factor)

    def add(
        self, segment: Segment, gradient: Tensor | None, *, owned: bool = False, scale: float | None = None
    ) -> None:
        """Take a gradient of the running backward pass. `scale` is the `arrival_scale` of one that came earlier."""
        passes = self._passes
        phase = passes.phase()
        unit = segment.unit
        reduction = self._reductions.get(unit)
        if reduction is None or gradient is None:
            return
        with _torch_private.bookkeeping(), passes.on_home_stream():
            scale = self.arrival_scale() if scale is None else scale
            self.reopen()
            self.taken += 1
            self.is_in_pass = True
            self.half.is_open = phase == Phase.BACKWARD
            if len(self._hooks[segment]) > 1:
                self._note_hooks(segment)
            scale *= unit.storage.mesh_info.gradient_scale * self._options.sequence_size
            reduction.accumulator.add(segment, gradient, scale, owned=owned)
            reduction.arrived += 1
            if not unit.policy.reduces_in_backward or self._waits_for_more_passes(unit):
                return
            if reduction.arrived == (reduction.expected or reduction.trainable):
                self._reduce(reduction, phase)
            elif unit.policy.shards_gradients and reduction not in self._open:
                self._limit_open_units(reduction, phase)

    def has_gradient(self, segment: Segment) -> bool:
        """Whether this rank knows of one."""
        accumulator = self.accumulators.get(segment.unit)
        return accumulator is not None and bool(accumulator.got[segment.slot.index])

    def add_assigned(self, segment: Segment, gradient: Tensor, scale: float = 1.0) -> None:
        """Take this rank's own gradient from outside a backward pass."""
        self.accumulators[segment.unit].add(segment, gradient, scale * segment.unit.storage.mesh_info.gradient_scale)

    def add_left(self, segment: Segment, gradient: Tensor) -> None:
        """Take a gradient that an earlier backward pass has left in `.grad`."""
        self.taken += 1
        self.is_in_pass = True
        self.add_assigned(segment, gradient, self._options.sequence_size)

    def make_local(self, unit: Unit) -> Tensor:
        """This rank's whole sum for a unit, live. A finished result is gathered, and counts as every rank's own."""
        accumulator = self.accumulators[unit]
        result = accumulator.result() if unit.policy.shards_state else None
        if result is not None:
            whole = all_gather_now(unit, unit.on_device(result))
            got = accumulator.got
            accumulator.clear()
            accumulator.got = got
            accumulator.local.whole().copy_(whole)
        accumulator.has_unreduced = True
        return accumulator.local.whole()

    def coalesce(self, label: str, end: str) -> None:
        """Sum in the accumulators' dtype until the `finish` labelled `end`. Every rank must call it."""
        self.catch_up()
        self.group.sequencer.meet(label)  # No rank may still be reducing in the other dtype.
        for accumulator in self.accumulators.values():
            accumulator.local.sum_in(accumulator.dtype)
        self.coalesces = True
        self._coalescing_end = end

    def hurry(self, units: Sequence[Unit]) -> None:
        """Between passes: reduce these units' sums now, and from now on in each backward pass."""
        self.hurried.update(units)
        for reduction in map(self._reductions.__getitem__, units):
            while reduction.accumulator.has_unreduced and not (self.coalesces or self.is_sealed):
                self.group.sequencer.need(reduction.op, Phase.OUTSIDE)
        self.in_flight.wait()

    def catch_up(self) -> None:
        """Make the `finish` that an error kept this rank from, and in which the others may wait."""
        if self._coalescing_end is not None and not self.coalesces:
            self.finish(self._coalescing_end)

    def finish(self, label: str, ballot: Sequence[int] = (), *, is_step: bool = False) -> list[int]:
        """Reduce what is left, meet the other ranks, and agree on which parameters have a gradient.

        Returns the greatest of each of up to four values of `ballot` over ranks. `is_step` is that of the meeting.
        """
        if label != self._coalescing_end:
            self.catch_up()
        self.notice_failure()
        self._seen_by_hooks.clear()
        self._reduce_all(Phase.BACKWARD, sparing=False)
        votes = self.group.sequencer.meet(
            label, self.registration.number, ballot=lambda: [*self._ballot(), *ballot], is_step=is_step
        )
        self.in_flight.wait()
        if label == self._coalescing_end:
            self._coalescing_end = None
            for unit, accumulator in self.accumulators.items():
                if not unit.policy.accumulates_locally:
                    accumulator.local.sum_in(unit.dtype)
        reduced = [accumulator for accumulator in self.accumulators.values() if accumulator.result() is not None]
        own = len(votes) - len(ballot)
        got_differs, has_failed, has_half = self._count(votes[:own])
        if has_failed:
            reduced = self._reduced_on_any_rank()
        for accumulator in reduced:
            accumulator.join_replicas()
        if reduced and (got_differs or has_failed):
            _agree_on_who_got(reduced)
        if has_half:
            self.half.spread(self._with_gradient())
        self.tied.sum()
        return votes[own:]

    def notice_failure(self) -> None:
        """Autograd tells nobody when a backward pass fails. It has, if it is over and did not end."""
        if self.half.is_unfinished and not _torch_private.in_backward():
            self._note_failure()

    def seal(self, before_reopening: Callable[[], None]) -> None:
        """From now on the results change only as this rank's own code changes them, until its next gradient."""
        self._before_reopening = before_reopening
        for reduction in self._reductions.values():
            reduction.is_sealed = True

    def reopen(self) -> None:
        callback = self._before_reopening
        if callback is None:
            return
        callback()
        self._before_reopening = None
        for reduction in self._reductions.values():
            reduction.is_sealed = False
            if reduction.early is not None:
                reduction.accumulator.merge(reduction.early)
                reduction.early = None

    def discard(self, segments: Sequence[Segment]) -> bool:
        """Throw away these parameters' gradients. True if there was anything to throw away."""
        self.notice_failure()
        self.half.forget(segments)
        self._seen_by_hooks.difference_update(segments)
        counts = Counter(segment.unit for segment in segments if segment.unit in self.accumulators)
        busy = {unit: self.accumulators[unit] for unit in counts if not self.accumulators[unit].is_empty}
        self._discards += any(accumulator.result() is not None for accumulator in busy.values())
        for unit, accumulator in busy.items():
            self._reductions[unit].discarded = self._reductions[unit].started
            if counts[unit] >= len(unit.segments):
                accumulator.clear()
        for segment in segments:
            if segment.unit in busy and counts[segment.unit] < len(segment.unit.segments):
                busy[segment.unit].forget(segment)
        return bool(busy)

    def clear(self) -> None:
        self.in_flight.wait()
        self._open = {}
        self.half.clear()
        self._seen_by_hooks.clear()
        for accumulator in self.accumulators.values():
            accumulator.clear()

    def close(self) -> None:
        self.registration.is_retired = True
        for handle in self._handles.values():
            handle.remove()
        self.clear()
        for unit, reduction in self._reductions.items():
            reduction.accumulator.close()
            reduction.early = None
            unit.storage.gradient = None

    def pass_begins(self, phase: Phase) -> None:
        if self.half.was_left:
            self._note_failure()

    def pass_ends(self, phase: Phase) -> None:
        if phase != Phase.BACKWARD:
            return
        self.tied.may_differ = True
        if self.before_last_reductions is not None:
            self.before_last_reductions()
        for reduction in self._reductions.values():
            reduction.expected = max(reduction.expected, reduction.arrived)
            reduction.arrived = 0
        if self.is_in_pass:
            self._reduce_all(phase, sparing=True)
        elif not self._has_left_sums and any(self._due(sparing=True)):
            # Other ranks may have collected this model already. Or they reduce these sums now, so this one serves.
            # Only once, since in later passes the ranks that have no such sums would not come to the vote.
            self._passes.serve = self._has_left_sums = True
        self.is_in_pass = False

    def pass_is_over(self, phase: Phase) -> None:
        if phase == Phase.BACKWARD:
            self.half.end_pass()
            self.in_flight.wait()

    def _ballot(self) -> list[int]:
        got = digest(b"".join(accumulator.got for accumulator in self.accumulators.values()))
        lost = sum(reduction.discarded for reduction in self._reductions.values())
        return [got, -got, self._discards, -self._discards, lost, -lost, *self.half.ballot()]

    def _count(self, votes: Sequence[int]) -> tuple[bool, bool, bool]:
        """Whether ranks got different gradients, whether a pass has failed, and whether the sums hold a part of it."""
        high_got, low_got, most, least, most_lost, least_lost, has_failed, has_half = votes
        self._discards = 0
        self.half.note_vote()
        for reduction in self._reductions.values():
            reduction.started = reduction.discarded = 0
        if most != -least and not has_failed:
            raise RankError(
                "Only some ranks called zero_grad() on, or assigned to, gradients that were already averaged. "
                "Do so on every rank; to drop one rank's batch, multiply its loss by zero."
            )
        return high_got != -low_got, bool(has_failed), bool(has_half or (has_failed and most_lost != -least_lost))

    def _reduced_on_any_rank(self) -> list[Accumulator]:
        """After a failure, ranks may have thrown away different reductions. Those get zeros in their place."""
        flags = self.group.transport.vote([int(each.result() is not None) for each in self.accumulators.values()])
        reduced = list(itertools.compress(self.accumulators.values(), flags))
        for accumulator in reduced:
            accumulator.result_to_edit()
        return reduced

    def _note_failure(self) -> None:
        self.half.note_failure(self._with_gradient())
        self.is_in_pass = False
        for reduction in self._reductions.values():
            reduction.arrived = 0

    def _with_gradient(self) -> Iterator[Segment]:
        return (segment for unit in self.accumulators for segment in unit.segments if self.has_gradient(segment))

    def _add_unit(self, accumulator: Accumulator) -> None:
        unit = accumulator.unit
        # A vote inside backward would deadlock with the exchange of tokens when one rank's expert gets none.
        unit.policy.reduces_in_backward = not self._options.reduce_late and not unit.storage.mesh_info.is_expert
        cached = find_block(unit)
        name = cached.block.name if cached else unit.segments[0].name
        trainable = sum(segment.param.requires_grad for segment in unit.segments)
        reduction = _Reduction(accumulator, f"the reduction of {name}", trainable)
        reduction.op = self.registration.add(reduction)
        self._reductions[unit] = reduction
        self.accumulators[unit] = accumulator
        unit.storage.gradient = accumulator

    def _hook(self, segment: Segment) -> RemovableHandle:
        # Weakly: the garbage collector cannot see through these hooks.
        hook = functools.partial(_on_gradient, weakref.ref(self), weakref.ref(segment))
        # Last, since it takes the gradient out of `.grad`, where the user's hooks expect it.
        handle, self._hooks[segment] = _torch_private.register_last_hook(segment.param, hook)
        return handle

    def _note_hooks(self, segment: Segment) -> None:
        if segment in self._seen_by_hooks:
            self.notices.warn(HOOK_SEES_ONE_PASS, segment)
        self._seen_by_hooks.add(segment)

    def _waits_for_more_passes(self, unit: Unit) -> bool:
        return self.coalesces or (self.defer and unit.policy.accumulates_locally and unit not in self.hurried)

    def _limit_open_units(self, newest: _Reduction, phase: Phase) -> None:
        others = [other for other in self._open if other.accumulator.has_unreduced]
        self._open = dict.fromkeys([*others, newest])
        numel = sum(other.accumulator.unit.numel for other in others)
        blocks = [other for other in others if other.accumulator.unit.policy.shards_parameters]
        if len(others) >= _OPEN_UNITS and numel > self._options.reduce_bucket:
            self._reduce(others[0], phase)
        elif len(blocks) >= _OPEN_BLOCKS:
            self._reduce(blocks[0], phase)

    def _reduce(self, reduction: _Reduction, phase: Phase) -> None:
        self._passes.serve = True
        while reduction.accumulator.has_unreduced:
            self.group.sequencer.need(reduction.op, phase)

    def _reduce_all(self, phase: Phase, *, sparing: bool) -> None:
        for reduction in self._due(sparing=sparing):
            self._reduce(reduction, phase)
        self._open = {}
        self._has_left_sums = False

    def _due(self, *, sparing: bool) -> Iterator[_Reduction]:
        for unit, reduction in self._reductions.items():
            if reduction.accumulator.has_unreduced and not (sparing and self._waits_for_more_passes(unit)):
                yield reduction


@_torch_private.never_compile
def _on_gradient(owner: weakref.ref[Reducer], place: weakref.ref[Segment], param: nn.Parameter) -> None:
    reducer = owner()
    segment = place()
    if reducer is None or segment is None or reducer.leaves_gradients:
        return
    with _torch_private.unintercepted():
        gradient = _torch_private.get_grad(param)
        _torch_private.set_grad(param, None)
    if gradient is not None and gradient.shape != segment.slot.codec.shape:
        check_replacement(segment, gradient, gradient.dtype)
    reducer.has_dropped_graph |= gradient is not None and gradient.requires_grad
    reducer.add(segment, gradient, owned=True)


def _agree_on_who_got(accumulators: Sequence[Accumulator]) -> None:
    by_holders: dict[Group, list[Accumulator]] = {}
    for accumulator in accumulators:
        by_holders.setdefault(accumulator.unit.storage.mesh_info.holders, []).append(accumulator)
    for holders, theirs in by_holders.items():
        flags = iter(holders.transport.vote([flag for accumulator in theirs for flag in accumulator.got]))
        for accumulator in theirs:
            accumulator.got = bytearray(next(flags) for _ in accumulator.got)
