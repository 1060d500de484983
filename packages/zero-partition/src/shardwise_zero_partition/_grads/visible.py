"""`.grad` as in PyTorch: the mean gradient over the ranks, which stays until the user's code clears it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise_comm import Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.assigned import Assigned
from shardwise_zero_partition._grads.edit_log import EditLog, Edits
from shardwise_zero_partition._grads.finished import FinishedGradients
from shardwise_zero_partition._grads.notices import IN_BACKWARD
from shardwise_zero_partition._grads.reducer import Reducer
from shardwise_zero_partition._grads.sharded_tensor import ShardedTensor
from shardwise_zero_partition._grads.source import Norm, Source
from shardwise_zero_partition._params.passes import Passes
from shardwise_zero_partition._storage.unit import Segment, Unit, segment_of

_FINISHING = "the end of the backward passes (p.grad, zero_grad() or the optimizer step)"
_NOT_ZEROED = (
    "A .grad was zeroed, but not the tensor that was assigned to it, since that was copied to the shards. "
    "If the script goes on to use that tensor, have it zero the tensor too."
)
_NO_GRAPH = (
    "After backward(create_graph=True), p.grad has no graph, so a loss that is made of it gives no gradients. "
    "Take such gradients from torch.autograd.grad(loss, parameters, create_graph=True)."
)


class VisibleGradients:
    """The first use of any `.grad` after a backward pass finishes the gradients, which takes all ranks.

    Nobody says which backward pass is the last before that. It is taken to be the same one as last time: a wrong guess
    costs an overlap or a reduction, and changes nothing but rounding.
    """

    hooks_per_parameter = 1
    outlive_step = True

    def __init__(self, reducer: Reducer) -> None:
        self.finished = FinishedGradients(reducer)
        self.has_unused = False  # Whether there are gradients that came after the last step.
        self.log = EditLog()
        self._reducer = reducer
        self._warn = reducer.notices.warn
        self._assigned: dict[Segment, Assigned] = {}  # Each rank's own, to be averaged like a gradient of backward.
        self._copied: dict[Segment, Assigned] = {}  # Those that have been.
        self._tensors: dict[Segment, ShardedTensor] = {}
        # Weakly, so that one is left after its tensor above is dropped only if the user's code holds it.
        self._sources: weakref.WeakValueDictionary[Segment, _Gradient] = weakref.WeakValueDictionary()
        self._finished_for_step = False
        self._passes = 0  # The backward passes that gave gradients since they were last finished.
        self._expected_passes = 0
        self._rounds = 0  # How often new gradients were finished. It is the same on all ranks.
        self._taken = 0
        self._last_scalar: tuple[Tensor, int, float] | None = None
        reducer.defer = True
        reducer.seal(self._before_reopening)
        reducer.group.companion(Passes).listen(self)

    def intercepts(self, unit: Unit) -> bool:
        """Whether its parameters need a class of ours for their `.grad`."""
        return True

    @_torch_private.untraced
    def get(self, param: Tensor) -> Tensor | None:
        # A hook inside backward sees what autograd has just made. The compiler looks at `.grad` of every input.
        is_compiling = _torch_private.is_compiling()
        if is_compiling:
            _torch_private.break_graph_if_reading_grad()
        if is_compiling or _torch_private.in_backward():
            with _torch_private.unintercepted():
                own = _torch_private.get_grad(param)
            if own is None and not is_compiling and self._reducer.has_gradient(_segment(param)):
                self._warn(IN_BACKWARD, _segment(param))
            return own
        segment = _segment(param)
        accumulator = self._reducer.accumulators.get(segment.unit)
        if accumulator is None:
            return None
        self.make_current(segment)
        if not accumulator.got[segment.slot.index]:
            return None
        tensor = self._tensors.get(segment)
        if tensor is None:
            if self._reducer.has_dropped_graph:
                self._warn(_NO_GRAPH)
            with _torch_private.bookkeeping():
                tensor = self._tensors[segment] = ShardedTensor.over(self._source(segment))
        return tensor

    @_torch_private.untraced
    def set(self, param: Tensor, value: Tensor | None) -> None:
        segment = _segment(param)
        if _torch_private.in_backward() or segment.unit not in self._reducer.accumulators:
            with _torch_private.unintercepted():
                is_cleared = value is None and _torch_private.get_grad(param) is not None
                _torch_private.set_grad(param, value)
            if is_cleared and _torch_private.in_backward() and self._reducer.group.world_size > 1:
                raise RuntimeError(
                    f"A hook has cleared the gradient of {segment.name} inside backward, where it is still this rank's "
                    "own, and not the mean over ranks. Update the weights after backward."
                )
            return
        if value is None:
            self.discard([segment])
            return
        if not isinstance(value, Tensor) or value.shape != param.shape or value.device != param.device:
            given = f"{tuple(value.shape)} on {value.device}" if isinstance(value, Tensor) else type(value).__name__
            raise RuntimeError(
                f"{segment.name} is {tuple(param.shape)} on {param.device}, but its new .grad is {given}."
            )
        if isinstance(value, ShardedTensor) and value.source.segment is segment and not value.views:
            if value.source is not self._sources.get(segment):  # As after `p.grad *= 2`.
                self._set_from_parts(segment, value.source)
                self._show_as(segment, value)
            return
        split = self.finished.split
        if split is not None and segment in split.slices and segment.unit.storage.mesh_info.is_expert:
            raise RuntimeError(
                f"{segment.name} is split by experts, so a tensor that is assigned to its .grad could be a mean over "
                "the ranks or autograd's sum over some. Write the mean in place, with p.grad.copy_(x)."
            )
        assigned = Assigned(value.full_tensor() if isinstance(value, ShardedTensor) else value, segment.name)
        earlier = self.log.forget(segment)  # The new values may have been made of the old.
        self.discard([segment])
        self.log.note(segment, earlier)
        self._assigned[segment] = assigned
        self.has_unused = True

    def set_data(self, segment: Segment, tensor: ShardedTensor, value: Tensor) -> bool:
        """`tensor.data = value`, if that tensor is `.grad` itself. Its views keep the old values."""
        if self._tensors.get(segment) is not tensor:
            return False
        self.set(segment.param, value)
        self._show_as(segment, tensor)
        return True

    def note_zeroed(self, segment: Segment) -> None:
        """Ranks may zero a gradient different numbers of times, but not on different sides of a backward pass."""
        self._reducer.half.forget([segment])
        self.log.forget(segment)
        self.log.note(segment, Edits([f"zeroed after round {self._rounds}"]))
        if segment in self._copied and self._copied[segment].is_held:
            self._warn(_NOT_ZEROED)

    def make_current(self, segment: Segment | None = None) -> None:
        """Finish the gradients, if this rank has had new ones since the last time."""
        if not self._reducer.is_sealed or segment in self._assigned:
            self._finish(_FINISHING)

    def finish(self, label: str, *, step_follows: bool) -> None:
        self._finish(label)

    def begin_step(self, *, takes_scale: bool, rates: object) -> float:
        """With `takes_scale`, a factor that all gradients share is returned, and not carried out."""
        if self._reducer.is_sealed and self._finished_for_step:
            self._reducer.tied.may_differ = False  # They are summed, and other stages may not finish again.
        has_met = False
        if not self._reducer.is_sealed or self._assigned or not self._finished_for_step:
            has_met = self._finish(_FINISHING, rates=[rates])
        finished = self.finished
        segments = [segment for unit in self._reducer.accumulators for segment in unit.with_gradient()]
        if not has_met:
            common = [segment for segment in segments if not segment.unit.storage.mesh_info.is_expert]
            edits = [finished.factors.get(segment) for segment in common]
            self.log.compare(self._reducer.group, self._reducer.registration.number, common, edits, rates)
        for assigned in self._copied.values():
            assigned.check(self._reducer.taken, self._warn)
        factors = {finished.factors.get(segment, 1.0) for segment in segments}
        if finished.split is not None:
            finished.split.compare(() if finished.has_applied_factors else factors)
        if takes_scale and len(factors) == 1:
            return factors.pop()
        finished.apply_factors()
        return 1.0

    def end_step(self) -> None:
        self.finished.has_applied_factors = False
        self.log.clear()
        self._finished_for_step = False
        self.has_unused = False

    def set_loss_scale(self, scale: float, converts: bool) -> None:
        ratio = scale * self.finished.common_factor
        self.finished.common_factor = 1 / scale
        if converts and ratio != 1:
            for unit in self._reducer.accumulators:
                for segment in unit.with_gradient():
                    self.finished.scale(segment, ratio)

    def zero(self, segments: Sequence[Segment]) -> None:
        """Fill the gradients that there are with zeros."""
        for segment in segments:
            if (gradient := self.get(segment.param)) is not None:
                gradient.zero_()

    def before_edit(self, segment: Segment) -> None:
        """Call it before the accumulator's part for this parameter is overwritten."""
        if (source := self._sources.get(segment)) is not None:
            source.freeze_dependents()
        self.finished.note_edit(segment)
        self.has_unused = True

    def discard(self, segments: Sequence[Segment]) -> bool:
        with _torch_private.bookkeeping():
            self.make_current()  # Or the reductions of a rank that is ahead could be lost with the old ones.
            for segment in segments:
                self._let_go(segment)
            discarded = self._reducer.discard(segments)
        if not self._assigned and not any(any(each.got) for each in self._reducer.accumulators.values()):
            self.end_step()
        return discarded

    def clear(self) -> None:
        for segment in [*self._sources, *self._assigned, *self._copied]:
            self._let_go(segment)
        self.log.clear()
        self._reducer.clear()
        self._reducer.seal(self._before_reopening)
        self.finished.reset()
        self._finished_for_step = False
        self.has_unused = False
        self._passes = 0

    close = clear

    def number_of(self, scalar: Tensor | float) -> float:
        """Clipping multiplies every gradient by one tensor, and the host waits for its value once."""
        if not isinstance(scalar, Tensor):
            return float(scalar)
        if scalar.is_inference():  # It has no version.
            return float(scalar)
        last = self._last_scalar
        if last is None or last[0] is not scalar or last[1] != _torch_private.version(scalar) or scalar.is_cpu:
            last = self._last_scalar = (scalar, _torch_private.version(scalar), float(scalar))
        return last[2]

    def pass_begins(self, phase: Phase) -> None:
        return None

    def pass_ends(self, phase: Phase) -> None:
        return None

    def pass_is_over(self, phase: Phase) -> None:
        if phase == Phase.BACKWARD and self._reducer.taken != self._taken:
            self._taken = self._reducer.taken
            self._passes += 1
            self._guess_whether_more_come()

    def _guess_whether_more_come(self) -> None:
        self._reducer.defer = self._passes + 1 != self._expected_passes

    def _finish(self, label: str, rates: object = None) -> bool:
        """The step gives its `rates`. Returns whether all ranks are in it and agree, and so need not meet again."""
        with _torch_private.bookkeeping():
            has_unused = self.has_unused
            self._reducer.reopen()
            step = 0 if rates is None else self.log.fingerprint(rates)
            ballot = [self._passes, step, -step, self.finished.take_usual_norm() * (rates is None)]
            passes, high_step, low_step, norm = self._reducer.finish(label, ballot, is_step=bool(step))
            self._reducer.seal(self._before_reopening)
            self.finished.prepare_norms(norm)
        self._finished_for_step = True
        self.has_unused = has_unused or passes > 0
        self._rounds += passes > 0
        self._expected_passes = passes or self._expected_passes
        self._passes = 0
        self._guess_whether_more_come()
        return high_step == -low_step != 0

    def _before_reopening(self) -> None:
        """New gradients are about to be added to the finished ones."""
        for source in list(self._sources.values()):
            source.freeze_dependents()
        self.finished.apply_factors()
        self.finished.reset()
        self.has_unused = True
        assigned = self._assigned
        self._assigned = {}
        for segment, gradient in assigned.items():
            tie = segment.unit.storage.mesh_info.tie  # Each of its stages assigns the whole gradient, and not a term.
            scale = 1 / self.finished.common_factor / (1 if tie is None else tie.ranks.world_size)
            self._reducer.add_assigned(segment, gradient.take(self._reducer.taken), scale)
            self._copied[segment] = gradient

    def _source(self, segment: Segment) -> _Gradient:
        source = self._sources.get(segment)
        if source is None:
            dtype = self._reducer.accumulators[segment.unit].dtype
            is_complex = segment.slot.codec.dtype.is_complex
            source = self._sources[segment] = _Gradient(self, segment, dtype.to_complex() if is_complex else dtype)
        return source

    def _show_as(self, segment: Segment, tensor: ShardedTensor) -> None:
        """Make this tensor `.grad` itself, so that its edits reach the gradient."""
        source = self._source(segment)
        if tensor.dtype == source.dtype:
            tensor.source = source
            self._tensors[segment] = tensor

    def _set_from_parts(self, segment: Segment, source: Source) -> None:
        with _torch_private.bookkeeping():
            self.make_current(segment)
            part = source.part().clone()
            earlier = self.log.forget(segment)
            self._let_go(segment)
            self.finished.edit(segment, lambda values: values.copy_(part))
            self.log.note(segment, earlier + source.edits)
        self._reducer.accumulators[segment.unit].got[segment.slot.index] = True
        self.has_unused = True

    def _let_go(self, segment: Segment) -> None:
        """The gradient is about to be replaced. A tensor of it that someone still holds keeps its values."""
        self._assigned.pop(segment, None)
        self._copied.pop(segment, None)
        self._tensors.pop(segment, None)
        if (source := self._sources.pop(segment, None)) is not None:
            source.leave()
        self.log.forget(segment)
        self.finished.note_edit(segment)


