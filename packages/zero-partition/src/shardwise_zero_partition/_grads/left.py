"""`.grad` as autograd leaves it, for a loop that itself says when a gradient joins the units' sums."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from shardwise_comm import Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.hidden import hook_even_if_frozen
from shardwise_zero_partition._grads.notices import EDITED_TOO_LATE
from shardwise_zero_partition._grads.reducer import Reducer
from shardwise_zero_partition._params.passes import Passes
from shardwise_zero_partition._storage.unit import Segment, segment_of
from shardwise_zero_partition._torch_private import get_grad, set_grad

When = Literal["at once", "after backward", "on request"]


class LeftGradients:
    """`.grad` is this rank's own, and apart from the sums. A step clears both.

    Hazard: with "after backward", the loop may not know that. So an assignment that was not made from the tensor in
    `.grad` acts on the sum as in `HiddenGradients`, with the same `on_none`, and an edit of that tensor gets a warning.
    """

    outlive_step = False
    hooks_per_parameter = 2  # With the reducer's.

    def __init__(self, reducer: Reducer, on_none: Callable[[Sequence[Segment]], object]) -> None:
        self._reducer = reducer
        self._on_none = on_none
        self._passes = reducer.group.companion(Passes)
        self._segments = [segment for unit in reducer.accumulators for segment in unit.segments]
        self._arrived: dict[Segment, float] = {}  # In the running pass, with their scales, if taken after it.
        self._added: dict[Segment, int] = {}  # By the last pass, with the version that `.grad` had then.
        self._assigned: dict[Segment, None] = {}  # And not added yet.
        self._read: set[Segment | None] = set()  # Since the last pass.
        self._when: When = "at once"
        self._handles = [
            # Weakly: the garbage collector cannot see through these hooks.
            hook_even_if_frozen(
                segment.param,
                unserializable_hook(functools.partial(_before_gradient, weakref.ref(self), weakref.ref(segment))),
            )
            for segment in self._segments
        ]
        self._passes.listen(self)

    @property
    def has_unused(self) -> bool:
        return self._reducer.has_gradients

    def take_them(self, when: When) -> None:
        self._when = when
        self._reducer.leaves_gradients = when != "at once"
        self._reducer.before_last_reductions = self._take_arrived

    def get(self, param: Tensor) -> Tensor | None:
        if not _torch_private.is_compiling():
            self._read.add(segment_of(param))
        with _torch_private.unintercepted():
            return get_grad(param)

    def set(self, param: Tensor, value: Tensor | None) -> None:
        segment = segment_of(param)
        with _torch_private.unintercepted():
            before = get_grad(param)
            set_grad(param, value)
        if segment is None or _torch_private.in_backward():
            return
        if value is None:
            self._added.pop(segment, None)
            self._assigned.pop(segment, None)
        if self._when != "after backward":
            return
        was_read = segment in self._read
        if value is None:
            if not was_read:
                self._on_none([segment])
        elif was_read and segment in self._added:
            if value is not before:
                self._reducer.notices.warn(EDITED_TOO_LATE, segment)
        elif before is None or segment in self._added:
            if not was_read:
                with _torch_private.bookkeeping():
                    self._reducer.discard([segment])
            self._added.pop(segment, None)
            self._assigned[segment] = None

    def take(self, segments: Iterable[Segment]) -> None:
        """But for those that backward has added already."""
        for segment in segments:
            self._assigned.pop(segment, None)
            if segment not in self._added and (gradient := get_grad(segment.param)) is not None:
                self._reducer.add_left(segment, gradient)

    def drop_added(self) -> None:
        self._settle()
        for segment in self._added:
            set_grad(segment.param, None)
        self._added = {}

    def finish(self, label: str, *, step_follows: bool) -> None:
        self._settle()
        self._reducer.finish(label, is_step=step_follows)

    def begin_step(self, *, takes_scale: bool, rates: object) -> float:
        self.finish("the optimizer step", step_follows=True)
        return 1.0

    def end_step(self) -> None:
        self.clear()

    def before_edit(self, segment: Segment) -> None:
        return None

    def discard(self, segments: Sequence[Segment]) -> bool:
        for segment in segments:
            set_grad(segment.param, None)
            self._added.pop(segment, None)
            self._assigned.pop(segment, None)
        return self._reducer.discard(segments)

    def clear(self) -> None:
        self._reducer.clear()
        self._drop_all()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.clear()

    def before_gradient(self, segment: Segment) -> None:
        """Autograd must not add to a `.grad` that an earlier pass has left, and that was taken then."""
        if self._when != "after backward":
            return
        self._passes.phase()
        if not self._arrived:
            with _torch_private.bookkeeping(), _torch_private.unintercepted():
                self._settle()
                self._drop_all()
        self._arrived[segment] = self._reducer.arrival_scale()

    def pass_begins(self, phase: Phase) -> None:
        self._arrived = {}

    def pass_ends(self, phase: Phase) -> None:
        return None

    def pass_is_over(self, phase: Phase) -> None:
        return None

    def _take_arrived(self) -> None:
        for segment, scale in self._arrived.items():
            if (gradient := get_grad(segment.param)) is not None:
                self._reducer.add(segment, gradient, scale=scale)
                self._added[segment] = _torch_private.version(gradient)
        self._arrived = {}

    def _settle(self) -> None:
        """Deal with what the loop has done to `.grad`."""
        for segment, version in self._added.items():
            if (gradient := get_grad(segment.param)) is not None and _torch_private.version(gradient) != version:
                self._reducer.notices.warn(EDITED_TOO_LATE, segment)
        for segment in self._assigned:
            if (gradient := get_grad(segment.param)) is not None:
                self._reducer.add_assigned(segment, gradient)
                set_grad(segment.param, None)
        self._assigned = {}

    def _drop_all(self) -> None:
        for segment in self._segments:
            set_grad(segment.param, None)
        self._added = {}
        self._assigned = {}
        self._read = set()


@_torch_private.never_compile
def _before_gradient(owner: weakref.ref[LeftGradients], place: weakref.ref[Segment], _: Tensor) -> None:
    gradients = owner()
    segment = place()
    if gradients is not None and segment is not None:
        gradients.before_gradient(segment)
