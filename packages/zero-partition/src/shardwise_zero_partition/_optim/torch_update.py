"""Step a sharded model with any torch optimizer."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._module.sharded_module import ShardedModule
from shardwise_zero_partition._optim.state_staging import OffloadedState
from shardwise_zero_partition._optim.trial import passes_trial
from shardwise_zero_partition._optim.update import Update
from shardwise_zero_partition._storage.stores import Job, Staged, in_place
from shardwise_zero_partition._storage.unit import ATTRIBUTE, Segment, Unit, all_gather_now, refreshed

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


def can_step_on_host(optimizer: optim.Optimizer) -> bool:
    return is_element_wise(optimizer) and not _is_tied_to_device(optimizer)


def _is_tied_to_device(optimizer: optim.Optimizer) -> bool:
    return bool(optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))


class TorchUpdate(Update):
    """Points an optimizer at this rank's master weights: its `param_groups` get stand-ins for the parameters.

    Torch's element-wise optimizers get flat ranges, so their state is sharded. Any other gets whole tensors on every
    rank, with a warning. That is right, but saves no optimizer memory.

    Args:
        sharding: The model.
        optimizer: Built on the model's parameters. Its `zero_grad` becomes this update's.
        element_wise: Vouch that it updates each element by itself. If a small trial agrees, it gets flat ranges too.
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
        group = sharding.group
        self._is_split = sharding.policy.shards_state and group.world_size > 1
        self._flat = self._is_split and (
            is_element_wise(optimizer) or (element_wise and passes_trial(optimizer, group.device))
        )
        if self._is_split and not self._flat and group.rank == 0:
            _log.warning(
                "%s %s update each element by itself, so every rank runs it on whole tensors: its state is not "
                "sharded, and its step holds the whole model.%s",
                type(optimizer).__name__,
                "does not" if element_wise else "is not known to",
                "" if element_wise else f" If it does, {how_to_vouch} to shard it.",
            )
        self.segments()
        optimizer.zero_grad = self.zero_grad  # type: ignore[method-assign]

    @property
    def has_flat_state(self) -> bool:
        return self._flat

    def segments(self) -> list[Segment]:
        for group in self._optimizer.param_groups:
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
        if not any(unit.is_offloaded for unit in trained):
            self._job(trained, gradient_scale).run(in_place)
        elif is_element_wise(self._optimizer):  # These can step one unit at a time, in little memory.
            for on_host in (True, False):
                some = [unit for unit in trained if self._on_host(unit) == on_host]
                stores.walk((self._job({unit: trained[unit]}, gradient_scale) for unit in some), on_host)
        else:
            stores.walk([self._job(trained, gradient_scale)], on_host=False)
        self._sharding.update(trained, lambda unit: None)

    def state(self, segment: Segment) -> dict[str, Any]:
        return self._optimizer.state.get(self._stand_ins.get(segment), {})  # type: ignore[arg-type, no-any-return]

    def saved_state(self, segment: Segment) -> dict[str, Any]:
        state = dict(self.state(segment))
        if self._is_torch() and isinstance(state.get("step"), Tensor):
            state["step"] = int(state["step"])
        return state

    def replace_state(self, segment: Segment, scalars: Mapping[str, Any], tensors: Sequence[str]) -> dict[str, Tensor]:
        optimizer = self._optimizer
        stand_in = self._stand_ins[segment]
        old = optimizer.state.pop(stand_in, {})
        if not scalars and not tensors:
            if isinstance(optimizer, optim.Adagrad) and old:  # It makes its state once, when it is built.
                segment.unit.stores.evict(old["sum"].fill_(optimizer.defaults["initial_accumulator_value"]))
                optimizer.state[stand_in] = {**old, "step": torch.zeros_like(old["step"])}
            return {}
        state = optimizer.state[stand_in]
        for key, value in scalars.items():
            state[key] = self._placed_scalar(segment.unit, key, value)
        length = stand_in.numel() if self._flat else segment.slot.numel
        flats = {}
        for key in tensors:
            if self._flat and isinstance(old.get(key), Tensor) and old[key].shape == (length,):
                flats[key] = old[key]
            else:
                flats[key] = segment.unit.allocate_state(length, stand_in.dtype.to_real())
            state[key] = flats[key] if self._flat else segment.shaped(flats[key])
        return flats

    def state_tensors(self, unit: Unit) -> list[Tensor]:
        values = [value for segment in unit.segments for value in self.state(segment).values()]
        return [value for value in values if isinstance(value, Tensor) and value.ndim]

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
            blank = torch.zeros((), dtype=dtype.to_real(), device=device).expand(segment.stop - segment.start)
        else:
            blank = torch.zeros((), dtype=dtype, device=device).expand(param.shape)
        stand_in = self._stand_ins[segment] = nn.Parameter(blank)
        # Optimizers read marks such as `lr_scale` from their parameters.
        stand_in.__dict__.update({key: value for key, value in vars(param).items() if key != ATTRIBUTE})
        self._bound.add(id(stand_in))
        for key, value in self._optimizer.state.pop(param, {}).items():
            is_like_param = isinstance(value, Tensor) and value.shape == param.shape and key != "step"
            if is_like_param and self._flat:
                value = segment.part_of(value.to(dtype)).to(device, copy=True)
            elif is_like_param:
                value = value.to(device, dtype)
            elif isinstance(value, Tensor) and _is_tied_to_device(self._optimizer):  # Its kernels read the step count.
                value = value.to(device)
            self._optimizer.state[stand_in][key] = value
        return stand_in

    def _on_host(self, unit: Unit) -> bool:
        return unit.state_is_offloaded and can_step_on_host(self._optimizer)

    def _job(self, trained: Mapping[Unit, list[Segment]], scale: float) -> Job:
        """One call of the optimizer's own step."""
        masters = {unit: unit.master(refresh=False) for unit in trained}
        gradients = {unit: gradient for unit in trained if (gradient := unit.gradient) is not None}
        offloaded = [segment for unit, segments in trained.items() if unit.state_is_offloaded for segment in segments]
        state = OffloadedState({segment: self._stand_ins[segment] for segment in offloaded}, self._optimizer)

        def run(staged: Staged) -> None:
            with torch.no_grad():
                parts = {unit: (staged(unit.weights), staged(masters[unit])) for unit in trained}
                lent = {u: self._lend(u, trained[u], *parts[u], staged(gradients[u]), scale) for u in trained}
            with state.staged(staged):
                self._optimizer.step()
            with _torch_private.bookkeeping():
                for unit, segments in trained.items():
                    self._take_back(unit, segments, *parts[unit], lent[unit])

        updates = {id(tensor): tensor for unit in trained for tensor in (unit.weights, masters[unit])}
        return Job(list(gradients.values()), [*updates.values(), *state.tensors], run)

    def _lend(
        self, unit: Unit, segments: list[Segment], weights: Tensor, master: Tensor, gradient: Tensor, scale: float
    ) -> Tensor:
        """Give the stand-ins their values and gradients. Returns the buffer that the values lie in."""
        if master is not weights:
            master.copy_(refreshed(master, weights))
        # A gradient that `.grad` shows must not change here.
        gradient = gradient.to(master.dtype, copy=scale != 1 and self._sharding.parts.gradients.outlive_step)
        if scale != 1:
            gradient.mul_(scale)
        if self._is_split and not self._flat:
            master = all_gather_now(unit, master)
            gradient = all_gather_now(unit, gradient)
        for segment in segments:
            stand_in = self._stand_ins[segment]  # Also an empty part is stepped, so that all ranks have like state.
            stand_in.data = self._cut(segment, master)
            stand_in.grad = self._cut(segment, gradient)
        return master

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
        return buffer[segment.start : segment.stop] if self._flat else segment.view(buffer)
