"""`.grad` for a loop in which an engine owns the gradients: it averages them, clips them, steps and clears them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from shardwise_comm import Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.accumulator import Accumulator
from shardwise_zero_partition._grads.notices import ASSIGNED_IS_AVERAGED, HIDDEN, IN_BACKWARD
from shardwise_zero_partition._grads.reducer import Reducer
from shardwise_zero_partition._params.passes import Passes
from shardwise_zero_partition._storage.unit import Segment, Unit, segment_of
from shardwise_zero_partition._torch_private import get_grad, set_grad


class HiddenGradients:
    """Where state is sharded, `.grad` is None. Elsewhere it is a view of the unit's buffer between backward passes.

    A tensor that is assigned to `.grad` replaces this rank's gradient. Assigning None calls `on_none`.

    Hazard: `if p.grad is None: p.grad = zeros` would wipe out a gradient that it cannot see. So code that was shown
    None adds to the gradient when it assigns.
    """

    outlive_step = False

    def __init__(self, reducer: Reducer, on_none: Callable[[Sequence[Segment]], object]) -> None:
        self._reducer = reducer
        self._on_none = on_none
        self._exposed: dict[Segment, Tensor] = {}
        self._shown_none: set[Segment] = set()
        self._unsharded = [each for unit, each in reducer.accumulators.items() if not unit.policy.shards_state]
        passes = reducer.group.companion(Passes)
        passes.listen(self)
        # A pass must be noticed, and the views withdrawn, before autograd adds to them.
        notice = unserializable_hook(functools.partial(_notice_pass, passes))
        self._handles = [
            hook_even_if_frozen(segment.param, notice)
            for accumulator in self._unsharded
            for segment in accumulator.unit.segments
        ]

    @property
    def hooks_per_parameter(self) -> int:
        """With the reducer's."""
        return 2 if self._unsharded else 1

    @property
    def has_unused(self) -> bool:
        return self._reducer.has_gradients

    def intercepts(self, unit: Unit) -> bool:
        """Whether its parameters need a class of ours for their `.grad`, since that cannot be a plain view."""
        accumulator = self._reducer.accumulators.get(unit)
        return unit.policy.shards_state or (accumulator is not None and accumulator.dtype != unit.dtype)

    def get(self, param: Tensor) -> Tensor | None:
        with _torch_private.unintercepted():
            gradient = get_grad(param)
        if gradient is None and not _torch_private.is_compiling() and (segment := segment_of(param)) is not None:
            self._shown_none.add(segment)
            if self._reducer.has_gradient(segment):
                self._reducer.notices.warn(IN_BACKWARD if _torch_private.in_backward() else HIDDEN, segment)
        return gradient

    def set(self, param: Tensor, value: Tensor | None) -> None:
        with _torch_private.unintercepted():
            set_grad(param, value)
        if (segment := segment_of(param)) is None:
            return
        if value is None:
            self._on_none([segment])
        elif segment not in self._shown_none and not _torch_private.in_backward():
            with _torch_private.bookkeeping():
                self._reducer.discard([segment])

    def finish(self, label: str, *, step_follows: bool) -> None:
        shown = self._exposed  # What replaces one of these was made from the sum.
        self._withdraw()
        self._shown_none.clear()
        for unit in self._reducer.accumulators:
            for segment in unit.segments:
                if (assigned := get_grad(segment.param)) is not None:
                    set_grad(segment.param, None)
                    self._reducer.add_assigned(segment, assigned)
                    if self._reducer.splits_samples and segment not in shown:
                        self._reducer.notices.warn(ASSIGNED_IS_AVERAGED, segment)
        self._reducer.finish(label, is_step=step_follows)
        if not step_follows:
            self._expose()

    def begin_step(self, *, takes_scale: bool, rates: object) -> float:
        self.finish("the optimizer step", step_follows=True)
        return 1.0

    def end_step(self) -> None:
        self.clear()

    def before_edit(self, segment: Segment) -> None:
        return None

    def discard(self, segments: Sequence[Segment]) -> bool:
        for segment in segments:
            self._exposed.pop(segment, None)
            set_grad(segment.param, None)
        return self._reducer.discard(segments)

    def clear(self) -> None:
        self._reducer.clear()
        self._exposed = {}
        for unit in self._reducer.accumulators:
            for segment in unit.segments:
                set_grad(segment.param, None)

    def close(self) -> None:
        self.detach()
        self.clear()

    def detach(self) -> None:
        """Stop showing gradients, and keep them."""
        for handle in self._handles:
            handle.remove()
        self._withdraw()
        self._unsharded = []

    def pass_begins(self, phase: Phase) -> None:
        if phase == Phase.BACKWARD:
            self._withdraw()

    def pass_ends(self, phase: Phase) -> None:
        return None

    def pass_is_over(self, phase: Phase) -> None:
        if phase == Phase.BACKWARD:
            self._shown_none.clear()
            self._expose()

    def _expose(self) -> None:
        for accumulator in self._unsharded:
            self._exposed.update(_views(accumulator))
        for segment, view in self._exposed.items():
            set_grad(segment.param, view)

    def _withdraw(self) -> None:
        """Take back the views, with whatever the user did to them."""
        exposed = self._exposed
        self._exposed = {}
        for segment, view in exposed.items():
            accumulator = self._reducer.accumulators[segment.unit]
            if get_grad(segment.param) is view and _lies_in(view, accumulator.local.buffer):
                set_grad(segment.param, None)
            else:
                accumulator.forget(segment)


def _lies_in(view: Tensor, buffer: Tensor | None) -> bool:
    """No longer after `p.grad.data = x`."""
    return buffer is not None and _torch_private.storage_id(view) == _torch_private.storage_id(buffer)


def _views(accumulator: Accumulator) -> dict[Segment, Tensor]:
    """Of the parameters that have a gradient, if the buffer has their dtype."""
    accumulator.result()  # It waits for the all-reduce.
    local = accumulator.local
    if local.buffer is None or local.buffer.dtype != accumulator.unit.dtype:
        return {}
    views = {s: s.view(local.buffer) for s in accumulator.unit.segments if local.filled[s.slot.index]}
    # These may have got a gradient on another rank. Finding out waits for the device, so it is done once.
    unsure = [s for s in views if not accumulator.got[s.slot.index] and s.param.requires_grad]
    nonzero = torch.stack([views[s].any() for s in unsure]).tolist() if unsure else []
    from_others = set(itertools.compress(unsure, nonzero))
    return {s: view for s, view in views.items() if accumulator.got[s.slot.index] or s in from_others}


def hook_even_if_frozen(param: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Torch refuses a hook on a frozen parameter, but that may be unfrozen later."""
    trainable = param.requires_grad
    handle: RemovableHandle = param.requires_grad_(True).register_hook(hook)
    param.requires_grad_(trainable)
    return handle


def _notice_pass(passes: Passes, gradient: Tensor) -> None:
    passes.phase()
