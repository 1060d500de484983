"""Bring a checkpoint into an engine: plan, verify, and only then write."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwise._core.checkpoint import optimizer_state, progress, schedule
from shardwise._core.checkpoint.inventory import Inventory, weight_name
from shardwise_checkpoint import Checkpoint, CheckpointError, Ranks
from shardwise_offload import evict, place_of
from shardwise_zero_partition import Segment, gathered

if TYPE_CHECKING:
    from shardwise._deepspeed.engine import DeepSpeedEngine


@dataclass(frozen=True)
class Wanted:
    strict: bool
    optimizer: bool
    scheduler: bool
    progress: bool  # Counters, random state and the loader's position.
    allow_pickle: bool
    custom_load: Callable[..., Any] | None


class Source:
    """A checkpoint as one rank sees it."""

    def __init__(self, checkpoint: Checkpoint, ranks: Ranks, allow_pickle: bool, shard: object) -> None:
        self.checkpoint, self._rank, self._allow_pickle = checkpoint, ranks.rank, allow_pickle
        alike = [some for some in checkpoint.objects.get("shard", ()) if checkpoint.object("shard", some[0]) == shard]
        self.same_world = checkpoint.world == ranks.world and (not alike or ranks.rank in alike[0])
        self._twin = ranks.rank if self.same_world else alike[0][0] if alike else None

    def get(self, name: str, default: Any = None) -> Any:
        """This rank's own on the same ranks, and otherwise that of the first rank that held this part of the model."""
        if name not in self.checkpoint.objects:
            return default
        return self.checkpoint.object(name, self._twin, allow_pickle=self._allow_pickle)

    def own(self, name: str) -> Any:
        """What the rank with this number gave, if there was one."""
        if not any(self._rank in givers for givers in self.checkpoint.objects.get(name, ())):
            return None
        return self.checkpoint.object(name, self._rank, allow_pickle=self._allow_pickle)

    def every(self, name: str) -> list[Any]:
        """Model-parallel ranks each tell of their own parameters."""
        if self.same_world:
            return [] if (value := self.get(name)) is None else [value]
        givers = self.checkpoint.objects.get(name, ())
        return [self.checkpoint.object(name, some[0], allow_pickle=self._allow_pickle) for some in givers]

    def stored(self, keys: Iterable[str]) -> str | None:
        """The key under which the checkpoint stores a tensor that has one of these."""
        for name in map(weight_name, keys):
            if (name := self.checkpoint.aliases.get(name, name)) in self.checkpoint.tensors:
                return name.removeprefix("model/")
        return None


def load(engine: DeepSpeedEngine, checkpoint: Checkpoint, ranks: Ranks, wanted: Wanted) -> dict[str, Any]:
    """Gives the client's state. All ranks must have met."""
    inventory = Inventory(engine.module, engine._model, ranks)
    known = {weight_name(key) for keys in (*inventory.keys.values(), inventory.others) for key in keys}
    unknown = [name for name in (*checkpoint.tensors, *checkpoint.aliases) if name.startswith("model/")]
    unknown = [name for name in unknown if name not in known]
    if engine._model.experts or engine.dp_world_size < ranks.world:  # Other ranks hold other parts of the model.
        unknown = sorted(set(unknown).intersection(*ranks.exchange(unknown)))
    with ranks.together():
        source = Source(checkpoint, ranks, wanted.allow_pickle, inventory.shard)
        # DeepSpeed's stage 0 saves optimizer state by position, so its reader needs to be told the names.
        if engine.optimizer is not None and hasattr(checkpoint, "expect_groups"):
            groups = engine.optimizer._live_update().groups()
            checkpoint.expect_groups([[inventory.keys[s][0] for s in some if s in inventory.keys] for some in groups])
        plan = _Plan(engine, source, inventory, wanted)
        plan.check_names(unknown)
        checkpoint.verify(plan.reads)
        client_state: dict[str, Any] = source.get("client_state", {})
    plan.run_user_code(ranks)
    with ranks.together(), torch.no_grad():
        plan.write()
    engine._model.update(engine._model.units, lambda unit: None)
    engine._model.group.sequencer.meet("the end of load_checkpoint")
    engine.loaded_checkpoint_dp_world_size = copies = source.get("counters", {}).get("dp_world_size", checkpoint.world)
    engine.loaded_checkpoint_mp_world_size = checkpoint.world // copies
    return client_state


