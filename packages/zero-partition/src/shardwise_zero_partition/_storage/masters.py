"""A unit's masters: what its 16-bit weights lack of fp32.

The weights are the truth. A whole master shows where they were edited, since it no longer rounds to them there.

Hazard: a remainder shows no edit. So whoever is about to edit the weights calls `expect_edit`, and the masters are
whole until a step finds no edit since the one before. An edit that nobody announces keeps the old remainders, which
are at most half a step of bf16. If a version counter shows it, the edits before the following step are expected.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, Protocol

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._storage.stores import Stores

# Whole, as the int16 remainders of bf16 weights, or not at all.
MasterForm = Literal["fp32", "split", "none"]


class _Unit(Protocol):
    dtype: torch.dtype
    device: torch.device
    stores: Stores

    @property
    def weights(self) -> Tensor: ...

    @property
    def state_is_offloaded(self) -> bool: ...

    def allocate_state(self, numel: int, dtype: torch.dtype) -> Tensor: ...

    def on_device(self, tensor: Tensor) -> Tensor: ...


class Masters:
    """`form` is how they are kept while nothing is edited. `tensor` is made at the first need."""

    def __init__(self, unit: _Unit) -> None:
        self.form: MasterForm = "fp32"
        self.tensor: Tensor | None = None
        self.revision = 0  # Grows whenever something other than a step may change `tensor` in place.
        self._unit = unit
        self._is_edited = False
        self._versions: int | None = None  # What the next step will count, unless something is edited.

    @property
    def are_kept(self) -> bool:
        dtype = self._unit.dtype
        return dtype.is_floating_point and dtype.itemsize < 4 and self.form != "none"

    @property
    def are_split(self) -> bool:
        """Whether they are remainders just now."""
        return self.tensor is not None and self.tensor.dtype is torch.int16

    @property
    def await_edits(self) -> bool:
        """Whether they are whole only because of edits."""
        return self.form == "split" and self.tensor is not None and not self.are_split

    def whole(self, *, refresh: bool) -> Tensor:
        """The live masters in fp32."""
        unit = self._unit
        self._is_edited = True
        if self.are_split:
            return self._convert(torch.float32)
        if self.tensor is None:
            self.tensor = unit.allocate_state(len(unit.weights), torch.float32)
            if not unit.state_is_offloaded:  # There it is left to the first refresh.
                return self.tensor.copy_(unit.on_device(unit.weights))
        unit.stores.wait_for_copies(self.tensor)
        if refresh:
            self.tensor.copy_(refreshed(unit.on_device(self.tensor), unit.on_device(unit.weights)))
            unit.stores.evict(self.tensor)
        return self.tensor

    def live(self) -> Tensor | None:
        """For a kernel, which refreshes them in passing."""
        if not self.are_kept:
            return None
        if self.form == "fp32":
            return self.whole(refresh=False)
        if self.tensor is None:
            self.tensor = self._unit.allocate_state(len(self._unit.weights), torch.int16)
        self._unit.stores.wait_for_copies(self.tensor)
        return self.tensor

    def read(self, start: int, weights: Tensor) -> Tensor:
        """A copy of those from `start` on, as a step would find them if these were their weights. It lies with them."""
        if self.tensor is None:
            return weights.to(torch.promote_types(weights.dtype, torch.float32), copy=True)
        part = self.tensor[start : start + len(weights)]
        if weights.device == self._unit.device:
            return _refined(self._unit.on_device(part), weights)
        self._unit.stores.wait_for_copies(self.tensor)
        return _refined(part.to(weights.device), weights)

    def write(self, start: int, values: Tensor, *, exact: bool = True) -> None:
        """Set those from `start` on. They count once the weights are what they round to, which may be later.

        Without `exact`, a value that has no remainder is moved by one step of fp32, and does not make them all whole.
        """
        unit = self._unit
        if not self.are_kept and self.tensor is None:
            return
        self.live()
        self.revision += 1
        self._versions = None
        for part in self._parts(len(values)):
            place = slice(start + part.start, start + part.stop)
            assert self.tensor is not None
            given = values[part].to(self.tensor.device, torch.float32).contiguous()
            if self.are_split:
                weights = unit.weights[place].to(given.device)
                remainders = kernels.split_master(given)
                if kernels.join_master(weights, remainders).equal(given) if exact else given.bfloat16().equal(weights):
                    given = remainders
                else:
                    self.whole(refresh=False)
            self.tensor[place] = given
            unit.stores.evict(self.tensor, unit.weights)

    def expect_edit(self) -> None:
        """Call it before the weights are changed in place, or handed to code that may do so."""
        if self.form != "split" or self.tensor is None:
            return
        self._is_edited = True
        if self.are_split and self._may_grow():
            self._convert(torch.float32)

    def begin_step(self, versions: int) -> None:
        """Take the form for this step. `versions` is the sum of the counters of parameters that hold their values."""
        is_edited = self._is_edited or self._versions not in (None, versions)
        self._is_edited = False
        self._versions = versions
        if self.form == "none":
            self.tensor = None
        elif self.form == "split" and self.tensor is not None and is_edited == self.are_split:
            self._convert(torch.float32 if is_edited else torch.int16)

    def note_update(self, count: int) -> None:
        """The sum of the versions has grown by so much, with no edit."""
        if self._versions is not None:
            self._versions += count

    def _may_grow(self) -> bool:
        """Not while a script has moved them away to make room, and not on a stream that the step does not wait for."""
        unit = self._unit
        assert self.tensor is not None
        if unit.stores.is_away(self.tensor) and not unit.state_is_offloaded:
            return False
        device = unit.device
        return device.type != "cuda" or torch.cuda.current_stream(device) == torch.cuda.default_stream(device)

    def _convert(self, dtype: torch.dtype) -> Tensor:
        unit = self._unit
        old = self.tensor
        assert old is not None
        unit.stores.wait_for_copies(old)
        with _torch_private.bookkeeping():
            new = unit.allocate_state(len(old), dtype)
            for part in self._parts(len(old)):
                values = _refined(old[part].to(new.device), unit.weights[part].to(new.device))
                new[part] = values if dtype is torch.float32 else kernels.split_master(values)
                unit.stores.evict(old, new, unit.weights)
        self.tensor = new
        return new

    def _parts(self, length: int) -> Iterator[slice]:
        """Ranges whose temporaries are small. Tensors of a plan have no values to go through."""
        size = 1 << 18 if self._unit.device.type == "cpu" else self._unit.stores.window
        if self._unit.device.type != "meta":
            yield from (slice(start, min(start + size, length)) for start in range(0, length, size))


def refreshed(master: Tensor, weights: Tensor) -> Tensor:
    """The weights are the truth, and a master only refines them."""
    return torch.where(master.to(weights.dtype) == weights, master, weights)


def _refined(kept: Tensor, weights: Tensor) -> Tensor:
    return kernels.join_master(weights, kept) if kept.dtype is torch.int16 else refreshed(kept, weights)
