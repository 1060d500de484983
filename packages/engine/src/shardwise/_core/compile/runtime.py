"""What the nodes of a compiled graph do to a sharded model."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from shardwise._core.compile.offloading import NamedActivations, NamedStates
from shardwise._core.model import ShardedModel
from shardwise_compile_passes import Plan, Weight
from shardwise_zero_partition import GraphAccess, segment_of


class ShardedRuntime:
    """The `Runtime` of compile-passes, which says what each call must do."""

    def __init__(self, model: ShardedModel) -> None:
        self._device = model.group.device
        self._settings = model.settings.compile
        self._weights_on_host = model.settings.offload.parameters is not None
        self.access = GraphAccess(model)
        self.states = NamedStates(model)
        self.activations = NamedActivations(model, self._settings.pin_activations)

    def describe(self, tensor: Tensor) -> Weight | None:
        if (segment := segment_of(tensor)) is None:
            return None
        stride = segment.slot.codec.stride if segment.unit.policy.shards_parameters else None
        return Weight(*self.access.names(segment), stride)

    def facts(self) -> Plan:
        return Plan(
            weights=self.access.weight_bytes(),
            gradients=self.access.gradient_bytes(),
            states=self.states.sizes(),
            weights_on_host=self._weights_on_host,
            free_threshold=self._settings.free_activation_threshold,
        )

    def version(self) -> int:
        return self.access.version

    def held_bytes(self) -> int:
        return self.access.held_bytes() - self.states.freed_bytes() - self.activations.freed_bytes()

    def keep(self, weights: Collection[str], gradients: Collection[str]) -> None:
        self.access.keep(weights, gradients)

    def gather(self, blocks: tuple[str, ...]) -> None:
        if self._settings.sync_before_all_gather:
            self._synchronize()
        self.access.gather(blocks)
        if self._settings.sync_after_all_gather:
            self._synchronize()

    def read(self, param: Tensor) -> Tensor:
        return self.access.read(param)

    def release(self, blocks: tuple[str, ...]) -> None:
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
        return self.activations.restore(saved)

    def offload_state(self, names: tuple[str, ...]) -> None:
        self.states.offload(names)

    def settle(self, names: tuple[str, ...]) -> None:
        self.states.wait_on_device(names)
        self.activations.wait_on_device(names)

    def reload(self, names: tuple[str, ...]) -> None:
        if self.access.step_follows:  # Otherwise the state would only have to leave again.
            self.states.reload(names)
        self.activations.reload(names)

    def _synchronize(self) -> None:
        """Wait for every collective that has been started, and for the device."""
        self.access.wait_for_gathers()
        self.access.wait_for_reductions()
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
