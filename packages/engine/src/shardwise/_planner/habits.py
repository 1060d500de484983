"""What a script does around its calls of the model, which no simulation of one call shows."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from shardwise._core._torch_private import tensors_in
from shardwise._core.savings.formula import Watcher
from shardwise_comm import Phase

_UNTILED_CALLS = 2  # So many in a row show that the script's loss is none that can be tiled.
_COPIES_OF_READ_LOGITS = 2  # With one for what the script makes of them.


class _Graph:
    """It lives as long as the autograd graph of one call."""


class Habits:
    """It listens to the model's passes. `warn` is told what becomes of the logits."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.watcher = Watcher()
        self._warn = warn
        self._waiting: weakref.WeakSet[_Graph] = weakref.WeakSet()
        self._unreached: weakref.WeakSet[_Graph] = weakref.WeakSet()  # Also those that a backward pass has left out.
        self._most_waiting = 1
        self._untiled_calls = 0
        self._elements = 1  # Of the latest inputs.
        self._read_ratio = 0.0  # Bytes of logits for each of them.

    @property
    def is_waiting(self) -> bool:
        """Whether a call has yet to go backward."""
        return bool(self._unreached)

    @property
    def calls_at_once(self) -> int:
        """How many calls wait for one backward pass, as the two of a preference loss do. The coming one counts."""
        return max(self._most_waiting, len(self._waiting) + 1)

    @property
    def tiles_loss(self) -> bool:
        return self._untiled_calls < _UNTILED_CALLS

    @property
    def read_bytes(self) -> float:
        """What the coming call's logits will take, because the script reads them."""
        return _COPIES_OF_READ_LOGITS * self._read_ratio * self._elements

    def note_inputs(self, inputs: Any) -> None:
        self._review_logits()
        self._elements = max(sum(tensor.numel() for tensor in tensors_in(inputs)), 1)

    def note_output(self, output: Any) -> None:
        graph = _Graph()
        self._waiting.add(graph)
        self._unreached.add(graph)
        unreached = self._unreached
        for tensor in tensors_in(output):
            if (node := tensor.grad_fn) is not None:
                node.register_prehook(lambda gradients: unreached.discard(graph))

    def pass_begins(self, phase: Phase) -> None:
        if phase == Phase.BACKWARD:
            self._most_waiting = max(self._most_waiting, len(self._waiting))
            if self._waiting and self.watcher.has_idle_head:  # Otherwise it is the pass of another model.
                self._warn("the loss is left as it is, because nothing calls the model's head.")
            self._waiting.clear()
            self._review_logits()

    def pass_ends(self, phase: Phase) -> None:
        return None

    def pass_is_over(self, phase: Phase) -> None:
        return None

    def _review_logits(self) -> None:
        watcher = self.watcher
        if watcher.untiled_bytes:
            self._untiled_calls += 1
            self._warn(
                "the loss is left as it is, with the whole logits. It is tiled only if it is F.cross_entropy with "
                "class indices, and nothing has read the logits before."
            )
        elif watcher.tiled_losses:
            self._untiled_calls = 0
        if watcher.read_bytes:
            self._read_ratio = max(self._read_ratio, watcher.read_bytes / self._elements)
            self._warn("the script reads the logits, so they are made whole after the tiled loss.")
        watcher.tiled_losses = 0
        watcher.read_bytes = 0
        watcher.untiled_bytes = 0
