"""The optimizer in a checkpoint: its state and settings, the loss scale, and gradients that no step has used yet."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._core.checkpoint import optimizer_state
from shardwise._core.checkpoint.contents import Contents
from shardwise._core.checkpoint.inventory import part, unsharded
from shardwise._core.checkpoint.plan import LoadPlan
from shardwise._core.model import ShardedModel, cut_of
from shardwise._core.updater import Updater
from shardwise_checkpoint import CheckpointError, Range, Spec
from shardwise_offload import evict
from shardwise_zero_partition import PackedPart, Segment


class OptimizerPart:
    def __init__(self, updater: Updater, warn: Callable[[str], None]) -> None:
        self._updater = updater
        self._warn = warn

    def save(self, contents: Contents) -> None:
        keys = {segment: some[0] for segment, some in contents.inventory.keys.items()}
        described, tensors = optimizer_state.describe(self._updater, keys)
        contents.objects["optimizer"] = described
        contents.objects["loss_scale"] = self._updater.guard.state_dict()
        for segment, state, value, is_part in tensors:
            name = f"optimizer/{state}/{keys[segment]}"
            if isinstance(value, PackedPart):
                contents.add_packed(name, segment, value)
            elif (block := described.get("blocks", {}).get(state)) is not None:
                spec = Spec(optimizer_state.whole_shape(segment, block), value.dtype)
                contents.ranges.append(Range(name, spec, *self._updater.update.span(segment, state), value))
            else:
                contents.ranges.append(part(name, segment, value) if is_part else unsharded(name, segment, value))

    def plan_load(self, plan: LoadPlan) -> None:
        path = plan.checkpoint.path
        if not (saved := plan.source.every("optimizer")):
            self._warn(f"{path} has no optimizer state, so the optimizer is left as it is.")
            return
        try:
            optimizer_state.check_kind(self._updater, saved[0].get("kind"), saved[0]["groups"])
            names = {name.split("/")[1] for name in plan.checkpoint.tensors if name.startswith("optimizer/")}
            optimizer_state.check_names(self._updater, names)
            optimizer_state.check_blocks(self._updater, saved[0].get("blocks", {}))
        except ValueError as error:
            raise CheckpointError(f"{path}: {error}") from None
        # A frozen weight that was left out of the checkpoint has no stored key, yet may have state.
        keys = {segment: plan.stored_keys.get(segment, some[0]) for segment, some in plan.inventory.keys.items()}
        self._plan_state(plan, saved, keys)
        self._plan_settings(plan, saved, keys)
        if (loss_scale := plan.source.get("loss_scale")) is not None:
            plan.writes.append(functools.partial(self._updater.guard.load_state_dict, loss_scale))
        plan.restores_gradients = plan.has_gradients and plan.options.progress

    def _plan_state(self, plan: LoadPlan, saved: list[Any], keys: Mapping[Segment, str]) -> None:
        update = self._updater.update
        scalars = {key: value for item in saved for key, value in item["state"].items()}
        blocks = saved[0].get("blocks", {})
        states: dict[str, dict[str, Tensor]] = {}
        for name, spec in plan.checkpoint.tensors.items():
            if name.startswith("optimizer/"):
                _, state, key = name.split("/", 2)
                states.setdefault(key, {})[state] = torch.empty(spec.shape, dtype=spec.dtype, device="meta")

        def restore(segment: Segment, key: str) -> None:
            def fill(out: Tensor, state: str, start: int) -> None:
                if state in blocks:
                    plan.read(out, f"optimizer/{state}/{key}", start, ())
                else:
                    plan.read_part(out, f"optimizer/{state}/{key}", segment, start)

            likes = states.get(key, {})
            if (cut := cut_of(segment)) is not None:
                likes = {state: cut.slice_of(like) for state, like in likes.items()}
            optimizer_state.restore_state(self._updater, segment, scalars.get(key, {}), likes, fill)

        for segment in update.segments():
            key = keys.get(segment, "")
            for state, like in states.get(key, {}).items():
                name = f"optimizer/{state}/{key}"
                if state not in blocks:
                    plan.expect(segment, name, whole=not update.has_flat_state)
                elif update.has_flat_state:
                    plan.reads.append((name, *update.span(segment, state)))
                else:
                    plan.reads.append((name, 0, len(like)))
            plan.writes.append(functools.partial(restore, segment, key))

    def _plan_settings(self, plan: LoadPlan, saved: list[Any], keys: Mapping[Segment, str]) -> None:
        mine = set(keys.values())
        closest = max(saved, key=lambda item: sum(key in mine for group in item["groups"] for key in group["params"]))

        def restore() -> None:
            plan.same_groups = optimizer_state.restore_settings(self._updater, closest, keys)
            if not plan.same_groups:
                self._warn(
                    f"The parameter groups differ from those in {plan.checkpoint.path}. Each parameter has its state "
                    "back, but groups that were split, joined or added keep the settings that this run gave them."
                )

        plan.attempt(restore, undo=optimizer_state.settings_restorer(self._updater.optimizer.param_groups))


class GradientsPart:
    """The sums of a run that is saved in the middle of accumulation. It plans after all who may refuse them."""

    def __init__(self, model: ShardedModel, updater: Updater | None, warn: Callable[[str], None]) -> None:
        self._model = model
        self._updater = updater
        self._warn = warn

    def save(self, contents: Contents) -> None:
        model = self._model
        if self._updater is None or not any(contents.ranks.exchange(model.has_gradients)):
            return
        model.finish_gradients(model.wording.save, step_follows=False)
        contents.counters["gradient_scale"] = self._updater.loss_scale
        keys = contents.inventory.keys
        for unit in model.units:
            for segment in unit.with_gradient():
                if segment in keys and (gradient := unit.gradient) is not None:
                    name = f"gradient/{keys[segment][0]}"
                    contents.ranges.append(part(name, segment, gradient[segment.start : segment.stop]))

    def plan_load(self, plan: LoadPlan) -> None:
        if not plan.has_gradients:
            return
        updater = self._updater
        if updater is None or not plan.restores_gradients:
            self._warn(
                f"{plan.checkpoint.path} was saved in the middle of accumulation. Its gradients cannot be kept "
                f"without {self._model.wording.keeping_gradients_needs}, so that step starts afresh."
            )
            return

        def restore(segment: Segment, name: str) -> None:
            out = self._model.restore_gradient(segment)
            plan.read_part(out, name, segment, segment.span[0])
            evict(out.mul_(updater.loss_scale / plan.counters["gradient_scale"]))

        for segment, key in plan.stored_keys.items():
            if (name := f"gradient/{key}") in plan.checkpoint.tensors and segment.param.requires_grad:
                plan.expect(segment, name)
                plan.writes.append(functools.partial(restore, segment, name))
