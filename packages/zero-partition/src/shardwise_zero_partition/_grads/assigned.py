"""In PyTorch, a tensor that is assigned to `.grad` is the gradient from then on. Here it is copied to the shards."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.edit_log import summary

_LEFT_BEHIND = (
    "A backward pass has added to a .grad that was assigned a tensor which the script still holds. That tensor was "
    "copied to the shards, and does not follow: read p.grad itself, and clear it with zero_grad()."
)


class Assigned:
    """Notices where the difference would show."""

    def __init__(self, tensor: Tensor, name: str) -> None:
        self._original = weakref.ref(tensor)
        self._tensor = tensor.detach()
        self._name = name
        self._summary: Tensor | None = None
        self._version = 0
        self._gradients_taken = 0

    def take(self, gradients_taken: int) -> Tensor:
        """The values, which the caller copies now. `gradients_taken` counts what backward passes have given."""
        self._summary = summary(self._tensor, self._tensor.device)
        self._version = self._current_version()
        self._gradients_taken = gradients_taken
        return self._tensor

    def check(self, gradients_taken: int, warn: Callable[[str], None]) -> None:
        """Raise RuntimeError if the tensor has been edited since `take`."""
        assert self._summary is not None
        has_grown = gradients_taken != self._gradients_taken
        now = summary(self._tensor, self._tensor.device)
        # Views of one buffer share a version, so that alone tells only of zeros that were written over zeros.
        was_cleared = has_grown and self._current_version() != self._version
        if was_cleared or not torch.allclose(now, self._summary, rtol=1e-6, atol=0, equal_nan=True):
            raise RuntimeError(
                f"The tensor that was assigned to the .grad of {self._name} has been changed since. It was copied to "
                "the shards, so the change is not in the gradient. Edit p.grad itself, or assign a clone."
            )
        if has_grown and self.is_held:
            warn(_LEFT_BEHIND)

    @property
    def is_held(self) -> bool:
        """Whether the user's code still has the tensor."""
        return self._original() is not None

    def _current_version(self) -> int:
        return 0 if self._tensor.is_inference() else _torch_private.version(self._tensor)