class _Plan:
    """Making it changes nothing."""

    def __init__(self, engine: DeepSpeedEngine, source: Source, inventory: Inventory, wanted: Wanted) -> None:
        self._engine, self._source, self._inventory, self._wanted = engine, source, inventory, wanted
        self._checkpoint = source.checkpoint
        self.reads: list[tuple[str, int, int]] = []
        self._writes: list[Callable[[], object]] = []
        self._missing: list[str] = []
        self._stored = {s: key for s, keys in inventory.keys.items() if (key := source.stored(keys)) is not None}
        self._restore_settings: Callable[[], bool] = lambda: True  # Gives whether the groups are the saved ones.
        self._plan_weights()
        self._others = {} if wanted.custom_load else self._read_others()
        optimizer = engine.optimizer if wanted.optimizer else None
        restored = optimizer is not None and self._plan_optimizer()
        self._progress = progress.Progress(engine, source, gradients=restored) if wanted.progress else None
        if self._progress is not None and self._progress.gradient_factor is not None:
            self._plan_gradients(self._progress.gradient_factor)
        wants_schedule = wanted.scheduler and hasattr(engine.lr_scheduler, "load_state_dict")
        self._schedule = source.get("scheduler") if wants_schedule else None
        if wants_schedule and self._schedule is None:
            engine._warn_once(f"{self._checkpoint.path} has no scheduler state, so the schedule is left as it is.")
        elif wants_schedule:
            schedule.check(engine.lr_scheduler, self._schedule, source.get("scheduler_kind"), self._checkpoint.path)

    def check_names(self, unknown: Collection[str]) -> None:
        if not self._wanted.strict or self._wanted.custom_load or not (self._missing or unknown):
            return
        lists = {"Missing key(s)": self._missing, "Unexpected key(s)": [n.removeprefix("model/") for n in unknown]}
        found = " ".join(f"{title}: {_some(names)}." for title, names in lists.items() if names)
        split = any("@" in name for names in lists.values() for name in names)
        cure = "Use the same model-parallel and expert-parallel sizes" if split else "Build the same model"
        raise CheckpointError(
            f"{self._checkpoint.path} is not of this model. {found} {cure}, or pass load_module_strict=False."
        )

    def run_user_code(self, ranks: Ranks) -> None:
        """What may still fail comes first, and is undone if it does."""
        module, scheduler, inventory = self._engine.module, self._engine.lr_scheduler, self._inventory
        groups = self._engine._groups()
        rates = [float(group.get("initial_lr", group.get("lr", 0))) for group in groups]
        buffers = {name: copy.deepcopy(inventory.state[name]) for name in self._others if name in inventory.state}
        settings = [{key: v.clone() if isinstance(v, Tensor) else v for key, v in group.items()} for group in groups]
        position = None if self._schedule is None else copy.deepcopy(scheduler.state_dict())
        try:
            with ranks.together():
                if self._others:
                    module.load_state_dict(inventory.partial_state(self._others), strict=False)
                same_groups = self._restore_settings()
                if self._schedule is not None:
                    schedule.load(scheduler, self._schedule, groups, rates, same_groups)
            if self._wanted.custom_load is not None:
                with gathered(module.parameters()), ranks.together():
                    self._wanted.custom_load(src=self._whole_state(), dst=module)
                self._engine._model.settle()
        except BaseException:
            module.load_state_dict(inventory.partial_state(buffers), strict=False)
            if position is not None:
                scheduler.load_state_dict(position)
            for group, before in zip(groups, settings, strict=True):
                for name, value in before.items():
                    optimizer_state.assign(group, name, value)
            raise

    def write(self) -> None:
        self._engine._model.clear_gradients()
        for write in self._writes:
            write()
        if self._progress is not None:
            self._progress.apply()

    def _plan_weights(self) -> None:
        engine, tensors, custom = self._engine, self._checkpoint.tensors, self._wanted.custom_load
        refined = set(optimizer_state.refined(engine.optimizer)) if engine.optimizer else set()
        left_out = {key for keys in self._source.every("frozen_left_out") for key in keys}
        precise = engine._config.zero_optimization.load_from_fp32_weights
        for segment, keys in self._inventory.keys.items():
            if (key := self._stored.get(segment)) is None:
                self._missing += [key for key in keys if key not in left_out and not key.startswith("extra/")]
                continue
            name = weight_name(key)
            if custom and tensors[name].shape != tuple(segment.param.shape):
                continue
            best = f"master/{key}" if precise and f"master/{key}" in tensors else name
            unit, own = segment.unit, slice(segment.start, segment.stop)
            if not custom:
                origin = name if tensors[name].flat_dtype == unit.dtype else best
                self._plan_read(segment, origin, lambda unit=unit, own=own: unit.weights[own])  # type: ignore[misc]
            if segment in refined:
                self._plan_read(segment, best, lambda unit=unit, own=own: unit.master(refresh=False)[own])  # type: ignore[misc]

    def _plan_optimizer(self) -> bool:
        optimizer, path = self._engine.optimizer, self._checkpoint.path
        assert optimizer is not None
        if not (saved := self._source.every("optimizer")):
            self._engine._warn_once(f"{path} has no optimizer state, so the optimizer is left as it is.")
            return False
        scalars = {key: value for item in saved for key, value in item["state"].items()}
        states: dict[str, list[str]] = {}
        for name in self._checkpoint.tensors:
            if name.startswith("optimizer/"):
                _, state, key = name.split("/", 2)
                states.setdefault(key, []).append(state)
        update = optimizer._live_update()
        # A frozen weight that was left out of the checkpoint has no stored key, yet may have state.
        keys = {segment: self._stored.get(segment, some[0]) for segment, some in self._inventory.keys.items()}
        try:
            optimizer_state.check_kind(optimizer, saved[0].get("kind"), saved[0]["groups"])
        except ValueError as error:
            raise CheckpointError(f"{path}: {error}") from None
        for segment in update.segments():
            key = keys.get(segment, "")
            for state in states.get(key, ()):
                self._note_read(segment, f"optimizer/{state}/{key}", whole=not update.has_flat_state)
            fill = functools.partial(self._read_state, segment, key)
            arguments = (optimizer, segment, scalars.get(key, {}), states.get(key, ()), fill)
            self._writes.append(functools.partial(optimizer_state.restore_state, *arguments))
        mine = set(keys.values())
        closest = max(saved, key=lambda item: sum(key in mine for group in item["groups"] for key in group["params"]))
        loss_scale = self._source.get("loss_scale")

        def settings() -> bool:
            if not (same := optimizer_state.restore_settings(optimizer, closest, keys)):
                self._engine._warn_once(
                    f"The parameter groups differ from those in {path}. Each parameter has its state back, but groups "
                    "that were split, joined or added keep the settings that this run gave them."
                )
            return same

        self._restore_settings = settings
        if loss_scale is not None:
            self._writes.append(functools.partial(optimizer._guard.load_state_dict, loss_scale))
        return True

    def _plan_gradients(self, factor: Callable[[], float]) -> None:
        model = self._engine._model

        def read(segment: Segment, name: str) -> None:
            self._read(out := model.restore_gradient(segment), name, segment.span[0], segment.order)
            evict(out.mul_(factor()))

        for segment, key in self._stored.items():
            if (name := f"gradient/{key}") in self._checkpoint.tensors and segment.param.requires_grad:
                self._note_read(segment, name)
                self._writes.append(functools.partial(read, segment, name))

    def _plan_read(self, segment: Segment, name: str, target: Callable[[], Tensor]) -> None:
        self._note_read(segment, name)
        self._writes.append(lambda: self._read(target(), name, segment.span[0], segment.order))

    def _note_read(self, segment: Segment, name: str, whole: bool = False) -> None:
        spec, param = self._checkpoint.tensors[name], segment.param
        if (spec.shape, spec.dtype.is_complex) != (tuple(param.shape), param.dtype.is_complex):
            raise CheckpointError(
                f"size mismatch for {segment.name}: {self._checkpoint.path} has {spec.shape} {spec.dtype}, and the "
                f"model {tuple(param.shape)} {param.dtype}. Build the model with the sizes that it was saved with."
            )
        self.reads.append((name, 0, spec.length) if whole or spec.order != segment.order else (name, *segment.span))

    def _read(self, out: Tensor, name: str, start: int, order: tuple[int, ...]) -> None:
        """Into state on disk, a window at a time."""
        size = self._engine._model.stores.window if place_of(out) == "nvme" else len(out)
        for first in range(0, len(out), size or 1):
            self._checkpoint.read_into(out[first : first + size], name, start + first, order)
            evict(out)

    def _read_state(self, segment: Segment, key: str, out: Tensor, state: str, start: int) -> None:
        self._read(out, f"optimizer/{state}/{key}", start, segment.order)

    def _read_others(self) -> dict[str, Any]:
        """Buffers and extra state, for the module's own `load_state_dict`."""
        source, inventory = self._source, self._inventory
        own = (source.own("buffers") if source.same_world else None) or {}
        extra = source.get("extra_state", {}) if inventory.extra_state else {}
        values = {name: extra[name] for name in inventory.extra_state if name in extra}
        self._missing += [name for name in inventory.extra_state if name not in extra]
        for key, other in inventory.others.items():
            if (stored := source.stored([key])) is None:
                self._missing.append(key)
            else:
                value = own[key] if key in own else self._checkpoint.tensor(weight_name(stored))
                values[other.name] = value.to_sparse(layout=other.value.layout) if other.value.is_sparse else value
        return values

    def _whole_state(self) -> dict[str, Any]:
        checkpoint, local_names = self._checkpoint, self._inventory.local_names
        keys = [n.removeprefix("model/") for n in (*checkpoint.tensors, *checkpoint.aliases) if n.startswith("model/")]
        mine = [key for key in keys if key in local_names or "@" not in key]
        state = {local_names.get(key, key): checkpoint.tensor(weight_name(key)) for key in mine}
        return self._inventory.partial_state(state | self._source.get("extra_state", {}))


def _some(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:8])
    return shown if len(names) <= 8 else f"{shown} and {len(names) - 8} more"
