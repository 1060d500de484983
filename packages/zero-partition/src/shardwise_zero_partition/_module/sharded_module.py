"""One model, sharded: the calls that span its units."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_comm import Mesh, Phase, allocate
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.hidden import HiddenGradients
from shardwise_zero_partition._grads.left import LeftGradients, When
from shardwise_zero_partition._grads.norm import norm_of_order, sum_of_squares
from shardwise_zero_partition._grads.reducer import Reducer
from shardwise_zero_partition._grads.visible import VisibleGradients
from shardwise_zero_partition._layout.bucketing import Member, choose_units
from shardwise_zero_partition._layout.mesh_info import MeshInfo
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._layout.policy import Policy
from shardwise_zero_partition._module import dtypes, left_whole, plain, prepare, quantised, serials
from shardwise_zero_partition._module.audit import Audit
from shardwise_zero_partition._module.construction import materialize
from shardwise_zero_partition._module.strays import LateParameters, OldMemory, take_back_swapped
from shardwise_zero_partition._module.units import load_blocks, load_buckets, offload_state
from shardwise_zero_partition._params.assigned import Visitors
from shardwise_zero_partition._params.cache import Cache
from shardwise_zero_partition._params.classes import ParameterClasses, can_shard, to_resident
from shardwise_zero_partition._params.module_hooks import ModuleHooks, blocks_of
from shardwise_zero_partition._params.parameter import PYTORCH_CLASSES
from shardwise_zero_partition._params.passes import Passes
from shardwise_zero_partition._params.ties import Ties, rebind_residents
from shardwise_zero_partition._storage.stores import Stores
from shardwise_zero_partition._storage.unit import Segment, Unit, segment_of


@dataclasses.dataclass
class Parts:
    """What a sharded module is made of. Only this package uses them."""

    cache: Cache
    hooks: ModuleHooks
    reducer: Reducer
    gradients: VisibleGradients | HiddenGradients | LeftGradients
    audit: Audit
    late_parameters: LateParameters
    visitors: Visitors = dataclasses.field(default_factory=Visitors)


class ShardedModule:
    """Shards a model in place, from the first rank's values. Every rank must make one.

    The model is then called as before, and `loss.backward()` gives each parameter a `.grad` that is the mean over
    ranks. An `Update` steps it.

    Args:
        model: It may be on the meta device, or come from `sharded_construction`.
        options: The stage, dtypes and limits.
        mesh: By default all ranks, cut as `options.shard_size` says.
        experts: For each parameter that differs among the data-parallel ranks, the mesh of those that hold it.
        uncounted: Parameters that another model-parallel rank holds too, and counts in the gradient norm.
        extra: Tensors outside the model that are trained with it.
        gradients: False for a model that is not trained. Its gradients are thrown away.
        stores: Where weights and state are offloaded to.
        parameter_classes: What the user's code sees of sharding. By default that is nothing.

    Raises:
        ValueError: The model has something that cannot be sharded, or the mesh and `options.shard_size` disagree.
        RankError: The ranks have different models or options.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options | None = None,
        *,
        mesh: Mesh | None = None,
        experts: Mapping[Tensor, Mesh] | None = None,
        uncounted: Iterable[Tensor] = (),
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
        mesh_info_of = _mesh_infos(mesh, experts or {}, policy)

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
            _take_over(members)
            old_memory = OldMemory(members, group.device)
            prepare.place_buffers(model, group, mesh_info_of)
            self.units = load_buckets(buckets, options, group, stores)
            if policy.shards_parameters:
                cache.allow_spreading([segment for unit in self.units for segment in unit.segments])
            roots = load_blocks(plans, cache, stores)
            self.units += [unit for block in cache.blocks for unit in block.units]
            serials.number((member.param for member in members), group)
            if gradients:
                offload_state(self.units, stores)
            reducer = Reducer(self.units, group, options, gradients)
            shows_gradients = parameter_classes.shows_gradients
            access = VisibleGradients(reducer) if shows_gradients else HiddenGradients(reducer, self.discard_gradients)
        self.passes = group.companion(Passes)
        audit = Audit(model, self.units, cache, group)
        self.parts = Parts(cache, ModuleHooks(model, cache, roots), reducer, access, audit, LateParameters(model))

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
        except RuntimeError as error:
            if "saved tensor hooks" in str(error) and self.parts.cache.blocks:
                raise RuntimeError(
                    "At stage 3, torch.func.grad, vjp and jacrev cannot run inside a module's forward. "
                    "Use torch.autograd.grad there, apply them from outside the model, or use stage 2."
                ) from error
            raise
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
        self.group.sequencer.meet(label)

    # The gradients.

    @property
    def gradients_taken(self) -> int:
        """A count that grows with every gradient that arrives."""
        return self.parts.reducer.taken

    @property
    def has_gradients(self) -> bool:
        """Whether this rank holds any that no step has used yet."""
        return self.parts.gradients.has_unused

    def finish_gradients(self, label: str = "the optimizer step", *, step_follows: bool = True) -> None:
        """Complete every unit's `gradient`. Every rank must call it.

        Args:
            label: Names the call in errors.
            step_follows: False if the user's code runs next.
        """
        self._check_open()
        with _torch_private.bookkeeping():
            self.parts.gradients.finish(label, step_follows=step_follows)

    def set_loss_scale(self, scale: float, *, converts: bool = True) -> None:
        """Say what the units' gradients are multiplied by, so that `.grad` can show them without it.

        Args:
            scale: The loss scale from now on.
            converts: False if the gradients that there are have this scale already.
        """
        if isinstance(self.parts.gradients, VisibleGradients):
            self.parts.gradients.set_loss_scale(scale, converts)

    def sum_of_squares(self, segments: Collection[Segment]) -> Tensor:
        """This rank's share, for these parameters' finished gradients. Each element counts on one rank."""
        return sum_of_squares(self.parts.reducer.accumulators, segments, self.group.device)

    def gradient_norm(self, segments: Collection[Segment], order: float) -> float:
        """The global norm of these parameters' finished gradients. Every rank of the job must call it."""
        return norm_of_order(segments, order, self.mesh.everyone)

    def leave_gradients(self, take: When) -> None:
        """From now on `.grad` is autograd's own, on this rank, and apart from the sums that a step uses.

        Args:
            take: When a gradient is added to those sums. "at once" leaves none in `.grad`, "after backward" leaves
                that of the last pass, and "on request" waits for `take_gradients`.

        Raises:
            RuntimeError: `.grad` shows the mean gradient, or the parameters are sharded.
        """
        parts = self.parts
        if isinstance(parts.gradients, VisibleGradients) or self.policy.shards_parameters:
            raise RuntimeError("Only a `Sharding` below stage 3 can leave its gradients in `.grad`.")
        if isinstance(parts.gradients, HiddenGradients):
            with _torch_private.bookkeeping():
                parts.gradients.detach()
                parts.gradients = LeftGradients(parts.reducer)
            for unit in self.units:
                unit.storage.grad_attribute = parts.gradients
        parts.gradients.take_them(take)

    def take_gradients(self, segments: Sequence[Segment]) -> None:
        """After `leave_gradients`: add each one's `.grad` to its sum. It stays in `.grad` too."""
        self._check_open()
        if isinstance(self.parts.gradients, LeftGradients):
            with _torch_private.bookkeeping():
                self.parts.gradients.take(segments)

    def local_gradients(self, units: Sequence[Unit], label: str) -> list[Tensor]:
        """This rank's whole sums, laid out like the unsharded units. The next step averages them as they are then.

        If something has been reduced already, every rank must call it, and gets the mean. `label` names the call.
        """
        if any(unit.gradient is not None for unit in units):
            self.finish_gradients(label, step_follows=False)
        with _torch_private.bookkeeping():
            return [self.parts.reducer.make_local(unit) for unit in units]

    def set_gradient(self, segment: Segment, part: Tensor) -> None:
        """Overwrite this rank's part of a parameter's reduced gradient.

        Raises:
            RuntimeError: Its unit has no gradient.
        """
        if segment.unit.gradient is None:
            raise RuntimeError(f"{segment.name} has no gradient to set. Set it between backward and the step.")
        self.stores.evict(self._part_to_overwrite(segment).copy_(part))

    def restore_gradient(self, segment: Segment) -> Tensor:
        """After `clear_gradients`: a tensor to fill with this rank's part of a saved gradient. All ranks must do so."""
        with _torch_private.bookkeeping():
            return self._part_to_overwrite(segment)

    def discard_gradients(self, segments: Sequence[Segment]) -> bool:
        """Throw away these parameters' gradients. True if they had any."""
        with _torch_private.bookkeeping():
            return self.parts.gradients.discard(segments)

    def zero_gradients(self, segments: Sequence[Segment], *, set_to_none: bool = True) -> None:
        """What `zero_grad` does. Gradients that `.grad` does not show are always thrown away."""
        if set_to_none or not isinstance(self.parts.gradients, VisibleGradients):
            self.discard_gradients(segments)
        else:
            self.parts.gradients.zero(segments)

    def clear_gradients(self) -> None:
        """Throw all of them away. Every rank must call it, after a meeting."""
        with _torch_private.bookkeeping():
            self.parts.gradients.clear()

    def free_gradient_buffers(self) -> None:
        """Those that hold no gradient now. They come back when they are needed."""
        for accumulator in self.parts.reducer.accumulators.values():
            accumulator.free_idle_buffer()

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
        take_back_swapped(self.units, self._classes)
        self.group.companion(Ties).report(self)
        with _torch_private.bookkeeping():
            parts.audit.before_step()
            scale = parts.gradients.begin_step(takes_scale=takes_scale, rates=on_host)
            parts.audit.at_step()
        return scale

    def end_step(self) -> None:
        """The gradients are used. Those that `.grad` shows stay until `zero_grad`, and others are cleared."""
        with _torch_private.bookkeeping():
            self.parts.gradients.end_step()

    # The weights.

    def write_back(self) -> None:
        """Bring the user's edits into every unit's `weights`. Every rank must call it, after a meeting."""
        take_back_swapped(self.units, self._classes)
        with _torch_private.bookkeeping():
            self._write_back_blocks()
            self.parts.cache.donors.warn_if_alive(self.parts.cache.views.has_copy_at)
            rebind_residents(self.units, self.parts.visitors)
            for unit in self.units:
                if unit.storage.shard.device != unit.device and not self.stores.is_away(unit.storage.shard):
                    unit.weights = unit.on_device(unit.weights)

    def prepare_save(self) -> None:
        """Make every segment's `current_part` right, and change nothing that the user's code can see.

        Every rank must call it, after a meeting.
        """
        take_back_swapped(self.units, self._classes)
        with _torch_private.bookkeeping():
            self._write_back_blocks()
            self.parts.audit.compare()

    def update(self, units: Iterable[Unit], change: Callable[[Unit], None]) -> None:
        """After `write_back`: have `change` write each unit's `weights`, and pass them on to the other ranks.

        The all-gather of one unit overlaps the change of the next.
        """
        works = []
        with _torch_private.bookkeeping():
            for unit in units:
                change(unit)
                unit.storage.generation += 1
                if unit.policy.shards_parameters or unit.storage.unsharded is None:
                    continue
                # As after any step, autograd must refuse a graph that was built on the old weights.
                torch.autograd.graph.increment_version([segment.param for segment in unit.segments])
                self.parts.audit.note_update(unit)
                if unit.policy.gathers_after_update:
                    works.append(self.parts.cache.all_gather.start(unit, into=unit.storage.unsharded)[1])
            for work in works:
                work.wait()
            self.parts.visitors.send_home()
            self.parts.cache.refresh_pinned()
            self.parts.cache.refresh_views()

    def unshare_weights(self) -> None:
        """After `write_back`: where ranks share the memory of the weights, take this rank's out and free the rest."""
        for unit in self.units:
            storage = unit.storage
            if (shared := storage.shared) is not None and storage.unsharded is None:
                storage.shard = allocate(len(shared.shard), unit.dtype, unit.device).copy_(shared.shard)
                storage.shared = None
                storage.suspended_shared = shared
                self.group.sequencer.meet("the release of shared weights")
                shared.free()

    def share_weights(self) -> None:
        """Undo `unshare_weights`. Every rank must call it, after a meeting."""
        self.write_back()
        for unit in self.units:
            storage = unit.storage
            if (shared := storage.suspended_shared) is not None:
                storage.shard = shared.shard.copy_(unit.weights)
                storage.shared = shared
                storage.suspended_shared = None
        self.group.sequencer.meet("the return of shared weights")

    def close(self) -> None:
        """Stop training and free all but the weights. A stage 3 model stays sharded, and can still be used."""
        if self._closed:
            return
        self._closed = True
        with _torch_private.bookkeeping():
            self.parts.cache.all_gather.cancel_read_ahead()
            self.parts.gradients.close()
            self.parts.reducer.close()
        for unit in self.units:
            unit.storage.master = None
            unit.storage.state_store = None
            unit.storage.grad_attribute = None
        self.group.pool.clear()

    def restore(self, model: nn.Module) -> None:
        """Close, and below stage 3 make `model`, which this was made from, a plain one again."""
        self.close()
        if not self.policy.shards_parameters:
            plain.restore(model, self.units)

    def _write_back_blocks(self) -> None:
        self.passes.thread.take_over()
        self.parts.cache.write_back()
        self.parts.cache.views.warn_of_lost_edits()

    def _part_to_overwrite(self, segment: Segment) -> Tensor:
        accumulator = self.parts.reducer.accumulators[segment.unit]
        self.parts.gradients.before_edit(segment)
        accumulator.got[segment.slot.index] = True
        return accumulator.result_to_edit()[segment.start : segment.stop]

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(
                "This model is no longer trained here: it was closed or destroyed, or a newer sharding has taken over "
                "some of its parameters. Use the newer one, or give each its own parameters."
            )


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


def _mesh_infos(mesh: Mesh, experts: Mapping[Tensor, Mesh], policy: Policy) -> Callable[[Tensor], MeshInfo]:
    """Parameters of the same ranks get the same object, and so may share a unit."""
    infos = {
        each.data: MeshInfo.on(each, data_parallel_size=mesh.data.world_size, sharded=policy.shards_state)
        for each in (*experts.values(), mesh)
    }
    holders = {id(param): each.data for param, each in experts.items()}
    return lambda param: infos[holders.get(id(param), mesh.data)]


def _times(loss: Tensor, factor: float) -> Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


def _take_over(members: Sequence[Member]) -> None:
    """End whatever sharding these parameters were part of, keeping their latest values."""
    params = [member.param for member in members]
    for cache in dict.fromkeys(cached.cache for cached in blocks_of(params)):
        cache.write_back()
        if cache.pinned_by_all:
            raise RuntimeError("The parameters are gathered. Leave that `with` block before sharding them anew.")
    for owner in dict.fromkeys(owner_of(segment_of(param)) for param in params):
        if owner is not None:
            owner.close()
            owner.parts.hooks.remove()
