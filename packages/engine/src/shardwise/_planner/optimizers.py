"""What the planner knows of an optimizer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn, optim

from shardwise_precision import FusedAdagrad, FusedAdam, FusedLamb, FusedLion, FusedSGD
from shardwise_zero_partition import takes_slices, update_traits

Build = Callable[[list[Tensor], nn.Module], optim.Optimizer]


@dataclass(frozen=True, kw_only=True)
class PlannedOptimizer:
    """Only fused optimizers are simulated. Any other is counted as the fused AdamW, corrected by its traits.

    The default stands for an optimizer of which nothing is known.
    """

    build: Build | None = None  # Gives a fused one on these parameters of this model.
    shards_state: bool = True  # Otherwise every rank steps whole tensors.
    steps_on_host: bool = True  # Otherwise offloaded state travels to the device for the step.
    takes_slices: bool = True  # Otherwise tensor and expert parallelism refuse it.
    is_fused: bool = True  # Otherwise it cannot update during backward.

    @classmethod
    def like(
        cls, optimizer: optim.Optimizer, *, fused: bool, element_wise: bool, build: Build | None = None
    ) -> PlannedOptimizer:
        """Describe `optimizer`, which is left as it is. `fused` and `element_wise` are as the trainer will get them."""
        traits = update_traits(optimizer, fused=fused, element_wise=element_wise)
        if build is None and fused and isinstance(optimizer, optim.Adam | optim.AdamW):
            build = fused_adamw
        slices = takes_slices(optimizer, torch.device("cpu"), fused=fused, element_wise=element_wise)
        return cls(
            build=build,
            shards_state=traits.shards_state,
            steps_on_host=traits.steps_on_host,
            takes_slices=slices,
            is_fused=fused,
        )

    @classmethod
    def of_run(cls, optimizer: optim.Optimizer, *, fused: bool, vouched: bool) -> PlannedOptimizer:
        """The same for one that a trainer has already. It is tried on nothing."""
        traits = update_traits(optimizer, fused=fused, element_wise=vouched)
        kinds = (FusedAdam, FusedLamb, FusedLion, FusedAdagrad, FusedSGD)
        kind = next((each for each in kinds if fused and isinstance(optimizer, each)), None)
        options = {key: value for key, value in optimizer.param_groups[0].items() if isinstance(value, int | float)}

        def twin(parameters: list[Tensor], module: nn.Module) -> optim.Optimizer:
            assert kind is not None
            return kind([{**options, "params": parameters}], lr=1e-3)

        is_adam = fused and isinstance(optimizer, optim.Adam | optim.AdamW)
        build = twin if kind else fused_adamw if is_adam else None
        return cls(build=build, shards_state=traits.shards_state, steps_on_host=traits.steps_on_host, is_fused=fused)


def fused_adamw(parameters: list[Tensor], module: nn.Module) -> optim.Optimizer:
    return FusedAdam(parameters)
