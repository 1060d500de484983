"""Step a sharded model with any torch optimizer."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._module.sharded_module import ShardedModule
from shardwise_zero_partition._optim import third_party
from shardwise_zero_partition._optim.blockwise import Blocks, Span, alignment_of, cut, first_step, in_blocks
from shardwise_zero_partition._optim.leaves import from_leaves, to_leaves
from shardwise_zero_partition._optim.own_methods import NEEDS_TENSORS, call_unless_it_needs_tensors
from shardwise_zero_partition._optim.state_staging import OffloadedState
from shardwise_zero_partition._optim.trial import find_blocks
from shardwise_zero_partition._optim.update import Update
from shardwise_zero_partition._storage.masters import refreshed
from shardwise_zero_partition._storage.stores import Job, Staged, in_place
from shardwise_zero_partition._storage.unit import ATTRIBUTE, Segment, Unit, all_gather_now

_log = logging.getLogger("shardwise")
_ELEMENT_WISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
_REFUSED = {
    optim.LBFGS: "it evaluates the model several times within a step. Use a first-order optimizer",
    optim.SparseAdam: "gradients are reduced in dense form. Use Adam",
}


def is_element_wise(optimizer: optim.Optimizer) -> bool:
    """By exact type, since a subclass may have a step of its own."""
    return type(optimizer) in _ELEMENT_WISE


def blocks_for(optimizer: optim.Optimizer, device: torch.device, vouched: bool) -> Blocks | None:
    """Where it lets a tensor be cut. Empty for anywhere, and None for nowhere that we know of."""
    if is_element_wise(optimizer):
        return {}
    return find_blocks(optimizer, device) if vouched or third_party.is_known(optimizer) else None


def can_step_slices(optimizer: optim.Optimizer, device: torch.device, vouched: bool) -> bool:
    blocks = blocks_for(optimizer, device, vouched)
    return blocks is not None and alignment_of(blocks) == 1 and not third_party.may_clip_by_norm(optimizer)


def can_step_on_host(optimizer: optim.Optimizer) -> bool:
    return is_element_wise(optimizer) and not _is_tied_to_device(optimizer)


def _is_tied_to_device(optimizer: optim.Optimizer) -> bool:
    return bool(optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))


class TorchUpdate(Update):
    """Points an optimizer at this rank's master weights: its `param_groups` get stand-ins for the parameters.

    Torch's element-wise optimizers get flat ranges, so their state is sharded. So do those of bitsandbytes, torchao and
    schedulefree that pass a small trial, if `Options.alignment` is their `state_alignment`. Any other gets whole
    tensors on every rank, with a warning. That is right, but saves no optimizer memory.

    Args:
        sharding: The model.
        optimizer: Built on the model's parameters. Its `zero_grad` becomes this update's.
        element_wise: Vouch that it updates each element or block by itself. If the trial agrees, it gets flat ranges.
        how_to_vouch: What the warning tells the user to do for that.

    Raises:
        ValueError: The optimizer cannot train a sharded model, or has a parameter that the model lacks.
    """

    def __init__(
        self,
        sharding: ShardedModule,
        optimizer: optim.Optimizer,
        *,
        element_wise: bool = False,
        how_to_vouch: str = "pass element_wise=True",
    ) -> None:
        for kind, reason in _REFUSED.items():
            if isinstance(optimizer, kind):
                raise ValueError(f"{kind.__name__} cannot train a sharded model: {reason}.")
        super().__init__(sharding)
        self._optimizer = optimizer
        self._stand_ins: dict[Segment, Tensor] = {}
        self._bound: set[int] = set()
        self._has_overrides = third_party.is_bitsandbytes(optimizer)
        self._is_running = False  # Whether the optimizer's own code is.
        self._is_split = sharding.policy.shards_state and sharding.group.world_size > 1
        self._flat = self._is_split and self._choose_blocks(element_wise, how_to_vouch)
        self._refuses_slices = bool(sharding.cuts) and not can_step_slices(
            optimizer, sharding.group.device, element_wise
        )
        self.segments()
        optimizer.zero_grad = self.zero_grad  # type: ignore[method-assign]

    @property
    def has_flat_state(self) -> bool:
        return self._flat

    def segments(self) -> list[Segment]:
        for group in self._optimizer.param_groups:
            for segment in [self._segment_of(p) for p in group["params"] if id(p) not in self._bound]:
                if self._refuses_slices and segment.param in self._sharding.cuts:
                    raise ValueError(
                        f"{segment.name} is split over ranks, and {type(self._optimizer).__name__} is not known to "
                        "update a slice as it would the whole. Leave it out, or use another optimizer."
                    )
            group["params"] = [p if id(p) in self._bound else self._bind(p) for p in group["params"]]
        return list(self._stand_ins)

    def groups(self) -> list[list[Segment]]:
        by_id = {id(self._stand_ins[segment]): segment for segment in self.segments()}
        return [[by_id[id(p)] for p in group["params"]] for group in self._optimizer.param_groups]

    def apply(self, gradient_scale: float) -> None:
        self.segments()
        self._sharding.write_back()
        trained = {unit: [s for s in unit.with_gradient() if s in self._stand_ins] for unit in self._sharding.units}
        trained = {unit: segments for unit, segments in trained.items() if segments}
        stores = self._sharding.stores
        in_parts = is_element_wise(self._optimizer)  # These can step one unit at a time, in little memory.
        if not any(unit.is_offloaded for unit in trained) and not (in_parts and self.by_unit):
            self._step_job(trained, gradient_scale).run(in_place)
        elif in_parts:
            for on_host in (True, False):
                some = [unit for unit in trained if self._on_host(unit) == on_host]
                stores.walk((self._step_job({unit: trained[unit]}, gradient_scale) for unit in some), on_host)
        else:
            stores.walk([self._step_job(trained, gradient_scale)], on_host=False)
        self._sharding.update(trained, lambda unit: None)

    def call(self, method: Callable[[], Any], before: Callable[[], object], *, repeatable: bool = True) -> Any:
        """Run one of the optimizer's own methods, such as the `eval` of a schedule-free one, and return its result.

        If it uses the parameters or their state, it is begun again with the masters in place, as a step has them, and
        its edits reach the weights. Then every rank must call it.

        Args:
            method: The bound method, with its arguments.
            before: It is called in that case, and must have the ranks meet.
            repeatable: False if the method cannot be begun twice. It is then taken to use the parameters.
        """
        if self._is_running:
            return method()
        if repeatable:
            with self._running():
                result = call_unless_it_needs_tensors(self._optimizer, method)
            if result is not NEEDS_TENSORS:
                return result
        before()
        self._sharding.write_back()
        trained: dict[Unit, list[Segment]] = {}
        for segment in self.segments():
            if segment.param.requires_grad or self.state(segment):
                trained.setdefault(segment.unit, []).append(segment)
        results = []
        job = self._job(trained, lambda: results.append(method()), scale=None)
        if any(unit.is_offloaded for unit in trained):
            self._sharding.stores.walk([job], on_host=False)
        else:
            job.run(in_place)
        self._sharding.update(trained, lambda unit: None)
        return results[0]

    def state(self, segment: Segment) -> dict[str, Any]:
        return self._optimizer.state.get(self._stand_ins.get(segment), {})  # type: ignore[arg-type, no-any-return]

    def saved_state(self, segment: Segment) -> dict[str, Any]:
        state = to_leaves(self.state(segment))
        if self._has_filler(segment):
            state = {key: value[:0] if self._is_filler(segment, key, value) else value for key, value in state.items()}
        if self._is_torch() and isinstance(state.get("step"), Tensor):
            state["step"] = int(state["step"])
        return state

    def replace_state(
        self, segment: Segment, scalars: Mapping[str, Any], tensors: Collection[str]
    ) -> dict[str, Tensor]:
        optimizer = self._optimizer
        stand_in = self._stand_ins[segment]
        old = to_leaves(optimizer.state.pop(stand_in, {}))
        if not scalars and not tensors:
            if isinstance(optimizer, optim.Adagrad) and old:  # It makes its state once, when it is built.
                segment.unit.stores.evict(old["sum"].fill_(optimizer.defaults["initial_accumulator_value"]))
                optimizer.state[stand_in] = {**old, "step": torch.zeros_like(old["step"])}
            return {}
        leaves = {key: self._placed_scalar(segment.unit, key, value) for key, value in scalars.items()}
        if self.blocks:
            leaves = cut(leaves, self.blocks, segment.slot.numel, self._held(segment))
        flats = {}
        for key in tensors:
            like = tensors[key] if isinstance(tensors, Mapping) else stand_in
            dtype = self._state_dtype(key, like.dtype, stand_in.dtype).to_real()
            if self._flat:
                leaves[key] = self._new_part(segment, key, dtype, old.get(key))
                flats[key] = leaves[key][:0] if self._has_filler(segment) else leaves[key]
            elif like.shape == stand_in.shape:
                flats[key] = segment.unit.allocate_state(segment.slot.numel, dtype)
                leaves[key] = segment.shaped(flats[key])
            else:
                flats[key] = segment.unit.allocate_state(like.numel(), dtype)
                leaves[key] = flats[key].view(like.shape)
        optimizer.state[stand_in] = from_leaves(leaves, stand_in.shape)
        return flats

    def state_tensors(self, unit: Unit) -> list[Tensor]:
        values = [value for segment in unit.segments for value in to_leaves(self.state(segment)).values()]
        return [value for value in values if isinstance(value, Tensor) and value.ndim]

    def let_go(self, unit: Unit) -> None:
        """The stand-ins and their scalars also go to where the unit is updated now."""
        unit.state_travels = not self._on_host(unit)
        device = "cpu" if self._on_host(unit) else unit.device
        for segment in unit.segments:
            if (stand_in := self._stand_ins.get(segment)) is not None:
                stand_in.data = stand_in.new_zeros((), device=device).expand(stand_in.shape)
                state = self.state(segment)
                for key, value in state.items():
                    if is_element_wise(self._optimizer) and isinstance(value, Tensor) and not value.ndim:
                        state[key] = self._placed_scalar(unit, key, value)

    def _choose_blocks(self, vouched: bool, how_to_vouch: str) -> bool:
        """Set `blocks`. False, with a warning, if the optimizer must get whole tensors."""
        sharding = self._sharding
        blocks = blocks_for(self._optimizer, sharding.group.device, vouched)
        whole = "so every rank runs it on whole tensors: its state is not sharded, and its step holds the whole model."
        if blocks is None and (vouched or third_party.is_known(self._optimizer)):
            self._warn(f"does not update each element by itself, {whole}")
        elif blocks is None:
            self._warn(
                f"is not known to update each element by itself, {whole} If it does, {how_to_vouch} to shard it."
            )
        elif blocks and (obstacle := _obstacle_to_blocks(sharding, alignment_of(blocks))):
            self._warn(f"keeps its state in blocks, and {obstacle}, {whole}")
        else:
            if blocks and getattr(self._optimizer, "is_paged", False):
                self._warn("has its state sharded, and not paged. To keep it on the host, offload the optimizer.")
            self.blocks = blocks
            return True
        return False

    def _warn(self, text: str) -> None:
        if self._sharding.group.rank == 0:
            _log.warning("%s %s", type(self._optimizer).__name__, text)

    def _has_filler(self, segment: Segment) -> bool:
        """A low-bit optimizer cannot step an empty part. It steps zeros, so that all ranks have like state."""
        return bool(self.blocks) and segment.stop <= segment.start

    def _is_filler(self, segment: Segment, key: str, value: object) -> bool:
        start, stop = in_blocks(self._held(segment), self.blocks.get(key) or 1)
        return self._has_shape(key, value, (stop - start,))

    def _held(self, segment: Segment) -> Span:
        """The elements that a flat stand-in has state for."""
        if self._has_filler(segment):
            return 0, min(alignment_of(self.blocks), segment.slot.numel)
        return segment.span

    def _new_part(self, segment: Segment, key: str, dtype: torch.dtype, old: object) -> Tensor:
        start, stop = in_blocks(self._held(segment), self.blocks.get(key) or 1)
        if isinstance(old, Tensor) and (old.shape, old.dtype) == ((stop - start,), dtype):
            return old
        return segment.unit.allocate_state(stop - start, dtype)

    def _state_dtype(self, key: str, given: torch.dtype, of_master: torch.dtype) -> torch.dtype:
        """Moments follow the master. Codes, scales and what an optimizer chose to keep narrow stay as they are."""
        is_wide = (given.is_floating_point or given.is_complex) and given.itemsize >= 4
        follows = is_element_wise(self._optimizer) or (is_wide and self.blocks.get(key, 1) == 1 and "." not in key)
        return of_master if follows else given

    def _is_torch(self) -> bool:
        return any(kind.__module__.startswith("torch.optim.") for kind in type(self._optimizer).__mro__[:-2])

    def _placed_scalar(self, unit: Unit, key: str, value: Any) -> Any:
        """A saved entry that is not laid out like the parameter, in the form and place that the optimizer expects."""
        if key == "step" and self._is_torch():
            value = torch.tensor(float(value), device="cpu")
        if not isinstance(value, Tensor):
            return value
        is_counter = key in ("step", "mu_product") and not _is_tied_to_device(self._optimizer)
        return value.to("cpu" if is_counter or self._on_host(unit) else unit.device, copy=True)

    def _bind(self, param: Tensor) -> Tensor:
        """Make the parameter's stand-in, and move its state over."""
        segment = self._segment_of(param)
        unit = segment.unit
        unit.state_travels = not self._on_host(unit)
        dtype = torch.promote_types(param.dtype, torch.float32)
        device = "cpu" if self._on_host(unit) else unit.device
        if self._flat:
            start, stop = self._held(segment)
            blank = torch.zeros((), dtype=dtype.to_real(), device=device).expand(stop - start)
        else:
            blank = torch.zeros((), dtype=dtype, device=device).expand(param.shape)
        stand_in = self._stand_ins[segment] = nn.Parameter(blank)
        # Optimizers read marks such as `lr_scale` from their parameters.
        stand_in.__dict__.update({key: value for key, value in vars(param).items() if key != ATTRIBUTE})
        self._bound.add(id(stand_in))
        if earlier := self._optimizer.state.pop(param, None):
            self._optimizer.state[stand_in] = from_leaves(self._taken_over(segment, earlier, dtype), stand_in.shape)
        return stand_in

    def _taken_over(self, segment: Segment, earlier: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
        """The stand-in's leaves, from the state that the parameter had. `dtype` is the master's."""
        device = self._stand_ins[segment].device
        leaves, tensors = self.split_whole(segment, earlier)
        for key, value in leaves.items():
            # The kernels of an optimizer that is tied to the device read the step count there.
            if isinstance(value, Tensor) and (value.ndim or _is_tied_to_device(self._optimizer)):
                leaves[key] = value.to(device)
        for key, value in tensors.items():
            cast = value.to(dtype if value.dtype == segment.param.dtype else self._state_dtype(key, value.dtype, dtype))
            if self._flat and not self.blocks:
                leaves[key] = segment.part_of(cast).to(device, copy=True)
            else:
                leaves[key] = cast.to(device)
        return cut(leaves, self.blocks, segment.slot.numel, self._held(segment)) if self.blocks else leaves

    def _on_host(self, unit: Unit) -> bool:
        return unit.state_is_offloaded and can_step_on_host(self._optimizer)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._is_running = True
        try:
            yield
        finally:
            self._is_running = False

    def _step_job(self, trained: Mapping[Unit, list[Segment]], scale: float) -> Job:
        """One call of the optimizer's own step."""
        return self._job(trained, self._step_with_overrides if self._has_overrides else self._step, scale)

    def _step_with_overrides(self) -> None:
        originals = {stand_in: segment.param for segment, stand_in in self._stand_ins.items()}
        with third_party.overrides_passed_on(self._optimizer, originals):
            self._step()

    def _step(self) -> None:
        if self.blocks:
            for group, segments in zip(self._optimizer.param_groups, self.groups(), strict=True):
                for segment in segments:
                    part = self._stand_ins[segment]
                    if part.grad is not None and not self.state(segment) and len(part) < segment.slot.numel:
                        first_step(self._optimizer, group, part, self.blocks, segment.slot.numel, segment.span[0])
        self._optimizer.step()

    def _job(self, trained: Mapping[Unit, list[Segment]], work: Callable[[], object], scale: float | None) -> Job:
        """Run the optimizer's code while the stand-ins have their values and, unless `scale` is None, gradients."""
        masters = {unit: unit.master(refresh=False) for unit in trained}
        gradients = {unit: each for unit in trained if scale is not None and (each := unit.gradient) is not None}
        offloaded = [segment for unit, segments in trained.items() if unit.state_is_offloaded for segment in segments]
        state = OffloadedState({segment: self._stand_ins[segment] for segment in offloaded}, self._optimizer)

        def run(staged: Staged) -> None:
            with torch.no_grad():
                parts = {unit: (staged(unit.weights), staged(masters[unit])) for unit in trained}
                lent = {unit: self._lend(unit, trained[unit], *parts[unit]) for unit in trained}
                for unit, gradient in gradients.items():
                    self._lend_gradients(unit, trained[unit], staged(gradient), lent[unit].dtype, scale)
            with state.staged(staged), self._running():
                work()
            with _torch_private.bookkeeping():
                for unit, segments in trained.items():
                    self._take_back(unit, segments, *parts[unit], lent[unit])

        updates = {id(tensor): tensor for unit in trained for tensor in (unit.weights, masters[unit])}
        return Job(list(gradients.values()), [*updates.values(), *state.tensors], run)

    def _lend(self, unit: Unit, segments: list[Segment], weights: Tensor, master: Tensor) -> Tensor:
        """Give the stand-ins their values. Returns the buffer that the values lie in."""
        if master is not weights:
            master.copy_(refreshed(master, weights))
        if self._is_split and not self._flat:
            master = all_gather_now(unit, master)
        for segment in segments:  # Also an empty part is stepped, so that all ranks have like state.
            self._stand_ins[segment].data = self._cut(segment, master)
        return master

    def _lend_gradients(
        self, unit: Unit, segments: list[Segment], gradient: Tensor, dtype: torch.dtype, scale: float | None
    ) -> None:
        # A gradient that `.grad` shows must not change here.
        gradient = gradient.to(dtype, copy=scale != 1 and self._sharding.parts.gradients.outlive_step)
        if scale not in (1, None):
            gradient.mul_(scale)
        if self._is_split and not self._flat:
            gradient = all_gather_now(unit, gradient)
        for segment in segments:
            self._stand_ins[segment].grad = self._cut(segment, gradient)

    def _take_back(self, unit: Unit, segments: list[Segment], weights: Tensor, master: Tensor, lent: Tensor) -> None:
        for segment in segments:
            stand_in = self._stand_ins[segment]
            place = self._cut(segment, lent)
            if stand_in.data_ptr() != place.data_ptr() and place.numel():  # The optimizer assigned `.data`.
                place.copy_(stand_in)
            stand_in.grad = None
            if master is not lent or unit.is_offloaded:
                stand_in.data = stand_in.new_zeros(()).expand(stand_in.shape)
        if master is not lent:
            master.copy_(unit.transport.shard_of(lent))
        if master is not weights:
            weights.copy_(master)

    def _cut(self, segment: Segment, buffer: Tensor) -> Tensor:
        if self._has_filler(segment):
            return buffer.new_zeros(self._stand_ins[segment].shape)
        return buffer[segment.start : segment.stop] if self._flat else segment.view(buffer)


def _obstacle_to_blocks(sharding: ShardedModule, size: int) -> str | None:
    if sharding.options.alignment % size:
        return f"the shards are not cut at multiples of {size} (Options.alignment)"
    for unit in sharding.units:
        for segment in unit.segments:
            if segment.order or segment.param.is_complex():
                return f"{segment.name} is complex or not contiguous"
    return None
