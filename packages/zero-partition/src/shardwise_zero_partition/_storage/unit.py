"""A unit: parameters in one flat buffer, of which each rank owns one range, its shard."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise_comm import Group, allocate
from shardwise_kernels import QUANTISED_BLOCK
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._layout.bucketing import EXACT, Member
from shardwise_zero_partition._layout.policy import Policy
from shardwise_zero_partition._storage.codec import codec_for
from shardwise_zero_partition._storage.internals import Slot, Storage
from shardwise_zero_partition._storage.masters import Masters
from shardwise_zero_partition._storage.stores import Stores

ATTRIBUTE = "_shardwise_segment"  # The one thing that is kept on a parameter.
_ALIGNMENT = 16  # Elements. Matrix kernels take their fast path only on aligned weights.


def segment_of(param: Tensor) -> Segment | None:
    """Where the parameter is kept, or None if it is in no unit."""
    segment: Segment | None = param.__dict__.get(ATTRIBUTE)
    return segment


class Segment:
    """One parameter's place in a unit. `start` and `stop` bound this rank's part of it within `unit.weights`."""

    def __init__(self, unit: Unit, index: int, member: Member, offset: int) -> None:
        self.unit = unit
        self.name = member.name
        self.param = member.param
        self.start = 0
        self.stop = 0
        self.aliases: list[Tensor] = []  # Other tensors over the parameter's memory, which its library keeps.
        previous = segment_of(member.param)
        self.serial: int = previous.serial if previous else -1  # Its place in the order of creation, on every rank.
        codec = codec_for(member.param, member.dtype, previous.slot.codec if previous else None)
        self.slot: Slot = Slot(index, offset, codec.flat_numel, codec, member.common_name, member.counts_in_norm)

    @property
    def is_sharded(self) -> bool:
        """Whether the parameter lacks its values now."""
        gatherer = self.unit.storage.gatherer
        return gatherer is not None and not gatherer.is_unsharded

    @property
    def span(self) -> tuple[int, int]:
        """The bounds of this rank's part in the parameter's flat form."""
        if self.stop <= self.start:
            return 0, 0
        first = self.unit.storage.first + self.start - self.slot.offset
        return first, first + self.stop - self.start

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions in the order of the flat form, outermost first. Empty for row-major."""
        return self.slot.codec.order

    def view(self, whole: Tensor) -> Tensor:
        """This parameter within a buffer that is laid out like the unsharded unit."""
        return self.slot.codec.decode(whole, self.slot.offset)

    def shaped(self, flat: Tensor) -> Tensor:
        """The parameter's flat form, seen in its shape."""
        return self.slot.codec.decode(flat)

    def assemble(self, part: Tensor) -> Tensor:
        """A new, whole tensor from each rank's `part`. Every rank must call it, after a meeting."""
        unit = self.unit
        slot = self.slot
        size = len(unit.weights)
        owners = range(slot.offset // size, -(-slot.end // size)) if unit.policy.shards_state else range(0)
        # One all-gather if there are many owners, so that the calls do not grow with the ranks.
        if len(owners) > max(2, unit.transport.world_size // 4):
            shard = torch.zeros(size, dtype=part.dtype, device=unit.device)
            shard[self.start : self.stop] = unit.on_device(part)
            unsharded = all_gather_now(unit, shard)
            if slot.numel == unit.numel:
                return self.shaped(unsharded)
            return self.shaped(unsharded[slot.offset : slot.end].clone())
        flat = torch.empty(slot.numel, dtype=part.dtype, device=unit.device)
        flat[slice(*self.span)] = unit.on_device(part)
        for owner in owners:
            start = owner * size - slot.offset
            unit.transport.broadcast(flat[max(start, 0) : start + size], owner)
        return self.shaped(flat)

    def part_of(self, value: Tensor) -> Tensor:
        """This rank's part of a tensor of the parameter's shape, flat.

        Raises:
            ValueError: The shape is another.
        """
        codec = self.slot.codec
        if value.shape != codec.shape:
            raise ValueError(f"{self.name} has shape {tuple(codec.shape)}, but the value has {tuple(value.shape)}.")
        return codec.encode(value, self.unit.device)[slice(*self.span)]

    def meet(self, label: str) -> None:
        """Wait until all ranks make this call about this parameter. If nothing is sharded, none needs another."""
        if self.unit.policy.shards_state:
            self.unit.storage.group.sequencer.meet(f"{label} of {self.slot.common_name}")

    def current_part(self) -> Tensor:
        """This rank's part of the weights, to read. Where `p.data` was assigned, it is a copy from that tensor."""
        unit = self.unit
        unsharded = unit.storage.unsharded
        if not unit.policy.shards_parameters and unsharded is not None:
            with _torch_private.bookkeeping():
                if assigned_segments([self], unsharded):
                    check_replacement(self, self.param, self.slot.codec.dtype)
                    return self.part_of(self.param)
        return unit.weights[self.start : self.stop]

    def precise_part(self) -> Tensor:
        """A copy of this rank's part of the master weights."""
        unit = self.unit
        if unit.policy.shards_parameters:
            write_back(self)
        return unit.masters.read(self.start, unit.on_device(self.current_part()))

    def set_part(self, part: Tensor) -> None:
        """Write this rank's part of the weights and their masters."""
        write_back(self)
        unit = self.unit
        unit.storage.group.sequencer.note_edit()
        unit.weights[self.start : self.stop].copy_(part)
        unit.masters.write(self.start, part)
        unit.stores.evict(unit.weights)
        if unit.policy.shards_parameters and unit.storage.unsharded is not None:
            unit.transport.shard_of(unit.storage.unsharded.data)[self.start : self.stop].copy_(part)

    def spread(self) -> None:
        """After `set_part`: bring every rank's part to wherever the parameter is whole. Call it after a meeting."""
        unit = self.unit
        if not unit.policy.shards_parameters:
            write_back(self)  # On a rank that only serves, it may still lie in a tensor that was assigned.
        if unit.policy.shards_state:
            values = self.assemble(unit.weights[self.start : self.stop])
            if unit.storage.unsharded is not None:
                self.view(unit.storage.unsharded).copy_(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A pickled parameter is an ordinary one.


class Unit:
    """`weights` is the range that this rank updates: all of the unit at stage 0. `transport` joins the ranges."""

    def __init__(self, members: Sequence[Member], stage: int, group: Group, stores: Stores) -> None:
        mesh_info = members[0].mesh_info
        self.stage = stage
        self.policy = Policy.of_stage(stage)
        self.stores = stores
        self.device = group.device
        self.transport = mesh_info.shard
        self.is_first_copy = mesh_info.counts_in_norm
        self.state_travels = False  # Whether the optimizer brings offloaded state to the device for its step.
        self.owner: Any = None  # The sharded module that trains it. None while the model is being built.

        self.segments: list[Segment] = []
        wire = members[0].wire if self.policy.shards_parameters else EXACT
        alignment = math.lcm(QUANTISED_BLOCK if any(wire) else _ALIGNMENT, *(member.alignment for member in members))
        end = 0
        for index, member in enumerate(members):
            self.segments.append(Segment(self, index, member, _round_up(end, alignment)))
            end = self.segments[-1].slot.end
        self.dtype = self.segments[0].slot.codec.flat_dtype
        self.numel = _round_up(max(end, 1), alignment * self.transport.world_size)

        size = self.numel
        first = 0
        if self.policy.shards_state:
            size //= self.transport.world_size
            first = size * self.transport.rank
        for segment in self.segments:
            segment.start = min(max(segment.slot.offset - first, 0), size)
            segment.stop = min(max(segment.slot.end - first, 0), size)
        nothing = torch.empty(0, dtype=self.dtype, device=self.device)
        self.storage = Storage(group, mesh_info, members[0].sparse, first, nothing, wire)
        self.masters = Masters(self)

    @property
    def weights(self) -> Tensor:
        """This rank's shard, ready for the host to read or change."""
        storage = self.storage
        storage.loans += 1
        self.stores.wait_for_copies(storage.shard)
        return storage.shard

    @weights.setter
    def weights(self, weights: Tensor) -> None:
        self.storage.shard = weights

    @property
    def holders(self) -> tuple[int, ...]:
        """The global ranks for which these are the same parameters."""
        return self.storage.mesh_info.holders.ranks

    @property
    def gradient(self) -> Tensor | None:
        """The mean gradient of `weights` so far, if any has been reduced."""
        holder = self.storage.gradient
        return holder.result() if holder else None

    @property
    def state_is_offloaded(self) -> bool:
        """Whether masters and optimizer state are kept off the device."""
        return self.storage.state_store is not None

    @property
    def gradient_is_offloaded(self) -> bool:
        """Whether the reduced gradient is kept with them, as it is if they were offloaded from the start."""
        return self.storage.state_store is not None and self.storage.gradient_follows_state

    @property
    def is_offloaded(self) -> bool:
        """Whether the state or the weights are."""
        return self.state_is_offloaded or self.stores.is_away(self.storage.shard)

    def allocate_state(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Zeros, in the place where this unit's masters and optimizer state are kept."""
        store = self.storage.state_store
        if store is None:
            return allocate(numel, dtype, self.device)
        if not self.state_travels:
            store = self.stores.for_host_update() or store
        return store(numel, dtype)

    def on_device(self, tensor: Tensor) -> Tensor:
        """A flat tensor itself, or a copy of it if it is offloaded. The host need not wait for that."""
        if not self.stores.is_away(tensor):
            return tensor.to(self.device)  # A script may have moved a `ds_tensor` to the host.
        copy = self.storage.group.pool.take(len(tensor), tensor.dtype)
        self.stores.copy(copy, tensor).wait()
        return copy

    def tensors(self) -> dict[str, list[Tensor]]:
        """Every tensor object over this unit's lasting memory, by what it holds. To move that, repoint them all."""
        storage = self.storage
        found: dict[str, list[Tensor | None]] = {"weights": [storage.shard], "masters": [self.masters.tensor]}
        if not self.policy.shards_parameters:
            found["weights"] += [storage.unsharded, *(segment.param for segment in self.segments)]
            found["weights"] += [alias for segment in self.segments for alias in segment.aliases]
        if storage.gradient:
            found |= storage.gradient.tensors()
        return {name: [tensor for tensor in some if tensor is not None] for name, some in found.items()}

    def with_gradient(self) -> list[Segment]:
        """The segments that got a gradient on some rank, once the gradients are finished."""
        holder = self.storage.gradient
        if holder is None:
            return []
        return [segment for segment in self.segments if holder.got[segment.slot.index]]

    def master(self, *, refresh: bool = True) -> Tensor:
        """`weights` in at least fp32. The weights are the truth: `refresh` takes over those edited in place."""
        if self.dtype.itemsize >= 4 or not self.dtype.is_floating_point:
            return self.weights
        self.masters.revision += 1
        return self.masters.whole(refresh=refresh)


def all_gather_now(unit: Unit, shard: Tensor, out: Tensor | None = None) -> Tensor:
    """All ranks' shards, laid out like the unsharded unit, in `out` or a new tensor.

    It goes past the sequencer, so all of the unit's ranks must call it, after a meeting.
    """
    if out is None:
        out = shard.new_empty(unit.numel)
    unit.transport.all_gather(out, shard).wait()
    return out


def write_back(segment: Segment) -> None:
    """Edits of the whole parameter go into the shard, and no gathered copy stays to overwrite the shard later."""
    storage = segment.unit.storage
    with _torch_private.bookkeeping():
        if storage.gatherer is not None:
            storage.gatherer.write_back()
        elif storage.unsharded is not None:
            rebind([segment], storage.unsharded)


def assigned_segments(segments: Sequence[Segment], unsharded: Tensor) -> list[Segment]:
    """Those whose parameters were pointed at other memory, as `p.data = x` does."""
    base = unsharded.data_ptr()
    itemsize = unsharded.itemsize
    return [s for s in segments if s.slot.numel and s.param.data_ptr() != base + s.slot.offset * itemsize]


def rebind(segments: Sequence[Segment], unsharded: Tensor) -> None:
    """Take back the parameters that were pointed at other memory, with their new values."""
    for segment in assigned_segments(segments, unsharded):
        param = segment.param
        view = segment.view(unsharded)
        check_replacement(segment, param, view.dtype)
        segment.unit.masters.expect_edit()
        segment.unit.storage.data_views.spare(segment.slot.index, view)
        view.copy_(param.detach())
        _torch_private.set_data(param, view)


def check_replacement(segment: Segment, value: Tensor, dtype: torch.dtype) -> None:
    shape = segment.slot.codec.shape
    device = segment.unit.device
    if (value.shape, value.dtype, value.device) != (shape, dtype, device):
        raise RuntimeError(
            f"{segment.name} was sharded as {tuple(shape)} {dtype} on {device}, and cannot become "
            f"{tuple(value.shape)} {value.dtype} on {value.device}. Resize, cast or move the model before sharding it."
        )


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
