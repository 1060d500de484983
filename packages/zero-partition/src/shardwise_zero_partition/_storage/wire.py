"""Wire formats: a unit's weights and gradients as the bytes that travel, above whichever transport moves them.

Every parameter of such a unit starts a block of the format, so no block mixes two scales, and a weight is rounded alike
on any number of ranks.
"""

from __future__ import annotations

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_comm import Work, allocate
from shardwise_zero_partition._layout.options import Quantise
from shardwise_zero_partition._storage.unit import Unit

_ERROR_BITS = 8


def new_bytes(unit: Unit, numel: int, bits: int) -> Tensor:
    """A short-lived buffer for so many quantised elements."""
    return unit.storage.group.pool.take(kernels.quantised_size(numel, bits), torch.uint8)


def encode_weights(unit: Unit, weights: Tensor) -> Tensor:
    """A range of the unit's weights, as it travels in a pass."""
    bits = unit.storage.wire.weights
    if not bits:
        return weights
    packed = new_bytes(unit, len(weights), bits)
    kernels.quantise(packed, weights, bits)
    return packed


def decode_weights(unit: Unit, into: Tensor, received: Tensor, rounded: RoundedShard) -> None:
    """Fill the unit's unsharded buffer from every rank's encoded shard."""
    kernels.dequantise(into, received, unit.storage.wire.weights)
    rounded.values.copy_(unit.transport.shard_of(received))


class RoundedShard:
    """What this rank's range of a gathered unit was before any edit, so that the edit alone can reach the shard."""

    def __init__(self, unit: Unit) -> None:
        self.values = new_bytes(unit, len(unit.storage.shard), unit.storage.wire.weights)  # Floats after an edit.
        self._unit = unit

    def carry_over(self, edited: Tensor) -> Tensor:
        """The exact shard, moved as far as its rounded values have been. Those that were set to zero become zero."""
        unit = self._unit
        before = self.values
        if before.dtype is torch.uint8:
            kernels.dequantise(before := torch.empty_like(edited), self.values, unit.storage.wire.weights)
        self.values = edited.clone()
        exact = unit.on_device(unit.weights)
        moved = (edited.float() - before).add_(exact).to(edited.dtype)
        moved = torch.where((edited == 0) | ~moved.isfinite(), edited, moved)
        # A setter writes the shard and the gathered weights alike.
        is_unchanged = (edited == before) | (edited == exact) | (edited.isnan() & before.isnan())
        return torch.where(is_unchanged, exact, moved)


class ErrorFeedback:
    """What rounding has lost of the gradients that this rank sent for one unit. It goes with the next ones."""

    def __init__(self, unit: Unit, settings: Quantise) -> None:
        self.beta = settings.error_feedback or 0.0
        self.nbytes = kernels.quantised_size(unit.numel - unit.numel // unit.transport.world_size, _ERROR_BITS)
        self.tensor: Tensor | None = None  # For the other ranks' ranges, in 8 bits.
        self._unit = unit
        self._period = settings.feedback_steps
        self._steps = 0  # That have added to it, with the current one.
        self._generation: int | None = None  # The unit's, in the last of those.

    @property
    def finished_steps(self) -> int:
        return self._steps - (self._generation == self._unit.storage.generation)

    def take(self) -> Tensor:
        """The tensor, for a reduction of the current step."""
        unit = self._unit
        if self.tensor is None:
            self.tensor = allocate(self.nbytes, torch.uint8, unit.device)
        if self._generation != unit.storage.generation:
            if self._steps >= self._period:
                self.restart()
            self._generation = unit.storage.generation
            self._steps += 1
        return self.tensor

    def restart(self, steps: int = 0) -> Tensor:
        """Zeros, which count as the error of so many finished steps."""
        self._steps = steps
        self._generation = None
        if self.tensor is None:
            self.tensor = allocate(self.nbytes, torch.uint8, self._unit.device)
            return self.tensor
        return self.tensor.zero_()

    def note_cleared(self) -> None:
        """The gradients are gone. If no update has used them, as after an overflow, their error must go too."""
        if self._generation == self._unit.storage.generation:
            self.restart()


def reduce_scatter(
    unit: Unit, shard: Tensor, gradient: Tensor, feedback: ErrorFeedback | None, *, accumulate: bool, sumsq: Tensor
) -> Work:
    """The transport's call of that name, with quantised ranges. This rank's own does not travel, and is not rounded."""
    transport = unit.transport
    bits = unit.storage.wire.gradients
    rank = transport.rank
    ranks = transport.world_size
    sent = new_bytes(unit, unit.numel, bits)
    received = new_bytes(unit, unit.numel, bits)
    # After all else that allocates: a start that runs out of memory is tried again.
    errors = (None, None) if feedback is None else feedback.take().view(ranks - 1, -1).tensor_split([rank])
    beta = 0.0 if feedback is None else feedback.beta
    for rows, error in zip((slice(rank), slice(rank + 1, ranks)), errors, strict=True):
        kernels.quantise(sent.view(ranks, -1)[rows], gradient.view(ranks, -1)[rows], bits, error=error, beta=beta)
    work = transport.all_to_all(received, sent)

    def finish() -> None:
        work.wait()
        own = (rank, transport.shard_of(gradient))
        kernels.dequantise(shard, received, bits, exact=own, scale=1 / ranks, accumulate=accumulate, sumsq=sumsq)

    return Work(finish)
