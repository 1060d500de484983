"""A step in which one kernel for each unit unscales, clips, updates and writes the 16-bit weights."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, cast, get_args

import torch
from torch import Tensor, optim

import shardwise_kernels as kernels
from shardwise_precision import FusedLamb, FusedOptimizer, KernelCall, Muon, UpdateGraph, adam_row
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._module.sharded_module import ShardedModule
from shardwise_zero_partition._optim.fused_jobs import job_of
from shardwise_zero_partition._optim.muon_rules import MUONS, TorchMuonRules, has_torch_rules
from shardwise_zero_partition._optim.muon_step import MuonSegment, MuonStep, shard_transport
from shardwise_zero_partition._optim.packed import STATE_DTYPES, PackedPart, StateForm, StatePart
from shardwise_zero_partition._optim.slices import complete_gradients, sum_over_slices
from shardwise_zero_partition._optim.state_view import OptimizerState
from shardwise_zero_partition._optim.update import Update
from shardwise_zero_partition._params.classes import watch_edits
from shardwise_zero_partition._storage.masters import MasterForm
from shardwise_zero_partition._storage.stores import Job, in_place
from shardwise_zero_partition._storage.unit import Segment, Unit

Rows = dict[Segment, kernels.Row]
# They communicate in the middle of their update, which runs on the device.
NEEDS_WHOLE_TENSORS: tuple[type[optim.Optimizer], ...] = (FusedLamb, *MUONS)


class _Rules(Protocol):
    def row(self, group: Mapping[str, Any]) -> kernels.Row: ...

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]: ...


class _TorchAdamRules:
    def row(self, group: Mapping[str, Any]) -> kernels.Row:
        return adam_row(group, 0, 0, 1)

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}


class FusedUpdate(Update):
    """Takes its settings from `optimizer.param_groups` at every step, and keeps the state itself, sharded.

    The optimizer's own `step` is never called. State that it has already is taken over.

    Args:
        sharding: The model.
        optimizer: A `FusedOptimizer`, or torch's Adam, AdamW or Muon, on the model's parameters.
        graphs: Replay the kernels as one CUDA graph, which needs `Options.fixed_gradients`. If that cannot be done,
            `graph_obstacle` says why.
        masters: Those of 16-bit weights. "split" keeps of a bf16 weight's only the 16 bits that the weight lacks. With
            "none" the weights are rounded stochastically.
        state: The moments. The smaller forms are rounded stochastically, and "8bit" needs an `Options.alignment` of
            128. Those of float64 weights stay in float64.

    Raises:
        TypeError: The optimizer is of another kind.
        ValueError: It has a parameter that the model lacks, or cannot have this form of state.
    """

    takes_scale = True

    def __init__(
        self,
        sharding: ShardedModule,
        optimizer: optim.Optimizer,
        *,
        graphs: bool = False,
        masters: MasterForm = "split",
        state: StateForm = "fp32",
    ) -> None:
        if not isinstance(optimizer, FusedOptimizer) and not self.accepts(optimizer):
            raise TypeError(f"No kernel does what this {type(optimizer).__name__} does. Use TorchUpdate.")
        _check_forms(sharding, optimizer, masters, state)
        super().__init__(sharding)
        self._master_form = masters
        self._state_dtype = STATE_DTYPES[state]
        self._is_stochastic = masters == "none" or state != "fp32"
        self._optimizer = optimizer
        self._rules: _Rules = optimizer if isinstance(optimizer, FusedOptimizer) else _TorchAdamRules()
        self._muon = MuonStep(sharding, optimizer) if isinstance(optimizer, Muon) else None
        if has_torch_rules(optimizer):
            self._rules = rules = TorchMuonRules()
            self._muon = MuonStep(sharding, rules)
        self._group_of: dict[Segment, int] = {}
        # Made at the first step, so frozen weights have none. Muon's matrices need half the state of their neighbours,
        # so there each segment has its own.
        self._buffers: dict[Unit | Segment, list[Tensor]] = {}
        self._states: dict[Segment, dict[str, Tensor]] = {}
        self._steps: Counter[Segment] = Counter()
        self._known_sizes: list[int] = []
        self.graph_obstacle = self._graph_obstacle() if graphs else None
        self._graph = UpdateGraph() if graphs and self.graph_obstacle is None else None
        self._view: OptimizerState | None = None
        self._take_over_state()

    @staticmethod
    def accepts(optimizer: optim.Optimizer) -> bool:
        """Whether the kernels do just what this optimizer's own step does. A subclass may have a step of its own."""
        if isinstance(optimizer, FusedOptimizer):
            step = inspect.unwrap(type(optimizer).step)  # Torch wraps it, for its hooks.
            return step in (inspect.unwrap(FusedOptimizer.step), inspect.unwrap(Muon.step))
        variants = ("amsgrad", "maximize", "differentiable")
        has_variant = any(group.get(variant) for group in optimizer.param_groups for variant in variants)
        return (type(optimizer) in (optim.Adam, optim.AdamW) or has_torch_rules(optimizer)) and not has_variant

    @property
    def has_flat_state(self) -> bool:
        return True

    def step(self, *, max_norm: float = 0.0) -> float | None:
        """As `Update.step`. Afterwards `optimizer.state` is an `OptimizerState`, so `state_dict()` has the moments."""
        optimizer: Any = self._optimizer
        if optimizer.state is not self._view:
            if self._view is None:
                self._view = OptimizerState(self._sharding, self)
                optimizer.register_state_dict_post_hook(_with_plain_entries, prepend=True)
            else:  # `load_state_dict` has replaced it.
                self._view.clear()
            self._take_over_state()
            optimizer.state = self._view
        _torch_private.note_stepped(optimizer)
        return super().step(max_norm=max_norm)

    def segments(self) -> list[Segment]:
        groups = self._optimizer.param_groups
        if (sizes := [len(group["params"]) for group in groups]) != self._known_sizes:
            self._group_of = {segment: index for index, some in enumerate(self.groups()) for segment in some}
            self._known_sizes = sizes
            for segment in self._group_of:
                segment.unit.state_travels = isinstance(self._optimizer, NEEDS_WHOLE_TENSORS)
                self._choose_masters(segment)
        return list(self._group_of)

    def groups(self) -> list[list[Segment]]:
        return [[self._segment_of(param) for param in group["params"]] for group in self._optimizer.param_groups]

    def apply(self, gradient_scale: float) -> None:
        self.segments()
        self._sharding.write_back()
        optimizer = self._optimizer
        if self._sharding.cuts and isinstance(optimizer, NEEDS_WHOLE_TENSORS):
            complete_gradients(self._sharding, self._group_of)
        trained = self._next_rows()
        if self._muon is not None:
            self._step_muon(self._muon, trained, gradient_scale)
        elif isinstance(optimizer, FusedLamb):
            self._update_units(trained, self._measure_lamb(optimizer, trained, gradient_scale))
        elif self._graph is not None and not any(unit.is_offloaded for unit in trained):
            self._graph.run([self._call(unit, rows) for unit, rows in trained.items()], gradient_scale)
            self._sharding.update(trained, lambda unit: None)
        else:
            self._update_elements(trained, lambda call: call.run(gradient_scale))

    def state(self, segment: Segment) -> dict[str, Any]:
        if segment not in self._group_of:
            return {}
        return {"step": self._steps[segment], **self._state_of(segment)}

    def saved_state(self, segment: Segment) -> dict[str, Any]:
        return self.state(segment) if self._steps[segment] else {}

    def replace_state(
        self, segment: Segment, scalars: Mapping[str, Any], tensors: Collection[str]
    ) -> dict[str, StatePart]:
        self._steps[segment] = int(scalars.get("step", bool(tensors)))  # The state of torch's SGD has no count.
        state = self._state_of(segment) if tensors else self._parts_of(segment)
        initial = self._rules.initial_state(self._group(segment))
        segment.unit.stores.wait_for_copies(*self._states.get(segment, {}).values())
        for name in state.keys() - tensors:
            segment.unit.stores.evict(state[name].fill_(initial.get(name, 0.0)))
        return {name: state[name] for name in tensors if name in state}

    def state_tensors(self, unit: Unit) -> list[Tensor]:
        owners: list[Unit | Segment] = [unit, *unit.segments]
        buffers = [buffer for owner in owners for buffer in self._buffers.get(owner, ())]
        views = [view for segment in unit.segments for view in self._states.get(segment, {}).values()]
        return buffers + views

    def _choose_masters(self, segment: Segment) -> None:
        unit = segment.unit
        if self._master_form != "split" or unit.dtype is torch.bfloat16:
            unit.masters.form = self._master_form
        if unit.masters.form == "split":
            watch_edits(segment)

    def _take_over_state(self) -> None:
        for segment in self.segments():
            if earlier := self._optimizer.state.pop(segment.param, None):
                self._take_over(segment, earlier)

    def _take_over(self, segment: Segment, earlier: Mapping[str, Any]) -> None:
        self._steps[segment] = int(earlier.get("step", 1))  # The state of torch's SGD has no count.
        for name, part in self._state_of(segment).items():
            if earlier.get(name) is not None:
                segment.unit.stores.evict(part.copy_(segment.part_of(earlier[name])))

    def _update_units(self, units: Collection[Unit], job: Callable[[Unit], Job]) -> None:
        """On the device, a whole unit at a time."""
        if any(unit.is_offloaded for unit in units):
            self._sharding.stores.walk(map(job, units), on_host=False)
            self._sharding.update(units, lambda unit: None)
        else:
            self._sharding.update(units, lambda unit: job(unit).run(in_place))

    def _update_elements(
        self, trained: Mapping[Unit, Rows], run: Callable[[KernelCall], None], done: Collection[Unit] = ()
    ) -> None:
        """Each unit that is not `done` is updated where its state is, in windows if anything has to travel."""
        stores = self._sharding.stores
        offloaded = dict.fromkeys(unit for unit in trained if unit.is_offloaded and unit not in done)
        for on_host in dict.fromkeys(unit.state_is_offloaded for unit in offloaded):
            calls = [self._call(unit, trained[unit]) for unit in offloaded if unit.state_is_offloaded == on_host]
            stores.walk((job_of(part, run) for call in calls for part in call.windows(stores.window)), on_host)

        def update_on_device(unit: Unit) -> None:
            if unit not in offloaded and unit not in done:
                run(self._call(unit, trained[unit]))

        self._sharding.update(trained, update_on_device)

    def _next_rows(self) -> dict[Unit, Rows]:
        """Count a step for each parameter that has a gradient. One that lies on other ranks gets an empty row."""
        groups = self._optimizer.param_groups
        settings = [(self._rules.row(group), len(self._rules.initial_state(group))) for group in groups]
        trained: dict[Unit, Rows] = {}
        for unit in self._sharding.units:
            for segment in unit.with_gradient():
                if (index := self._group_of.get(segment)) is None:
                    continue
                row, state_count = settings[index]
                if len(self._states.get(segment, ())) < state_count:
                    self._state_of(segment)
                self._steps[segment] += 1
                values: tuple[Any, ...] = (segment.start, segment.stop, self._steps[segment], *row[3:])
                trained.setdefault(unit, {})[segment] = type(row)(*values)
        with _torch_private.unintercepted():
            for unit in trained:
                is_watched = unit.masters.form == "split" and not unit.policy.shards_parameters
                unit.masters.begin_step(sum(_version(s.param) for s in unit.segments) if is_watched else 0)
        return trained

    def _call(self, unit: Unit, rows: Rows) -> KernelCall:
        gradient = unit.gradient
        assert gradient is not None
        keys = list(map(_key_of, rows)) if self._is_stochastic else None
        state = self._buffers.get(unit, [])
        masters = unit.masters
        return KernelCall(unit.weights, gradient, state, [*rows.values()], masters.live(), keys, masters.await_edits)

    def _measure_lamb(self, lamb: FusedLamb, trained: Mapping[Unit, Rows], scale: float) -> Callable[[Unit], Job]:
        """Update the moments and find every tensor's norms over its ranks. Gives the second pass."""
        calls = {unit: self._call(unit, rows) for unit, rows in trained.items()}
        norms: dict[Unit, Tensor] = {}
        places: dict[Segment, int] = {}
        count = sum(map(len, trained.values()))
        all_sums = torch.zeros(count, 2, dtype=torch.float64, device=self._sharding.group.device)

        def measure(unit: Unit, call: KernelCall) -> None:
            rows = cast(Sequence[kernels.LambRow], call.rows)
            kernels.lamb_moments(
                *call[:3], rows, master=call.master, grad_scale=scale, norms=norms[unit], keys=call.keys
            )
            for segment, pair in zip(trained[unit], norms[unit].unbind(), strict=True):
                lamb.note_norms(segment.param, pair)

        # In the order of all units, which is the same on every rank.
        for transport in dict.fromkeys(map(shard_transport, self._sharding.units)):
            if units := [unit for unit in trained if shard_transport(unit) is transport]:
                sizes = [len(trained[unit]) for unit in units]
                sums = all_sums.narrow(0, len(places), sum(sizes))
                places.update(zip((s for unit in units for s in trained[unit]), itertools.count(len(places))))
                norms.update(zip(units, sums.split(sizes), strict=True))
                jobs = (job_of(calls[unit], functools.partial(measure, unit)) for unit in units)
                self._sharding.stores.walk(jobs, on_host=False)
                if transport is not None:
                    transport.all_reduce_sum(sums.view(-1))
        if cuts := self._sharding.cuts:
            sum_over_slices(cuts, {s: places[s] for s in self._group_of if s in places}, all_sums)
        return lambda unit: job_of(calls[unit], lambda call: call.run(norms=norms[unit]))

    def _step_muon(self, step: MuonStep, trained: Mapping[Unit, Rows], scale: float) -> None:
        rows = {segment: row for some in trained.values() for segment, row in some.items()}
        members = [MuonSegment(s, rows[s], self._buffers[s], self._group(s)) for s in self._group_of if s in rows]
        step.run(members, self._call, scale)

    def _state_of(self, segment: Segment) -> dict[str, StatePart]:
        """This rank's part of each state tensor, made if need be: SGD may be given a momentum at any time."""
        unit = segment.unit
        state = self._states.setdefault(segment, {})
        if self._muon is not None:
            owner: Unit | Segment = segment
            start = 0
            length = segment.stop - segment.start
        else:
            owner = unit
            start = segment.start
            length = len(unit.weights)
        dtype = torch.float64 if unit.dtype is torch.float64 else self._state_dtype
        unit.stores.wait_for_copies(*self._buffers.get(owner, ()))
        for index, (name, value) in enumerate(self._rules.initial_state(self._group(segment)).items()):
            if name in state:
                continue
            buffers = self._buffers.setdefault(owner, [])
            if index == len(buffers):
                buffers.append(
                    unit.allocate_state(kernels.packed_size(length) if dtype is torch.uint8 else length, dtype)
                )
            state[name] = kernels.state_range(buffers[index], start, start + segment.stop - segment.start)
            if value:
                unit.stores.evict(self._parts_of(segment)[name].fill_(value))
        return self._parts_of(segment)

    def _parts_of(self, segment: Segment) -> dict[str, StatePart]:
        length = segment.stop - segment.start
        return {
            name: PackedPart(view, length, segment.unit.stores) if view.dtype is torch.uint8 else view
            for name, view in self._states.get(segment, {}).items()
        }

    def _group(self, segment: Segment) -> dict[str, Any]:
        return self._optimizer.param_groups[self._group_of[segment]]

    def _graph_obstacle(self) -> str | None:
        units = self._sharding.units
        if isinstance(self._optimizer, NEEDS_WHOLE_TENSORS):
            return "LAMB and Muon communicate in the middle of their update"
        if any(unit.is_offloaded for unit in units):
            return "an offloaded update cannot be captured"
        return UpdateGraph.obstacle([unit.weights for unit in units])


