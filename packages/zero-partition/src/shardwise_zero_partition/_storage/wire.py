"""Wire formats: a unit's weights and gradients as the bytes that travel, above whichever transport moves them.

Every parameter of such a unit starts a block of the format, so no block mixes two scales, and a weight is rounded alike
on any number of ranks.
"""

from __future__ import annotations

import logging
import weakref

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_comm import Group, Transport, Work, allocate
from shardwise_zero_partition._layout.options import Quantise
from shardwise_zero_partition._storage.unit import Unit

_ERROR_BITS = 8
_EDITED = (
    "%s, or a parameter that is gathered with it, was edited in forward or backward, where weights are quantised. The "
    "exact weights follow such an edit only to within that rounding. To be exact, edit between passes, or inside "
    "GatheredParameters with a modifier_rank."
)
_NOT_FINITE = (
    "%s has an inf or NaN, which quantised weights turn into NaN for 64 values. If it is a mask, fill it before the "
    "model is sharded, so that it travels unrounded, or make it a buffer."
)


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
        """The exact shard after an edit of its rounded values: those, and what rounding had taken off them."""
        unit = self._unit
        unit.storage.group.companion(Notices).note_edit(unit)
        before = self.values
        if before.dtype is torch.uint8:
            kernels.dequantise(before := torch.empty_like(edited), self.values, unit.storage.wire.weights)
        self.values = edited.clone()
        exact = unit.on_device(unit.weights)
        new, old, exact = (each.view(-1, kernels.QUANTISED_BLOCK) for each in (edited, before, exact))
        factor, is_scaled = _factor_of_edit(new.float(), old.float(), torch.finfo(edited.dtype).eps)
        moved = (exact.float() - old).mul_(factor).add_(new).to(edited.dtype)
        moved = torch.where(((new == 0) & ~is_scaled) | ~moved.isfinite(), new, moved)
        # A setter writes the shard and the gathered weights alike.
        is_unchanged = ((new == old) & ~is_scaled) | (new == exact) | (new.isnan() & old.isnan())
        return torch.where(is_unchanged, exact, moved).view(-1)


def _factor_of_edit(new: Tensor, old: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """For each block, what an edit would have made of its rounding error, and whether that is because it was scaled.

    Scaling, shifting and filling put the new values on a line over the old. After any other edit the error stays,
    unless the block has shrunk so far that it would swamp the new values.
    """
    least, most = old.min(1, keepdim=True), old.max(1, keepdim=True)
    first = new.gather(1, least.indices)
    slope = (new.gather(1, most.indices) - first) / (most.values - least.values)
    size, old_size = new.abs().amax(1, keepdim=True), torch.maximum(most.values, -least.values)
    is_line = ((old - least.values).mul_(slope).add_(first).sub_(new).abs_() <= 4 * eps * size).all(1, keepdim=True)
    is_scaled = is_line & ((slope - 1).abs() > 1 / 16)  # A slope nearer to 1 may come from rounding to 16 bits.
    return torch.where(is_scaled, slope, (is_line | (2 * size >= old_size)).float()), is_scaled


class Notices:
    """Says where rounded weights cannot stand in for the exact ones, once for all models of a group."""

    def __init__(self, group: Group) -> None:
        self._has_seen_edit = False
        self._checked: weakref.WeakSet[Unit] = weakref.WeakSet()

    def note_edit(self, unit: Unit) -> None:
        if not self._has_seen_edit and unit.storage.group.rank == 0:
            logging.getLogger("shardwise").warning(_EDITED, unit.segments[0].name)
        self._has_seen_edit = True

    def note_sent(self, unit: Unit, shard: Tensor) -> None:
        """Only the first time, since it waits for the device. That is after any weights have been loaded."""
        if unit in self._checked or shard.is_meta:
            return
        self._checked.add(unit)
        if torch.stack(shard.aminmax()).isfinite().all():
            return
        for segment in unit.segments:
            if not shard[segment.start : segment.stop].isfinite().all():
                logging.getLogger("shardwise").warning(_NOT_FINITE, segment.name)


class ErrorFeedback:
    """What rounding has lost of the gradients that this rank sent for one unit. It goes with the next ones."""

    def __init__(self, unit: Unit, settings: Quantise) -> None:
        self.beta = settings.error_feedback or 0.0
        transport, numel = _rounded_hop(unit)
        self.nbytes = kernels.quantised_size(numel - numel // transport.world_size, _ERROR_BITS)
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
    """The transport's call of that name, with quantised ranges. This rank's own does not travel, and is not rounded.

    With two hops it is the host's sum that is rounded, and `gradient` is overwritten.
    """
    hops = unit.storage.hops
    transport, numel = _rounded_hop(unit)
    bits = unit.storage.wire.gradients
    rank = transport.rank
    ranks = transport.world_size
    errors = (None, None) if feedback is None else feedback.take().view(ranks - 1, -1).tensor_split([rank])
    beta = 0.0 if feedback is None else feedback.beta
    scale = 1 / unit.transport.world_size

    def start() -> Work:
        # Before anything is changed or sent: a start that runs out of memory is tried again.
        sent = new_bytes(unit, numel, bits)
        received = new_bytes(unit, numel, bits)
        values = gradient if hops is None else hops.sum_within_host(gradient)
        for rows, error in zip((slice(rank), slice(rank + 1, ranks)), errors, strict=True):
            kernels.quantise(sent.view(ranks, -1)[rows], values.view(ranks, -1)[rows], bits, error=error, beta=beta)
        work = transport.all_to_all(received, sent)

        def finish() -> None:
            work.wait()
            own = (rank, transport.shard_of(values))
            kernels.dequantise(shard, received, bits, exact=own, scale=scale, accumulate=accumulate, sumsq=sumsq)

        return Work(finish)

    return start() if hops is None else unit.storage.group.chain(start)


def reduction_bytes(unit: Unit, dtype: torch.dtype) -> int:
    """What a rank sends in that call for a gradient of this dtype, without the blocks' steps."""
    transport, numel = _rounded_hop(unit)
    rounded = numel - numel // transport.world_size
    return (unit.numel - numel) * dtype.itemsize + rounded * unit.storage.wire.gradients // 8


def _rounded_hop(unit: Unit) -> tuple[Transport, int]:
    """The ranks that exchange rounded gradients, and how many values each brings to that."""
    if (hops := unit.storage.hops) is None:
        return unit.transport, unit.numel
    return hops.across, unit.numel // hops.within.world_size
