"""The weights and gradients that stay whole until the optimizer step, for whoever has found room for them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import TypeVar

from shardwise_comm import Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.accumulator import Accumulator
from shardwise_zero_partition._grads.reducer import Reducer
from shardwise_zero_partition._layout.bucketing import without_numbers
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._layout.policy import Release
from shardwise_zero_partition._params.block import Block
from shardwise_zero_partition._params.cache import Cache, find_block
from shardwise_zero_partition._storage.unit import Unit
from shardwise_zero_partition._storage.wire import reduction_bytes

T = TypeVar("T")
_TIMED_VARIANTS = 4  # The sequencer starts nothing early on the tapes of the variants from 1 to this.


class Keeping:
    """Blocks and units go by names that are the same on every rank."""

    def __init__(self, cache: Cache, reducer: Reducer, options: Options) -> None:
        self._cache = cache
        self._reducer = reducer
        self._options = options
        self._began_with_weights = False  # Whether the latest forward pass found some gathered.
        self.sums: list[Accumulator] = []  # Those that are kept.
        cache.passes.listen(self)

    @functools.cached_property
    def blocks(self) -> dict[str, Block]:
        return _named((_block_name(block), block) for block in self._cache.blocks)

    @functools.cached_property
    def accumulators(self) -> dict[str, Accumulator]:
        return _named((_unit_name(unit), each) for unit, each in self._reducer.accumulators.items())

    def weight_bytes(self) -> dict[str, int]:
        """What gathering each block takes. In shared memory that is nothing."""
        return {name: block_bytes(block) for name, block in self.blocks.items()}

    def gradient_bytes(self) -> dict[str, int]:
        """What keeping each unit's whole gradient takes, for the units that do not keep it anyway."""
        return {
            name: accumulator.unit.numel * accumulator.dtype.itemsize
            for name, accumulator in self.accumulators.items()
            if accumulator.unit.policy.shards_gradients and accumulator.unit.transport.world_size > 1
        }

    def saved_by_weights(self, name: str, passes: int) -> int:
        """The bytes that a rank no longer sends in a step of so many backward passes, if it keeps this block."""
        block = self.blocks[name]
        gathers = self._cache.reuse.gathers_per_step(block, passes)
        units = [unit for unit in block.units if unit.storage.shared is None]
        return sum(_sent(unit, _bits_gathered(unit) * max(gathers - _is_trained(unit), 0)) for unit in units)

    def saved_by_gradients(self, name: str, passes: int) -> int:
        """The same for a unit's gradient. A sum travels in its own dtype, which may be the wider one."""
        accumulator = self.accumulators[name]
        unit = accumulator.unit
        if not _is_trained(unit) or unit.storage.is_sparse:
            return 0
        each, total = (
            reduction_bytes(unit, dtype)
            if unit.storage.wire.gradients
            else _sent(unit, 8 * (self._options.wire_dtype or dtype).itemsize)
            for dtype in (unit.dtype, accumulator.dtype)
        )
        return max(passes * each - total, 0)

    def keep_only_on_request(self) -> None:
        """The reuse distance no longer holds weights from one micro-batch to the next, since a budget may lack room."""
        self._cache.reuse.spans_micro_batches = False

    def keep(self, weights: Collection[str], gradients: Collection[str]) -> None:
        """Hold these too. All ranks must hold the same."""
        for name in weights:
            self.blocks[name].policy.release = Release.AFTER_UPDATE
        for accumulator in map(self.accumulators.__getitem__, gradients):
            if not accumulator.unit.policy.accumulates_locally:
                accumulator.unit.policy.accumulates_locally = True
                accumulator.local.sum_in(accumulator.dtype)
                self.sums.append(accumulator)

    def keep_nothing(self, *, is_planned: bool = False) -> None:
        """On all ranks. With `is_planned`, a graph times the gathers, and the reuse distance keeps nothing either."""
        self._cache.is_planned = is_planned
        for block in self._cache.blocks:
            self._cache.let_go(block)
            block.policy.release = Release.AFTER_USE if is_planned else Release.UNLESS_REUSED
        for accumulator in self.sums:
            accumulator.unit.policy.accumulates_locally = False
            if not self._reducer.coalesces:
                accumulator.local.sum_in(accumulator.unit.dtype)
        self.sums = []
        self._reducer.hurried.clear()

    def give_back(self, weights: Collection[str], gradients: Collection[str]) -> None:
        """Free these at once, and hold them no more. One rank may do so alone: the others serve it."""
        with _torch_private.bookkeeping():
            for block in map(self.blocks.__getitem__, weights):
                block.policy.release = Release.UNLESS_REUSED
                self._cache.let_go(block)
            self._reducer.hurry([self.accumulators[name].unit for name in gradients])
        self._cache.group.pool.clear()

    def serve_before_forward(self) -> None:
        """Between two backward passes of a step: serve a rank that gives sums back, unless the forward pass will."""
        if self.sums and not self._cache.may_be_asked:
            with _torch_private.bookkeeping():
                self._cache.group.sequencer.finish(Phase.FORWARD)

    def allow_reductions(self, count: int) -> None:
        """Let so many be unfinished before backward waits."""
        self._reducer.in_flight.limit = count

    def pass_begins(self, phase: Phase) -> None:
        """Passes ask for different things once kept weights are here, and when kept gradients are due."""
        cache, reducer = self._cache, self._reducer
        cache.reuse.more_passes_come = phase == Phase.BACKWARD and reducer.defer and reducer.taken > 0
        if cache.is_planned:
            are_here = cache.has_kept_weights
        elif phase == Phase.FORWARD:
            are_here = self._began_with_weights = cache.has_weights
        else:
            are_here = self._began_with_weights
        variant = are_here + 2 * (phase == Phase.BACKWARD and not reducer.defer and bool(self.sums))
        if cache.is_planned:
            variant = 1 + variant if cache.passes.training else 0
        elif variant:
            variant += _TIMED_VARIANTS
        cache.registration.variant = reducer.registration.variant = variant

    def pass_ends(self, phase: Phase) -> None:
        return None

    def pass_is_over(self, phase: Phase) -> None:
        return None


def block_bytes(block: Block) -> int:
    return sum(unit.numel * unit.dtype.itemsize for unit in block.units if unit.storage.shared is None)


def _is_trained(unit: Unit) -> bool:
    return any(segment.param.requires_grad for segment in unit.segments)


def _bits_gathered(unit: Unit) -> int:
    return unit.storage.wire.weights or 8 * unit.dtype.itemsize


def _sent(unit: Unit, bits: int) -> int:
    """The bytes that each rank sends, if so many bits travel for each element."""
    return (unit.numel - unit.numel // unit.transport.world_size) * bits // 8


def _block_name(block: Block) -> str:
    """Ranks may number their experts differently."""
    name = block.name.removeprefix("model.")
    return without_numbers(name) if any(unit.storage.mesh_info.is_expert for unit in block.units) else name


def _unit_name(unit: Unit) -> str:
    cached = find_block(unit)
    return _block_name(cached.block) if cached else "bucket"


def _named(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    table: dict[str, T] = {}
    for name, value in pairs:
        table[f"{name} ({len(table)})" if name in table else name] = value
    return table
