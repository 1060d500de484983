"""One model, sharded: how it is put together, its passes, its step and its end."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_comm import Group, Mesh, Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.hidden import HiddenGradients
from shardwise_zero_partition._grads.reducer import Reducer
from shardwise_zero_partition._grads.visible import VisibleGradients
from shardwise_zero_partition._layout.bucketing import choose_units
from shardwise_zero_partition._layout.cut import Cut
from shardwise_zero_partition._layout.mesh_info import MeshInfo, Tie
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._layout.policy import Policy
from shardwise_zero_partition._module import dtypes, left_whole, plain, prepare, quantised, serials, wire_formats
from shardwise_zero_partition._module.assembly import Parts
from shardwise_zero_partition._module.audit import Audit
from shardwise_zero_partition._module.construction import materialize
from shardwise_zero_partition._module.gradient_calls import GradientCalls
from shardwise_zero_partition._module.keeping import Keeping
from shardwise_zero_partition._module.strays import LateParameters, OldMemory, take_back_swapped
from shardwise_zero_partition._module.units import (
    add_hops,
    add_secondary_copies,
    load_blocks,
    load_buckets,
    offload_state,
)
from shardwise_zero_partition._module.weight_calls import WeightCalls
from shardwise_zero_partition._params.cache import Cache
from shardwise_zero_partition._params.classes import ParameterClasses, can_shard, to_resident
from shardwise_zero_partition._params.loading import unshard
from shardwise_zero_partition._params.module_hooks import ModuleHooks, blocks_of
from shardwise_zero_partition._params.parameter import PYTORCH_CLASSES
from shardwise_zero_partition._params.passes import Passes
from shardwise_zero_partition._params.ties import Ties
from shardwise_zero_partition._storage.parts import parts_of
from shardwise_zero_partition._storage.stores import Stores
from shardwise_zero_partition._storage.unit import Segment, segment_of


class ShardedModule(GradientCalls, WeightCalls):
    """Shards a model in place, from the first rank's values. Every rank must make one.

    The model is then called as before, and `loss.backward()` gives each parameter a `.grad` that is the mean over
    ranks. An `Update` steps it.

    Args:
        model: It may be on the meta device, or come from `sharded_construction`.
        options: The stage, dtypes and limits.
        mesh: By default all ranks, cut as `options.shard_size` says.
        experts: For each parameter that differs among the data-parallel ranks, the mesh of those that hold it.
        uncounted: Parameters that another model-parallel rank holds too, and counts in the gradient norm.
        tied: Parameters that other stages of a pipeline hold too, each with the ranks of those that have this one's
            place. They must start alike, and be listed in one order. Their gradients are summed.
        extra: Tensors outside the model that are trained with it.
        gradients: False for a model that is not trained. Its gradients are thrown away.
        stores: Where weights and state are offloaded to.
        parameter_classes: What the user's code sees of sharding. By default that is nothing.

    Raises:
        ValueError: The model has something that cannot be sharded, or the mesh and `options.shard_size` disagree.
        RankError: The ranks have different models or options.
    """

    cuts: Mapping[Tensor, Cut] = MappingProxyType({})  # A subclass names the parameters that are slices here.
    # What the ranks found in the last `begin_step`. It is the same on all of them.
    saw_flag = False  # One had raised the sequencer's flag.
    has_half_gradients = False  # A backward pass has failed, so the step must be skipped and the gradients cleared.

    def __init__(
        self,
        model: nn.Module,
        options: Options | None = None,
        *,
        mesh: Mesh | None = None,
        experts: Mapping[Tensor, Mesh] | None = None,
        uncounted: Iterable[Tensor] = (),
        tied: Mapping[Tensor, Group] | None = None,
        extra: Iterable[Tensor] = (),
        gradients: bool = True,
        stores: Stores | None = None,
        parameter_classes: ParameterClasses = PYTORCH_CLASSES,
    ) -> None:
        self.stores = stores = stores or Stores()
        self.options = options = options or Options()
        self.policy = policy = Policy.of_stage(options.stage)
        self.mesh = mesh = prepare.checked_mesh(mesh, options)
        self.group = group = mesh.data
        self._closed = False
        self._classes = parameter_classes
        mesh_info_of = _mesh_infos(mesh, experts or {}, tied or {}, policy)

        def shards_at_once(param: Tensor) -> bool:
            return policy.shards_parameters and not mesh_info_of(param).is_expert

        materialize(model, group, shards_at_once, options, stores, parameter_classes)
        quantised.split_model(model, group.device, warns=group.rank == 0)
        dtypes.cast_buffers(model, dtypes.kept_in_fp32(model, options.dtype, options.keep_in_fp32))
        members = prepare.members_of(model, extra, options, mesh_info_of, uncounted)
        buckets, plans = choose_units(model, members, options, can_shard)
        group.agree("models", prepare.describe(model, options, members, plans))
        prepare.refuse_divergence(model, group)
        group.companion(Ties).report_from_construction({member.name: member.param for member in members})
        if group.rank == 0 and group.device.type != "meta":
            left_whole.report(model, [member for bucket in buckets for member in bucket], options)

        cache = Cache(group, options, parameter_classes, reads_ahead=stores.offloads_weights)
        with _torch_private.bookkeeping():
            _take_over([member.param for member in members])
            if (spared := wire_formats.sparing_masks(members, group)) is not None:
                buckets, plans = choose_units(model, spared, options, can_shard)
            old_memory = OldMemory(members, group.device)
            prepare.place_buffers(model, group, mesh_info_of)
            self.units = load_buckets(buckets, options, group, stores)
            if policy.shards_parameters:
                cache.allow_spreading([segment for unit in self.units for segment in unit.segments])
            roots = load_blocks(plans, cache, stores)
            self.units += [unit for block in cache.blocks for unit in block.units]
            if options.mesh_secondary_size:
                add_secondary_copies(self.units, mesh, (experts or {}).values(), options.mesh_secondary_size)
            if options.quantise.gradients and policy.shards_parameters:
                add_hops(self.units, mesh, (experts or {}).values())
            serials.number((member.param for member in members), group)
            if gradients:
                offload_state(self.units, stores)
            reducer = Reducer(self.units, group, options, gradients)
            shows_gradients = parameter_classes.shows_gradients
            access = VisibleGradients(reducer) if shows_gradients else HiddenGradients(reducer, self.discard_gradients)
        self.passes = group.companion(Passes)
        audit = Audit(model, self.units, cache, group)
        self.parts = Parts(cache, ModuleHooks(model, cache, roots), reducer, access, audit, LateParameters(model))
        self.keeping = Keeping(cache, reducer, options)

        for unit in self.units:
            unit.owner = self
            unit.storage.grad_attribute = access
            needs_classes = policy.shards_parameters or (gradients and access.intercepts(unit))
            if needs_classes and not unit.policy.shards_parameters:
                for segment in unit.segments:
                    to_resident(segment, parameter_classes)
        quantised.attach(model.parameters())
        quantised.guard(model)
        plain.keep_copies_plain(model)
        if gradients:
            old_memory.warn_if_viewed()
            for module in model.modules():
                module.__dict__["zero_grad"] = functools.partial(zero_grad, module)
        group.pool.clear()
        group.sequencer.meet("the end of sharding")

    # The passes. A plain loop needs none of these calls.

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Optional, around a call of the model: cleans up even after KeyboardInterrupt, which skips module hooks.

        Raises:
            RuntimeError: The model is closed.
        """
        self._check_open()
        if torch.is_grad_enabled():
            take_back_swapped(self.units, self._classes, refuses=False)
        is_outermost = self.passes.phase() == Phase.OUTSIDE
        try:
            yield
        finally:
            if is_outermost:
                self.parts.hooks.unwind()

    def backward(self, loss: Tensor, factor: float = 1.0, **options: Any) -> None:
        """Run backward on `loss * factor`, with the options of `Tensor.backward`."""
        self._check_open()
        passes = self.passes
        with passes.running(Phase.BACKWARD):
            passes.loss_factor = factor
            passes.driver = self.parts.reducer
            self.parts.reducer.is_in_pass = True
            passes.serve |= self.parts.reducer.is_reducing
            try:
                (loss if factor == 1 else _times(loss, factor)).backward(**options)
            finally:
                passes.driver = None

    def scaled(self, loss: Tensor, factor: float) -> Tensor:
        """`loss * factor`, for a caller who runs backward on it. That pass learns of the factor."""
        passes = self.passes

        def announce(_: Tensor) -> None:
            passes.phase()
            passes.loss_factor = factor
            self.parts.reducer.is_in_pass = True

        scaled = _times(loss, factor)
        scaled.register_hook(announce)
        return scaled

    def rescale_others(self, rescale: Callable[[float | None], float]) -> None:
        """Say what to multiply gradients by that come from any backward pass but this model's `backward`.

        Args:
            rescale: It gets what that loss was multiplied by, or None if nobody said.
        """
        self.parts.reducer.rescale = rescale

    def defer_reduction(self, defer: bool) -> None:
        """Say whether more backward passes follow the next. Below stage 2 its gradients then stay local."""
        self.parts.reducer.defer = defer

    def join(self, label: str = "join()") -> None:
        """Serve other ranks until all have called this. `label` names the call in errors."""
        if isinstance(self.parts.gradients, VisibleGradients):
            self.parts.gradients.make_current()  # A rank that reads `.grad` waits for this.
        with _torch_private.bookkeeping():
            self.parts.reducer.catch_up()
        self.group.sequencer.meet(label)

    # The step.

    def begin_step(self, *, takes_scale: bool = False, groups: Iterable[Mapping[str, Any]] = ()) -> float:
        """Finish the gradients and meet the other ranks. Every rank must call it.

        Args:
            takes_scale: Whether the caller can multiply the gradients in passing.
            groups: The optimizer's. Where `.grad` shows the gradients, the ranks compare their learning rates.

        Returns:
            What the units' gradients must still be multiplied by, since the user's code has scaled `.grad`.

        Raises:
            RankError: The ranks have edited their gradients differently, or have different learning rates.
            RuntimeError: Parameters have been tied or resized since they were sharded.
        """
        self._check_open()
        rates: list[Any] = [group.get("lr") for group in groups]
        on_host = [float(rate) for rate in rates if isinstance(rate, int | float) or getattr(rate, "is_cpu", False)]
        parts = self.parts
        self.passes.thread.take_over()
        parts.late_parameters.check()
        parts.reducer.tied.may_differ = True
        take_back_swapped(self.units, self._classes)
        self.group.companion(Ties).report(self)
        with _torch_private.bookkeeping():
            parts.audit.before_step()
            if self.may_have_half_gradients:
                self.group.sequencer.raise_flag()
            scale = parts.gradients.begin_step(takes_scale=takes_scale, rates=on_host)
            self.saw_flag = self.group.sequencer.take_flag()
            self.has_half_gradients = self.saw_flag and any(self.group.transport.vote([int(bool(parts.reducer.half))]))
            parts.audit.at_step(self.saw_flag)
        parts.cache.is_stepping = True
        return scale

    def end_step(self) -> None:
        """The gradients are used. Those that `.grad` shows stay until `zero_grad`, and others are cleared."""
        self.parts.cache.is_stepping = False
        with _torch_private.bookkeeping():
            self.parts.gradients.end_step()

    def close(self) -> None:
        """Stop training and free all but the weights. A stage 3 model stays sharded, and can still be used."""
        if self._closed:
            return
        self._closed = True
        with _torch_private.bookkeeping():
            self.parts.cache.all_gather.cancel_read_ahead()
            self.keeping.keep_nothing()
            self.parts.gradients.close()
            self.parts.reducer.close()
        for unit in self.units:
            unit.masters.tensor = None
            unit.storage.state_store = None
            unit.storage.grad_attribute = None
        self.group.pool.clear()

    def restore(self, model: nn.Module) -> None:
        """Close, and below stage 3 make `model`, which this was made from, a plain one again."""
        self.close()
        if not self.policy.shards_parameters:
            plain.restore(model, self.units)


