"""What the nodes of a compiled graph do to a sharded model."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection

import torch
from torch import Tensor

from shardwise._core.compile.homes import Homes
from shardwise._core.compile.offloading import NamedActivations, NamedStates
from shardwise._core.model import ShardedModel
from shardwise_compile_passes import Plan, Profiler, Weight
from shardwise_zero_partition import GraphAccess, segment_of

_UNMEASURED = contextlib.nullcontext()
_SMALL_PART = 1000  # An activation is worth moving from this part of the budget, however small that is.


class ShardedRuntime:
    """The `Runtime` of compile-passes, which says what each call must do."""

    def __init__(self, model: ShardedModel) -> None:
        self._device = model.group.device
        self._settings = model.settings.compile
        self._fusing_room = 1 + 1 / model.group.world_size  # What is received, and what is sent.
        self.access = GraphAccess(model)
        self.states = NamedStates(model)
        self.activations = NamedActivations(model, self._settings.pin_activations)
        self.homes = Homes(model, self.access)
        self.profiler: Profiler | None = None
        self._host_bytes = 0

    def describe(self, tensor: Tensor) -> Weight | None:
        if (segment := segment_of(tensor)) is None:
            return None
        stride = segment.slot.codec.stride if segment.unit.policy.shards_parameters else None
        return Weight(*self.access.names(segment), stride)

    def facts(self) -> Plan:
        facts = Plan(
            weights=self.access.weight_bytes(),
            gradients=self.access.gradient_bytes(),
            states=self.states.sizes(),
            free_threshold=self._settings.free_activation_threshold,
            fusing_room=self._fusing_room,
        )
        if not self.homes.can_offload:
            facts = facts.replace(offload_threshold=sys.maxsize)
        elif budget := self._settings.memory_budget:
            facts = facts.replace(offload_threshold=min(facts.offload_threshold, budget // _SMALL_PART))
        return self.homes.describe(facts)

    def start_profile(self, profiler: Profiler) -> None:
        """Until `end_profile`, tell it of each change in what is held."""
        self.profiler = profiler
        self._host_bytes = (
            self.facts().replace(host_shards=self.homes.shards, host_states=self.homes.states).host_bytes()
        )

    def end_profile(self) -> Plan | None:
        """The measured step, if there is one."""
        profiler = self.profiler
        self.profiler = None
        if profiler is None:
            return None
        facts = self.facts()
        profiler.end_update(self.held_bytes() + facts.update.overhead(self.homes.shards, self.homes.states))
        return profiler.result(facts)

    def version(self) -> int:
        return self.access.version

    def held_bytes(self) -> int:
        away = self._host_bytes + self.states.freed_bytes() + self.activations.freed_bytes()
        return self.access.held_bytes() - away

    def keep(self, weights: Collection[str], gradients: Collection[str]) -> None:
        self.access.keep(weights, gradients)

    def gather(self, blocks: tuple[str, ...]) -> None:
        if self._settings.sync_before_all_gather:
            self._synchronize()
        with self._moving():
            self.access.gather(blocks)
        if self._settings.sync_after_all_gather:
            self._synchronize()

    def fetch(self, blocks: tuple[str, ...]) -> None:
        with self._moving():
            self.access.fetch(blocks)

    def read(self, param: Tensor) -> Tensor:
        return self.access.read(param)

    def release(self, blocks: tuple[str, ...]) -> None:
        with self._moving():
            self.access.release(blocks)

    def reduce(self, param: Tensor, gradient: Tensor) -> Tensor | None:
        if self._settings.sync_before_reduce:
            self._synchronize()
        left = self.access.reduce(param, gradient)
        if self._settings.sync_after_reduce:
            self._synchronize()
        return left

    def offload(self, name: str, activation: Tensor) -> Tensor:
        return activation if self.access.is_checkpointing else self.activations.offload(name, activation)

    def restore(self, saved: Tensor) -> Tensor:
        with self._moving():
            return self.activations.restore(saved)

    def offload_state(self, names: tuple[str, ...]) -> None:
        self.states.offload(names)

    def settle(self, names: tuple[str, ...]) -> None:
        with self._moving():
            self.states.wait_on_device(names)
            self.activations.wait_on_device(names)

    def reload(self, names: tuple[str, ...]) -> None:
        with self._moving():
            if self.access.step_follows:  # Otherwise the state would only have to leave again.
                self.states.reload(names)
            self.activations.reload(names)

    def _moving(self) -> contextlib.AbstractContextManager[None]:
        if self.profiler is None or not self.access.passes.training:
            return _UNMEASURED
        return self.profiler.moving(self.held_bytes())

    def _synchronize(self) -> None:
        """Wait for every collective that has been started, and for the device."""
        self.access.wait_for_gathers()
        self.access.wait_for_reductions()
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
