"""Gathers and reductions for a caller that times them itself, as the nodes of a compiled graph do.

Nothing here is needed for a right result: a weight that nobody gathered is gathered when it is read, and whatever a
graph still holds is let go at the end of the pass. All collectives go through the sequencer.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from shardwise_comm import Phase, Work

from . import _module_hooks, _parameter, _resident, _torch_private, _tracing
from ._blocks import Block, _Arrival
from ._sharding import Sharding
from ._unit import Segment, Unit, find_segment

T = TypeVar("T")


class GraphAccess:
    """Blocks and units go by names that are the same on every rank."""

    marker = staticmethod(_tracing.sharded_weight)

    def __init__(self, sharding: Sharding) -> None:
        self._cache, self._gradients, self.passes = sharding._cache, sharding._gradients, sharding._passes
        self._sequencer, self._units = sharding.group.sequencer, sharding.units
        self._blocks = _named((_block_name(block), block) for block in self._cache.blocks)
        self._accumulators = _named(
            (_block_name(a.unit._block) if a.unit._block else "bucket", a) for a in self._gradients.accumulators
        )
        self._names: dict[object, str] = {
            v: k for table in (self._blocks, self._accumulators) for k, v in table.items()
        }
        self._fused: dict[tuple[str, ...], int] = {}
        self._cache.planned = bool(self._accumulators)
        self.passes.listen(self)

    @staticmethod
    def prepare_tracing() -> None:
        """Tell torch.compile how to treat our hooks and parameter classes."""
        torch.compiler.assume_constant_result(_tracing.is_capturing)
        torch.compiler.allow_in_graph(_tracing.sharded_weight)
        for kind in (_module_hooks._Hook, _resident.Managed, _parameter._Sharded, _parameter.Released):
            for member in vars(kind).values():
                parts = (member.fget, member.fset) if isinstance(member, property) else (member,)
                for function in (getattr(part, "__func__", part) for part in parts):
                    if hasattr(function, "__code__") and not hasattr(function, "__wrapped__"):
                        _torch_private.never_compile(function)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Around a call that is compiled by a backend which knows `marker`."""
        token, pushed = _tracing.CAPTURING.set(True), bool(self._blocks) and self._cache.saved.push_hooks()
        try:
            with self.passes.running(Phase.FORWARD):
                self.passes.serve |= len(self._cache.held) < len(self._cache.blocks)
                yield
        finally:
            _tracing.CAPTURING.reset(token)
            if pushed and self._cache.saved.hooks_on_top():
                _torch_private.pop_saved_hooks()

    @property
    def is_current(self) -> bool:
        """False once the model has been sharded anew."""
        return self._cache.hooks is not None

    def take_over(self, modules: Iterable[nn.Module]) -> None:
        """These are only called inside `capturing`, and no longer gather by hooks."""
        if self._cache.hooks is not None:
            self._cache.hooks.suspend(modules)

    def close(self) -> None:
        self._cache.planned = False
        if self._cache.hooks is not None:
            self._cache.hooks.resume()

    def names(self, segment: Segment) -> tuple[str, str | None, str | None]:
        """Of the parameter, its block and its unit of gradients."""
        return segment._common_name, self._names.get(segment.unit._block), self._names.get(segment.unit._accumulator)

    def weight_bytes(self) -> dict[str, int]:
        """What gathering each block takes. In shared memory that is nothing."""
        return {name: _block_bytes(block) for name, block in self._blocks.items()}

    def gradient_bytes(self) -> dict[str, int]:
        """What keeping each unit's whole gradient takes, for the units that do not keep it anyway."""
        sharded = self._accumulators.items() if self._gradients.options.stage >= 2 else ()
        return {name: a.unit.numel * a._dtype.itemsize for name, a in sharded if a.unit.transport.world > 1}

    def held_bytes(self) -> int:
        """Of gathered blocks and kept gradients, now."""
        weights = sum(_block_bytes(block) for block in self._cache.blocks if self._cache.is_here(block))
        return weights + sum(a._local.nbytes for a in self._gradients.kept if a._local is not None)

    @property
    def version(self) -> int:
        """It changes with every update of sharded weights."""
        return sum(unit._generation for unit in self._units if unit.stage == 3)

    @property
    def step_follows(self) -> bool:
        return not self._gradients.defer

    @property
    def is_checkpointing(self) -> bool:
        """Whether what forward saves now is dropped or was recomputed."""
        top = _torch_private.top_saved_hooks()
        if top is None:
            return _torch_private.in_backward()
        covered = getattr(getattr(top[0], "__self__", None), "_outer_takes_weights", False)
        return covered or _torch_private.is_checkpoint_hook(top[0]) or _torch_private.in_backward()

    def configure(self, *, reductions_in_flight: int, symmetric_memory: bool) -> None:
        self._gradients.in_flight = reductions_in_flight
        if symmetric_memory:
            self._cache.fetch = _fetch_symmetric

    def start_plan(self, fused: Iterable[tuple[str, ...]]) -> None:
        """Forget what was kept, and allow these blocks to travel together. All ranks must have met, and agree."""
        for block in self._cache.blocks:
            block.kept = False
        self._gradients.kept.clear()
        self._sequencer.forget_tapes()
        for names in fused:
            blocks = [self._blocks[name] for name in names]
            units = [unit for block in blocks for unit in block.units]
            if names not in self._fused and all(u._shared is None and u.transport is units[0].transport for u in units):
                self._fused[names] = self._cache.registration.add(_FusedGather(blocks))

    def keep(self, weights: Collection[str], gradients: Collection[str]) -> None:
        """Hold these whole until the optimizer step."""
        for name in weights:
            self._blocks[name].kept = True
        for accumulator in (self._accumulators[name] for name in gradients):
            accumulator._local_dtype = accumulator._dtype  # The sum over micro-batches is made locally now.
            accumulator._holds &= accumulator._dtype == accumulator.unit.dtype
            self._gradients.kept.add(accumulator)

    def gather(self, names: tuple[str, ...]) -> None:
        """Start gathering. `read` waits."""
        cache, phase = self._cache, self.passes.phase()
        blocks = [self._blocks[name] for name in names]
        if not (missing := [block for block in blocks if not cache.is_here(block)]):
            return
        self.passes.serve = True
        with _torch_private.bookkeeping(), self.passes.on_home_stream(in_order=False):
            if len(missing) > 1 and names in self._fused:
                arrivals = self._sequencer.need(self._fused[names], phase).arrivals
                cache.coming.update({block: arrivals[block] for block in missing})
            else:
                for block in missing:
                    cache.coming[block] = self._sequencer.need(block.ops[False], phase)

    def read(self, param: Tensor) -> Tensor:
        """The values of a stage 3 parameter, which stay until `release`."""
        segment = _parameter.current_segment(param)
        block = segment.unit._block
        assert block is not None
        if block.pins:
            block.readers.admit_current_stream()
            return _torch_private.get_data(param)
        block.cache.read(block)
        block.claimed = block in self._names  # Another model's block is never released by name.
        assert segment.unit._whole is not None
        return segment.view(segment.unit._whole)

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self._cache.unclaim(self._blocks[name])

    def reduce(self, param: Tensor, gradient: Tensor) -> Tensor | None:
        """Take the gradient, and reduce its unit if that is complete. It is given back if autograd must see it."""
        segment = find_segment(param)
        own_hooks = 2 if self._gradients.options.stage == 0 else 1
        if segment is None or not _torch_private.backward_accumulates(param, own_hooks):
            return gradient
        self._gradients.add(segment, gradient)
        return None

    def wait_for_gathers(self) -> None:
        for arrival in self._cache.coming.values():
            arrival.discard()

    def wait_for_reductions(self) -> None:
        with _torch_private.bookkeeping():
            self._gradients.wait()

    def pass_begins(self, phase: Phase) -> None:
        """Passes ask for different things once kept weights are here, and when kept gradients are due."""
        warm = any(block.kept and self._cache.is_here(block) for block in self._cache.blocks)
        due = phase == Phase.BACKWARD and bool(self._gradients.kept) and self.step_follows
        variant = 1 + warm + 2 * due if self.passes.training and self._cache.planned else 0
        self._cache.registration.variant = self._gradients.registration.variant = variant

    def pass_ends(self, phase: Phase) -> None:
        return None

    def pass_is_over(self, phase: Phase) -> None:
        return None


