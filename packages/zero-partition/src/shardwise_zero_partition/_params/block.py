"""A block: the units that are gathered and released as one.

Hazard: views. Autograd and user code keep views of weights, so a gather buffer is never reused or resized under them.
Releasing only drops our reference. A view that survives keeps right values, at the price of its memory.

Hazard: edits. Code edits weights in place, in forward or between steps. At release each rank keeps the edits to its own
shard, so an edit that all ranks make behaves as in plain PyTorch. If a pass has gathered rounded weights, the shard
takes only the difference that the edit made to them.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise_comm import Group, allocate
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.all_gather import AllGather, AllGatherResult
from shardwise_zero_partition._params.classes import ParameterClasses, to_sharded, to_unsharded
from shardwise_zero_partition._params.passes import Passes
from shardwise_zero_partition._params.placeholder import mark_placeholder
from shardwise_zero_partition._params.streams import Readers
from shardwise_zero_partition._params.subclasses import classes_for
from shardwise_zero_partition._storage.unit import Segment, Unit, rebind
from shardwise_zero_partition._storage.wire import RoundedShard, encode_weights


class BlockState(enum.Enum):
    """SHARDED -> (IN_FLIGHT ->) GATHERED <-> UNSHARDED, and back to SHARDED from the two in the middle."""

    SHARDED = enum.auto()  # Only the shards exist.
    IN_FLIGHT = enum.auto()  # A compiled graph has started the all-gather.
    GATHERED = enum.auto()  # The unsharded buffers are here, but the parameters still hold placeholders.
    UNSHARDED = enum.auto()  # The parameters are views of those buffers.


@dataclass
class Holds:
    """Who keeps a gathered block from being released."""

    pins: int = 0  # Module calls and `gathered` blocks. The state is UNSHARDED exactly while there are any.
    operators: int = 0  # Running operators that were given the values.
    graph: bool = False  # A compiled graph, until it releases the block or the pass ends.

    def __bool__(self) -> bool:
        return bool(self.pins or self.operators or self.graph)


class GatherBuffers:
    """Finds the unit whose gather buffer a tensor lies in, among all models of a group."""

    def __init__(self, group: Group) -> None:
        self._units: dict[int | None, weakref.ref[Unit]] = {}

    def replace(self, unit: Unit, buffer: Tensor | None) -> None:
        """Make this the unit's unsharded buffer."""
        if unit.storage.unsharded is not None:
            self._units.pop(_torch_private.storage_id(unit.storage.unsharded), None)
        unit.storage.unsharded = buffer
        if buffer is not None:
            self._units[_torch_private.storage_id(buffer)] = weakref.ref(unit)

    def find(self, tensor: Tensor) -> Unit | None:
        reference = self._units.get(_torch_private.storage_id(tensor))
        unit = None if reference is None else reference()
        return unit if unit is not None and unit.storage.unsharded is not None else None


