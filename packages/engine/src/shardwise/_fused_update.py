"""The fused Adam step over sharded units: one kernel call for each."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import shardwise_kernels as kernels
from shardwise._config import Config, ConfigError
from shardwise_comm import allocate
from shardwise_precision import FusedAdam, adam_row
from shardwise_zero_partition import Segment, Sharding, Unit, segment_of

_MOMENTS = ("exp_avg", "exp_avg_sq")


def build_configured(config: Config, parameters: list[Any], model: nn.Module) -> Optimizer:
    """The optimizer that the config names, on `parameters`: tensors of `model`, or groups of them."""
    assert config.optimizer is not None
    name = config.optimizer.type
    kind = FusedAdam if name in ("Adam", "AdamW") else getattr(torch.optim, name.removeprefix("torch."))
    try:
        optimizer: Optimizer = kind(parameters, **config.optimizer.params)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The config's optimizer, {name}, cannot be built on model_parameters: {error}") from error
    return optimizer


def is_fused(optimizer: Optimizer) -> bool:
    return type(optimizer) is FusedAdam


def describe(optimizer: Optimizer) -> str:
    if is_fused(optimizer):
        return "fused AdamW" if optimizer.defaults["adam_w_mode"] else "fused Adam"
    return type(optimizer).__name__


class FusedUpdate:
    """Takes its settings from `optimizer.param_groups` at every step, and keeps the state itself."""

    has_flat_state = True

    def __init__(self, sharding: Sharding, optimizer: Optimizer, *, graphs: bool = False) -> None:
        self._sharding, self._optimizer = sharding, optimizer
        self._group_of: dict[Segment, int] = {}
        self._moments: dict[Unit, list[Tensor]] = {}  # Made at a unit's first step, so frozen weights have none.
        self._steps: Counter[Segment] = Counter()
        self._known_sizes: list[int] = []
        for segment in self.segments():
            if earlier := optimizer.state.pop(segment.param, None):
                self._steps[segment] = int(earlier["step"])
                for name, moment in zip(_MOMENTS, self._moments_of(segment.unit), strict=True):
                    moment[segment.start : segment.stop] = segment.part_of(earlier[name])

    def segments(self) -> list[Segment]:
        groups = self._optimizer.param_groups
        if (sizes := [len(group["params"]) for group in groups]) != self._known_sizes:
            self._group_of = {self._find(p): index for index, group in enumerate(groups) for p in group["params"]}
            self._known_sizes = sizes
        return list(self._group_of)

    def apply(self, gradient_scale: float) -> None:
        self._sharding.settle()
        settings = [adam_row(group, 0, 0, 1) for group in self._optimizer.param_groups]
        trained = {unit: [s for s in unit.with_gradient() if s in self._group_of] for unit in self._sharding.units}

        def change(unit: Unit) -> None:
            gradient, master = unit.gradient, unit.master(refresh=False)  # The kernel refreshes it in passing.
            assert gradient is not None
            first, second = self._moments_of(unit)
            kernels.adam(
                unit.weights,
                gradient,
                first,
                second,
                self._rows(trained[unit], settings),
                master=None if master is unit.weights else master,
                grad_scale=gradient_scale,
            )

        self._sharding.update([unit for unit, segments in trained.items() if segments], change)

    def state(self, segment: Segment) -> dict[str, Any]:
        if segment not in self._group_of:
            return {}
        moments = zip(_MOMENTS, self._moments_of(segment.unit), strict=True)
        return {"step": self._steps[segment], **{name: m[segment.start : segment.stop] for name, m in moments}}

    def _rows(self, segments: list[Segment], settings: list[kernels.AdamRow]) -> list[kernels.AdamRow]:
        rows = []
        for segment in segments:
            self._steps[segment] += 1  # Each parameter counts its own steps, as in torch.
            if segment.stop > segment.start:
                rest = settings[self._group_of[segment]][3:]
                rows.append(kernels.AdamRow(segment.start, segment.stop, self._steps[segment], *rest))
        return rows

    def _moments_of(self, unit: Unit) -> list[Tensor]:
        if unit not in self._moments:
            dtype = torch.promote_types(unit.dtype, torch.float32)
            self._moments[unit] = [allocate(len(unit.weights), dtype, unit.weights.device) for _ in _MOMENTS]
        return self._moments[unit]

    def _find(self, param: Tensor) -> Segment:
        segment = segment_of(param)
        if segment is None or segment.unit.owner is not self._sharding:
            raise ValueError(
                f"The optimizer has a parameter of shape {tuple(param.shape)} that the engine does not know. "
                "Add it to the model before initialize, frozen if need be."
            )
        return segment
