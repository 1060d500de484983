"""The calls of a sharded module that finish, read, write and clear its gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

from torch import Tensor

from shardwise_comm import Group
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.hidden import HiddenGradients
from shardwise_zero_partition._grads.left import LeftGradients, When
from shardwise_zero_partition._grads.norm import norm_of_order, sum_of_squares
from shardwise_zero_partition._grads.split_norms import SplitNorms
from shardwise_zero_partition._grads.visible import VisibleGradients
from shardwise_zero_partition._module.assembly import Assembly
from shardwise_zero_partition._storage.unit import Segment, Unit
from shardwise_zero_partition._storage.wire import ErrorFeedback


class GradientCalls(Assembly):
    @property
    def gradients_taken(self) -> int:
        """A count that grows with every gradient that arrives."""
        return self.parts.reducer.taken

    @property
    def has_gradients(self) -> bool:
        """Whether this rank holds any that no step has used yet."""
        return self.parts.gradients.has_unused

    @property
    def may_have_half_gradients(self) -> bool:
        """Whether this rank knows that a backward pass has failed after it gave some, since the last step."""
        return self.parts.reducer.half.are_possible

    @property
    def error_feedback(self) -> dict[Unit, ErrorFeedback]:
        """This rank's, for the units that have any."""
        return {unit: each.feedback for unit, each in self.parts.reducer.accumulators.items() if each.feedback}

    def finish_gradients(self, label: str = "the optimizer step", *, step_follows: bool = True) -> None:
        """Complete every unit's `gradient`. Every rank must call it.

        Args:
            label: Names the call in errors.
            step_follows: False if the user's code runs next.
        """
        self._check_open()
        with _torch_private.bookkeeping():
            self.parts.gradients.finish(label, step_follows=step_follows)

    @contextlib.contextmanager
    def coalescing_reductions(self, label: str) -> Iterator[None]:
        """At any stage, sum the gradients of the passes inside whole, and reduce them once at the end.

        Every rank must enter it. One that leaves by an error waits for nobody, and catches up at its next call that
        finishes the gradients, or at `join`. `label` names the call.
        """
        self._check_open()
        reducer = self.parts.reducer
        end = f"the end of {label}"
        with _torch_private.bookkeeping():
            reducer.coalesce(label, end)
        try:
            yield
        finally:
            reducer.coalesces = False
        self.finish_gradients(end, step_follows=False)

    def take_norms_across(self, slices: Mapping[Tensor, Group], stages: Group | None) -> None:
        """Have the norms of `.grad` be those of a model that is split over more ranks than share this part.

        Args:
            slices: For each parameter that is a slice, the ranks that have one each.
            stages: In a pipeline, the ranks that have this one's place in each stage.
        """
        reducer = self.parts.reducer
        assert isinstance(self.parts.gradients, VisibleGradients)
        cut = [each for unit in reducer.accumulators for each in unit.segments if each.param in slices]
        self.parts.gradients.finished.split = SplitNorms(reducer, {each: slices[each.param] for each in cut}, stages)

    def set_loss_scale(self, scale: float, *, converts: bool = True) -> None:
        """Say what the units' gradients are multiplied by, so that `.grad` can show them without it.

        Args:
            scale: The loss scale from now on.
            converts: False if the gradients that there are have this scale already.
        """
        if isinstance(self.parts.gradients, VisibleGradients):
            self.parts.gradients.set_loss_scale(scale, converts)

    def sum_of_squares(self, segments: Collection[Segment]) -> Tensor:
        """This rank's share, for these parameters' finished gradients. Each element counts on one rank."""
        return sum_of_squares(self.parts.reducer.accumulators, segments, self.group.device)

    def gradient_norm(self, segments: Collection[Segment], order: float) -> float:
        """The global norm of these parameters' finished gradients. Every rank of the job must call it."""
        return norm_of_order(segments, order, self.mesh.everyone)

    def leave_gradients(self, take: When) -> None:
        """From now on `.grad` is autograd's own, on this rank, and apart from the sums that a step uses.

        Args:
            take: When a gradient is added to those sums. "at once" leaves none in `.grad`, "after backward" leaves
                that of the last pass, and "on request" waits for `take_gradients`.

        Raises:
            RuntimeError: `.grad` shows the mean gradient, or the parameters are sharded.
        """
        parts = self.parts
        if isinstance(parts.gradients, VisibleGradients) or self.policy.shards_parameters:
            raise RuntimeError("Only a `Sharding` below stage 3 can leave its gradients in `.grad`.")
        if isinstance(parts.gradients, HiddenGradients):
            with _torch_private.bookkeeping():
                parts.gradients.detach()
                parts.gradients = LeftGradients(parts.reducer, self.discard_gradients)
            for unit in self.units:
                unit.storage.grad_attribute = parts.gradients
        parts.gradients.take_them(take)

    def take_gradients(self, segments: Sequence[Segment]) -> None:
        """After `leave_gradients`: add each one's `.grad` to its sum, unless backward has. It stays in `.grad` too."""
        self._check_open()
        if isinstance(self.parts.gradients, LeftGradients):
            with _torch_private.bookkeeping():
                self.parts.gradients.take(segments)

    def local_gradients(self, units: Sequence[Unit], label: str) -> list[Tensor]:
        """This rank's whole sums, laid out like the unsharded units. The next step averages them as they are then.

        If something has been reduced already, every rank must call it, and gets the mean. `label` names the call.
        """
        if any(unit.gradient is not None for unit in units):
            self.finish_gradients(label, step_follows=False)
        with _torch_private.bookkeeping():
            return [self.parts.reducer.make_local(unit) for unit in units]

    def set_gradient(self, segment: Segment, part: Tensor) -> None:
        """Overwrite this rank's part of a parameter's reduced gradient.

        Raises:
            RuntimeError: Its unit has no gradient.
        """
        if segment.unit.gradient is None:
            raise RuntimeError(f"{segment.name} has no gradient to set. Set it between backward and the step.")
        self.stores.evict(self._part_to_overwrite(segment).copy_(part))

    def restore_gradient(self, segment: Segment) -> Tensor:
        """After `clear_gradients`: a tensor to fill with this rank's part of a saved gradient. All ranks must do so."""
        with _torch_private.bookkeeping():
            return self._part_to_overwrite(segment)

    def discard_gradients(self, segments: Sequence[Segment]) -> bool:
        """Throw away these parameters' gradients. True if they had any."""
        with _torch_private.bookkeeping():
            return self.parts.gradients.discard(segments)

    def zero_gradients(self, segments: Sequence[Segment], *, set_to_none: bool = True) -> None:
        """What `zero_grad` does. Gradients that `.grad` does not show are always thrown away."""
        if set_to_none or not isinstance(self.parts.gradients, VisibleGradients):
            self.discard_gradients(segments)
        else:
            self.parts.gradients.zero(segments)

    def clear_gradients(self) -> None:
        """Throw all of them away. Every rank must call it, after a meeting."""
        with _torch_private.bookkeeping():
            self.parts.gradients.clear()

    def free_gradient_buffers(self) -> None:
        """Those that hold no gradient now. They come back when they are needed."""
        if isinstance(self.parts.gradients, LeftGradients):
            with _torch_private.bookkeeping():
                self.parts.gradients.drop_added()
        for accumulator in self.parts.reducer.accumulators.values():
            accumulator.free_idle_buffer()

    def _part_to_overwrite(self, segment: Segment) -> Tensor:
        accumulator = self.parts.reducer.accumulators[segment.unit]
        self.parts.gradients.before_edit(segment)
        accumulator.got[segment.slot.index] = True
        return accumulator.result_to_edit()[segment.start : segment.stop]