@dataclass
class _FusedArrival:
    arrivals: dict[Block, _Arrival]
    work: Work
    useful = False

    def discard(self) -> None:
        self.work.wait()


@dataclass
class _FusedGather:
    """Several small blocks in one collective, at the price of copying them in and out."""

    blocks: Sequence[Block]

    @property
    def label(self) -> str:
        return f"the gather of {self.blocks[0].name} and {len(self.blocks) - 1} more"

    def start(self) -> _FusedArrival:
        units = [unit for block in self.blocks for unit in block.units]
        transport, pool = units[0].transport, units[0]._group.pool
        sizes = [unit._weights.nbytes for unit in units]
        staged, own = pool.take(sum(sizes) * transport.world, torch.uint8), pool.take(sum(sizes), torch.uint8)
        for unit, part in zip(units, own.split(sizes), strict=True):
            part.copy_(unit.on_device(unit._weights).view(torch.uint8))
        buffers = {unit: pool.take(unit.numel, unit.dtype) for unit in units}
        transfer = transport.gather(staged, own)

        def finish() -> None:
            transfer.wait()
            for unit, parts in zip(units, staged.view(transport.world, -1).split(sizes, dim=1), strict=True):
                buffers[unit].view(torch.uint8).view(transport.world, -1).copy_(parts)

        work = Work(finish)
        return _FusedArrival({b: _Arrival([buffers[unit] for unit in b.units], [work]) for b in self.blocks}, work)


def _fetch_symmetric(unit: Unit) -> tuple[Tensor, Work]:
    return unit.transport.all_gather_symmetric(unit._weights_on_device())


def _block_bytes(block: Block) -> int:
    return sum(unit.numel * unit.dtype.itemsize for unit in block.units if unit._shared is None)


def _block_name(block: Block) -> str:
    """Ranks may number their experts differently."""
    name = block.name.removeprefix("model.")
    return name if all(unit._placement.share == 1 for unit in block.units) else re.sub(r"\d+", "N", name)


def _named(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    table: dict[str, T] = {}
    for name, value in pairs:
        table[f"{name} ({len(table)})" if name in table else name] = value
    return table