def owner_of(segment: Segment | None) -> ShardedModule | None:
    owner = segment and segment.unit.owner
    return owner if isinstance(owner, ShardedModule) else None


@_torch_private.untraced
def zero_grad(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Replaces `module.zero_grad`, to throw away whole units at once, and gradients that `.grad` does not show."""
    owned: dict[ShardedModule, list[Segment]] = {}
    for segment in map(segment_of, module.parameters()):
        if segment is not None and (owner := owner_of(segment)) is not None:
            owned.setdefault(owner, []).append(segment)
    set_to_none = args[0] if args else kwargs.get("set_to_none", True)
    for owner, segments in owned.items():
        owner.zero_gradients(segments, set_to_none=set_to_none)
    type(module).zero_grad(module, *args, **kwargs)


def _mesh_infos(
    mesh: Mesh, experts: Mapping[Tensor, Mesh], tied: Mapping[Tensor, Group], policy: Policy
) -> Callable[[Tensor], MeshInfo]:
    """Untied parameters of the same ranks get the same object, and so may share a unit."""
    infos = {
        each.data: MeshInfo.on(each, data_parallel_size=mesh.data.world_size, sharded=policy.shards_state)
        for each in (*experts.values(), mesh)
    }
    special = {id(param): infos[each.data] for param, each in experts.items()}
    for number, (param, ranks) in enumerate(tied.items()):
        if param.is_floating_point():
            special[id(param)] = dataclasses.replace(special.get(id(param), infos[mesh.data]), tie=Tie(ranks, number))
    return lambda param: special.get(id(param), infos[mesh.data])


def _times(loss: Tensor, factor: float) -> Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


def make_plain(param: Tensor) -> None:
    """Make a parameter a plain, whole one again, and end the sharding that it was in. Every rank must call it.

    Raises:
        ValueError: It is quantised.
    """
    if any(map(segment_of, parts_of(param).values())):
        raise ValueError("A quantised parameter cannot leave its sharding. Build the model outside zero.Init.")
    if (segment := segment_of(param)) is not None:
        segment.unit.storage.group.sequencer.meet("the release of a parameter", segment.serial)
        with _torch_private.bookkeeping():
            _take_over([param], others_stay=owner_of(segment) is None)
        unshard(segment)


def _take_over(params: Sequence[Tensor], *, others_stay: bool = False) -> None:
    """End whatever sharding these parameters were part of, keeping their latest values.

    With `others_stay`, only their own blocks are looked at, so that a call for each parameter takes linear time.
    """
    found = ((cached.cache, cached.block if others_stay else None) for cached in blocks_of(params))
    for cache, only in dict.fromkeys(found):
        cache.write_back(only)
        if cache.pinned_by_all:
            raise RuntimeError("The parameters are gathered. Leave that `with` block before sharding them anew.")
    for owner in dict.fromkeys(owner_of(segment_of(param)) for param in params):
        if owner is not None:
            owner.close()
            owner.parts.hooks.remove()
