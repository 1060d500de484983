"""Gathers and reductions for a caller that times them itself, as the nodes of a compiled graph do.

Nothing here is needed for a right result: a weight that nobody gathered is gathered when it is read, and whatever a
graph still holds is let go at the end of the pass. All collectives go through the sequencer.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from shardwise_comm import Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._module.keeping import block_bytes
from shardwise_zero_partition._module.sharded_module import ShardedModule
from shardwise_zero_partition._params import saved, tracing
from shardwise_zero_partition._params.block import BlockState
from shardwise_zero_partition._params.cache import block_of, find_block
from shardwise_zero_partition._params.classes import Managed, current_segment
from shardwise_zero_partition._params.hook import Hook
from shardwise_zero_partition._params.parameter import InBlock
from shardwise_zero_partition._storage.unit import Segment, Unit, segment_of


class GraphAccess:
    """Blocks and units go by names that are the same on every rank."""

    marker = staticmethod(tracing.sharded_weight)

    def __init__(self, sharding: ShardedModule) -> None:
        self._parts = parts = sharding.parts
        self.passes = sharding.passes
        self._cache = parts.cache
        self._reducer = parts.reducer
        self._units = sharding.units
        self._keeping = keeping = sharding.keeping
        self._blocks = keeping.blocks
        self._accumulators = keeping.accumulators
        self._names: dict[object, str] = {block: name for name, block in self._blocks.items()}
        self._names |= {accumulator.unit: name for name, accumulator in self._accumulators.items()}
        self._is_planned = bool(self._accumulators)  # Whether a plan decides what stays through a training pass.
        self._read_ahead = self._cache.all_gather.read_ahead
        self._has_far_shards = self._read_ahead.guesses
        self._plans_fetches = False
        self._keep_nothing()
        self.passes.listen(self)

    @staticmethod
    def prepare_tracing() -> None:
        """Tell torch.compile how to treat our hooks and parameter classes."""
        torch.compiler.assume_constant_result(tracing.is_capturing)
        torch.compiler.allow_in_graph(tracing.sharded_weight)
        for kind in (Hook, InBlock, *_with_subclasses(Managed)):
            for member in vars(kind).values():
                parts = (member.fget, member.fset) if isinstance(member, property) else (member,)
                for function in (getattr(part, "__func__", part) for part in parts):
                    if inspect.isfunction(function) and not hasattr(function, "__wrapped__"):
                        _torch_private.never_compile(function)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Around a call that is compiled by a backend which knows `marker`."""
        token = tracing.CAPTURING.set(True)
        pushed = bool(self._blocks) and saved.push_hooks(self._cache.group)
        try:
            with self.passes.running(Phase.FORWARD):
                self.passes.serve |= self._cache.may_be_asked
                yield
        finally:
            tracing.CAPTURING.reset(token)
            if pushed:
                saved.pop_hooks()

    @property
    def is_current(self) -> bool:
        """False once the model has been sharded anew."""
        return self._cache.pinner is not None

    def take_over(self, modules: Iterable[nn.Module]) -> None:
        """These are only called inside `capturing`, and no longer gather by hooks."""
        if self.is_current:
            self._parts.hooks.suspend(modules)

    def close(self) -> None:
        """Give the model back to its hooks."""
        self._is_planned = False
        self._plans_fetches = False
        self._read_ahead.guesses = self._has_far_shards
        self._keep_nothing()
        if self.is_current:
            self._parts.hooks.resume()

    def names(self, segment: Segment) -> tuple[str, str | None, str | None]:
        """Of the parameter, its block and its unit of gradients."""
        cached = find_block(segment.unit)
        return segment.slot.common_name, self._names.get(cached and cached.block), self._names.get(segment.unit)

    def weight_bytes(self) -> dict[str, int]:
        """What gathering each block takes. In shared memory that is nothing."""
        return self._keeping.weight_bytes()

    def block_units(self) -> dict[str, Sequence[Unit]]:
        """The units of each block whose shards are this rank's own, and not in shared memory."""
        return {name: block.units for name, block in self._blocks.items() if block_bytes(block)}

    def gradient_bytes(self) -> dict[str, int]:
        """What keeping each unit's whole gradient takes, for the units that do not keep it anyway."""
        return self._keeping.gradient_bytes()

    def held_bytes(self) -> int:
        """Of gathered blocks, fetched shards and kept gradients, now."""
        weights = sum(block_bytes(block) for block in self._cache.blocks if block.state is not BlockState.SHARDED)
        buffers = (accumulator.local.buffer for accumulator in self._keeping.sums)
        return weights + self._read_ahead.nbytes + sum(buffer.nbytes for buffer in buffers if buffer is not None)

    @property
    def version(self) -> int:
        """It changes with every update of sharded weights."""
        return sum(unit.storage.generation for unit in self._units if unit.policy.shards_parameters)

    @property
    def step_follows(self) -> bool:
        """Whether the running backward pass is taken to be the last before the step."""
        return not self._reducer.defer

    @property
    def is_checkpointing(self) -> bool:
        """Whether what forward saves now is dropped or was recomputed."""
        return saved.is_checkpointing()

    def configure(self, *, reductions_in_flight: int, symmetric_memory: bool) -> None:
        """Bound the number of unfinished reductions, and gather into symmetric memory from now on if asked."""
        self._keeping.allow_reductions(reductions_in_flight)
        self._cache.all_gather.symmetric |= symmetric_memory

    def start_plan(self, fused: Iterable[tuple[str, ...]]) -> None:
        """Forget what was kept, and allow these blocks to travel together. All ranks must have met, and agree."""
        self._keep_nothing()
        self._cache.group.sequencer.forget_tapes()
        for names in fused:
            self._cache.allow_coalescing(tuple(self._blocks[name] for name in names))

    def keep(self, weights: Collection[str], gradients: Collection[str]) -> None:
        """Hold these whole until the optimizer step."""
        self._keeping.keep(weights, gradients)

    def expect_shards(self, *, offloaded: bool, planned: bool) -> None:
        """Call it before shards move.

        Args:
            offloaded: Whether some will be off the device.
            planned: Whether training will `fetch` them. Otherwise the one that came next last time is fetched.
        """
        self._read_ahead.cancel()
        self._read_ahead.guesses = self._has_far_shards = offloaded
        self._plans_fetches = planned

    def fetch(self, names: Iterable[str]) -> None:
        """Start copying to the device the offloaded shards of those blocks that are not gathered."""
        with _torch_private.bookkeeping(), self.passes.on_home_stream(in_order=False):
            for block in map(self._blocks.__getitem__, names):
                if block.state is BlockState.SHARDED:
                    for unit in block.units:
                        self._read_ahead.start(unit)

    def gather(self, names: tuple[str, ...]) -> None:
        """Start gathering. `read` waits."""
        self._cache.prefetch(tuple(self._blocks[name] for name in names))

    def read(self, param: Tensor) -> Tensor:
        """The values of a stage 3 parameter, which stay until `release`."""
        segment = current_segment(param)
        cached = block_of(segment.unit)
        if cached.is_unsharded:
            cached.block.readers.admit_current_stream()
            return _torch_private.get_data(param)
        buffer = cached.read(segment.unit)
        cached.block.holds.graph = cached.block in self._names  # Another model's block is never released by name.
        return segment.view(buffer)

    def release(self, names: Iterable[str]) -> None:
        """End the graph's hold on these blocks. One that is pinned, or kept until the step, stays gathered."""
        for name in names:
            self._cache.release_for_graph(self._blocks[name])

    def reduce(self, param: Tensor, gradient: Tensor) -> Tensor | None:
        """Take the gradient, and reduce its unit if that is complete. It is given back if autograd must see it."""
        segment = segment_of(param)
        if segment is None or not _torch_private.backward_accumulates(param, self._parts.gradients.hooks_per_parameter):
            return gradient
        self._reducer.add(segment, gradient)
        return None

    def wait_for_gathers(self) -> None:
        """Order later computation after every gather that has started."""
        for block in self._cache.blocks:
            block.wait_for_all_gather()

    def wait_for_reductions(self) -> None:
        """Order later computation after every reduction that has started."""
        with _torch_private.bookkeeping():
            self._reducer.in_flight.wait()

    def pass_begins(self, phase: Phase) -> None:
        """Told before a pass. Shards are fetched by guess unless a plan fetches them."""
        self._read_ahead.guesses = self._has_far_shards and not (self._plans_fetches and self.passes.training)

    def pass_ends(self, phase: Phase) -> None:
        """Told when this rank has run its code of a pass. A graph has nothing to ask for then."""

    def pass_is_over(self, phase: Phase) -> None:
        """Told when no rank needs anything more. The cache itself lets go of what a graph still holds."""
        if not self._read_ahead.guesses:  # The pass has taken another path than planned.
            self._read_ahead.cancel()

    def _keep_nothing(self) -> None:
        self._keeping.keep_nothing(is_planned=self._is_planned)


def _with_subclasses(kind: type) -> list[type]:
    subclasses: list[type] = kind.__subclasses__()
    return [kind, *(each for subclass in subclasses for each in _with_subclasses(subclass))]