def _check_forms(sharding: ShardedModule, optimizer: optim.Optimizer, masters: str, state: str) -> None:
    for name, value, choices in (("masters", masters, get_args(MasterForm)), ("state", state, get_args(StateForm))):
        if value not in choices:
            raise ValueError(f"{name} is {value!r}. Choose from {', '.join(choices)}.")
    if state != "fp32" and isinstance(optimizer, MUONS):
        raise ValueError(f"Muon keeps its state in fp32, and cannot keep it in {state}.")
    if state == "8bit" and sharding.options.alignment % kernels.BLOCK:
        raise ValueError(f"8-bit state lies in blocks. Shard the model with Options(alignment={kernels.BLOCK}).")


def _key_of(segment: Segment) -> int:
    """With it, an element's noise depends on its place in the parameter, and not on the layout.

    The size stands for the parameter. Its name would not do: a copy that must stay equal may have another.
    """
    return segment.slot.numel * 0x85EBCA6B + segment.unit.storage.first - segment.slot.offset


def _version(param: Tensor) -> int:
    return 0 if param.is_inference() else _torch_private.version(param)


def _with_plain_entries(optimizer: optim.Optimizer, saved: dict[str, Any]) -> None:
    saved["state"] = {number: dict(entries) for number, entries in saved["state"].items()}
