"""`.grad` as autograd leaves it, for a loop that itself says when a gradient joins the units' sums."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Literal

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from shardwise_comm import Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.hidden import hook_even_if_frozen
from shardwise_zero_partition._grads.reducer import Reducer
from shardwise_zero_partition._params.passes import Passes
from shardwise_zero_partition._storage.unit import Segment
from shardwise_zero_partition._torch_private import get_grad, set_grad

When = Literal["at once", "after backward", "on request"]


class LeftGradients:
    """`.grad` is this rank's own, and nothing that is done to it reaches the sums. A step clears both."""

    outlive_step = False
    hooks_per_parameter = 2  # With the reducer's.

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        self._passes = reducer.group.companion(Passes)
        self._segments = [segment for unit in reducer.accumulators for segment in unit.segments]
        self._arrived: dict[Segment, float] = {}  # In the running pass, with their scales, if taken after it.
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
        with _torch_private.unintercepted():
            return get_grad(param)

    def set(self, param: Tensor, value: Tensor | None) -> None:
        with _torch_private.unintercepted():
            set_grad(param, value)

    def take(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            if (gradient := get_grad(segment.param)) is not None:
                self._reducer.add_left(segment, gradient)

    def finish(self, label: str, *, step_follows: bool) -> None:
        self._reducer.finish(label)

    def begin_step(self, *, takes_scale: bool, rates: object) -> float:
        self._reducer.finish("the optimizer step")
        return 1.0

    def end_step(self) -> None:
        self.clear()

    def before_edit(self, segment: Segment) -> None:
        return None

    def discard(self, segments: Sequence[Segment]) -> bool:
        for segment in segments:
            set_grad(segment.param, None)
        return self._reducer.discard(segments)

    def clear(self) -> None:
        self._reducer.clear()
        for segment in self._segments:
            set_grad(segment.param, None)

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
            for each in self._segments:
                self.set(each.param, None)
        self._arrived[segment] = self._reducer.arrival_scale()

    def pass_begins(self, phase: Phase) -> None:
        self._arrived = {}

    def pass_ends(self, phase: Phase) -> None:
        return None

    def pass_is_over(self, phase: Phase) -> None:
        return None

    def _take_arrived(self) -> None:
        for segment, scale in self._arrived.items():
            self._reducer.add(segment, get_grad(segment.param), scale=scale)
        self._arrived = {}


@_torch_private.never_compile
def _before_gradient(owner: weakref.ref[LeftGradients], place: weakref.ref[Segment], _: Tensor) -> None:
    gradients = owner()
    segment = place()
    if gradients is not None and segment is not None:
        gradients.before_gradient(segment)
