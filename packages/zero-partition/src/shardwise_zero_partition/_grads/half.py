"""The gradients that a backward pass leaves when it fails. No step may use them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._storage.unit import Segment

SKIPPED = (
    "Skipped a step: a backward pass failed on some rank, and left a part of its gradients. To use the step all the "
    "same, call zero_grad() on every rank and run its passes again."
)


class HalfGradients:
    """Which parameters have such a gradient, as far as this rank knows."""

    def __init__(self) -> None:
        self.is_open = False  # Whether the last backward pass has given gradients, and has not ended.
        # If it has ended within another: what autograd calls at the end of that one, and drops if it fails.
        self._outer: weakref.ref[Callable[[], None]] | None = None
        self._has_failed = False  # Since the ranks last agreed.
        self._segments: set[Segment] = set()

    def __bool__(self) -> bool:
        return bool(self._segments)

    @property
    def are_possible(self) -> bool:
        """Until the ranks have agreed, another may hold what this one has thrown away."""
        return self.is_unfinished or self._has_failed or bool(self._segments)

    @property
    def is_unfinished(self) -> bool:
        return self.is_open or self._outer is not None

    @property
    def was_left(self) -> bool:
        """As a pass begins: whether the last has failed."""
        return self.is_open or (self._outer is not None and not (self._outer() and _torch_private.in_backward()))

    def end_pass(self) -> None:
        if self.is_open and self._outer is None:
            _torch_private.after_running_node(self._follow_outer)
        self.is_open = False

    def note_failure(self, with_gradient: Iterable[Segment]) -> None:
        self.is_open = False
        self._outer = None
        self._has_failed = True
        self._segments.update(with_gradient)

    def forget(self, segments: Iterable[Segment]) -> None:
        """Their gradients are gone."""
        if self._segments:
            self._segments.difference_update(segments)

    def ballot(self) -> list[int]:
        """For a vote on whether a pass has failed on any rank, and whether any still has its gradients."""
        return [int(self._has_failed), int(bool(self._segments))]

    def note_vote(self) -> None:
        self._has_failed = False

    def spread(self, with_gradient: Iterable[Segment]) -> None:
        """The reductions have mixed them into every rank's."""
        self._segments.update(with_gradient)

    def clear(self) -> None:
        self.is_open = self._has_failed = False
        self._outer = None
        self._segments.clear()

    def _follow_outer(self) -> None:
        end = functools.partial(self._end_outer)
        self._outer = weakref.ref(end)
        _torch_private.after_backward(end)

    def _end_outer(self) -> None:
        self._outer = None
        _torch_private.after_running_node(self._follow_outer)