class _Gradient(Source):
    """A parameter's gradient, which follows further backward passes until it is cleared."""

    def __init__(self, gradients: VisibleGradients, segment: Segment, dtype: torch.dtype) -> None:
        super().__init__(segment, dtype)
        self._gradients = gradients

    def leave(self) -> None:
        self._frozen = self._gradients.finished.part(self.segment).clone()
        self.edits = self._gradients.log.forget(self.segment)

    def edit(self, change: Callable[[Tensor], object]) -> None:
        if self._frozen is not None:
            super().edit(change)
            return
        finished = self._current()
        self.freeze_dependents()
        finished.edit(self.segment, change)

    def scale(self, factor: Tensor | float) -> None:
        if self._frozen is not None:
            super().scale(factor)
            return
        finished = self._current()
        self.freeze_dependents()
        number = self._gradients.number_of(factor)
        finished.scale(self.segment, number)
        self._gradients.log.note(self.segment, Edits([number]))

    def note_edit(self, operator: str, operands: Sequence[object]) -> None:
        if self._frozen is not None:
            super().note_edit(operator, operands)
            return
        if operator == "aten::zero_" and not operands:  # All of it, so what came before is gone.
            self._gradients.note_zeroed(self.segment)
        else:
            self._gradients.log.note(self.segment, self._describe(operator, operands))

    def shown(self, norm: Tensor) -> Tensor:
        split = self._gradients.finished.split
        return norm if split is None else split.marked(norm, self.segment)

    def history(self) -> Edits:
        return self._gradients.log.so_far(self.segment) if self._frozen is None else self.edits

    def set_data(self, tensor: Tensor, value: Tensor) -> bool:
        return isinstance(tensor, ShardedTensor) and self._gradients.set_data(self.segment, tensor, value)

    def _current(self) -> FinishedGradients:
        self._gradients.make_current(self.segment)
        return self._gradients.finished

    def _live_part(self) -> Tensor:
        return self._current().part(self.segment)

    def _live_whole(self) -> Tensor:
        return self._current().whole(self.segment)

    def _live_norm(self, order: float) -> Norm | None:
        return self._current().norm(self.segment, order)


def _segment(param: Tensor) -> Segment:
    segment = segment_of(param)
    assert segment is not None
    return segment
