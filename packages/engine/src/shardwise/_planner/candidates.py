"""The settings among which the planner chooses."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwise._core.settings import Offload, Settings
from shardwise_zero_partition import Policy

OffloadDevice = Literal["none", "cpu", "nvme"]


class Candidate(NamedTuple):
    """A value for each thing that the planner varies."""

    stage: int
    offload_optimizer: OffloadDevice = "none"
    offload_param: OffloadDevice = "none"
    recompute: bool = False
    budgeted: bool = False  # Whether a memory budget saves activations.


@dataclass(frozen=True, kw_only=True)
class OffloadRule:
    """What the user has decided about the offload of the optimizer's state, or about that of the parameters."""

    device: OffloadDevice | None = None  # None leaves it to the planner.
    path: str | None = None
    pin_memory: bool = True

    @classmethod
    def keeping(cls, offload: Offload | None) -> OffloadRule:
        """An offload that is set stays as it is. One that is not is left to the planner."""
        if offload is None:
            return cls()
        return cls(device=offload.device, path=offload.path, pin_memory=offload.pin_memory)


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """`base`, with any stage, and with any offload that the rules allow in place of its own."""

    base: Settings
    optimizer: OffloadRule
    parameters: OffloadRule
    default_path: str | None = None  # For an offload to disk whose rule has no path.

    @classmethod
    def around(cls, settings: Settings) -> SearchSpace:
        """The stage is open, and so is each offload that `settings` does not have."""
        optimizer = OffloadRule.keeping(settings.offload.optimizer)
        parameters = OffloadRule.keeping(settings.offload.parameters)
        return cls(base=settings, optimizer=optimizer, parameters=parameters)

    @property
    def nvme_path(self) -> str | None:
        """Without one, no offload to disk can be chosen."""
        return self.default_path or self.optimizer.path or self.parameters.path

    def candidates(self, *, on_host: bool, recompute: bool) -> Iterator[Candidate]:
        """In the order of the plan's rows. Ranks that compute `on_host` gain nothing from an offload to it."""
        devices: list[OffloadDevice] = ["nvme"] if on_host else ["cpu", "nvme"]
        pairs: list[tuple[OffloadDevice, OffloadDevice]] = [("none", "none")]
        pairs += [(device, "none") for device in devices]
        pairs += [(device, device) for device in devices]
        allowed = [(self.optimizer.device or state, self.parameters.device or weights) for state, weights in pairs]
        for stage in range(4):
            for state, weights in dict.fromkeys(allowed):
                if Policy.of_stage(stage).shards_parameters or weights == "none":
                    yield Candidate(stage, state, weights, recompute)

    def settings(self, candidate: Candidate) -> Settings:
        """Recomputation is a matter of the model, so it does not show in the result."""
        base = self.base
        optimizer = self._offload(self.optimizer, candidate.offload_optimizer)
        parameters = self._offload(self.parameters, candidate.offload_param)
        pins = any(offload.pin_memory for offload in (optimizer, parameters) if offload is not None)
        offloading = dataclasses.replace(
            base.offload,
            optimizer=optimizer,
            parameters=parameters,
            parameters_in_memory=base.offload.parameters_in_memory if candidate.offload_param == "nvme" else 0,
            pin_buffers=base.offload.pin_buffers or pins,
        )
        sharding = dataclasses.replace(base.sharding, stage=candidate.stage)
        return dataclasses.replace(base, sharding=sharding, offload=offloading)

    def _offload(self, rule: OffloadRule, device: OffloadDevice) -> Offload | None:
        if device == "none":
            return None
        path = rule.path or self.nvme_path
        return Offload(device=device, path=path if device == "nvme" else None, pin_memory=rule.pin_memory)
