"""One model, sharded."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_comm import Group, Phase, SharedRange, Work, allocate, connect

from . import _prepare, _torch_private
from ._blocks import Block, Cache
from ._construction import materialize
from ._gradients import Gradients
from ._layout import BlockPlan, Member, Options, choose_units
from ._module_hooks import ModuleHooks
from ._parameter import can_release
from ._passes import Passes
from ._placement import Placement, place
from ._resident import Resident
from ._unit import Segment, Unit, find_segment
from .stores import Stores


class Sharding:
    """Shards `model` in place, from rank 0's values. Every rank must make one, and call `update` together.

    `extra` are tensors outside the model that are trained with it. Without `gradients`, they are thrown away.
    `group` has the data-parallel ranks. `experts` maps a parameter that differs among them to the ranks that share it.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options | None = None,
        *,
        extra: Iterable[Tensor] = (),
        gradients: bool = True,
        group: Group | None = None,
        experts: Mapping[Tensor, Group] | None = None,
        stores: Stores | None = None,
    ) -> None:
        self.stores = stores = stores or Stores()
        self.options = options = options or Options()
        self.group: Group = group or connect()
        peers = {id(param): holders for param, holders in (experts or {}).items()}
        placements = place(self.group, peers.values(), options.shard_size if options.stage else 0)

        def placement_of(param: Tensor) -> Placement:
            return placements[peers.get(id(param), self.group)]

        self._passes = self.group.companion(Passes)
        materialize(
            model, self.group, lambda param: options.stage == 3 and id(param) not in peers, options.dtype, stores
        )
        members = _prepare.members_of(model, extra, options, placement_of)
        buckets, plans = choose_units(model, members, options, can_release)
        lines = [f"{key}={value}" for key, value in dataclasses.asdict(options).items()]
        lines += [
            *_prepare.describe(model, members),
            *(f"a block from {plan.units[0][0].common_name}" for plan in plans),
        ]
        self.group.agree("models", lines)
        _prepare.refuse_divergence(model, self.group)
        self._cache = Cache(self.group, options)
        with _torch_private.bookkeeping():
            _take_over(members)
            _prepare.place_buffers(model, self.group, placement_of)
            self.units = [Unit(bucket, min(options.stage, 2), self.group, stores) for bucket in buckets]
            for unit in self.units:
                unit._load()
            roots = self._load_blocks(plans)
            trained = [unit.numel * any(s.param.requires_grad for s in unit.segments) for unit in self.units]
            for unit, numel in zip(self.units, trained, strict=True) if gradients else ():
                unit._state_store = stores.for_state(numel, sum(trained))
            self._gradients = Gradients(self.units, self.group, options, gradients)
        self._hooks = ModuleHooks(model, self._cache, roots)
        self._closed = self._warned_of_clipping = False
        for unit in self.units:
            unit.owner = self
            for segment in unit.segments if unit.stage in (1, 2) and gradients else ():
                if type(segment.param) is nn.Parameter:
                    segment.param.__class__ = Resident
        for module in model.modules() if gradients else ():
            module.__dict__["zero_grad"] = functools.partial(_zero_grad, module)
        self.group.pool.clear()
        self.group.sequencer.meet("the end of sharding")

    def defer_reduction(self, defer: bool) -> None:
        """Below stage 2, keep the gradients of the coming backward passes local. Higher stages cannot."""
        self._gradients.defer = defer

    def rescale_others(self, rescale: Callable[[float | None], float]) -> None:
        """Say what to multiply gradients by that come from any backward but this one's own.

        `rescale` gets what that loss was multiplied by, or None if nobody said.
        """
        self._gradients.rescale = rescale

    def scaled(self, loss: Tensor, factor: float) -> Tensor:
        """`loss * factor`, for a caller who runs backward on it. That pass learns of the factor."""
        passes = self._passes

        def announce(_: Tensor) -> None:
            passes.phase()
            passes.loss_factor = factor

        scaled = _times(loss, factor)
        scaled.register_hook(announce)
        return scaled

    @property
    def gradients_taken(self) -> int:
        """A count that grows with every gradient that arrives."""
        return self._gradients.taken

    @property
    def has_gradients(self) -> bool:
        """Whether this rank holds any that no step has used yet."""
        return any(a.unreduced or a.result() is not None for a in self._gradients.accumulators)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Optional, around a call of the model: cleans up even after KeyboardInterrupt, which skips module hooks."""
        self._check_open()
        outermost = self._passes.phase() == Phase.OUTSIDE
        try:
            yield
        except RuntimeError as error:
            if "saved tensor hooks" in str(error) and self._cache.blocks:
                raise RuntimeError(
                    "At stage 3, torch.func.grad, vjp and jacrev cannot run inside a module's forward. "
                    "Use torch.autograd.grad there, apply them from outside the model, or use stage 2."
                ) from error
            raise
        finally:
            if outermost:
                self._hooks.unwind()

    def backward(self, loss: Tensor, factor: float = 1.0, **options: Any) -> None:
        """Run backward on `loss * factor`."""
        self._check_open()
        passes = self._passes
        with passes.running(Phase.BACKWARD):
            passes.loss_factor, passes.driver = factor, self._gradients
            passes.serve |= self._gradients.is_reducing
            try:
                (loss if factor == 1 else _times(loss, factor)).backward(**options)
            finally:
                passes.driver = None

    def finish_gradients(self, label: str = "the optimizer step", *, step_follows: bool = True) -> None:
        """Complete every unit's gradient. All ranks must call it; `label` names the call in errors."""
        self._check_open()
        with _torch_private.bookkeeping():
            self._gradients.finish(label)
            if not step_follows:
                self._gradients.expose()

    def set_gradient(self, segment: Segment, part: Tensor) -> None:
        """Overwrite this rank's part of a parameter's reduced gradient."""
        accumulator, gradient = segment.unit._accumulator, segment.unit.gradient
        if accumulator is None or gradient is None:
            raise RuntimeError(f"{segment.name} has no gradient to set. Set it between backward and the step.")
        self.stores.evict(gradient[segment.start : segment.stop].copy_(part))
        accumulator.got[segment._index], accumulator.sumsq_is_current = True, False

    def restore_gradient(self, segment: Segment) -> Tensor:
        """After `clear_gradients`: a tensor to fill with this rank's part of a saved gradient. All ranks must do so."""
        assert segment.unit._accumulator is not None
        with _torch_private.bookkeeping():
            return segment.unit._accumulator.restore(segment)

    def known_sum_of_squares(self, unit: Unit) -> Tensor | None:
        """Of the unit's finished gradient, if its reduction has already taken it."""
        accumulator = unit._accumulator
        return accumulator.sumsq if accumulator and accumulator.sumsq_is_current else None

    def update(self, units: Iterable[Unit], change: Callable[[Unit], None]) -> None:
        """After `settle`: have `change` write each unit's `weights`, and pass them on to the other ranks."""
        works: list[Work] = []
        with _torch_private.bookkeeping():
            for unit in units:
                change(unit)
                unit._generation += 1
                if unit.stage < 3 and unit._whole is not None:
                    # As after any step, autograd must refuse a graph that was built on the old weights.
                    torch.autograd.graph.increment_version([segment.param for segment in unit.segments])
                    if unit.stage > 0:
                        works.append(unit.transport.gather(unit._whole, unit.weights))
            for work in works:
                work.wait()
            self._cache.refresh_pinned()

    def settle(self) -> None:
        """Bring the user's edits into every unit's `weights`. All ranks must have met."""
        with _torch_private.bookkeeping():
            self.stores._ahead.cancel()
            self._cache.settle()
            self._cache.check_snapshots()
            for unit in self.units:
                if unit.stage < 3 and unit._whole is not None:
                    unit._rebind(unit._whole)

    def clear_gradients(self) -> None:
        """Start afresh after a step."""
        with _torch_private.bookkeeping():
            self._gradients.clear()

    def discard_gradients(self, segments: Sequence[Segment]) -> bool:
        """What every `zero_grad` comes to. True if these parameters had gradients."""
        with _torch_private.bookkeeping():
            return self._gradients.discard(segments)

    def free_gradient_buffers(self) -> None:
        """Those that hold no gradient now. They come back when they are needed."""
        for accumulator in self._gradients.accumulators:
            accumulator.free()

    def unshare_weights(self) -> None:
        """After `settle`: where ranks share the memory of the weights, take this rank's part out and free the rest."""
        for unit in self.units:
            if (shared := unit._shared) is not None and unit._whole is None:
                unit.weights = allocate(len(shared.own), unit.dtype, unit.device).copy_(shared.own)
                unit._shared, unit._unshared = None, shared
                self.group.sequencer.meet("the release of shared weights")
                shared.free()

    def share_weights(self) -> None:
        """Undo `unshare_weights`. All ranks must have met."""
        self.settle()
        for unit in self.units:
            if (shared := unit._unshared) is not None:
                unit._shared, unit._unshared, unit.weights = shared, None, shared.own.copy_(unit.weights)
        self.group.sequencer.meet("the return of shared weights")

    def close(self) -> None:
        """Stop training and free all but the weights. A stage 3 model stays sharded, and can still be used."""
        if not self._closed:
            self._closed = True
            with _torch_private.bookkeeping():
                self._gradients.close()
            for unit in self.units:
                unit._master = unit._state_store = None
            self.group.pool.clear()

    def _warn_of_clipping(self) -> None:
        if not self._warned_of_clipping and self._gradients.taken:
            self._warned_of_clipping = True
            logging.getLogger("shardwise").warning(
                "torch's gradient clipping does nothing here, since sharded gradients are not kept in .grad. "
                'Set "gradient_clipping" in the config, and read the norm with get_global_grad_norm().'
            )

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(
                "This model is no longer trained here: its engine was destroyed, or a newer one has taken over some "
                "of its parameters. Use the newer one, or give each its own parameters."
            )

    def _load_blocks(self, plans: Sequence[BlockPlan]) -> dict[nn.Module, Block]:
        blocks = [[Unit(members, 3, self.group, self.stores) for members in plan.units] for plan in plans]
        units = [unit for block in blocks for unit in block]
        shared: dict[Unit, SharedRange] = {}
        for transport in dict.fromkeys(unit.transport for unit in units if not self.stores.offloads_weights):
            some = [unit for unit in units if unit.transport is transport]
            shared.update(zip(some, transport.share([(unit.numel, unit.dtype) for unit in some]) or (), strict=False))
        roots = {}
        for plan, parts in zip(plans, blocks, strict=True):
            for unit in parts:
                unit._load(shared.get(unit))
            block = self._cache.add(plan.name, parts)
            if plan.module is not None:
                roots[plan.module] = block
        self.units += units
        return roots


def _times(loss: Tensor, factor: float) -> Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


def _zero_grad(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Replaces `module.zero_grad`, which alone would find nothing: the gradients are not kept in `.grad`."""
    owned: dict[Sharding, list[Segment]] = {}
    for segment in map(find_segment, module.parameters()):
        if segment is not None and segment.unit.owner is not None:
            owned.setdefault(segment.unit.owner, []).append(segment)
    for owner, segments in owned.items():
        owner.discard_gradients(segments)
    type(module).zero_grad(module, *args, **kwargs)


def _take_over(members: Sequence[Member]) -> None:
    """End whatever sharding these parameters were part of, keeping their latest values."""
    units = dict.fromkeys(s.unit for s in (find_segment(member.param) for member in members) if s is not None)
    for cache in dict.fromkeys(unit._block.cache for unit in units if unit._block is not None):
        cache.settle()
        if cache.held:
            raise RuntimeError("The parameters are gathered. Leave GatheredParameters before sharding them anew.")
    for owner in dict.fromkeys(unit.owner for unit in units if unit.owner is not None):
        owner.close()
        owner._hooks.remove()