class Block:
    """Makes the transitions between the states. The cache decides when."""

    def __init__(self, name: str, units: Sequence[Unit], group: Group, classes: ParameterClasses) -> None:
        self.name = name
        self.units = units
        self.numel = sum(unit.numel for unit in units)
        self.frozen = [unit for unit in units if not any(segment.param.requires_grad for segment in unit.segments)]
        self.policy = units[0].policy  # All its units are released at once, so the first speaks for them.
        self.classes = classes
        self._classes = {segment: classes_for(segment.param, classes) for unit in units for segment in unit.segments}
        self.state = BlockState.SHARDED
        self.holds = Holds()
        self.readers = Readers(group.device)
        # Outside a pass the buffers are private copies, even where ranks share memory, and any of them may be edited.
        self.is_copy = False
        self.data_was_assigned = False  # Whether some `.data` of an UNSHARDED block points outside the buffers.
        self._group = group
        self._passes = group.companion(Passes)
        self._buffers = group.companion(GatherBuffers)
        self._in_flight: AllGatherResult | None = None
        self._rounded: dict[Unit, RoundedShard] = {}  # For the buffers that do not have the exact weights.
        self._has_private_edits = False  # To shared memory. Other ranks must not see them until all have met.
        self._versions = 0
        with _torch_private.unintercepted():
            self.placeholders = {
                segment: mark_placeholder(_placeholder(segment), segment) for unit in units for segment in unit.segments
            }
        self._hide_values()

    @property
    def has_buffers(self) -> bool:
        return self.state is BlockState.GATHERED or self.state is BlockState.UNSHARDED

    @property
    def is_rounded(self) -> bool:
        """Whether a pass has gathered it in a wire format."""
        return bool(self._rounded)

    @property
    def is_viewed(self) -> bool:
        """Whether a view of a buffer is alive."""
        return any(_torch_private.has_other_users(buffer) for _, buffer in self.buffers())

    @property
    def is_edited(self) -> bool:
        """Whether the buffers have edits that torch has counted and `keep_edits` has not seen."""
        return self.data_was_assigned or self._versions != self._count_versions()

    def buffers(self) -> list[tuple[Unit, Tensor]]:
        return [(unit, unit.storage.unsharded) for unit in self.units if unit.storage.unsharded is not None]

    def start_all_gather(self, all_gather: AllGather, copy: bool, *, skips_frozen: bool = False) -> AllGatherResult:
        """Allowed in any state, since another rank may have asked. Without `copy`, shared memory is read in place."""
        result = AllGatherResult()
        prepared = {}  # All first, so that running out of memory leaves no gather half begun.
        for unit in self.units:
            if skips_frozen and unit in self.frozen:
                continue
            if unit.storage.shared is not None and not copy:
                result.buffers[unit] = unit.storage.shared.unsharded
                continue
            self.publish_edits()
            if self.state is BlockState.GATHERED and self.is_copy and unit.storage.unsharded is not None:
                # Another rank asks for what this one edits.
                _keep_shard(unit, unit.transport.shard_of(unit.storage.unsharded))
            prepared[unit] = all_gather.prepare(unit) if copy else all_gather.prepare_for_pass(unit, result)
        for unit, issue in prepared.items():
            result.buffers[unit], work = issue()
            result.works.append(work)
        return result

    def to_in_flight(self, result: AllGatherResult) -> None:
        self._in_flight = result
        self.state = BlockState.IN_FLIGHT

    def wait_for_all_gather(self) -> None:
        if self._in_flight is not None:
            self._in_flight.wait()

    def take_all_gather(self) -> AllGatherResult | None:
        """If the block is IN_FLIGHT: go back to SHARDED, and give the result, for the caller to wait on."""
        result = self._in_flight
        if result is not None:
            self._in_flight = None
            self.state = BlockState.SHARDED
        return result

    def to_gathered(self, result: AllGatherResult, reuse: Callable[[Unit, Tensor], Tensor]) -> None:
        """`reuse` gives the buffer in which a copy is to lie, filled from the one that was gathered."""
        result.wait()
        for unit, buffer in result.buffers.items():
            # A transport's threads let go of a buffer at their own pace, and must not count as viewers of a copy.
            self._buffers.replace(unit, reuse(unit, _torch_private.alias(buffer)) if self.is_copy else buffer)
            if unit.storage.secondary is not None:
                unit.storage.secondary.is_open_to_edits = self.is_copy
        self._rounded = dict(result.rounded)
        self.readers.open(list(result.buffers.values()))
        self._versions = self._count_versions()
        self.state = BlockState.GATHERED

    def to_unsharded(self) -> None:
        for unit, buffer in self.buffers():
            for segment in unit.segments:
                to_unsharded(segment, buffer, self._classes[segment])
        self.state = BlockState.UNSHARDED

    def to_gathered_again(self) -> None:
        self._hide_values()
        self.state = BlockState.GATHERED

    def to_sharded(self) -> None:
        """From GATHERED, after `keep_edits`."""
        for unit in self.units:
            self._buffers.replace(unit, None)
            if unit.storage.secondary is not None:
                unit.storage.secondary.is_open_to_edits = False
        self._rounded = {}
        self.readers.close()
        self.holds.graph = False
        self.state = BlockState.SHARDED

    def to_exact(self, all_gather: AllGather) -> None:
        """Replace rounded weights, after `keep_edits`. Every rank must call it after a meeting, all in a pass."""
        for unit, buffer in self.buffers():
            if self._rounded.pop(unit, None) is not None:
                with self._passes.on_home_stream():
                    exact, work = all_gather.start(unit)
                    work.wait()
                    buffer.data.copy_(exact)

    def forget_rounding(self) -> None:
        """The buffers have been filled with the exact weights."""
        self._rounded = {}

    def spare_views(self) -> None:
        """Move to new buffers before a parameter is assigned: `old = p.data; p.data = new` must leave `old` alone."""
        for unit, buffer in self.buffers():
            if _torch_private.has_other_users(buffer):
                self._buffers.replace(unit, buffer.clone())
        self._versions = -1

    def keep_edits(self, *, of_first_rank: bool) -> bool:
        """Bring edits of the buffers into this rank's shards, and say whether the block `is_edited` before.

        With `of_first_rank`, every rank must call it.
        """
        was_edited = self.is_edited
        # Outside a pass edits are the rule, and some leave no trace in a version counter (NumPy's, for one).
        if not self.is_copy and not was_edited:
            return False
        self.readers.admit_current_stream()
        with self._passes.on_home_stream():
            if self.data_was_assigned:
                self.spare_views()
                self.data_was_assigned = False
            for unit, buffer in self.buffers():
                self._keep_unit_edits(unit, buffer, of_first_rank)
            self._versions = self._count_versions()
        return was_edited

    def follow_first_rank(self) -> None:
        """Fill the buffers from the first holder's. Every rank must call it, after a meeting."""
        self.readers.admit_current_stream()
        with self._passes.on_home_stream():
            for unit, buffer in self.buffers():
                _follow_first_rank(unit, buffer)

    def publish_edits(self) -> None:
        """Write the edits that this rank made to shared memory within a pass into its shard, where others see them."""
        if not self._has_private_edits:
            return
        self._has_private_edits = False
        for unit in self.units:
            if (shared := unit.storage.shared) is not None:
                unit.masters.expect_edit()
                unit.weights.copy_(unit.transport.shard_of(shared.unsharded))
                shared.discard_edits()

    def _keep_unit_edits(self, unit: Unit, buffer: Tensor, of_first_rank: bool) -> None:
        if self.state is BlockState.UNSHARDED:
            rebind(unit.segments, buffer)
        shared = unit.storage.shared
        if shared is not None and not self.is_copy:
            self._has_private_edits = True
            if buffer is not shared.unsharded:
                shared.unsharded.copy_(buffer)
            return
        if of_first_rank:
            self._group.sequencer.meet(f"the initialisation of {self.name}")
            _follow_first_rank(unit, buffer)
        shard = unit.transport.shard_of(buffer)
        _keep_shard(unit, self._rounded[unit].carry_over(shard) if unit in self._rounded else shard)
        if unit.storage.secondary is not None and not self.is_copy:
            unit.storage.secondary.follow(encode_weights(unit, buffer))

    def _count_versions(self) -> int:
        """A number that changes with every edit in place."""
        total = 0
        for unit, buffer in self.buffers():
            total += _torch_private.version(buffer)
            total += sum(_torch_private.version(segment.param) for segment in unit.segments)
        return total

    def _hide_values(self) -> None:
        for unit in self.units:
            for segment in unit.segments:
                to_sharded(segment, self.placeholders[segment], self._classes[segment])


def _placeholder(segment: Segment) -> Tensor:
    """One NaN in the parameter's shape: autograd accepts its gradient, and a read that escapes us shows."""
    fill = float("nan") if segment.unit.dtype.is_floating_point else 0
    one = torch.full((), fill, dtype=segment.param.dtype, device=segment.unit.device)
    return one.expand(segment.slot.codec.shape)


def _follow_first_rank(unit: Unit, buffer: Tensor) -> None:
    # A transport's threads must not count as viewers of the buffer.
    first = allocate(unit.numel, unit.dtype, unit.device).copy_(buffer)
    unit.storage.mesh_info.holders.transport.broadcast(first, 0)
    buffer.data.copy_(first)


def _keep_shard(unit: Unit, shard: Tensor) -> None:
    # Most gathers outside a pass only read, and must not make the masters grow.
    if unit.masters.form == "split" and unit.masters.tensor is not None and not shard.is_meta:
        if shard.equal(unit.on_device(unit.weights)):
            unit.stores.evict(unit.weights)
            return
        unit.masters.expect_edit()
    unit.weights.copy_(shard)
    unit.stores.evict(unit.weights)
